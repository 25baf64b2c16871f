"""What `run show` and `run list` say of runs: how each was made, and in what they differ."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from statistics import mode
from typing import Any, TypeAlias

from pydantic_core import to_jsonable_python

from clefkit.errors import ClefkitError
from clefkit.loader import registry
from clefkit.loader.spec import format_value
from clefkit.store.keys import file_digest
from clefkit.store.manifest import StageRecord
from clefkit.store.runs import PathLike, Run, data_folder_of, open_run, read_recipe
from clefkit.store.submissions import Submission, read_submissions

_Option: TypeAlias = tuple[str, str]
"""A plugin, and the name of an option."""

_FLAGS = {"ensembler": "ensemble", "post-processor": "post"}
_EXTERNAL = ("run", "file")


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """How a run was made, as `describe_run` finds it."""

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


def differing_options(runs: Sequence[Run], *, defaults: bool = True) -> list[dict[str, str]]:
    """Return for each run its plugins, data and options, where these runs do not all agree.

    What the user changed comes first. Last, and only with `defaults`, are the options that differ
    just because the plugins' defaults do. Values are as a user would type them. Where a run's
    members differ, theirs are joined by `|`.
    """
    changed = [_changed_options(run) for run in runs]
    in_plugin, in_kind = (_varying_options(runs, scope) for scope in (_plugin, attrgetter("kind")))
    of_one_run = _options_of_one_run(runs) if len(runs) > 1 else set()
    # Without a plugin's defaults, any of its values may be the user's.
    unknown = _every_option(s for run in runs for s in _stages(run) if defaults_of(s) is None)
    by_user = unknown.union(*changed)

    found = []
    for run, own, (unusual, usual) in zip(runs, changed, _differing_outlines(runs), strict=True):
        ranked = [
            own & in_plugin,
            own & (in_kind | of_one_run),
            by_user & in_plugin,
            in_plugin | in_kind if defaults else unknown & in_kind,
        ]
        first, second, third, last = (_options(run, options) for options in ranked)
        found.append(unusual | first | second | third | (usual if defaults else {}) | last)
    return found


def data_name(run: Run) -> str:
    data = run.manifest.data
    name = "synthetic sample" if data.sample else data_folder_of(run).name
    if data.track:
        name += f" ({data.track})"
    return " + ".join([name, *(Path(extra.path).name for extra in data.extra)])


def _differing_outlines(runs: Sequence[Run]) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """Yield what differs in each run's outline, with the split settings of most runs apart."""
    outlines = [_outline(run) for run in runs]
    keys = {key for outline in outlines for key in outline}
    values = {key: [outline.get(key) for outline in outlines] for key in keys}
    varying = {key for key in keys if len(set(values[key])) > 1}
    modes = {(key, mode(values[key])) for key in varying if key.startswith("split.")}
    common = {(key, value) for key, value in modes if 2 * values[key].count(value) > len(runs)}
    for outline in outlines:
        own = [(key, value) for key, value in outline.items() if key in varying]
        yield (
            dict(pair for pair in own if pair not in common),
            dict(pair for pair in own if pair in common),
        )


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


def _every_option(stages: Iterable[StageRecord]) -> set[_Option]:
    return {(_plugin(stage), key) for stage in stages for key in stage.options}


def _options_of_one_run(runs: Sequence[Run]) -> set[_Option]:
    """Return the options that no other run's plugin of the same kind has."""
    held = ({(stage.kind, key) for stage in _stages(run) for key in stage.options} for run in runs)
    counts = Counter(option for options in held for option in options)
    stages = (stage for run in runs for stage in _stages(run))
    return {(_plugin(s), key) for s in stages for key in s.options if counts[s.kind, key] == 1}


def defaults_of(stage: StageRecord) -> dict[str, Any] | None:
    """Return the defaults of a stage's plugin, or None unless it is installed.

    The run's own copy of a plugin is never loaded: the user may not trust it.
    """
    for plugin in registry.installed(stage.kind) if stage.kind in registry.GROUP_OF_KIND else ():
        if (plugin.cls.name, plugin.package) == (stage.plugin, stage.package):
            defaults = {}
            for key, field in plugin.cls.model_fields.items():
                with suppress(Exception):  # A default may be computed from the other options.
                    if not field.is_required():
                        value = field.get_default(
                            call_default_factory=True, validated_data=stage.options
                        )
                        defaults[key] = to_jsonable_python(value, fallback=str)
            return defaults
    return None


def _changed_options(run: Run) -> set[_Option]:
    """Return the options that are not at their plugin's defaults."""
    changed, seen = set(), set()
    for stage in _stages(run):
        if (defaults := defaults_of(stage)) is None:
            continue
        for key, value in stage.options.items():
            if key == "seed" and _plugin(stage) in seen:
                continue  # The build numbers the seeds of further members by itself.
            if key not in defaults or value != defaults[key]:
                changed.add((_plugin(stage), key))
        seen.add(_plugin(stage))
    return changed


def _varying_options(runs: Sequence[Run], scope: Callable[[StageRecord], str]) -> set[_Option]:
    """Return the options whose values differ among the runs that have them in the same scope."""
    # A plugin may have gained an option between two of the runs.
    known: dict[str, set[str]] = {}
    for stage in (stage for run in runs for stage in _stages(run)):
        known.setdefault(_plugin(stage), set()).update(stage.options)
    seen: dict[tuple[str, str], set[frozenset[str]]] = {}
    for run in runs:
        values: dict[tuple[str, str], set[str]] = {}
        for stage in _stages(run):
            for key in known[_plugin(stage)].difference(stage.idle_options):
                value = format_value(stage.options.get(key, "the default"))
                values.setdefault((scope(stage), key), set()).add(value)
        for option, own in values.items():
            seen.setdefault(option, set()).add(frozenset(own))
    return {
        (_plugin(stage), key)
        for run in runs
        for stage in _stages(run)
        for key in stage.options
        if len(seen.get((scope(stage), key), ())) > 1
    }


def _options(run: Run, wanted: set[_Option]) -> dict[str, str]:
    """Key an option as `--set` would: by its plugin too, if the run's plugins disagree on it."""
    stages, found = _stages(run), {}
    for stage in stages:
        for key in (key for key in stage.options if (_plugin(stage), key) in wanted):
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
