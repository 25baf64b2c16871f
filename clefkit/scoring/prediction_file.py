"""A file to score or validate: its run, its edition, and the part of the data that it covers."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, get_args

from clefkit.api import Edition, Reporter
from clefkit.data.config import configured_data
from clefkit.data.discovery.candidates import resolve_keeping_name
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.listing import holds_images, open_table
from clefkit.data.discovery.names import TRACKS, Track, TrackChoice, checked_track, tracks_chosen
from clefkit.data.discovery.rows import Subsets, divide_ids, divide_rows
from clefkit.data.discovery.table_file import TableFile
from clefkit.data.redrawn import MergedFolder, TuneFolder
from clefkit.data.sample import ID_PREFIX, cached_sample
from clefkit.data.tables.id_column import KnownIds
from clefkit.data.tables.reader import Table, read_table
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.loader import registry
from clefkit.output import WarningLog, default_reporter
from clefkit.scoring.editions import EditionChoice, choose_edition, open_data, open_data_of
from clefkit.scoring.overwriting import data_paths_of, is_run, refuse_overwrite
from clefkit.store.runs import (
    CACHE,
    TUNE_PREDICTIONS,
    VALID_GOLD,
    VALID_PREDICTIONS,
    PathLike,
    Run,
    data_folder_of,
    open_run,
    restore_runs,
    run_folders,
    runs_folder,
)
from clefkit.store.steps import StepCache

ScoredSplit: TypeAlias = Literal["tune", "valid"]

_FILES_BY_SPLIT = {"tune": TUNE_PREDICTIONS, "valid": VALID_PREDICTIONS}


class Split(NamedTuple):
    """The part of a data set that a prediction file covers."""

    folder: DataFolder
    """Set to the file's tracks."""
    name: str
    ids: dict[str, Track]


@dataclass(frozen=True)
class PredictionFile:
    table: Table
    edition: Edition
    run: Run | None
    """The run in whose folder the file lies."""
    cache: StepCache
    track: TrackChoice | None
    """The user's choice. If None, the file's IDs decide."""
    encoding: str | None
    split: ScoredSplit = "valid"
    """With `tune`, only its rows of the training set count. Else its IDs decide."""

    @property
    def reporter(self) -> Reporter:
        return self.cache.reporter

    @property
    def scored_run(self) -> Run | None:
        """`run`, if this file is the one that its build scored on the split."""
        return self.run if self.table.path.name == _FILES_BY_SPLIT[self.split] else None

    @property
    def labels_at_build(self) -> str:
        """The hash of the labels that the build scored this file against, if that is known."""
        if not (run := self.scored_run):
            return ""
        data = run.manifest.data
        return data.tune_labels if self.split == "tune" else data.valid_labels

    def data(self, data: PathLike | None) -> DataFolder | None:
        """Return the stated data, else the run's, else the configured data, else the sample."""
        run, task = self.run, self.table.task
        root = data_folder_of(run) if run and not data and data_folder_of(run).is_dir() else None
        root = root or configured_data(data)
        is_of_sample = not run or run.manifest.data.sample
        if (
            root is None
            and is_of_sample
            and next(iter(self.table.labels), "").startswith(ID_PREFIX)
        ):
            root = cached_sample(self.cache)
        if root is None:
            return None
        if run and root == data_folder_of(run):
            folder = open_data_of(run, task, self.cache, self.edition, self.encoding)
            folder = replace(folder, track=self.track or folder.track)
        else:
            folder = self.open_data(root)
        if run and self.is_merged and self.split == "valid":
            return MergedFolder.of(folder, drawn_from=("train", "valid"), run=run.folder)
        return self.on_split(folder)

    def on_split(self, folder: DataFolder) -> DataFolder:
        """Return the folder or, to score on tune, one whose valid is this file's training rows."""
        if self.split == "valid":
            return folder
        drawn_from = ("train", "valid") if self.is_merged else ("train",)
        return TuneFolder.of(folder, drawn_from=drawn_from, tune=self.table.labels.keys())

    @property
    def is_merged(self) -> bool:
        """Whether its run has `split.scheme=merged`."""
        return self.run is not None and VALID_GOLD in self.run.manifest.files

    def open_data(self, root: Path, *, search: bool = True) -> DataFolder:
        return open_data(
            root,
            self.table.task,
            self.cache,
            self.edition,
            track=self.track,
            files=None if search else {},
            search=search,
            encoding=self.encoding,
        )

    def open_table(self, path: Path) -> TableFile:
        return open_table(path, self.cache, self.encoding, lambda: self.table.labels)

    def ids_in(self, source: PathLike | None) -> Collection[str]:
        """Return the IDs of all splits in a table or a data folder, by default this file's data."""
        ids: set[str] = set()
        path = Path(source).expanduser() if source else None
        with suppress(ClefkitError):  # The search for the file's own split reports it.
            if path and not holds_images(path, self.cache):
                return self.open_table(path).read("ids").labels
            if folder := self.open_data(resolve_keeping_name(path)) if path else self.data(None):
                ids |= folder.listing.image_ids
                for split in ("valid", "train"):
                    ids.update(*(rows.tracks for rows in folder.rows(split)))
        return ids

    def check_output(
        self, path: Path, inputs: Iterable[Path], data: Iterable[PathLike | None]
    ) -> None:
        """Refuse to write over this file, the other inputs, a run or the data."""
        folders = [Path(place).expanduser().resolve() for place in data if place]
        run_data = data_paths_of(self.run) if self.run else []
        refuse_overwrite(path, [self.table.path, *inputs], [*folders, *run_data], self.cache)

    def split_in(self, folder: DataFolder) -> Split | None:
        """Return the split and tracks of `folder` that have the most of this file's IDs."""
        predicted = self.table.labels.keys()
        choices: list[TrackChoice] = [] if self.track else [*TRACKS, "both"]
        variants = [
            folder,
            *(replace(folder, track=track) for track in choices if track != folder.track),
        ]
        is_test = any(split == "test" for split, _ in divide_ids(predicted))
        order = ("test", "valid", "train") if is_test else ("valid", "test", "train")
        best, most = None, 0
        for split in ["valid"] if self.split == "tune" else order:
            for variant in variants:
                try:
                    ids = variant.ids(split)
                except ClefkitError:
                    if variant is folder or variant.tracks == self._tracks != folder.tracks:
                        raise
                    continue  # The error is in a track that the file does not cover.
                if (shared := len(predicted & ids)) > most:
                    best, most = Split(variant, split, ids), shared
                if most == len(predicted):
                    return best
            if 2 * most > len(predicted):
                break
        return best

    @property
    def _tracks(self) -> tuple[Track, ...]:
        marked = {track for _, track in divide_ids(self.table.labels)}
        return tuple(track for track in TRACKS if track in marked)


def open_prediction_file(
    file: PathLike,
    edition: EditionChoice,
    runs: PathLike | None,
    reporter: Reporter | None,
    *,
    track: TrackChoice | None,
    encoding: str | None,
    column: str | None,
    ids_from: PathLike | None,
    split: ScoredSplit | None = None,
    in_run: tuple[str, ...] = (),
) -> PredictionFile:
    """Open a file. If `file` names a run, open its file for `split`, or the first of `in_run`.

    `ids_from` is a table or a data folder, whose IDs tell the file's header and its column of IDs.
    """
    if split not in (None, *(splits := get_args(ScoredSplit))):
        raise UsageError(
            f"The split '{split}' cannot be scored. {did_you_mean(str(split), splits)}"
        )
    path = Path(file).expanduser()
    if not path.exists():
        restore_runs(path.parent.parent)  # A killed build may have moved the file's run aside.
    if not path.exists() or path.is_dir():
        path = _file_of_run(path, in_run or (_FILES_BY_SPLIT[split or "valid"],), runs)
    reporter = reporter or default_reporter()
    run = _run_beside(path, reporter)
    is_tune = run and path.name == TUNE_PREDICTIONS and not in_run
    own: ScoredSplit = "tune" if is_tune else "valid"
    if run and split not in (None, own) and path.name in (TUNE_PREDICTIONS, *run.manifest.files):
        raise UsageError(f"{path} is not about {split}. Give the run's name in place of its file.")
    stated = edition or (_edition_of(run) if run else None)
    root = run.root if run else runs_folder(runs)
    cache = StepCache(root / CACHE, WarningLog(reporter))

    def read(known: KnownIds) -> PredictionFile:
        table = read_table(path, encoding=encoding, column=column, known=known)
        chosen = choose_edition(stated, table.labels)
        return PredictionFile(
            table, chosen, run, cache, checked_track(track), encoding, split or own
        )

    # Finding the data needs the file's task, so a first reading does without the data's IDs.
    return read(lambda: read(tuple).ids_in(ids_from))


def _edition_of(run: Run) -> str:
    if run.manifest.edition_source:
        raise UsageError(
            f"The edition of '{run.name}' is a local class, and scoring runs no code that came "
            "with a run. Give your own file, as in --edition ./mine.py:Mine."
        )
    return registry.find("edition", run.manifest.edition).cls.name


def _run_beside(file: Path, reporter: Reporter) -> Run | None:
    """Return the run that holds a file. If it is damaged, warn: scoring can do without it."""
    if not is_run(file.parent):
        return None
    try:
        return open_run(file.parent)
    except ClefkitError as error:
        reporter.warn(f"{file.name} is read without its run. {error}")
        return None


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
    if TUNE_PREDICTIONS in in_run and run.tune_scores:
        folder, file = (shlex.quote(str(run.folder / name)) for name in ("", TUNE_PREDICTIONS))
        raise ClefkitError(
            f"The run '{run.name}' has not kept its predictions for tune. To write them, run: "
            f"clefkit run predict {folder} --split tune --out {file}"
        )
    if TUNE_PREDICTIONS in in_run:
        raise ClefkitError(f"The run '{run.name}' has a member with no rows for tune.")
    raise ClefkitError(f"The run '{run.name}' has no {in_run[0]}: its data lacked that split.")


@dataclass(frozen=True)
class Selection:
    """The part of a gold table or a list of IDs that a prediction file covers."""

    ids: dict[str, Track]
    """In their given order, each with its track."""
    split: str | None
    """The split of `ids`, if other splits were left out."""
    other_track: set[str]
    """The IDs that were left out because they belong to another track."""

    def __str__(self) -> str:
        tracks = set(self.ids.values())
        track = f"the {tracks.pop()} track" if len(tracks) == 1 else "both tracks"
        return f"{self.split} in {track}" if self.split else track


def select_rows(
    file: TableFile, table: Table, predicted: Collection[str], track: TrackChoice | None
) -> Selection:
    """Select the rows of a table, as `select` does."""
    # A table named after the predictions' split is taken whole, whatever split its IDs name.
    is_whole = any(split in (file.split, None) for split, _ in divide_ids(predicted))
    subsets = divide_rows(file, table, file.split if is_whole else None)
    return select(list(table.labels), subsets, predicted, track, file.path)


def select(
    ids: Sequence[str],
    subsets: Subsets,
    predicted: Collection[str],
    track: TrackChoice | None,
    source: Path,
) -> Selection:
    """Select the split with the most predicted IDs, and any other that is over half predicted.

    Within those splits, keep `track` if given, or else each track that has a predicted ID.
    """
    shared: Counter[str | None] = Counter()
    sizes: Counter[str | None] = Counter()
    for (split, _), subset in subsets.items():
        shared[split] += sum(image_id in predicted for image_id in subset)
        sizes[split] += len(subset)
    most = max(shared.values(), default=0)
    # Rows of an unknown split are never left out.
    splits = {
        split for split, n in shared.items() if n == most or 2 * n > sizes[split] or split is None
    }
    tracks = {key: own for (split, own), some in subsets.items() if split in splits for key in some}
    present = set(tracks.values())
    covered = {tracks[image_id] for image_id in predicted if image_id in tracks}
    wanted = set(tracks_chosen(track)) if track else covered or present
    if absent := wanted - present:
        raise ClefkitError(
            f"{source} has no {absent.pop()} track for this file. Leave out --track."
        )
    return Selection(
        ids={image_id: tracks[image_id] for image_id in ids if tracks.get(image_id) in wanted},
        split=splits.pop() if len(splits) == 1 < len(sizes) else None,
        other_track={image_id for image_id, own in tracks.items() if own not in wanted},
    )
