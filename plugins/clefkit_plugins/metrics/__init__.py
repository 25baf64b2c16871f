"""The bundled metrics."""

from clefkit.api import Plugin, hookimpl
from clefkit_plugins.metrics.alignscore.metric import AlignScore
from clefkit_plugins.metrics.bertscore.metric import BertScore
from clefkit_plugins.metrics.bleu import Bleu, Bleu1
from clefkit_plugins.metrics.bleurt.metric import Bleurt
from clefkit_plugins.metrics.cider import Cider
from clefkit_plugins.metrics.concept_f1 import ConceptF1
from clefkit_plugins.metrics.f1 import F1, ManualF1, Precision, Recall
from clefkit_plugins.metrics.image_text.clipscore import ClipScore, RefClipScore
from clefkit_plugins.metrics.image_text.similarity import Similarity
from clefkit_plugins.metrics.medcat.metric import MedCat
from clefkit_plugins.metrics.meteor import Meteor
from clefkit_plugins.metrics.rouge import Rouge1
from clefkit_plugins.metrics.well_formed import WellFormed


@hookimpl
def clefkit_plugins() -> list[type[Plugin]]:
    return [
        AlignScore,
        BertScore,
        Bleu,
        Bleu1,
        Bleurt,
        Cider,
        ClipScore,
        RefClipScore,
        ConceptF1,
        F1,
        ManualF1,
        Precision,
        Recall,
        MedCat,
        Meteor,
        Rouge1,
        Similarity,
        WellFormed,
    ]
