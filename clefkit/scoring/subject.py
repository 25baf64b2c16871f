"""A file to score or validate, with what can be found out about it: run, edition and data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from clefkit.api import Edition, Reporter
from clefkit.data.config import configured_data, configured_files
from clefkit.data.discovery.names import TRACKS, Track, TrackChoice, checked_track
from clefkit.data.discovery.rows import divide_ids
from clefkit.data.folder import DataFolder
from clefkit.data.merged import MergedFolder
from clefkit.data.reader import Table, read_table
from clefkit.data.sample.cases import ID_PREFIX
from clefkit.data.sample.folder import cached_sample
from clefkit.errors import ClefkitError, UsageError
from clefkit.scoring.editions import choose_edition, open_data, open_data_of
from clefkit.store.runs import (
    CACHE,
    MANIFEST,
    VALID_GOLD,
    PathLike,
    Run,
    open_run,
    run_folders,
    runs_folder,
)
from clefkit.store.steps import StepCache


class Split(NamedTuple):
    """The part of a data set that a file is about."""

    folder: DataFolder
    """With the file's tracks."""
    name: str
    ids: dict[str, Track]


@dataclass(frozen=True)
class Subject:
    table: Table
    edition: Edition
    run: Run | None
    cache: StepCache
    track: TrackChoice | None
    """As the user stated it. Without one, the file's IDs tell."""

    def data(self, data: PathLike | None) -> DataFolder | None:
        """Return the stated data, else the run's, else the configured, else the sample."""
        run, task = self.run, self.table.task
        root = run.data_folder if run and not data and run.data_folder.is_dir() else None
        root = root or configured_data(data)
        if root is None and next(iter(self.table.labels), "").startswith(ID_PREFIX):
            root = cached_sample(self.cache)
        if root is None:
            return None
        if run and root == run.data_folder:
            folder = open_data_of(run, task, self.cache, self.edition)
            folder = replace(folder, track=self.track or folder.track)
        else:
            folder = self.open_data(root)
        if run and VALID_GOLD in run.manifest.files:
            return MergedFolder.of(folder, run.folder)
        return folder

    def open_data(self, root: Path, *, search: bool = True) -> DataFolder:
        task = self.table.task
        files = configured_files(root) if search else {}
        return open_data(
            root, task, self.cache, self.edition, track=self.track, files=files, search=search
        )

    def split_in(self, folder: DataFolder) -> Split | None:
        """Return the split, in the tracks, that has most of the file's IDs."""
        predicted = self.table.labels.keys()
        choices: list[TrackChoice] = [] if self.track else [*TRACKS, "both"]
        readings = [folder, *(replace(folder, track=one) for one in choices if one != folder.track)]
        is_test = any(split == "test" for split, _ in divide_ids(predicted))
        best, most = None, 0
        for split in ("test", "valid", "train") if is_test else ("valid", "test", "train"):
            for reading in readings:
                try:
                    ids = reading.ids(split)
                except ClefkitError:
                    if reading is folder or reading.tracks == self._tracks != folder.tracks:
                        raise
                    continue  # A fault in a track that the file is not about.
                if (shared := len(predicted & ids)) > most:
                    best, most = Split(reading, split, ids), shared
                if most == len(predicted):
                    return best
            if 2 * most > len(predicted):
                break
        return best

    @property
    def _tracks(self) -> tuple[Track, ...]:
        marked = {track for _, track in divide_ids(self.table.labels)}
        return tuple(track for track in TRACKS if track in marked)


def open_subject(
    file: PathLike,
    edition: str | int | None,
    in_run: tuple[str, ...],
    runs: PathLike | None,
    reporter: Reporter | None,
    track: TrackChoice | None,
) -> Subject:
    """Open a file or, given a run, the first of the files `in_run` that it has."""
    path = Path(file).expanduser()
    if not path.exists() or path.is_dir():
        path = _file_of_run(path, in_run, runs)
    run = open_run(path.parent) if _is_run(path.parent) else None
    table = read_table(path)
    stated = edition or (run.manifest.edition if run else None)
    root = run.folder.parent if run else runs_folder(runs)
    cache = StepCache(root / CACHE, reporter or Reporter())
    return Subject(table, choose_edition(stated, table.labels), run, cache, checked_track(track))


def output_path(output: PathLike | None, *, inputs: Sequence[Path | None]) -> Path | None:
    if not output:
        return None
    path = Path(output).expanduser()
    for source in filter(None, inputs):
        if path.exists() and source.exists() and path.samefile(source):
            raise UsageError(f"Writing {path} would overwrite an input. Name another file.")
    return path


def _is_run(folder: Path) -> bool:
    # Other tools write a manifest.json too.
    return (folder / MANIFEST).is_file() and b'"identity"' in (folder / MANIFEST).read_bytes()


def _file_of_run(path: Path, in_run: tuple[str, ...], runs: PathLike | None) -> Path:
    root = runs_folder(runs)
    if path.suffix.lower() in (".csv", ".zip", ".tsv", ".txt") and not (root / path).is_dir():
        alike = [
            folder / path.name for folder in run_folders(root) if (folder / path.name).exists()
        ]
        newest = max(alike, key=lambda file: file.stat().st_mtime, default=None)
        raise ClefkitError(
            f"{path} does not exist." + (f" Did you mean {newest}?" if newest else "")
        )
    run = open_run(path, runs=runs)
    for name in in_run:
        if (run.folder / name).is_file():
            return run.folder / name
    raise ClefkitError(f"The run '{run.name}' has no {in_run[0]}: its data lacked that split.")
