"""What `run show` and `run list` say of runs: how each was made, and in what they differ."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeAlias

from clefkit.errors import ClefkitError
from clefkit.loader.spec import format_value
from clefkit.store.keys import file_digest
from clefkit.store.manifest import StageRecord
from clefkit.store.runs import PathLike, Run, data_folder_of, open_run, read_recipe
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
        recipe=read_recipe(found),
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


def differing_options(runs: Sequence[Run]) -> list[dict[str, str]]:
    """Return for each run its plugins, data and options, where these runs do not all agree.

    Values are as a user would type them. Where a run's members differ, theirs are joined by `|`.
    """
    outlines = [_outline(run) for run in runs]
    keys = {key for outline in outlines for key in outline}
    varying = {key for key in keys if len({outline.get(key) for outline in outlines}) > 1}
    found = [
        {key: value for key, value in outline.items() if key in varying} for outline in outlines
    ]
    # What differs only between plugins is often just their defaults, so it comes last.
    for scope in (_plugin, attrgetter("kind")):
        options = _varying_options(runs, scope)
        for own, run in zip(found, runs, strict=True):
            own.update(_options(run, scope, options))
    return found


def data_name(run: Run) -> str:
    data = run.manifest.data
    name = "synthetic sample" if data.sample else data_folder_of(run).name
    if data.track:
        name += f" ({data.track})"
    return " + ".join([name, *(Path(extra.path).name for extra in data.extra)])


def _outline(run: Run) -> dict[str, str]:
    """Return what the flags of a build state, other than the plugins' options."""
    member_flag = "tagger" if run.manifest.task == "concepts" else "captioner"
    plugins: dict[str, list[str]] = {}
    for stage in run.manifest.stages:
        name = re.sub(r" #\d+$", "", stage.label)
        plugins.setdefault(_FLAGS.get(stage.kind, member_flag), []).append(name)
    recipe = _recipe(run)
    split = recipe.get("split", {})
    outline = {flag: _joined(names) for flag, names in plugins.items()}
    if len(plugins[member_flag]) > len(set(plugins[member_flag])):
        outline["members"] = str(len(plugins[member_flag]))
    outline |= {"data": data_name(run), "edition": run.manifest.edition}
    return outline | {f"split.{key}": format_value(value) for key, value in split.items()}


def _recipe(run: Run) -> dict[str, Any]:
    with suppress(ClefkitError):  # `run show` explains a damaged recipe.
        return read_recipe(run)
    return {}


def _stages(run: Run) -> list[StageRecord]:
    return [stage for stage in run.manifest.stages if stage.kind not in _EXTERNAL]


def _varying_options(runs: Sequence[Run], scope: Callable[[StageRecord], str]) -> set[_Option]:
    """Return the options whose values differ among the runs that have them in the same scope."""
    # A plugin may have gained an option between two of the runs.
    known: dict[str, set[str]] = {}
    for stage in (stage for run in runs for stage in _stages(run)):
        known.setdefault(_plugin(stage), set()).update(stage.options)
    seen: dict[_Option, set[frozenset[str]]] = {}
    for run in runs:
        values: dict[_Option, set[str]] = {}
        for stage in _stages(run):
            for key in known[_plugin(stage)].difference(stage.idle_options):
                value = format_value(stage.options.get(key, "the default"))
                values.setdefault((scope(stage), key), set()).add(value)
        for option, own in values.items():
            seen.setdefault(option, set()).add(frozenset(own))
    return {option for option, variants in seen.items() if len(variants) > 1}


def _options(
    run: Run, scope: Callable[[StageRecord], str], varying: set[_Option]
) -> dict[str, str]:
    """Key an option as `--set` would: by its plugin too, if the run's plugins disagree on it."""
    stages, found = _stages(run), {}
    for stage in stages:
        for key in (key for key in stage.options if (scope(stage), key) in varying):
            having = [other for other in stages if key in other.options]
            own = [other for other in having if other.plugin == stage.plugin]
            agree = own == having or all(
                other.options[key] == stage.options[key] for other in having
            )
            values = (format_value(other.options[key]) for other in own)
            found[key if agree else f"{stage.plugin}.{key}"] = _joined(values)
    return found


def _plugin(stage: StageRecord) -> str:
    return f"{stage.kind} {stage.plugin}"


def _joined(values: Iterable[str]) -> str:
    return "|".join(dict.fromkeys(values))
