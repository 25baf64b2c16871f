"""`clefkit run export`: write a run, the runs that it uses and their models as one zip."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clefkit.api import Reporter
from clefkit.data.ids import first_few
from clefkit.data.tables.findings import bullets
from clefkit.data.tables.text import ZIP_ERRORS
from clefkit.errors import ClefkitError, UsageError
from clefkit.local.source import CODE, DATA_LIST
from clefkit.reporters import SilentReporter, default_reporter
from clefkit.sharing import index as layout
from clefkit.sharing.gathering import GatheredRun, Gathering
from clefkit.sharing.index import INDEX, Contents, FileEntry, Index, RunEntry, report_contents
from clefkit.sharing.needs import outside_needs
from clefkit.sharing.reading import RECORDS, copy_hashing
from clefkit.store import runs as store
from clefkit.store.files import replacing
from clefkit.store.runs import PathLike, Run
from clefkit.store.step_files import STEP_RECORD
from clefkit.store.steps import StepCache


@dataclass(frozen=True, kw_only=True)
class ExportedRun:
    file: Path
    size: int
    """In bytes."""
    runs: list[str]
    """The names of the runs in the zip. The exported one is last."""
    contents: Contents


def export_run(
    run: Run | PathLike,
    out: PathLike,
    *,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> ExportedRun:
    """Write a zip with all that the run needs in order to predict, for `import_run`.

    It warns if the zip holds training captions, or lacks something that prediction may need.
    """
    reporter, file = reporter or default_reporter(), Path(out).expanduser()
    finished = run if isinstance(run, Run) else store.open_run(run, runs=runs)
    _check_destination(file)
    gathering = Gathering(StepCache(finished.cache, SilentReporter()))
    gathering.add(finished)
    files, folders = _paths(gathering.runs)
    contents = _contents(gathering, files)
    entries = [
        RunEntry(name=one.name, upstream=one.upstream, steps=list(one.steps))
        for one in gathering.runs
    ]
    index = Index(runs=entries, files=_hashed(files), empty_folders=folders, contents=contents)
    with replacing(file) as partial:
        _write(partial, index, files, reporter)
    report_contents(contents, reporter)
    if code := sorted({Path(path).name for path in files if Path(path).parts[2:3] == (CODE,)}):
        reporter.note(f"Check the plugins' files in the zip for secrets:{bullets(code)}")
    names = [entry.name for entry in entries]
    return ExportedRun(file=file, size=file.stat().st_size, runs=names, contents=contents)


def _check_destination(file: Path) -> None:
    if file.suffix.lower() != ".zip":
        raise UsageError(f"An export is a zip, so its name must end in .zip, unlike {file}.")
    if file.name == store.SUBMISSION_ZIP and (file.parent / store.MANIFEST).exists():
        raise UsageError(f"{file} would be taken for that run's upload. Name another file.")
    if file.exists() and not _is_export(file):
        raise UsageError(f"{file} exists, and is not an earlier export. Name another file.")


def _is_export(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return INDEX in archive.namelist()
    except (*ZIP_ERRORS, OSError):
        return False


def _paths(runs: Sequence[GatheredRun]) -> tuple[dict[str, Path], list[str]]:
    """Return the file for each path in the zip, and the paths of empty folders."""
    files, folders = {}, []
    for one in runs:
        # Files that the user added to the run's folder are left out: they may hold anything.
        for name in dict.fromkeys([*RECORDS, *one.run.manifest.files]):
            if (one.run.folder / name).is_file():
                files[f"{layout.run_path(one.name)}/{name}"] = one.run.folder / name
        for name, step in one.steps.items():
            home = layout.step_path(one.name, name)
            files[f"{home}/{STEP_RECORD}"] = step.record
            files |= {f"{home}/files/{at}": step.folder / at for at in layout.files_in(step.folder)}
            folders += [
                f"{home}/{path.relative_to(step.folder.parent).as_posix()}/"
                for path in step.folder.glob("**")
                if path.is_dir() and not any(path.iterdir())
            ]
    too_many = len(files) + len(folders) >= layout.MAX_FILES
    if fault := "it has too many files" if too_many else layout.path_fault([*files, *folders]):
        raise ClefkitError(f"'{runs[-1].run.name}' cannot be exported: {fault}.")
    return files, folders


def _contents(gathering: Gathering, files: Mapping[str, Path]) -> Contents:
    captions, baselines, unchecked = [], [], []
    for gathered in gathering.runs:
        manifest = gathered.run.manifest
        for record in manifest.records_for_prediction:
            model = f"{record.label} of '{gathered.name}'"
            if record.stores_captions is None:
                unchecked.append(f"{model} may hold some: its plugin defines no stores_captions()")
            elif record.stores_captions:
                is_baseline = record is manifest.baseline and record.package == "clefkit"
                (baselines if is_baseline else captions).append(model)
        copied = (Path(name) for name in manifest.files if Path(name).is_relative_to(CODE))
        if data := [
            file.name for file in copied if file.suffix != ".py" and file.name != DATA_LIST
        ]:
            unchecked.append(f"the code of '{gathered.name}' has data files: {first_few(data)}")
    needs = [need for gathered in gathering.runs for need in outside_needs(gathered.run.manifest)]
    return Contents(
        training_captions=list(dict.fromkeys(captions)),
        baseline_captions=baselines,
        unchecked=list(dict.fromkeys(unchecked)),
        gold_labels=[
            f"{one.name}/{name}"
            for one in gathering.runs
            for name in (store.VALID_GOLD, store.VALID_MANUAL_GOLD)
            if f"{layout.run_path(one.name)}/{name}" in files
        ],
        needs=list(dict.fromkeys([*needs, *gathering.missing])),
    )


def _hashed(files: Mapping[str, Path]) -> dict[str, FileEntry]:
    """A backbone that twelve heads share by hard links is read once."""
    known: dict[object, FileEntry] = {}
    entries = {}
    for name, file in files.items():
        status = file.stat()
        same = (status.st_dev, status.st_ino) if status.st_nlink > 1 and status.st_ino else file
        if same not in known:
            known[same] = FileEntry.of(file)
        entries[name] = known[same]
    return entries


def _write(target: Path, index: Index, files: Mapping[str, Path], reporter: Reporter) -> None:
    """Nothing is compressed: weights hardly shrink, and would take many times as long."""
    stored = list(dict.fromkeys(index.sources().values()))
    total = sum(index.files[name].size for name in stored)
    with (
        zipfile.ZipFile(target, "w") as archive,
        reporter.progress("Exporting bytes", total) as advance,
    ):
        archive.writestr(_entry(INDEX, 0), index.model_dump_json(indent=2))
        for name in stored:
            _add(archive, name, files[name], index.files[name], advance)


def _add(
    archive: zipfile.ZipFile,
    name: str,
    file: Path,
    expected: FileEntry,
    advance: Callable[[int], None],
) -> None:
    with file.open("rb") as source, archive.open(_entry(name, expected.size), "w") as copy:
        if copy_hashing(source, copy, advance) != expected:
            raise ClefkitError(f"{file} changed during the export. Repeat the command.")


def _entry(name: str, size: int) -> zipfile.ZipInfo:
    """It has no date, so that a run gives the same zip every time."""
    entry = zipfile.ZipInfo(name)
    entry.external_attr = 0o100644 << 16
    entry.file_size = size  # From this, `zipfile` knows whether it needs zip64.
    return entry
