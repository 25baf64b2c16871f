"""Torch tools for plugins. Import it inside methods, so that listing plugins stays quick."""

from clefkit.distributed.group import map_over_processes
from clefkit.nn.backbones.backbone import Backbone, FeatureMap
from clefkit.nn.backbones.concatenated import concatenated_widths
from clefkit.nn.backbones.encoders import fetch_encoder, keep_encoder, kept_encoder, link_folder
from clefkit.nn.batching import map_in_batches
from clefkit.nn.device import best_device
from clefkit.nn.features import Pooling, frozen_features
from clefkit.nn.generation.beam_search import Guide, beam_search
from clefkit.nn.generation.hypotheses import Hypothesis, NonFiniteLogitsError
from clefkit.nn.generation.sampling import sample, sample_seeds
from clefkit.nn.generation.step import Step, VocabularyInfo, uncached_step
from clefkit.nn.generation.word_vocabulary import WordVocabulary
from clefkit.nn.gradients import gradient_maps
from clefkit.nn.image_cache import pixel_loader
from clefkit.nn.images import augment, image_batches
from clefkit.nn.precision import autocast, choose_precision
from clefkit.nn.rows import ImageRows, image_rows
from clefkit.nn.tagging.init_model import InitModel
from clefkit.nn.tagging.losses import concept_loss
from clefkit.nn.tagging.stopping import tune_criterion
from clefkit.nn.tagging.tta import tta_views
from clefkit.nn.training.batches import Batches
from clefkit.nn.training.loop import train
from clefkit.nn.weights import (
    fetching_description,
    from_pretrained,
    pretrained_or_none,
    quiet_transformers,
    refuse_missing,
)

__all__ = [
    "Backbone",
    "Batches",
    "FeatureMap",
    "Guide",
    "Hypothesis",
    "ImageRows",
    "InitModel",
    "NonFiniteLogitsError",
    "Pooling",
    "Step",
    "VocabularyInfo",
    "WordVocabulary",
    "augment",
    "autocast",
    "beam_search",
    "best_device",
    "choose_precision",
    "concatenated_widths",
    "concept_loss",
    "fetch_encoder",
    "fetching_description",
    "from_pretrained",
    "frozen_features",
    "gradient_maps",
    "image_batches",
    "image_rows",
    "keep_encoder",
    "kept_encoder",
    "link_folder",
    "map_in_batches",
    "map_over_processes",
    "pixel_loader",
    "pretrained_or_none",
    "quiet_transformers",
    "refuse_missing",
    "sample",
    "sample_seeds",
    "train",
    "tta_views",
    "tune_criterion",
    "uncached_step",
]
