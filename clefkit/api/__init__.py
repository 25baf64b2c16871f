"""The contract between clefkit and its plugins. Import these names from here only.

A plugin subclasses one kind: `Tagger`, `Captioner`, `Ensembler` or `ScoreEnsembler`,
`PostProcessor`, `Metric` or `Edition`. `Plugin` explains options, and `Context` the services that a
method gets. Groups of options, such as `TrainingOptions`, are inherited beside the kind.
"""

from clefkit.api.backbones import BackboneOptions, PoolingKind, backbone_names
from clefkit.api.choosing import clear_winner
from clefkit.api.citations import Citation, cite, model_citations
from clefkit.api.context import Context
from clefkit.api.decisions import DecisionRule
from clefkit.api.decoding import DecodingOptions, GuidanceOptions, concept_names
from clefkit.api.edition import Edition, Layout, Scoring, SubmissionFormat
from clefkit.api.explaining import ConceptGradients, NeighbourSearch, PhraseGradients
from clefkit.api.f1 import f1_from_counts, f1_from_sets
from clefkit.api.findings import finding_votes
from clefkit.api.grammar import Grammar
from clefkit.api.hooks import hookimpl
from clefkit.api.metric import Evaluation, LeaderboardColumn, Metric
from clefkit.api.mixes import Mix, caption_metric, clean_caption, fetch_metrics, parse_mix
from clefkit.api.models import IN_THE_FOLDER, PretrainedModel, Weights, require_peft
from clefkit.api.objective import ObjectiveOptions
from clefkit.api.phrases import caption_terms, clinical_phrases, negated_spans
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
from clefkit.api.replies import Reading, read_reply
from clefkit.api.replies.marks import closing_marks
from clefkit.api.reporter import Reporter
from clefkit.api.rewards import RewardOptions
from clefkit.api.runs import FinishedRun, FittedModel, fitted_options, init_member, require_init
from clefkit.api.systems import (
    Captioner,
    DraftOptions,
    Ensembler,
    PostProcessor,
    ScoreEnsembler,
    Tagger,
)
from clefkit.api.tagging import TaggerOptions
from clefkit.api.temporary import TemporaryFolder
from clefkit.api.training import PrecisionOptions, TrainingOptions
from clefkit.errors import ClefkitError, UnavailableError, UsageError, access_advice, brief_cause

__all__ = [
    "IN_THE_FOLDER",
    "Affects",
    "BackboneOptions",
    "Captioner",
    "Citation",
    "ClefkitError",
    "ConceptGradients",
    "ConceptScores",
    "Concepts",
    "Context",
    "DecisionRule",
    "DecodingOptions",
    "DraftOptions",
    "Edition",
    "Ensembler",
    "Evaluation",
    "Example",
    "FinishedRun",
    "FittedModel",
    "Grammar",
    "GuidanceOptions",
    "ImageFile",
    "Label",
    "Layout",
    "LeaderboardColumn",
    "Metric",
    "Mix",
    "NeighbourSearch",
    "ObjectiveOptions",
    "PhraseGradients",
    "Plugin",
    "PoolingKind",
    "PostProcessor",
    "PrecisionOptions",
    "Predictions",
    "PretrainedModel",
    "Reading",
    "RemoteCaptioner",
    "Reporter",
    "RewardOptions",
    "ScoreEnsembler",
    "Scoring",
    "SubmissionFormat",
    "Tagger",
    "TaggerOptions",
    "Task",
    "TemporaryFolder",
    "TrainingData",
    "TrainingOptions",
    "UnavailableError",
    "UsageError",
    "Weights",
    "access_advice",
    "backbone_names",
    "brief_cause",
    "caption_metric",
    "caption_terms",
    "cite",
    "clean_caption",
    "clear_winner",
    "clinical_phrases",
    "closing_marks",
    "concept_names",
    "f1_from_counts",
    "f1_from_sets",
    "fetch_metrics",
    "finding_votes",
    "fitted_options",
    "hookimpl",
    "init_member",
    "model_citations",
    "negated_spans",
    "parse_mix",
    "read_reply",
    "require_init",
    "require_peft",
]
