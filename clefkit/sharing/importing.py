"""`clefkit run import`: add the runs of an exported zip to a runs folder."""

import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from clefkit.api import Reporter
from clefkit.data.tables.findings import bullets
from clefkit.errors import ClefkitError
from clefkit.output import default_reporter
from clefkit.pipeline.trusting import claims_within
from clefkit.sharing.index import (
    Contents,
    FileEntry,
    files_in,
    folded,
    not_installed,
    report_contents,
    run_path,
)
from clefkit.sharing.reading import ExportReader, PackedRun, open_export, read_runs
from clefkit.store.cleaning import BUILDS, Journal
from clefkit.store.files import commit_folder, explaining_full_disk, link_or_copy, write_json
from clefkit.store.keys import digest
from clefkit.store.manifest import Manifest, StageRecord
from clefkit.store.runs import (
    CACHE,
    MANIFEST,
    PathLike,
    Run,
    check_name,
    open_run,
    run_folders,
    runs_folder,
)
from clefkit.store.step_files import STEP_RECORD, read_record, read_step

_STAGING = f"import/{'0' * 64}.partial"
"""Named as an unfinished step is, so that `run clean` frees what a killed import left."""


@dataclass(frozen=True, kw_only=True)
class ImportedRun:
    run: Run
    added: list[str]
    """The names of the new runs, with those that it uses. Empty if all were there already."""
    contents: Contents


def import_run(
    file: PathLike,
    *,
    name: str | None = None,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> ImportedRun:
    """Add the run in a zip from `export_run`, and the runs that it uses, to the runs folder.

    Nothing that is there is changed, and nothing in the zip is executed.
    """
    reporter, root = reporter or default_reporter(), runs_folder(runs)
    if name is not None:
        check_name(name)
    with open_export(Path(file).expanduser()) as export, explaining_full_disk(root):
        _require_room(export, root)
        export.verify(reporter)
        packed = read_runs(export)
        refuse_false_ids(export, packed, root / CACHE)
        names, new = choose_names(packed, root, name)
        if new:
            with _staging(root) as staging:
                names, new = choose_names(packed, root, name)  # Another import may have ended.
                _unpack(export, staging, reporter)
                _publish(export, new, names, staging, root)
    for own in (used.entry.name for used in packed[:-1]):
        if names.get(own, own) != own:
            reporter.note(f"The name '{own}' is taken, so that run of the zip is '{names[own]}'.")
    contents = export.index.contents
    lacking = [need for run in packed for need in not_installed(run.manifest)]
    contents = contents.model_copy(update={"needs": [*dict.fromkeys([*contents.needs, *lacking])]})
    report_contents(contents, reporter)
    run = open_run(root / names[packed[-1].entry.name])
    if new:
        _note_claims(run, reporter)
    return ImportedRun(
        run=run,
        added=[names[added.entry.name] for added in new],
        contents=contents,
    )


def _note_claims(run: Run, reporter: Reporter) -> None:
    with suppress(ClefkitError):  # The run is imported. Predicting reports what is wrong with it.
        claims = claims_within(run)
        if named := [str(claim) for some in claims for claim in (*some.files, *some.servers)]:
            reporter.note(
                f"The run names code or servers, and none has been used:{bullets(named)}\n"
                f"If you trust them, say so with: clefkit run trust {shlex.quote(str(run.folder))}"
            )


def _require_room(export: ExportReader, root: Path) -> None:
    existing = next(path for path in (root, *root.parents) if path.exists())
    if not existing.is_dir():
        raise ClefkitError(f"{existing} is a file, so {root} cannot be the folder of runs.")
    if export.size > (free := shutil.disk_usage(existing).free):
        raise export.refusal(
            f"it needs {export.size / 1e6:,.0f} MB, and the disk of {root} has {free / 1e6:,.0f} "
            "MB free. Make room, or put --runs on another disk"
        )


@contextmanager
def _staging(root: Path) -> Iterator[Path]:
    """Yield an empty folder in the cache. Other imports wait, and `run clean` is refused."""
    cache = root / CACHE
    staging = cache / _STAGING
    made = [path for path in (cache, *cache.parents) if not path.exists()]
    try:
        with Journal(cache) as journal:
            journal.protect([])
            with FileLock(cache / BUILDS / "import.lock"):
                shutil.rmtree(staging, ignore_errors=True)
                try:
                    staging.mkdir(parents=True)
                    yield staging
                finally:
                    shutil.rmtree(staging.parent, ignore_errors=True)
    except BaseException:
        # A command that has started to use the new cache has a journal in it.
        if made and all(path.is_dir() or path.suffix == ".lock" for path in cache.rglob("*")):
            shutil.rmtree(cache, ignore_errors=True)
            for folder in made[1:]:
                with suppress(OSError):
                    folder.rmdir()
        raise


def _unpack(export: ExportReader, staging: Path, reporter: Reporter) -> None:
    with reporter.progress("Importing bytes", export.size) as advance:
        for path, source in export.sources.items():
            target = staging / path
            target.parent.mkdir(parents=True, exist_ok=True)
            if path == source:
                with target.open("xb") as copy:
                    export.copy(path, copy, advance)
            else:
                link_or_copy(staging / source, target)
    for folder in export.index.empty_folders:
        (staging / folder).mkdir(parents=True, exist_ok=True)


def _publish(
    export: ExportReader,
    runs: Sequence[PackedRun],
    names: dict[str, str],
    staging: Path,
    root: Path,
) -> None:
    """Move the steps into place, then each run after those it uses, so that a kill breaks none."""
    steps, folders = {}, {}
    for run in runs:
        for step in run.steps.values():
            write_json(staging / step.path / STEP_RECORD, step.record)
            try:
                read_step(staging / step.path)
            except ClefkitError as error:
                raise export.refusal(f"{step.path} is not as it was fitted") from error
            steps[root / CACHE / step.name] = staging / step.path
        home = staging / run_path(run.entry.name)
        write_json(home / MANIFEST, run.manifest_for(names, export.file))
        folders[root / names[run.entry.name]] = home
    with ExitStack() as undo:
        for final, staged in (steps | folders).items():
            if final in steps and final.is_dir():
                read_step(final)  # From an earlier import: its name is a hash of its content.
                continue
            final.parent.mkdir(exist_ok=True)
            commit_folder(staged, final)
            undo.callback(final.rename, staged)
        undo.pop_all()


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


def refuse_false_ids(export: ExportReader, runs: Sequence[PackedRun], cache: Path) -> None:
    """Refuse a model that has a cached model's ID and other files: the ID keys predictions."""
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
        [record.plugin, record.fit_id, record.options, record.upstream, record.tuned]
        for record in manifest.records_for_prediction
    ]
    return [manifest.identity, stages]
