"""Chooses the folders of imported runs, so that no run or model that is already there changes."""

from collections.abc import Sequence
from pathlib import Path

from clefkit.errors import ClefkitError
from clefkit.sharing.index import FileEntry, files_in, folded
from clefkit.sharing.reading import ExportReader
from clefkit.sharing.records import PackedRun
from clefkit.store.keys import digest
from clefkit.store.manifest import Manifest, StageRecord
from clefkit.store.runs import CACHE, MANIFEST, open_run, run_folders
from clefkit.store.step_files import STEP_RECORD, read_record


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
        reserved = {folded(one) for one in (wanted, *names.values())}
        choices = (
            [wanted] if run is main else [one for one in choices if folded(one) not in reserved]
        )
        same = [one for one in choices if _is_same_run(root / one, run, by_name, names)]
        free = [one for one in choices if folded(one) not in taken]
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


def refuse_false_ids(export: ExportReader, runs: Sequence[PackedRun], cache: Path) -> None:
    """Predictions are cached under their model's ID, so two models must never share one."""
    claimed = [step for run in runs for step in run.steps.values()]
    for record in cache.glob(f"fit/*/{STEP_RECORD}"):
        try:
            local = read_record(record.parent)
        except ClefkitError:
            continue  # No run predicts with a damaged step.
        if rivals := [step.files for step in claimed if step.id == local.id]:
            files = {name: FileEntry.of(local.folder / name) for name in files_in(local.folder)}
            if any(rival != files for rival in rivals):
                raise export.refusal(
                    f"one of its models has the ID of {record.parent}, and other files. One of "
                    "the two has been edited. Import it into another folder, with --runs"
                )


def _is_same_run(
    folder: Path, packed: PackedRun, by_name: dict[str, PackedRun], names: dict[str, str]
) -> bool:
    """Say whether the folder has this run, with its models and the runs that it uses.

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
            read_record(folder.parent / CACHE / "fit" / record.fit_key).id == record.fit_id
            and all(has_upstream(manifest, record, option) for option in record.upstream)
            for record in manifest.records
        )
    except ClefkitError:
        return False


def _models_of(manifest: Manifest) -> object:
    stages = [
        [one.plugin, one.fit_id, one.options, one.upstream, one.tuned]
        for one in manifest.records_for_prediction
    ]
    return [manifest.identity, stages]
