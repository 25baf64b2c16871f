"""What `run show` and `run list` say of runs: how each was made, and in what they differ."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeAlias

from clefkit.errors import ClefkitError
from clefkit.spec import format_value
from clefkit.store.keys import file_digest
from clefkit.store.runs import PathLike, Run, open_run
from clefkit.store.submissions import Submission, read_submissions

_Option: TypeAlias = tuple[str, str]
"""A plugin or a kind of plugin, and the name of an option."""

_FLAGS = {"ensembler": "ensemble", "post-processor": "post"}
_EXTERNAL = ("run", "file")


@dataclass(frozen=True, kw_only=True)
class Provenance:
    run: Run
    recipe: dict[str, Any]
    """The content of `recipe.toml`."""
    outside_models: dict[str, dict[str, str]]
    """By stage, the models, runs and files that its plugin and its metrics say they use."""
    upload_sha256: str | None
    upload_edited: bool
    """Whether the upload differs from the one that the build wrote."""
    submissions: list[Submission]
    """The submissions of the current upload."""
    earlier_submissions: list[Submission]
    """The submissions of uploads that have since been replaced."""


def describe_run(run: PathLike, *, runs: PathLike | None = None) -> Provenance:
    """Return how a run was made, and what the platform said about its upload."""
    found = open_run(run, runs=runs)
    upload = file_digest(found.upload) if found.upload else None
    built = found.manifest.files.get(found.upload.name) if found.upload else None
    submissions = read_submissions(found)
    return Provenance(
        run=found,
        recipe=found.read_recipe(),
        outside_models=dict(_outside_models(found)),
        upload_sha256=upload,
        upload_edited=upload != built,
        submissions=[sent for sent in submissions if sent.upload_sha256 == upload],
        earlier_submissions=[sent for sent in submissions if sent.upload_sha256 != upload],
    )


def _outside_models(run: Run) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each stage's models, and those of the members that this run has fitted again."""
    for stage in run.manifest.stages:
        for fit in stage.for_prediction():
            if fit.models:
                yield stage.label if fit is stage else f"{stage.label}/{fit.label}", fit.models
