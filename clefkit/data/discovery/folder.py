"""A data folder as splits: the rows and the images of train, valid and test."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

from clefkit.api import Layout, Task
from clefkit.api.records import Label
from clefkit.data.discovery import names
from clefkit.data.discovery.ambiguity import AmbiguityError
from clefkit.data.discovery.id_lists import ListFinder
from clefkit.data.discovery.images import ImageFinder
from clefkit.data.discovery.layouts import LayoutFiles
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.names import SPLITS, TRACKS, Track, TrackChoice
from clefkit.data.discovery.rows import Rows
from clefkit.data.discovery.splits import SplitFinder, SplitImages
from clefkit.data.discovery.stated import Files, StatedFiles
from clefkit.data.discovery.table_file import Kind, TableFile
from clefkit.data.discovery.tables import TableFinder
from clefkit.data.tables import lookups
from clefkit.data.tables.cells import Cells
from clefkit.data.tables.findings import bullets
from clefkit.data.tables.reader import gold_faults, usable_as_gold
from clefkit.errors import ClefkitError
from clefkit.store.steps import StepCache

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class DataFolder:
    """Files are looked for when they are asked for. A test split's labels are never used."""

    listing: Listing
    task: Task
    layouts: Sequence[Layout]
    """The first that names a table of the task is followed."""
    files: Files = field(default_factory=dict)
    track: TrackChoice | None = None
    """As the user stated it."""
    tests_on_both: bool = False
    """Whether the edition's submissions hold both tracks, whichever was trained on."""
    doubts: dict[str, None] = field(default_factory=dict, init=False)
    """The warnings about what was asked for so far."""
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
        """The stated ones, else those of the layout's training table, else the first there is."""
        if self.track:
            return names.tracks_chosen(self.track)
        if in_layout := self._tables.layout_tracks(self.task, "train"):
            return tuple(track for track in TRACKS if track in in_layout)
        trained = (track for track in TRACKS if self._tables.has(self.task, "train", track))
        first: Track = next(chain(trained, filter(self.has_track, TRACKS)), "original")
        return (first,)

    def has_track(self, track: Track) -> bool:
        if track == "synthetic" and self._tables.has_synthetic_table(self.task):
            return True
        if any(self._tables.has(self.task, split, track) for split in ("train", "valid")):
            return True
        try:
            return bool(replace(self._splits, doubts={}).test([track], {}).folders)
        except AmbiguityError:
            return True

    def rows(self, split: str, kind: Kind | None = None) -> list[Rows]:
        """Return the labels of train or valid: those of the task, unless `kind` names others."""
        wanted: Kind = kind or self.task
        if (split, wanted) not in self._rows:
            # What the layout names is taken whole, unless a track was asked for.
            in_layout = [] if self.track else self._tables.layout_tracks(wanted, split)
            find = partial(self._tables.rows, wanted, split, in_layout or self.tracks)
            self._rows[split, wanted] = self._sound(
                self._unless_ambiguous(find, []), self.layout.table(wanted, split)
            )
        return self._rows[split, wanted]

    def labels(self, split: str, kind: Kind | None = None) -> dict[str, Label]:
        """Return a split's gold labels, or refuse tables that have faults."""
        for rows in self.rows(split, kind):
            usable_as_gold(rows.table, self.cache.reporter)
        labels, faults = joined(self.rows(split, kind))
        if faults:
            raise ClefkitError(f"The gold labels cannot be used:{bullets(faults)}")
        return labels

    def images(self, split: str) -> SplitImages:
        if split not in self._images:
            self._images[split] = (
                self._test_images()
                if split == "test"
                else self._splits.labelled(
                    split, self.tracks, {one: self.rows(one) for one in ("train", "valid")}
                )
            )
        return self._images[split]

    def ids(self, split: str) -> dict[str, Track]:
        """Return a split's IDs in their official order, each with its track."""
        if split != "test" and (rows := self.rows(split)):
            self.labels(split)  # A table with faults may have lost rows.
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
        own = [one for one in found if (names.track_in(*one.parts) or "original") in self.tracks]
        return [*([named] if named else []), *(own or found)]

    def concept_names(self) -> dict[str, str]:
        return self._merged("concept_names", lookups.concept_names)

    def concept_names_by_layout(self) -> dict[str, str]:
        """Return the names that release 0.1.0 read. Its models have them in their keys."""
        file = self.layout.table("concept_names")
        return file.cells().pairs() if file else {}

    def attributions(self) -> dict[str, str]:
        return self._merged("attribution", lookups.attributions)

    def in_layout(self, path: Path) -> bool:
        """Say whether the layout names this file as a table, of any split."""
        kinds = ("concepts", "manual_concepts", "captions", "ids", "file_names")
        patterns = self.layout.patterns("concept_names", "")
        patterns += [
            one for kind in kinds for split in SPLITS for one in self.layout.patterns(kind, split)
        ]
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
        lists = ListFinder(self.listing, self._stated, self.layout, self._follows_layout)
        return SplitFinder(images, lists, self.doubts)

    @cached_property
    def _follows_layout(self) -> bool:
        """Whether the layout alone gives enough to train on."""
        in_layout = self._tables.layout_tracks(self.task, "train")
        return bool(in_layout and self.layout.image_folders("train"))

    def _merged(self, kind: Kind, read: Callable[[Cells], dict[str, str]]) -> dict[str, str]:
        """A damaged table that was not stated costs its own entries, and no more."""
        merged: dict[str, str] = {}
        for file in self.tables_of(kind):
            try:
                table = read(file.cells(self.cache.reporter))
                merged = {key: text for key, text in table.items() if text} | merged
            except ClefkitError as error:
                if file in self._stated.tables(kind):
                    raise
                self.cache.reporter.warn(
                    f"A table of {kind.replace('_', ' ')} is left out. {error}"
                )
        return merged

    def _test_images(self) -> SplitImages:
        labelled = {}
        for split in ("train", "valid"):
            with suppress(AmbiguityError):  # A submission can be validated all the same.
                labelled[split] = self.rows(split)
        tracks = TRACKS if self.tests_on_both else self.tracks
        if not self._follows_layout or not (in_layout := self._splits.lists.layout_tracks()):
            search = partial(self._splits.test, tracks, labelled)
            return self._unless_ambiguous(search, SplitImages())
        return self._splits.test(tracks if self.track else in_layout, labelled)

    def _sound(self, tables: list[Rows], named: TableFile | None) -> list[Rows]:
        """Beside a layout's files, a table with faults that the search found is passed over."""
        for rows in tables if self._follows_layout and not (self.track or self.files) else ():
            if rows.file is not named and (faults := gold_faults(rows.table)):
                self.doubts[f"A table is not used. {faults[0]}"] = None
                return []
        return tables

    def _unless_ambiguous(self, find: Callable[[], T], nothing: T) -> T:
        """Other files never stop a folder that follows a layout: it goes without, and says so."""
        try:
            return find()
        except AmbiguityError as error:
            if not self._follows_layout or self.track:
                raise
            self.doubts[f"None of these is used. {error}"] = None
            return nothing


def joined(tables: Sequence[Rows]) -> tuple[dict[str, Label], list[str]]:
    """Return the labels of a split's tables, and a fault for each that repeats another's IDs."""
    labels: dict[str, Label] = {}
    faults = []
    for rows in tables:
        if repeated := labels.keys() & rows.tracks:
            faults.append(f"{rows.file.path}: repeated ID: another table has {min(repeated)} too")
        labels |= rows.labels
    return labels, faults
