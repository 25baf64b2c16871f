"""`clefkit run export`: write a run, the runs that it uses and their models as one zip."""

import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clefkit.api import Reporter
from clefkit.data.ids import first_few
from clefkit.data.tables.findings import bullets
from clefkit.data.tables.text import ZIP_ERRORS
from clefkit.errors import ClefkitError, UsageError
from clefkit.loader.source import CODE, DATA_LIST
from clefkit.output import SilentReporter, default_reporter
from clefkit.pipeline.stored_run import StoredRun
from clefkit.sharing import index as layout
from clefkit.sharing.index import (
    INDEX,
    STEP_NAME,
    Contents,
    FileEntry,
    Index,
    RunEntry,
    files_in,
    folded,
    outside_needs,
    report_contents,
)
from clefkit.sharing.reading import RECORDS, copy_hashing
from clefkit.store import runs as store
from clefkit.store.files import replacing
from clefkit.store.manifest import StageRecord
from clefkit.store.runs import PathLike, Run, cache_of, upstream_folder
from clefkit.store.step_files import STEP_RECORD, Step, read_record, read_step
from clefkit.store.steps import StepCache

_PREDICTING = ("score", "tune", "predict")


@dataclass(frozen=True, kw_only=True)
class GatheredRun:
    name: str
    """Its name in the zip. Runs of two runs folders may have had the same one."""
    run: Run
    upstream: dict[str, str]
    steps: dict[str, Step]


@dataclass
class Gathering:
    cache: StepCache
    runs: list[GatheredRun] = field(default_factory=list)
    """Each run follows those that it uses."""
    missing: list[str] = field(default_factory=list)
    """What is gone from the runs folders, and prediction may need."""
    _names: dict[tuple[Path, str | None], str] = field(default_factory=dict)

    def add(self, run: Run) -> str:
        """Gather the run and those that it uses, and return its name in the zip."""
        if (run.folder, None) in self._names:
            return self._names[run.folder, None]
        name = self._name_for(run.folder, None)
        upstream = {
            str(record.options[option]): self._add_upstream(run, record, option)
            for record in run.manifest.records
            for option in record.upstream
        }
        # A fit of a run that it uses may be in that run's cache, or in this one's.
        caches = [cache_of(user) for user in (run, *(each.run for each in self.runs))]
        fits = [_fit_of(run, record, caches) for record in run.manifest.records_for_prediction]
        steps = {step.name: step for step in (*fits, *self._shared_steps(run, fits))}
        self.runs.append(GatheredRun(name=name, run=run, upstream=upstream, steps=steps))
        return name

    def _add_upstream(self, run: Run, record: StageRecord, option: str) -> str:
        folder = upstream_folder(run, record, option)
        try:
            used = StoredRun(folder, self.cache, record.upstream[option]).run
        except ClefkitError as error:
            if record.kind == "run":
                raise ClefkitError(
                    f"'{run.name}' cannot predict, nor be exported. {error}"
                ) from None
            # A plugin may have copied what it needs, as for `encoder=@RUN`.
            self.missing.append(
                f"the run of {option}={record.options[option]} in {record.label}, which has been "
                "deleted or built again"
            )
            return self._name_for(folder, record.upstream[option])
        return self.add(used)

    def _name_for(self, folder: Path, lost_fingerprint: str | None) -> str:
        if (folder, lost_fingerprint) not in self._names:
            # A run's folder may have been given any name since its build.
            stem = re.sub(r"[^\w.+-]|^\W", "_", folder.name)[:100] or "run"
            name, number = stem, 1
            while folded(name) in map(folded, self._names.values()):
                name = f"{stem[:90]}-{(number := number + 1)}"
            self._names[folder, lost_fingerprint] = name
        return self._names[folder, lost_fingerprint]

    def _shared_steps(self, run: Run, fits: list[Step]) -> list[Step]:
        """Return what prediction passes to `context.shared`, unless it is of certain images."""
        cache = cache_of(run)
        listed = [name for name in run.manifest.steps if re.fullmatch(STEP_NAME, name)]
        read = {
            used
            for name in listed
            if _kind(name) in _PREDICTING and (cache / name).is_dir()
            for used in read_record(cache / name).uses
        }
        # Those records may have been deleted. A kind that no fit used was made for prediction.
        earlier = [
            step for gathered in self.runs for step in gathered.steps.values() if step.kind == "fit"
        ]
        of_fits = {_kind(used) for fit in (*fits, *earlier) for used in fit.uses}
        steps = []
        for name in (step for step in listed if step.startswith("shared-")):
            if not (run.manifest.imported or name in read or _kind(name) not in of_fits):
                continue
            if (cache / name).is_dir():
                if files_in(cache / name / "files") != ["rows.npy"]:  # As `image_rows` writes.
                    steps.append(read_step(cache / name))
            elif _kind(name) not in of_fits:
                self.missing.append(
                    f"the training data of '{run.name}', as its step {_kind(name)} is no longer "
                    "cached. To avoid that, predict with the run once and export it again"
                )
        return steps


def _fit_of(run: Run, record: StageRecord, caches: list[Path]) -> Step:
    name = f"fit/{record.fit_key}"
    for cache in caches if re.fullmatch(STEP_NAME, name) else ():
        if (cache / name).is_dir() and (step := read_step(cache / name)).id == record.fit_id:
            return step
    raise ClefkitError(
        f"The fitted model of {record.label} is not in {caches[0]}, so '{run.name}' cannot be "
        "exported. Build it again from its recipe.toml."
    )


def _kind(step: str) -> str:
    return step.partition("/")[0]


@dataclass(frozen=True, kw_only=True)
class ExportedRun:
    """The zip that `export_run` wrote, and what it holds."""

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
    Each plugin declares the captions that it holds with `stores_captions()`. No file is searched,
    and captions that a network has memorised do not count. Files that you added to the run's
    folder are left out.
    """
    reporter, file = reporter or default_reporter(), Path(out).expanduser()
    finished = run if isinstance(run, Run) else store.open_run(run, runs=runs)
    _check_destination(file)
    gathering = Gathering(StepCache(cache_of(finished), SilentReporter()))
    gathering.add(finished)
    files, folders = _paths(gathering.runs)
    contents = _contents(gathering, files)
    entries = [
        RunEntry(name=gathered.name, upstream=gathered.upstream, steps=list(gathered.steps))
        for gathered in gathering.runs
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
    for gathered in runs:
        # Files that the user added to the run's folder are left out: they may hold anything.
        for name in dict.fromkeys([*RECORDS, *gathered.run.manifest.files]):
            if (gathered.run.folder / name).is_file():
                files[f"{layout.run_path(gathered.name)}/{name}"] = gathered.run.folder / name
        for name, step in gathered.steps.items():
            home = layout.step_path(gathered.name, name)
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
    captions: list[str] = []
    baselines: list[str] = []
    unchecked = []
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
            f"{gathered.name}/{name}"
            for gathered in gathering.runs
            for name in (store.VALID_GOLD, store.VALID_MANUAL_GOLD)
            if f"{layout.run_path(gathered.name)}/{name}" in files
        ],
        needs=list(dict.fromkeys([*needs, *gathering.missing])),
    )


def _hashed(files: Mapping[str, Path]) -> dict[str, FileEntry]:
    """Return each file's size and hash. Files that are hard links to each other are read once."""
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
    """Write the zip, uncompressed: weights hardly shrink, and would take many times as long."""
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
    """Return a zip entry with no date, so that a run gives the same zip every time."""
    entry = zipfile.ZipInfo(name)
    entry.external_attr = 0o100644 << 16
    entry.file_size = size  # From this, `zipfile` knows whether it needs zip64.
    return entry
