"""The training images whose labels are most doubtful, by a model that never saw them."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clefkit.analysis.reporting.label_noise import Floats, doubts
from clefkit.analysis.reporting.modalities import MODALITIES, MODALITY_OF, modalities_in
from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.run_models import RunModels
from clefkit.analysis.reporting.sections import Card, Section
from clefkit.analysis.thumbnails import LARGE, start_thumbnails
from clefkit.api import BackboneOptions, Example, ImageFile
from clefkit.api.grammar import FUNCTION_WORDS
from clefkit.api.records import Label, multi_hot
from clefkit.data.duplicates import sketches
from clefkit.data.splits import case_keys
from clefkit.errors import ClefkitError, UnavailableError
from clefkit.loader.running import explaining_full_gpu, running_plugins
from clefkit.output import for_csv
from clefkit.pipeline.stages.fit_data import unlabelled
from clefkit.pipeline.stages.stage import Stage
from clefkit.pipeline.stored_run import runs_within
from clefkit.pipeline.trial import NotCachedError
from clefkit.scoring.style import words
from clefkit.store.runs import Run

SUSPECTS_HEADER = ("ID", "doubt", "doubted", "suggested", "label")

_FOLDS = 5
_FEWEST_IMAGES, _MOST_LABELS = 10, 300
_NAMED = 1.0
"""The least doubt for which a label is named."""
_SHOWN = 12
_IMAGES_AT_ONCE = 8192


@dataclass(frozen=True, kw_only=True)
class Suspect:
    example: Example
    doubt: float
    doubted: list[str]
    """The concepts or words of its label that the image speaks against."""
    suggested: list[str]
    """The concepts that the image speaks for, and that its label lacks."""

    @property
    def label(self) -> Label:
        return self.example.caption or self.example.concepts


@dataclass(frozen=True)
class Suspects:
    ranked: list[Suspect]
    """Every training image, the most doubtful first."""
    features: str
    """What the model saw of the images."""


def find_suspects(data: ReportData, *, may_compute: bool) -> Suspects:
    """Rank the training images. Without `may_compute`, their features must be in a run's cache."""
    runs = [entry.run for entry in data.entries if entry.run]
    with running_plugins(), explaining_full_gpu():
        run, features, source = _features(data, runs, may_compute)
    loaded = data.models.data(run)
    examples = loaded.dataset.train.examples()
    tokens = [_concepts_or_words(example) for example in examples]
    counts = Counter(token for own in tokens for token in own).most_common()
    usable = [token for token, n in counts if _FEWEST_IMAGES <= n <= len(tokens) - _FEWEST_IMAGES]
    if not (columns := tuple(usable[:_MOST_LABELS])):
        raise UnavailableError("Too few training images share a label to learn it from.")
    # A case's key is a hash, so this deals the cases out at random.
    _, cases = np.unique(case_keys(examples, loaded.fit_data.cases), return_inverse=True)
    folds = [np.flatnonzero(cases % _FOLDS == number).tolist() for number in range(_FOLDS)]
    given = multi_hot(tokens, columns)
    each = doubts(features, given, folds)
    del features
    is_modality = np.array([token in MODALITY_OF or token in MODALITIES for token in columns])
    of_modality = is_modality & given[:, is_modality].any(axis=1, keepdims=True)
    if data.is_text:
        each *= given | of_modality  # A caption may say the same in other words.

    def worst(among: NDArray[np.bool_]) -> Floats:
        """Take the largest, as a sum would favour long labels."""
        largest: Floats = each.max(axis=1, where=among, initial=0)
        return largest

    # Every image shows its modality, so another in its place is the surest error. An omission is
    # the least sure: labels come from captions, which leave out much of what an image shows.
    total = worst(of_modality & given) + worst(of_modality & ~given)
    total += worst(given) / 2 + worst(~given) / 4

    is_named = each >= _NAMED

    def suspect(row: int) -> Suspect:
        named = sorted(np.flatnonzero(is_named[row]), key=lambda at: -each[row, at])
        return Suspect(
            example=examples[row],
            doubt=float(total[row]),
            doubted=[columns[at] for at in named if given[row, at]],
            suggested=[columns[at] for at in named if not given[row, at]],
        )

    return Suspects([suspect(row) for row in np.argsort(-total, kind="stable")], source)


def _concepts_or_words(example: Example) -> tuple[str, ...]:
    if not example.caption:
        return tuple(sorted(example.concepts))
    said = set(filter(str.isalpha, words(example.caption))) - FUNCTION_WORDS
    # One string for each word, as there are millions.
    return tuple(sorted(map(sys.intern, said | modalities_in(example.caption))))


def _features(
    data: ReportData, runs: Sequence[Run], may_compute: bool
) -> tuple[Run | None, Floats, str]:
    """Return a run, the features of its training images, and what these are."""
    for run, stage in _backbone_stages(data.models, runs, may_compute=False):
        with suppress(NotCachedError, ClefkitError):
            return run, *_pretrained_features(data, run, stage)
    if not may_compute:
        raise UnavailableError(
            "It needs a frozen backbone's features of the training images, and no run has them "
            "cached. Pass --suspects FILE.csv to compute them."
        )
    for run, stage in _backbone_stages(data.models, runs, may_compute=True):
        return run, *_pretrained_features(data, run, stage)
    data.reporter.warn(
        "No run here has a backbone, so the suspects come from thumbnails, which finds far fewer. "
        "Add a run with a pretrained backbone to the report."
    )
    first = runs[0] if runs else None
    return first, sketches(_images(data, first), {}, data.models.cache(first)), "thumbnails"


def _backbone_stages(
    models: RunModels, runs: Sequence[Run], *, may_compute: bool
) -> Iterator[tuple[Run, Stage[Any]]]:
    for run in runs:
        with nullcontext() if may_compute else suppress(ClefkitError):
            chain = models.stored(run, may_compute=may_compute).chain
            for within in (chain, *(used.chain for used in runs_within(chain))):
                yield from (
                    (run, stage)
                    for stage in within.stages
                    if isinstance(stage.plugin, BackboneOptions)
                )


def _pretrained_features(data: ReportData, run: Run, stage: Stage[Any]) -> tuple[Floats, str]:
    """Use the backbone that a stage started from: a fine-tuned one has learned the wrong labels."""
    from clefkit.nn import Pooling, fetch_encoder, frozen_features  # This loads torch.

    options, images = stage.plugin, _images(data, run)
    if options.encoder:
        options = options.model_copy(update={**options.carried_options(), "encoder": None})
    stage.cache.splits += data.models.data(run).splits  # The build cached features by split.
    with stage.context() as context:
        encoder = fetch_encoder(options, context)
        encode = partial(frozen_features, encoder, Pooling("auto"), context=context)
        features = np.empty((len(images), encode(images[:1]).shape[1]), np.float32)
        # In parts, as the cache holds several poolings of each image, and all get mapped.
        for at in range(0, len(images), _IMAGES_AT_ONCE):
            features[at : at + _IMAGES_AT_ONCE] = encode(images[at : at + _IMAGES_AT_ONCE])
    source = "the given embeddings" if options.embeddings else f"frozen {options.backbone}"
    if not options.embeddings and (options.weights == "none" or stage.fitted.fallbacks):
        source += " with random weights"
    return features, source


def _images(data: ReportData, run: Run | None) -> list[ImageFile]:
    return unlabelled(data.models.data(run).dataset.train.readable)


def suspects_section(data: ReportData, suspects: Suspects) -> Section:
    shown = [
        suspect for suspect in suspects.ranked[:_SHOWN] if suspect.doubted or suspect.suggested
    ]
    files = {suspect.example.id: suspect.example.path for suspect in shown}
    pictures = dict(start_thumbnails(files, dict.fromkeys(files, LARGE)))
    name_of = str if data.is_text else data.name_of
    cards = [
        Card(
            id=suspect.example.id,
            value=suspect.doubt,
            picture=pictures.get(suspect.example.id),
            attribution=data.attributions.get(suspect.example.id, ""),
            lines={
                "Label": suspect.example.caption or "; ".join(map(name_of, suspect.label)),
                "Doubted": "; ".join(map(name_of, suspect.doubted)),
                "Suggested": "; ".join(map(name_of, suspect.suggested)),
            },
        )
        for suspect in shown
    ]
    text = (
        f"The most doubtful of {len(suspects.ranked):,} training labels. Each image is judged by a "
        f"linear model on {suspects.features}, fitted without the image and its case. Look before "
        "you change a label: the model errs too. `--suspects FILE.csv` ranks them all."
    )
    return Section(text=text, cards=cards)


def suspect_rows(suspects: Suspects) -> Iterator[list[object]]:
    for suspect in suspects.ranked:
        label = suspect.label
        lists = (suspect.doubted, suspect.suggested, [label] if isinstance(label, str) else label)
        texts = (for_csv(";".join(items)) for items in lists)
        yield [for_csv(suspect.example.id), round(suspect.doubt, 4), *texts]
