"""`clefkit run show`: what a paper must say about a run, beyond its manifest."""

import re
import tomllib
from dataclasses import dataclass
from typing import Any

from clefkit.errors import ClefkitError
from clefkit.spec import format_value
from clefkit.store.keys import file_digest
from clefkit.store.manifest import StageRecord
from clefkit.store.runs import RECIPE, PathLike, Run, open_run
from clefkit.store.submissions import Submission, read_submissions

_NAMES_A_MODEL = re.compile(r"(\w+_)?(backbone|checkpoint|decoder|encoder|model|weights)")
_WEIGHTS_OF = {"model": "weights", "decoder": "decoder_weights", "text_model": "text_weights"}


@dataclass(frozen=True, kw_only=True)
class Provenance:
    run: Run
    recipe: dict[str, Any]
    """The content of `recipe.toml`."""
    outside_models: dict[str, dict[str, str]]
    """By stage, the options, its metrics' too, that name a model, run or file from elsewhere."""
    upload_sha256: str | None
    upload_edited: bool
    """Whether the upload differs from the one that the build wrote."""
    submissions: list[Submission]
    """Those of the upload as it is now."""
    earlier_submissions: list[Submission]
    """Those of uploads that have since been replaced."""


def describe_run(run: PathLike, *, runs: PathLike | None = None) -> Provenance:
    """Return how a run was made, and what the platform said about its upload."""
    found = open_run(run, runs=runs)
    upload = file_digest(found.upload) if found.upload else None
    built = found.manifest.files.get(found.upload.name) if found.upload else None
    submissions = read_submissions(found)
    return Provenance(
        run=found,
        recipe=_recipe(found),
        outside_models={
            stage.label: models for stage in found.manifest.stages if (models := _models(stage))
        },
        upload_sha256=upload,
        upload_edited=upload != built,
        submissions=[one for one in submissions if one.upload_sha256 == upload],
        earlier_submissions=[one for one in submissions if one.upload_sha256 != upload],
    )


def _recipe(run: Run) -> dict[str, Any]:
    path = run.folder / RECIPE
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ClefkitError(
            f"{path} cannot be read ({error}). Build the run again with --force."
        ) from error


def _models(stage: StageRecord) -> dict[str, str]:
    options = stage.options
    named = options if stage.kind == "file" else {key: options[key] for key in _in_use(stage)}
    # `optional` is only a wish: the facts say what the stage started from.
    outcomes = {key: stage.facts[key] for key in named if stage.facts.get(key, "local") != "local"}
    models = named | outcomes | {key: options[key] for key in stage.upstream}
    for metric, settings in stage.metrics:
        for key in filter(_NAMES_A_MODEL.fullmatch, settings):
            models.setdefault(f"{metric}.{key}", []).append(settings[key])
    return {key: format_value(value) for key, value in models.items() if value is not None}


def _in_use(stage: StageRecord) -> list[str]:
    """Return the options that name a model, less those that keep a default which is not used."""
    options = stage.options
    if "init" in stage.upstream:
        return []
    # A folder of weights brings its own settings, for all but a backbone.
    idle = [
        key
        for key, weights in _WEIGHTS_OF.items()
        if options.get(weights) not in (None, "auto", "required", "optional", "none")
    ]
    if "encoder" in stage.upstream or options.get("neighbours") == 0:
        idle += ["backbone", "backbone_weights" if "backbone_weights" in options else "weights"]
    return [key for key in options if _NAMES_A_MODEL.fullmatch(key) and key not in idle]
