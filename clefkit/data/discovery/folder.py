"""`DataFolder`: the labels and images of train, valid and test, for one task.

It chooses the layout and the tracks, asks the finders, and remembers their answers. A folder
"follows a layout" if the layout names both its training table and its training images. There,
files that the search adds give a warning, and no error, if they are ambiguous or faulty.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, product
from pathlib import Path
from typing import TypeVar

from clefkit.api import Label, Layout, Task
from clefkit.data.discovery import names
from clefkit.data.discovery.id_lists import IdListFinder
from clefkit.data.discovery.image_finder import ImageFinder
from clefkit.data.discovery.layouts import LayoutFiles
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.names import SPLITS, TRACKS, Track, TrackChoice
from clefkit.data.discovery.rows import Rows
from clefkit.data.discovery.split_finder import SplitFinder, SplitImages
from clefkit.data.discovery.stated import AmbiguityError, Files, StatedFiles
from clefkit.data.discovery.table_file import Kind, TableFile
from clefkit.data.discovery.table_finder import TableFinder
from clefkit.data.tables import lookups
from clefkit.data.tables.cells import Cells
from clefkit.data.tables.findings import bullets
from clefkit.data.tables.reader import gold_faults, usable_as_gold
from clefkit.errors import ClefkitError
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class DataFolder:
    """Files are found on first use. The test split's labels are never read."""

    listing: Listing
    task: Task
    layouts: Sequence[Layout]
    """The first layout that matches a table of the task applies."""
    files: Files = field(default_factory=dict)
    track: TrackChoice | None = None
    """The user's `--track`."""
    tests_on_both: bool = False
    """Whether the edition's submissions hold both tracks, whichever was trained on."""
    doubts: dict[str, None] = field(default_factory=dict, init=False)
    """The warnings from the searches so far, as an ordered set."""
    _rows: dict[tuple[str, Kind], list[Rows]] = field(default_factory=dict, init=False)
    _images: dict[str, SplitImages] = field(default_factory=dict, init=False)

    @property
    def root(self) -> Path:
        return self.listing.root

    @property
    def cache(self) -> StepCache:
        return self.listing.cache

    @cached_property
    def layout(self) -> LayoutFiles:
        choices = [LayoutFiles(layout, self.listing) for layout in self.layouts]
        with_tables = (
            one for one in choices if one.table(self.task, "train") or one.table(self.task, "valid")
        )
        return next(with_tables, choices[0])

    @cached_property
    def tracks(self) -> tuple[Track, ...]:
        """The stated tracks, else those in the layout's training table, else the first found."""
        if self.track:
            return names.tracks_chosen(self.track)
        if in_layout := self._tables.layout_tracks(self.task, "train"):
            return tuple(track for track in TRACKS if track in in_layout)
        trained = (track for track in TRACKS if self._tables.has(self.task, "train", track))
        first: Track = next(chain(trained, filter(self.has_track, TRACKS)), "original")
        return (first,)

    def has_track(self, track: Track) -> bool:
        tables = self.listing.tables if track == "synthetic" else ()
        if any(self.task in file.kinds and file.is_synthetic for file in tables):
            return True
        if any(self._tables.has(self.task, split, track) for split in ("train", "valid")):
            return True
        try:
            return bool(replace(self._splits, doubts={}).test([track], {}).folders)
        except AmbiguityError:
            return True

    def rows(self, split: str, kind: Kind | None = None) -> list[Rows]:
        """Return the label rows of train or valid. `kind` defaults to the task's labels."""
        wanted: Kind = kind or self.task
        if (split, wanted) not in self._rows:
            # The layout's table is used with all its tracks, unless the user chose a track.
            in_layout = [] if self.track else self._tables.layout_tracks(wanted, split)
            find = partial(self._tables.rows, wanted, split, in_layout or self.tracks)
            self._rows[split, wanted] = self._unless_faulty(
                self._unless_ambiguous(find, []), self.layout.table(wanted, split)
            )
        return self._rows[split, wanted]

    def manual_rows(self, split: str) -> list[Rows]:
        has_manual = "manual_concepts" in TASKS[self.task].extra_tables
        return self.rows(split, "manual_concepts") if has_manual else []

    def labels(self, split: str, kind: Kind | None = None) -> dict[str, Label]:
        """Return a split's gold labels. Raise an error if its tables have faults."""
        for rows in self.rows(split, kind):
            usable_as_gold(rows.table, self.cache.reporter)
        labels, faults = join_labels(self.rows(split, kind))
        if faults:
            raise ClefkitError(f"The gold labels cannot be used:{bullets(faults)}")
        return labels

    def images(self, split: str) -> SplitImages:
        if split == "test" and split not in self._images:
            self._images[split] = self._test_images()
        elif split not in self._images:
            labelled = {name: self.rows(name) for name in ("train", "valid")}
            self._images[split] = self._splits.train_or_valid(split, self.tracks, labelled)
        return self._images[split]

    def ids(self, split: str) -> dict[str, Track]:
        """Return a split's IDs in their official order, each with its track."""
        if split != "test" and (rows := self.rows(split)):
            self.labels(split)  # Raises for a faulty table, which may have lost rows.
            return {key: track for one in rows for key, track in one.tracks.items()}
        if faults := self.images(split).faults:
            raise ClefkitError(f"The list of IDs cannot be used:{bullets(faults)}")
        return self.images(split).ids

    def tables_of(self, kind: Kind) -> list[TableFile]:
        """Return the tables of concept names or of attributions, the most trusted first."""
        if stated := self._stated.tables(kind):
            return stated
        named = self.layout.table(kind)
        if named and len(self.tracks) == 1 and self._follows_layout:
            return [named]
        found = [one for one in self.listing.tables if kind in one.kinds and one is not named]
        used = [one for one in found if (names.track_in(*one.parts) or "original") in self.tracks]
        return [*([named] if named else []), *(used or found)]

    def concept_names(self) -> dict[str, str]:
        return self._read_lookup("concept_names", lookups.concept_names)

    def attributions(self) -> dict[str, str]:
        return self._read_lookup("attribution", lookups.attributions)

    def articles(self) -> dict[str, str]:
        return self._read_lookup("attribution", lookups.articles)

    def in_layout(self, path: Path) -> bool:
        """Say whether the layout names this file as a table, of any split."""
        kinds = ("concepts", "manual_concepts", "captions", "ids", "file_names")
        patterns = self.layout.patterns("concept_names", "")
        for kind, split in product(kinds, SPLITS):
            patterns += self.layout.patterns(kind, split)
        return any(file.resolve() == path for one in patterns for file in self.layout.glob(one))

    @cached_property
    def _stated(self) -> StatedFiles:
        return StatedFiles(self.files, self.listing)

    @cached_property
    def _tables(self) -> TableFinder:
        return TableFinder(self.listing, self._stated, self.layout)

    @cached_property
    def _splits(self) -> SplitFinder:
        images = ImageFinder(self.listing, self._stated, self.layout)
        lists = IdListFinder(self.listing, self._stated, self.layout, self._follows_layout)
        return SplitFinder(images, lists, self.doubts)

    @cached_property
    def _follows_layout(self) -> bool:
        """Whether the layout alone gives enough to train on."""
        in_layout = self._tables.layout_tracks(self.task, "train")
        return bool(in_layout and self.layout.image_folders("train"))

    def _read_lookup(self, kind: Kind, read: Callable[[Cells], dict[str, str]]) -> dict[str, str]:
        """Merge the tables of a kind; earlier ones win. Skip a damaged table unless stated."""
        merged: dict[str, str] = {}
        for file in self.tables_of(kind):
            try:
                table = read(file.cells(self.cache.reporter))
                merged = {key: text for key, text in table.items() if text} | merged
            except ClefkitError as error:
                if file in self._stated.tables(kind):
                    raise
                what = kind.replace("_", " ")
                self.cache.reporter.warn(f"A table of {what} is left out. {error}")
        return merged

    def _test_images(self) -> SplitImages:
        labelled = {}
        for split in ("train", "valid"):
            with suppress(AmbiguityError):  # Validating a submission needs no labels.
                labelled[split] = self.rows(split)
        tracks = TRACKS if self.tests_on_both else self.tracks
        if not self._follows_layout or not (in_layout := self._splits.lists.layout_tracks()):
            search = partial(self._splits.test, tracks, labelled)
            return self._unless_ambiguous(search, SplitImages())
        return self._splits.test(tracks if self.track else in_layout, labelled)

    def _unless_faulty(self, tables: list[Rows], named: TableFile | None) -> list[Rows]:
        """In a folder that follows a layout, drop searched tables that have faults, and warn."""
        if self._follows_layout and not (self.track or self.files):
            for rows in tables:
                if rows.file is not named and (faults := gold_faults(rows.table)):
                    self.doubts[f"A table is not used. {faults[0]}"] = None
                    return []
        return tables

    def _unless_ambiguous(self, find: Callable[[], T], fallback: T) -> T:
        """In a folder that follows a layout, turn an ambiguity into a warning and `fallback`."""
        try:
            return find()
        except AmbiguityError as error:
            if not self._follows_layout or self.track:
                raise
            self.doubts[f"None of these is used. {error}"] = None
            return fallback


def join_labels(tables: Sequence[Rows]) -> tuple[dict[str, Label], list[str]]:
    """Merge the labels of a split's tables. Also return a fault for each table that repeats IDs."""
    labels: dict[str, Label] = {}
    faults = []
    for rows in tables:
        if repeated := labels.keys() & rows.tracks:
            faults.append(f"{rows.file.path}: repeated ID: another table has {min(repeated)} too")
        labels |= rows.labels
    return labels, faults
