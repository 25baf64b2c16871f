"""Matches a zip's runs with those of a runs folder: which are there, and which lack models."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clefkit.errors import ClefkitError
from clefkit.sharing.index import folded
from clefkit.sharing.reading import PackedRun
from clefkit.store.files import write_json
from clefkit.store.keys import digest
from clefkit.store.manifest import Manifest, StageRecord
from clefkit.store.runs import CACHE, MANIFEST, open_run, run_folders
from clefkit.store.step_files import intact_step


def choose_names(
    runs: Sequence[PackedRun], root: Path, name: str | None
) -> tuple[dict[str, str], list[PackedRun]]:
    """Return the folder's name for each of the zip's runs, and the runs that are not there yet."""
    main = runs[-1]
    wanted = name or main.entry.name
    by_name = {run.entry.name: run for run in runs}
    if _is_same_run(root / wanted, main, by_name, {}):
        return {main.entry.name: wanted}, []
    taken = {folded(path.name) for path in (*root.glob("*"), *run_folders(root))}
    names: dict[str, str] = {}
    new = []
    for run in runs:
        own = run.entry.name
        choices = [own, f"{own[:90]}-{digest(_models_of(run.manifest))[:6]}"]
        reserved = {folded(chosen) for chosen in (wanted, *names.values())}
        choices = (
            [wanted]
            if run is main
            else [choice for choice in choices if folded(choice) not in reserved]
        )
        same = [choice for choice in choices if _is_same_run(root / choice, run, by_name, names)]
        free = [choice for choice in choices if folded(choice) not in taken]
        if not same and not free:
            option = "--name" if run is main else "folder with --runs"
            raise ClefkitError(
                f"{root} already has something else called '{wanted if run is main else own}', "
                f"and an import replaces nothing. Choose another {option}."
            )
        names[own] = [*same, *free][0]
        if not same:
            new.append(run)
    return names, new


def runs_without_models(
    runs: Sequence[PackedRun], names: dict[str, str], root: Path
) -> dict[Path, PackedRun]:
    """Return the zip's runs that are under `root` but lack some of its steps, by their folders."""
    by_name, cache = {run.entry.name: run for run in runs}, root / CACHE
    pending = [(root / there, by_name[own]) for own, there in names.items()]
    found: dict[Path, PackedRun] = {}
    seen = set()
    while pending:
        folder, packed = pending.pop(0)
        if (real := folder.resolve()) in seen or not (folder / MANIFEST).is_file():
            continue
        seen.add(real)
        manifest = open_run(folder).manifest
        for record in manifest.records:
            for option in record.upstream:
                own = packed.entry.upstream[str(record.options[option])]
                if own in by_name:
                    there = manifest.upstream_name(record, option)
                    pending.append((folder.parent / there, by_name[own]))
        imported = {step.name for step in packed.steps.values()} & {*manifest.steps}
        is_whole = all(intact_step(cache / name) for name in imported) and all(
            _has_fit(cache, record.fit_key, record.fit_id)
            for record in manifest.records_for_prediction
        )
        if not is_whole and real.is_relative_to(root.resolve()):
            found[folder] = packed
    order = [run.entry.name for run in runs]
    return dict(sorted(found.items(), key=lambda pair: order.index(pair[1].entry.name)))


def point_to_restored(folder: Path, packed: PackedRun, root: Path) -> None:
    """Have a run use the zip's steps for the models that it has lost.

    A run that was built here knows them by other names: a zip's steps never take a build's keys.
    """
    keys = {step.id: step.name.partition("/")[2] for step in packed.steps.values()}

    def repointed(stage: dict[str, Any]) -> dict[str, Any]:
        own = dict(stage)
        if not _has_fit(root / CACHE, stage["fit_key"], stage["fit_id"]):
            own["fit_key"] = keys.get(stage["fit_id"], stage["fit_key"])
        if others := stage.get("other_fits"):
            own["other_fits"] = {key: list(map(repointed, others[key])) for key in others}
        return own

    stored = json.loads((folder / MANIFEST).read_bytes())
    steps = [*stored["steps"], *(step.name for step in packed.steps.values())]
    changed = stored | {
        "stages": list(map(repointed, stored["stages"])),
        "baseline": stored["baseline"] and repointed(stored["baseline"]),
        "steps": list(dict.fromkeys(steps)),
    }
    if changed != stored:
        write_json(folder / MANIFEST, changed)


def _has_fit(cache: Path, key: str, fit_id: str) -> bool:
    step = intact_step(cache / "fit" / key)
    return step is not None and step.id == fit_id


def _is_same_run(
    folder: Path, packed: PackedRun, by_name: dict[str, PackedRun], names: dict[str, str]
) -> bool:
    """Say whether the folder has this run, and the runs that it uses. Models may be missing.

    `names` are the folders that the zip's runs will have after the import.
    """

    def has_upstream(manifest: Manifest, record: StageRecord, option: str) -> bool:
        own = packed.entry.upstream[str(record.options[option])]
        there = manifest.upstream_name(record, option)
        if own not in by_name or names.get(own) == there:
            return True
        others = {name: run for name, run in by_name.items() if name != own}  # Ends any circle.
        return _is_same_run(folder.parent / there, by_name[own], others, names)

    try:
        manifest = open_run(folder).manifest if (folder / MANIFEST).is_file() else None
        if manifest is None or _models_of(manifest) != _models_of(packed.manifest):
            return False
        return all(
            has_upstream(manifest, record, option)
            for record in manifest.records
            for option in record.upstream
        )
    except ClefkitError:
        return False


def _models_of(manifest: Manifest) -> object:
    stages = [
        [record.plugin, record.fit_id, record.options, record.upstream, record.tuned]
        for record in manifest.records_for_prediction
    ]
    return [manifest.identity, stages]
