"""Caption pairs, and a short way to give them a BERTScore."""

import string

import numpy as np

from clefkit.api import Evaluation, Reporter
from clefkit_plugins.metrics.bertscore import BertScore

PAIRS = [
    ("Chest X-ray showing pleural effusion", "Chest radiograph with a left pleural effusion."),
    ("A 12 mm nodule (arrow).", "A 3.5 cm mass in the right upper lobe (arrow)."),
    ("  the  liver , on CT ", "Ultrasound of the liver"),
    ("ct", "Knee MRI."),
    ("A cyst. " * 110 + "A stent in the artery.", "A stent in the artery"),  # Past 512 tokens.
]
CANDIDATES, REFERENCES = map(list, zip(*PAIRS, strict=True))


def score(model, predicted=CANDIDATES, gold=REFERENCES, cache=None, reporter=None, **options):
    ids = list(map(str, range(len(gold))))
    evaluation = Evaluation(ids=ids, predicted=predicted, gold=gold, cache=cache)
    metric = BertScore(model=str(model), **{"layer": 2} | options)
    return metric.measure(evaluation, reporter or Reporter())


def sentences(count, seed):
    random = np.random.RandomState(seed)
    letters = list(string.ascii_lowercase)
    return ["".join(random.choice(letters, random.randint(8, 20))) for _ in range(count)]
