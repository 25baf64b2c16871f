"""The contract between clefkit and its plugins. Import these names from here only."""

from clefkit.api.backbones import backbone_names
from clefkit.api.carrying import fitted_options
from clefkit.api.context import Context
from clefkit.api.decisions import DecisionRule, f1_from_counts, f1_from_sets
from clefkit.api.edition import Edition, Layout, Scoring, SubmissionFormat
from clefkit.api.explaining import ConceptGradients, NeighbourSearch, PhraseGradients
from clefkit.api.generation import DecodingOptions
from clefkit.api.grammar import Grammar
from clefkit.api.hooks import hookimpl
from clefkit.api.metric import Evaluation, Metric
from clefkit.api.plugin import Affects, Plugin
from clefkit.api.records import (
    Concepts,
    ConceptScores,
    Example,
    ImageFile,
    Label,
    Predictions,
    Task,
    TrainingData,
)
from clefkit.api.remote import RemoteCaptioner
from clefkit.api.reporter import Reporter
from clefkit.api.runs import FinishedRun, FittedModel
from clefkit.api.systems import (
    Captioner,
    DraftOptions,
    Ensembler,
    PostProcessor,
    ScoreEnsembler,
    Tagger,
)
from clefkit.api.tagging import TaggerOptions
from clefkit.api.training import (
    BackboneOptions,
    EmbeddingOptions,
    FineTuningOptions,
    LoadedModel,
    OptimizerOptions,
    PrecisionOptions,
    PretrainedModel,
    TrainingOptions,
    Weights,
)
from clefkit.errors import ClefkitError, UnavailableError, UsageError, brief_cause

__all__ = [
    "Affects",
    "BackboneOptions",
    "Captioner",
    "ClefkitError",
    "ConceptGradients",
    "ConceptScores",
    "Concepts",
    "Context",
    "DecisionRule",
    "DecodingOptions",
    "DraftOptions",
    "Edition",
    "EmbeddingOptions",
    "Ensembler",
    "Evaluation",
    "Example",
    "FineTuningOptions",
    "FinishedRun",
    "FittedModel",
    "Grammar",
    "ImageFile",
    "Label",
    "Layout",
    "LoadedModel",
    "Metric",
    "NeighbourSearch",
    "OptimizerOptions",
    "PhraseGradients",
    "Plugin",
    "PostProcessor",
    "PrecisionOptions",
    "Predictions",
    "PretrainedModel",
    "RemoteCaptioner",
    "Reporter",
    "ScoreEnsembler",
    "Scoring",
    "SubmissionFormat",
    "Tagger",
    "TaggerOptions",
    "Task",
    "TrainingData",
    "TrainingOptions",
    "UnavailableError",
    "UsageError",
    "Weights",
    "backbone_names",
    "brief_cause",
    "f1_from_counts",
    "f1_from_sets",
    "fitted_options",
    "hookimpl",
]
