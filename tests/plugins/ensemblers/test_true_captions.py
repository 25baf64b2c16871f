"""Consensus says what the pool supports, stops there, and never wins by saying nothing."""

import random

import pytest

from clefkit.api import Evaluation, Reporter
from clefkit.loader import registry
from clefkit_plugins.ensemblers.attested import Attested
from clefkit_plugins.ensemblers.candidates import Candidates, cuts
from clefkit_plugins.ensemblers.pool import Pool
from clefkit_plugins.metrics.concept_f1 import ConceptF1
from clefkit_plugins.metrics.entailment import Entailment
from clefkit_plugins.metrics.support import Support
from support.consensus import choose

DEFAULT = registry.create("ensembler", "consensus").utility
FINDINGS = ["a mass", "a cyst", "an abscess", "a stone", "a fracture", "a stent", "a clot", "gas"]
FINDINGS += ["a nodule", "a hernia"]
OPENINGS = ["Axial CT of the abdomen", "Sagittal MRI of the knee", "Plain radiograph of the hip"]


@pytest.fixture
def literal_entailment(monkeypatch):
    """Stand in for the model: a caption is true if its reference has its words, `image` aside."""
    pairs = []

    def words(text):
        return set(text.lower().strip(".").split()) - {"an", "image"}

    def compare(batch, _):
        pairs.extend(new := list(zip(batch.predicted, batch.gold, strict=True)))
        return [float(words(caption) <= words(gold)) for caption, gold in new]

    monkeypatch.setattr(Entailment, "prepare", lambda *_: compare)
    return pairs


def toy_task():
    """The pool knows each image's kind, and the finding of every other image. Else it guesses."""
    rng, gold, pools, best = random.Random(0), [], [], []
    for at in range(24):
        opening, finding, is_plain = rng.choice(OPENINGS), rng.choice(FINDINGS), at % 2
        seen = [finding] * 8 + ["a mass"] * 2 if is_plain else FINDINGS
        gold.append(f"{opening} showing {finding}.")
        pools.append(["An image.", *(f"{opening} showing {one}." for one in seen)])
        best.append(gold[-1] if is_plain else f"{opening}.")
    return gold, pools, best


@pytest.mark.parametrize("margin", ["auto", 0])
def test_tuned_for_entailment_a_caption_says_all_that_is_known_and_no_more(
    literal_entailment, margin
):
    gold, pools, best = toy_task()
    options = f"utility={DEFAULT},margin={margin},tune_for=entailment+rouge1"
    assert choose(options, pools, gold=gold)[0] == best
    # The slow metric saw only what some weights chose, and nothing twice for an image.
    assert 0 < len(literal_entailment) < 6 * len(gold)


def test_saying_nothing_wins_only_if_the_hold_is_turned_off(literal_entailment):
    gold, pools, _ = toy_task()
    chosen = {
        hold: choose(f"utility=entailment:informative={hold},clauses=true,shortlist=none", pools)[0]
        for hold in ("false", "auto")
    }
    assert set(chosen["false"]) == {"An image."}
    assert all(
        true.startswith(text[:-1]) and len(text.split()) > 3
        for text, true in zip(chosen["auto"], gold, strict=True)
    )


def test_a_score_is_the_models_own_unless_the_hold_is_asked_for(literal_entailment):
    captions = ["An image.", "CT.", "Axial CT of the abdomen."]
    batch = Evaluation(ids=captions, predicted=captions, gold=["Axial CT of the abdomen."] * 3)
    assert Entailment().measure(batch, Reporter()) == [1, 1, 1]
    assert Entailment(informative=True).measure(batch, Reporter()) == pytest.approx([0, 1 / 3, 1])
    assert "informative" not in Entailment().settings()


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("Axial abdominal CT with no fluid.", 1),
        ("Axial CT of the abdomen showing a large mass.", 0.75 * 0.6**2),
        ("Axial CT of the abdomen showing fluid.", 0.75 * 0.6),
        ("Axial CT of the abdomen of the patient (arrow).", 0.75 * 0.6**2),
        ("Computed tomography (CT) scan.", 1 / 4),
        ("An image.", 0),
    ],
)
def test_support_falls_with_each_claim_that_the_reference_lacks(caption, expected):
    batch = Evaluation(ids=["a"], predicted=[caption], gold=["Axial CT: no fluid in the abdomen."])
    assert Support().measure(batch, Reporter()) == pytest.approx([expected])


def test_the_matrix_forms_equal_the_metrics():
    rng, names = random.Random(0), {"C1": "Liver", "C2": "Mass", "C3": "Left lung"}
    words = ["no", "mass", "liver", "left", "lung", "in", "the", "arrow", "patient", "CT", "image"]
    texts = [" ".join(rng.choices(words, k=rng.randint(1, 7))) for _ in range(25)]
    captions, gold = zip(*((one, other) for one in texts for other in texts), strict=True)
    batch = Evaluation(ids=captions, predicted=captions, gold=gold, names=names)
    for metric, more in ((Support(), ()), (ConceptF1(), (names,))):
        values = [value or 0 for value in metric.measure(batch, Reporter())]
        assert metric.table(texts, texts, *more).ravel() == pytest.approx(values)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        (
            "CT of the chest, showing a mass (arrow) in the lung.",
            "CT|CT of the chest|CT of the chest, showing a mass|"
            "CT of the chest, showing a mass (arrow)",
        ),
        ("Chest CT. A mass in the lung was not found.", "Chest CT"),
        ("A mass extending into the liver", ""),
        ("A mass in the liver, ruled out on MRI", "A mass in the liver, ruled out"),
        ("A nodule in the lung not seen here", ""),
        ("A 2 to 3 cm mass adjacent to the liver", ""),
        ("Fig. 2: abscess by E. coli vs. tumour", "Fig. 2"),
        ("CT without contrast showing lack of flow in the aorta", "CT|CT without contrast"),
        ("Lungs free of disease", ""),
        ("Chest CT without a mass in the left lung", "Chest CT"),
        ("A 3.5 cm cyst between the aorta and the spine", ""),
        (
            "No mass in the left lung. A cyst in the right.",
            "No mass in the left lung|No mass in the left lung. A cyst",
        ),
    ],
)
def test_a_caption_is_cut_only_where_its_beginning_keeps_its_meaning(caption, expected):
    assert "|".join(cut.removesuffix(".") for cut in cuts(caption)) == expected


def test_a_very_long_text_has_no_more_cuts_than_a_long_one():
    assert list(cuts("A mass, " * 5000)) == list(cuts("A mass, " * 500))


def offered(captions, votes, corpus=(), margin=0.15):
    references = Pool([votes]).pseudo_references([1])
    return set(Candidates(corpus, clauses=True, margin=margin).of(captions, references))


def test_what_reads_badly_is_dropped_unless_nothing_else_is_left():
    captions = ["CT showing the presence of a cyst in the patient.", "Brain MRI showing the brain."]
    good = {"CT.", "CT showing the presence of a cyst.", "Brain MRI."}
    assert offered(captions, captions, margin=0) == good
    assert offered(["The left"], ["The left"]) == {"The left"}


def test_a_common_finding_needs_more_votes_than_a_rare_one_and_an_organ_fewer():
    corpus = ["CT of the liver showing a mass."] * 2 + ["CT showing a cyst."] + ["CT."] * 17
    captions = ["CT showing a mass.", "CT showing a cyst.", "CT of the liver."]
    votes = [*captions[:2] * 11, *captions[2:] * 3, *["CT."] * 25]
    assert offered(captions, votes, corpus) == {"CT.", *captions[1:]}
    assert captions[0] in offered(captions, [*votes, *captions[:1] * 3], corpus)


@pytest.mark.parametrize(
    ("caption", "is_attested"),
    [
        ("CT of the abdomen", True),
        ("CT of the abdomen showing the liver (arrow).", True),
        ("Computed tomography (CT) of the brain.", True),
        ("CT of the patient showing the liver.", True),
        ("CT of the brain showing the liver.", False),  # No caption has both.
        ("A X-ray of the abdomen.", False),
        ("CT of the abdomen showing the study.", False),
        ("CT of the liver showing the liver.", False),
        ("CT of the patient in the liver.", False),
    ],
)
def test_only_wording_and_anatomy_of_the_training_captions_are_attested(caption, is_attested):
    corpus = [
        "CT of the abdomen showing the liver (arrow).",
        "Computed tomography (CT) of the brain showing the study.",
        "CT of the patient showing the liver.",
        "CT of the patient in the liver.",
        "X-ray of the liver showing the abdomen.",
    ]
    assert (caption in Attested(corpus, cuts)) is is_attested


def test_an_unattested_caption_gives_way_to_its_beginning():
    corpus = ["CT of the brain showing the skull.", "CT of the abdomen showing the liver."] * 20
    captions = ["CT of the brain showing the liver."]
    references = Pool([captions]).pseudo_references([1])
    for attested, expected in {False: captions[0], True: "CT of the brain."}.items():
        offer = Candidates(corpus, clauses=True, margin=0.1, attested=attested).of
        assert max(offer(captions, references), key=len) == expected
