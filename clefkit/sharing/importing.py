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
    not_installed,
    report_contents,
    run_path,
)
from clefkit.sharing.matching import choose_names, point_to_restored, runs_without_models
from clefkit.sharing.reading import ExportReader, PackedRun, open_export, read_runs
from clefkit.store.cleaning import BUILDS, Journal
from clefkit.store.files import commit_folder, explaining_failed_writes, link_or_copy, write_json
from clefkit.store.runs import (
    CACHE,
    MANIFEST,
    PathLike,
    Run,
    check_name,
    open_run,
    runs_folder,
)
from clefkit.store.step_files import STEP_RECORD, intact_step, read_record, read_step

_STAGING = f"import/{'0' * 64}.partial"
"""Named as an unfinished step is, so that `run clean` frees what a killed import left."""


@dataclass(frozen=True, kw_only=True)
class ImportedRun:
    """The run that `import_run` unpacked."""

    run: Run
    added: list[str]
    """The names of the new runs, with those that it uses. Empty if all were there already."""
    restored: list[str]
    """The names of the runs that were there, and got back models which had been deleted."""
    contents: Contents


def import_run(
    file: PathLike,
    *,
    name: str | None = None,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> ImportedRun:
    """Add the run in a zip from `export_run`, and the runs that it uses, to the runs folder.

    Nothing intact is replaced, and nothing in the zip is executed. A run whose models are deleted
    or damaged gets them back. An imported run can be a member of another, but its models never
    stand in for a fit of your own builds.

    A zip is refused, and leaves nothing behind, if it is damaged, has links or paths that lead
    outside, has over 100,000 files, would unpack to over 100 times its size, or does not fit on
    the disk. Its hashes find damage, and do not prove who made it.
    """
    reporter, root = reporter or default_reporter(), runs_folder(runs)
    if name is not None:
        check_name(name)
    with open_export(Path(file).expanduser()) as export, explaining_failed_writes(root):
        _require_room(export, root)
        export.verify(reporter)
        packed = read_runs(export)
        refuse_false_ids(export, packed, root / CACHE)
        names, new = choose_names(packed, root, name)
        bare = runs_without_models(packed, names, root)
        if new or bare:
            with _staging(root) as staging:
                names, new = choose_names(packed, root, name)  # Another import may have ended.
                bare = runs_without_models(packed, names, root)
                _unpack(export, staging, reporter)
                _publish(export, new, list(bare.values()), names, staging, root)
                for folder, source in bare.items():
                    point_to_restored(folder, source, root)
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
        restored=[folder.name for folder in bare],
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
    restored: Sequence[PackedRun],
    names: dict[str, str],
    staging: Path,
    root: Path,
) -> None:
    """Move the steps into place, then each run after those it uses, so that a kill breaks none.

    Of the `restored` runs, only the steps are moved.
    """
    steps, folders = {}, {}
    for run in (*runs, *restored):
        for step in run.steps.values():
            write_json(staging / step.path / STEP_RECORD, step.record)
            try:
                read_step(staging / step.path)
            except ClefkitError as error:
                raise export.refusal(f"{step.path} is not as it was fitted") from error
            steps[root / CACHE / step.name] = staging / step.path
    for run in runs:
        home = staging / run_path(run.entry.name)
        write_json(home / MANIFEST, run.manifest_for(names, export.file))
        folders[root / names[run.entry.name]] = home
    with ExitStack() as undo:
        for final, staged in (steps | folders).items():
            if final in steps and final.is_dir():
                if intact_step(final):  # From an earlier import: its name hashes its content.
                    continue
                shutil.rmtree(final)
            final.parent.mkdir(exist_ok=True)
            commit_folder(staged, final)
            undo.callback(final.rename, staged)
        undo.pop_all()


def refuse_false_ids(export: ExportReader, runs: Sequence[PackedRun], cache: Path) -> None:
    """Refuse a model that has a cached model's ID and other files: the ID keys predictions."""
    claimed = [step for run in runs for step in run.steps.values()]
    for record in cache.glob(f"fit/*/{STEP_RECORD}"):
        try:
            local = read_record(record.parent)
        except ClefkitError:
            continue  # No run predicts with a damaged step.
        rivals = [step.files for step in claimed if step.id == local.id]
        if rivals and intact_step(record.parent):
            files = {name: FileEntry.of(local.folder / name) for name in files_in(local.folder)}
            if any(rival != files for rival in rivals):
                raise export.refusal(
                    f"one of its models has the ID of {record.parent}, and other files. One of "
                    "the two has been edited. Import it into another folder, with --runs"
                )
