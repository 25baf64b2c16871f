"""The bundled metrics."""

from clefkit.api import Plugin, hookimpl
from clefkit_plugins.metrics.alignscore import AlignScore
from clefkit_plugins.metrics.bertscore import BertScore
from clefkit_plugins.metrics.bleurt import Bleurt
from clefkit_plugins.metrics.concept_f1 import ConceptF1
from clefkit_plugins.metrics.entailment import Entailment
from clefkit_plugins.metrics.f1 import F1, ManualF1, Precision, Recall
from clefkit_plugins.metrics.image_text import ClipScore, RefClipScore, Similarity
from clefkit_plugins.metrics.medbertscore import MedBertScore
from clefkit_plugins.metrics.medcat import MedCat
from clefkit_plugins.metrics.overlap import Bleu, Bleu1, Cider, Meteor, Rouge1
from clefkit_plugins.metrics.support import Support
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
        Entailment,
        F1,
        ManualF1,
        Precision,
        Recall,
        MedBertScore,
        MedCat,
        Meteor,
        Rouge1,
        Similarity,
        Support,
        WellFormed,
    ]
