"""What a run should cite."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from clefkit.api import Citation, Edition, Metric, PretrainedModel
from clefkit.api.backbones import each_backbone
from clefkit.api.citations import model_citations
from clefkit.api.plugin import citations_of
from clefkit.api.systems import System, stated_models
from clefkit.errors import ClefkitError
from clefkit.loader import registry
from clefkit.loader.origins import Origin, origins_of
from clefkit.loader.spec import parse_spec
from clefkit.store.manifest import StageRecord
from clefkit.store.migrations import installed_plugin
from clefkit.store.runs import Run, open_run, upstream_folder
from clefkit.store.stated_models import without_timm

EDITION = "edition"


def with_citations(
    record: StageRecord, plugin: System, loaded: Mapping[str, str], used: Iterable[StageRecord]
) -> StageRecord:
    """Fill in the record's citations, after its models.

    `loaded` is what the fit gave to `context.record_model`, and `used` the stages of the runs that
    the plugin's options name.
    """
    inherited = [citation for stage in used for citation in _of_record(stage)]
    return record.model_copy(update={"citations": _asked(record, plugin, loaded, inherited)})


def citations_of_stage(run: Run, record: StageRecord) -> list[Citation]:
    """Return the stage's methods, models and metrics. A member that is a run gives its stages'."""
    found = _of_record(record)
    for option in record.upstream if record.kind == "run" else ():
        with suppress(ClefkitError):  # That run may have been deleted.
            other = open_run(upstream_folder(run, record, option), runs=run.root)
            if other.manifest.fingerprint == record.upstream[option]:
                for stage in other.manifest.stages:
                    found += citations_of_stage(other, stage)
    return _once(found)


def citations_of_scoring(run: Run, metric_names: Iterable[str]) -> dict[str, list[Citation]]:
    """Return each metric's citations by its name, and the edition's under `edition`.

    A metric has the edition's options, and an aggregate gives its parts' citations. Only installed
    plugins are asked, so an unknown name has an empty list.
    """
    edition = _installed_edition(run)
    rules = edition.scoring(run.manifest.task) if edition else None
    stated = (*rules.also_shown, *rules.metrics) if rules else ()
    specs = {parse_spec(spec).name: spec for spec in stated}

    def of_name(name: str) -> list[Citation]:
        if rules and name in rules.aggregates:
            return _once(found for part in rules.aggregates[name] for found in of_name(part))
        spec = specs.get(name, name)
        # With this origin, a name such as FILE.py:CLASS runs no code.
        return _of_metric(spec, [Origin(path=run.folder, options={"metric": spec})])

    of_edition = _once(citations_of(edition)) if edition else []
    return {name: of_name(name) for name in metric_names} | {EDITION: of_edition}


def _installed_edition(run: Run) -> Edition | None:
    with suppress(ClefkitError):
        found = registry.find("edition", run.manifest.edition)
        # An edition from the user's own file may have the name of a bundled one.
        is_other = run.manifest.edition_source and found.package == "clefkit"
        edition = registry.configure(found.cls, {})
        return edition if isinstance(edition, Edition) and not is_other else None
    return None


def _of_record(record: StageRecord) -> list[Citation]:
    """Return the stored citations. If the record has none, ask the installed plugin."""
    if record.citations is not None:
        return list(record.citations)
    with suppress(Exception):  # The plugin is uninstalled, or fails on the unvalidated options.
        if registry.find(record.kind, record.plugin).package == record.package:
            return _asked(record, installed_plugin(record), {}, [])
    return []


def _asked(
    record: StageRecord, plugin: System, loaded: Mapping[str, str], inherited: Sequence[Citation]
) -> list[Citation]:
    found = [*citations_of(plugin), *_of_models(record, plugin, loaded, inherited)]
    for spec in plugin.metrics():
        found += _of_metric(spec, origins_of(plugin))
    return _once(found)


def _of_models(
    record: StageRecord, plugin: System, loaded: Mapping[str, str], inherited: Sequence[Citation]
) -> Iterator[Citation]:
    random = set(map(without_timm, record.random_weights))
    names = []
    for model in stated_models(plugin):
        if str(model.weights).startswith("@"):
            # Only the other run knows which model those weights are of, and how it began.
            carried = plugin.carried_options().get(model.name_option, model.name)
            for name in str(carried).split("+"):
                yield from filter(inherited.__contains__, model_citations(name))
        elif not _is_misnamed(model, plugin):
            names += [part.name for part in each_backbone(model) if part.name]
    names += [name for name in plugin.models() if isinstance(name, str)]
    names += [name for name, origin in loaded.items() if origin != "local"]
    for name in names:
        is_random = without_timm(name) in random or loaded.get(name) in ("random", "fallback")
        yield from model_citations(name, pretrained=not is_random)


def _is_misnamed(model: PretrainedModel, plugin: System) -> bool:
    """Say whether a hub name is only the default, while the user's weights may be any model's."""
    option = type(plugin).model_fields.get(model.name_option)
    is_default = option is not None and option.default == model.name
    return is_default and isinstance(model.weights, Path) and "/" in str(model.name)


def _of_metric(spec: str, origins: Sequence[Origin]) -> list[Citation]:
    with suppress(ClefkitError):
        metric: Metric = registry.create("metric", spec, origins)
        names = [name for name in metric.model_sources().values() if isinstance(name, str)]
        of_models = [citation for name in names for citation in model_citations(name)]
        return _once([*citations_of(metric), *of_models])
    return []


def _once(citations: Iterable[Citation]) -> list[Citation]:
    return list(dict.fromkeys(citations))
