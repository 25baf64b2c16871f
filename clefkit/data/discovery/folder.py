"""`DataFolder`: the labels and images of train, valid and test, for one task.

It chooses the tracks, asks the finders, and remembers their answers. It also holds the policy for
a table or a test split that is ambiguous or faulty: that is an error, unless `_leave_out` lets
the command go on without it.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, product
from pathlib import Path

from clefkit.api import Label, Layout, Task
from clefkit.data.discovery import names
from clefkit.data.discovery.candidates import AmbiguityError, Candidates, Files, Source
from clefkit.data.discovery.images import ImageFinder, SplitImages
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.names import SPLITS, TRACKS, Track, TrackChoice
from clefkit.data.discovery.rows import LabelFinder, Rows, join_labels, join_tracks
from clefkit.data.discovery.table_file import Kind, TableFile
from clefkit.data.discovery.unlisted import TestFinder
from clefkit.data.tables import lookups
from clefkit.data.tables.findings import bullets
from clefkit.data.tables.lookups import Cells
from clefkit.data.tables.reader import usable_as_gold
from clefkit.errors import ClefkitError
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS


@dataclass(frozen=True, kw_only=True)
class DataFolder:
    """A data set whose files are found on first use. The test split's labels are never read."""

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
    def candidates(self) -> Candidates:
        return Candidates(self.listing, self.files, self.layouts, self.task)

    @cached_property
    def tracks(self) -> tuple[Track, ...]:
        """The stated tracks, else those in the layout's training table, else the first found."""
        if self.track:
            return names.tracks_chosen(self.track)
        if in_layout := self._labels.layout_tracks(self.task, "train"):
            return tuple(track for track in TRACKS if track in in_layout)
        trained = (track for track in TRACKS if self._labels.has(self.task, "train", track))
        first: Track = next(chain(trained, filter(self.has_track, TRACKS)), "original")
        return (first,)

    def has_track(self, track: Track) -> bool:
        tables = self.listing.tables if track == "synthetic" else ()
        if any(self.task in file.kinds and file.is_synthetic for file in tables):
            return True
        if any(self._labels.has(self.task, split, track) for split in ("train", "valid")):
            return True
        try:
            return bool(TestFinder(self.candidates, {}).test([track]).folders)
        except AmbiguityError:
            return True

    def rows(self, split: str, kind: Kind | None = None) -> list[Rows]:
        """Return the label rows of train or valid. `kind` defaults to the task's labels."""
        wanted: Kind = kind or self.task
        if (split, wanted) not in self._rows:
            self._rows[split, wanted] = self._find_rows(split, wanted)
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
            self._images[split] = self._find_test_images()
        elif split not in self._images:
            labelled = {name: self.rows(name) for name in ("train", "valid")}
            finder = ImageFinder(self.candidates, labelled)
            self._images[split] = finder.train_or_valid(split, self.tracks)
        return self._images[split]

    def ids(self, split: str) -> dict[str, Track]:
        """Return a split's IDs in their official order, each with its track."""
        if split != "test" and (tables := self.rows(split)):
            self.labels(split)  # Raises for a faulty table, which may have lost rows.
            return {key: track for rows in tables for key, track in rows.tracks.items()}
        if faults := self.images(split).faults:
            raise ClefkitError(f"The list of IDs cannot be used:{bullets(faults)}")
        return self.images(split).ids

    def tables_of(self, kind: Kind) -> list[TableFile]:
        """Return the tables of concept names or of attributions, the most trusted first."""
        if stated := self.candidates.stated_tables(kind):
            return list(stated)
        named = self.candidates.layout_tables(kind)
        if named and len(self.tracks) == 1 and self.candidates.follows_layout:
            return list(named)
        found = [file for file in self.listing.tables if kind in file.kinds and file not in named]
        return [*named, *([file for file in found if file.track in self.tracks] or found)]

    def concept_names(self) -> dict[str, str]:
        return self._read_lookup("concept_names", lookups.concept_names)

    def attributions(self) -> dict[str, str]:
        return self._read_lookup("attribution", lookups.attributions)

    def articles(self) -> dict[str, str]:
        return self._read_lookup("attribution", lookups.articles)

    def in_layout(self, path: Path) -> bool:
        """Say whether the layout names this file as a table, of any split."""
        kinds = ("concepts", "manual_concepts", "captions", "ids", "file_names")
        patterns = self.candidates.patterns("concept_names", "")
        for kind, split in product(kinds, SPLITS):
            patterns += self.candidates.patterns(kind, split)
        matches = chain.from_iterable(map(self.candidates.glob, patterns))
        return any(file.resolve() == path for file in matches)

    @cached_property
    def _labels(self) -> LabelFinder:
        return LabelFinder(self.candidates)

    def _leave_out(self, sources: Collection[Source], warning: str) -> bool:
        """Warn and return True if the command may go on without a part that is in doubt.

        It may if only the search found that part, the layout gives enough to train on, and the user
        asked for no track. So a table that is put beside a layout's files cannot stop a build.
        """
        if set(sources) != {"search"} or not self.candidates.follows_layout or self.track:
            return False
        self.doubts[warning] = None
        return True

    def _find_rows(self, split: str, kind: Kind) -> list[Rows]:
        # The layout's table is used with all its tracks, unless the user chose a track.
        tracks = ([] if self.track else self._labels.layout_tracks(kind, split)) or self.tracks
        try:
            found = [rows for track in tracks for rows in self._labels.rows(kind, split, track)]
        except AmbiguityError as error:
            if self._leave_out(error.sources, f"None of these is used. {error}"):
                return []
            raise
        for rows in found:
            faults = rows.faults
            if faults and self._leave_out([rows.source], f"A table is not used. {faults[0]}"):
                return []
        return join_tracks(found)

    def _find_test_images(self) -> SplitImages:
        labelled = {}
        for split in ("train", "valid"):
            with suppress(AmbiguityError):  # Validating a submission needs no labels.
                labelled[split] = self.rows(split)
        finder = TestFinder(self.candidates, labelled)
        tracks: Sequence[Track] = TRACKS if self.tests_on_both else self.tracks
        if self.candidates.follows_layout and not self.track:
            tracks = finder.layout_tracks() or tracks
        try:
            images = finder.test(tracks)
        except AmbiguityError as error:
            if self._leave_out(error.sources, f"None of these is used. {error}"):
                return SplitImages()
            raise
        self.doubts.update(dict.fromkeys(images.doubts))
        return images

    def _read_lookup(self, kind: Kind, read: Callable[[Cells], dict[str, str]]) -> dict[str, str]:
        """Merge the tables of a kind; earlier ones win. Skip a damaged table unless stated."""
        merged: dict[str, str] = {}
        for file in self.tables_of(kind):
            try:
                table = read(file.cells(self.cache.reporter))
                merged = {key: text for key, text in table.items() if text} | merged
            except ClefkitError as error:
                if file in self.candidates.stated_tables(kind):
                    raise
                what = kind.replace("_", " ")
                self.cache.reporter.warn(f"A table of {what} is left out. {error}")
        return merged
