"""Each year's file names, submission format and metrics."""

from dataclasses import replace

from clefkit.api import Citation, Edition, Layout, Scoring, SubmissionFormat
from clefkit_plugins.bibliography import works

_UNZIPPED = SubmissionFormat(header="allowed", zip_member=None, ordered=False, strict=False)
_ALSO_REPORTED = ("bleurt", "bleu1", "meteor", "cider", "clipscore")
_SMALL_BERTSCORE = "bertscore:model=distilbert/distilbert-base-uncased"

# The usual file names of each year, from participants' repositories. Files that match them win over
# any others. Any other layout, such as that of 2026, is found by searching the data folder.
_CONCEPT_NAMES = ("cui_mapping.csv", "*/cui_mapping.csv", "*_cui_mapping.csv")

_LAYOUT_2021 = Layout(
    split_names={"train": "Training", "valid": "Validation", "test": "TestSet"},
    images=("*{split}*/{split}-Images", "{split}-Images", "*{split}*_Images", "*{split}*/*_Images"),
    concepts=("{split}_Set_Concepts.csv", "*/{split}_Set_Concepts.csv"),
    captions=("{split}_Set_Caption*.csv", "*/{split}_Set_Caption*.csv"),
    concept_names=_CONCEPT_NAMES,
)

_LAYOUT_2022_AND_2023 = Layout(
    images=("{split}", "{split}/*", "*/{split}"),
    concepts=("*_concept_detection_{split}.csv", "*_concept_detection_{split}_labels.csv"),
    captions=("*_caption_prediction_{split}.csv", "*_caption_prediction_{split}_labels.csv"),
    concept_names=_CONCEPT_NAMES,
)

# ROCOv2 and 2024 keep their tables at the top; from 2025 they may lie in each split's folder.
_LAYOUT_SINCE_2024 = Layout(
    images=("{split}/images", "{split}", "{split}_images/{split}", "{split}_images"),
    concepts=("{split}_concepts.csv", "{split}/concepts.csv"),
    manual_concepts=("{split}_concepts_manual.csv", "{split}/concepts_manual.csv"),
    captions=("{split}_captions.csv", "{split}/captions.csv"),
    ids=("{split}/ids.csv", "{split}_ids.csv"),
    concept_names=_CONCEPT_NAMES,
)


def _in_roco(name: str) -> tuple[str, ...]:
    return (f"data/{{split}}/radiology/{name}", f"{{split}}/radiology/{name}")


_LAYOUT_ROCO = Layout(
    split_names={"valid": "validation"},
    images=_in_roco("images"),
    concepts=_in_roco("cuis.txt"),
    captions=_in_roco("captions.txt"),
    file_names=_in_roco("licences.txt"),
    concept_names=_CONCEPT_NAMES,
)


def _concepts(*metrics: str, unconfirmed: tuple[str, ...] = ()) -> Scoring:
    return Scoring(metrics=metrics, unconfirmed=unconfirmed, baseline="frequent")


def _captions(*metrics: str, unconfirmed: tuple[str, ...] = ()) -> Scoring:
    return Scoring(
        metrics=metrics, unconfirmed=unconfirmed, also_shown=("concept_f1",), baseline="constant"
    )


def _bertscore_first(*unconfirmed: str) -> Scoring:
    return replace(
        _captions("bertscore:idf=false", "rouge1", *unconfirmed, unconfirmed=unconfirmed),
        stand_ins={"bertscore": f"{_SMALL_BERTSCORE},idf=false"},
    )


def _relevance_and_factuality(similarity: str) -> Scoring:
    return replace(
        _captions("bertscore", "rouge1", "bleurt", similarity, "alignscore", "medcat"),
        aggregates={
            "relevance": ("bertscore", "rouge1", "bleurt", "similarity"),
            "factuality": ("alignscore", "medcat"),
            "overall": ("relevance", "factuality"),
        },
        stand_ins={
            "bertscore": _SMALL_BERTSCORE,
            "bleurt": None,
            "similarity": "clipscore:model=google/siglip2-base-patch16-224,prefix=",
            "alignscore": "entailment:informative=true",
            "medcat": "concept_f1:optional=true",
        },
    )


_CITED = {
    "2021": ("pelka2021overview",),
    "2022": ("ruckert2022overview", "pelka2018roco"),
    "2023": ("ruckert2023overview", "ruckert2024rocov2"),
    "2024": ("ruckert2024overview", "ruckert2024rocov2"),
    "2025": ("damm2025overview", "ruckert2024rocov2"),
    "2026": ("ruckert2024rocov2",),
    "roco": ("pelka2018roco",),
}
"""Each edition's overview and data set, by name, so that a later year inherits none of them."""


class _Year(Edition):
    def citations(self) -> list[Citation]:
        return super().citations() + works(*_CITED.get(self.name, ()))


class Edition2021(_Year):
    """2021: `ID|value` with no header. Captions are ranked by BLEU.

    Fields are not quoted, so a `|` in a caption is written as `/`. No source confirms this format
    for captions. `f1` leaves out the images that have no gold concept.

    The usual files are `Training_Set_Concepts.csv`, `Training_Set_Caption*.csv` and
    `Training-Images/`, the same with `Validation`, and `*TestSet*_Images/`. The IDs name no year,
    so pass `--edition 2021`.
    """

    name = "2021"
    layout = _LAYOUT_2021
    submission = replace(_UNZIPPED, delimiters="|", quoting=False, header="forbidden")
    concepts = _concepts("f1:skip_empty_gold=true")
    captions = _captions("bleu")


class Edition2022(_Year):
    """2022: the format of 2021, with ROUGE-1 as a second caption metric.

    `bleu` and `rouge1` drop stop words and do not stem. No source confirms their settings, or those
    of `f1_manual`.

    The usual files are `*_concept_detection_{split}.csv` and `*_caption_prediction_{split}.csv`,
    perhaps with `_labels`. The images are in `{split}/`, or one folder deeper.
    """

    name = "2022"
    layout = _LAYOUT_2022_AND_2023
    submission = Edition2021.submission
    concepts = _concepts("f1", "f1_manual:oct=false", unconfirmed=("f1_manual",))
    captions = _captions(
        "bleu:stem=false", "rouge1:cleaning=stopwords", unconfirmed=("bleu", "rouge1")
    )


class Edition2023(_Year):
    """2023: pipes or tabs, and a header is allowed. Captions are ranked by BERTScore.

    `bertscore` has no idf, and `rouge1` comes second. No source confirms the settings of
    `f1_manual`, `bleurt`, `bleu1`, `meteor`, `cider` or `clipscore`. The files are named as in
    2022.
    """

    name = "2023"
    layout = _LAYOUT_2022_AND_2023
    submission = replace(_UNZIPPED, delimiters="|\t", quoting=False)
    concepts = Edition2022.concepts
    captions = _bertscore_first(*_ALSO_REPORTED)


class Edition2024(_Year):
    """2024, on ROCOv2: a plain CSV file, not zipped.

    A header is allowed. The metrics are those of 2023, with `f1_manual` confirmed and
    `refclipscore` unconfirmed. The organisers also reported ClinicalBLEURT and MedBERTScore, which
    are left out.

    The usual files are `{split}_concepts.csv`, `{split}_concepts_manual.csv`,
    `{split}_captions.csv` and the images in `{split}/`. The layout of the organisers' evaluator is
    read too: `{split}/` with `concepts.csv`, `concepts_manual.csv`, `captions.csv`, `ids.csv` and
    `images/`. ROCOv2's own IDs name no year, so pass `--edition 2024` for these rules.
    """

    name = "2024"
    layout = _LAYOUT_SINCE_2024
    submission = _UNZIPPED
    concepts = _concepts("f1", "f1_manual:oct=false")
    captions = _bertscore_first(*_ALSO_REPORTED, "refclipscore")


class Edition2025(_Year):
    """2025: a zip of submission.csv. Captions are ranked by relevance and factuality.

    The table is UTF-8, with the header `ID,CUIs` or `ID,Caption`. `f1_manual` counts OCT. The files
    are named as in 2024.

    `overall` is the mean of `relevance` (`bertscore`, `rouge1`, `bleurt`, `similarity`) and
    `factuality` (`alignscore`, `medcat`). The organisers' public script of 2025 leaves BLEURT out.
    """

    name = "2025"
    layout = _LAYOUT_SINCE_2024
    submission = SubmissionFormat(ordered=False, strict=False)
    concepts = _concepts("f1", "f1_manual")
    captions = _relevance_and_factuality("similarity:zero_if_empty=false")


class Edition2026(Edition2025):
    """2026: as 2025, under a strict format check with rows in the official order.

    The check also rejects a byte order mark, and spaces around IDs or CUIs. An empty caption gets a
    `similarity` of 0.

    The usual files are `dev_concept/concepts.csv` and `dev_caption/captions.csv`, each beside
    `images/`, and `test/images/`. Each table holds train and valid, which only the IDs tell apart.
    """

    name = "2026"
    submission = SubmissionFormat()
    captions = _relevance_and_factuality("similarity")


class Edition2027(Edition2026):
    """2027: the format of 2026, with precision and recall. Its caption metrics are not settled.

    An upload covers the test images of both tracks.

    The organisers' README names BERTScore first and ROUGE second, then MedBERTScore, MedBLEURT and
    BLEU, but their Dockerfile installs the metrics of 2026. Both sets are offered, with a warning,
    and `overall` is that of 2026. BLEU is `bleu1`, as in 2023 and 2024. For MedBLEURT, see
    `bleurt`.
    """

    name = "2027"
    submission = SubmissionFormat(both_tracks=True)
    settled = False
    concepts = _concepts(
        "f1", "f1_manual", "precision", "recall", unconfirmed=("precision", "recall")
    )
    captions = replace(
        Edition2026.captions,
        metrics=(*Edition2026.captions.metrics, "medbertscore", "bleu1"),
        unconfirmed=(*Edition2026.captions.metrics, "medbertscore", "bleu1"),
        caveat="The caption metrics of 2027 are not settled. Its organisers name BERTScore, ROUGE, "
        "MedBERTScore, MedBLEURT and BLEU, but install 2026's, so both sets are offered, and "
        "`overall` is 2026's. For MedBLEURT, give your checkpoint as bleurt:model=FOLDER.",
    )


class Roco(Edition2026):
    """The ROCO data set of 2018, for pre-training, under the rules of 2026.

    The files are `cuis.txt`, `captions.txt`, `licences.txt` and `images/`, in
    `data/{train,validation,test}/radiology/`. The IDs name no edition, so pass `--edition roco`.
    """

    name = "roco"
    layout = _LAYOUT_ROCO
    settled = False
