"""Chooses the label table for each split and track, and divides a table that pools several.

A row's split comes from the table's name, else a `split` column, else its ID, else the table's
folders, else its image's folder. Its track comes from a `track` column, else its ID, else the path.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar

from clefkit.api import Label
from clefkit.data.discovery import names
from clefkit.data.discovery.candidates import (
    OF_ONE_SPLIT,
    AmbiguityError,
    Candidates,
    Group,
    Source,
    files_key,
    first_offers,
    searched,
)
from clefkit.data.discovery.names import Track
from clefkit.data.discovery.table_file import Kind, TableFile
from clefkit.data.tables.findings import fatal
from clefkit.data.tables.headings import plain_heading
from clefkit.data.tables.reader import Table, gold_faults

T = TypeVar("T")

UNKNOWN_SPLIT = fatal("unknown split: it must be train, valid or test")
_SPLIT_HEADINGS = ("split", "subset", "partition")

Subsets: TypeAlias = dict[tuple[str | None, Track], list[str]]
"""IDs by split and track. The split is None where nothing names it."""


@dataclass(frozen=True)
class Rows:
    """The rows that one table of labels, or one list of IDs, has for a split."""

    file: TableFile
    kind: Kind
    source: Source
    tracks: dict[str, Track]
    """The rows' IDs in the table's order, each with its track."""

    @property
    def table(self) -> Table:
        return self.file.read(self.kind)

    @property
    def labels(self) -> dict[str, Label]:
        labels = self.table.labels
        return {image_id: labels[image_id] for image_id in self.tracks}

    @property
    def faults(self) -> list[str]:
        """What keeps the table from being used. A faulty table of file names raises when read."""
        if self.kind == "file_names":
            return []
        return gold_faults(self.table, ids_only=self.kind == "ids")


def join_tracks(parts: Iterable[Rows]) -> list[Rows]:
    """Join the rows that one table gives to several tracks, in that table's order."""
    joined: dict[TableFile, Rows] = {}
    for rows in parts:
        if earlier := joined.get(rows.file):
            tracks = earlier.tracks | rows.tracks
            ids = rows.file.ids(rows.kind)
            rows = replace(earlier, tracks={key: tracks[key] for key in ids if key in tracks})
        joined[rows.file] = rows
    return list(joined.values())


def join_labels(tables: Sequence[Rows]) -> tuple[dict[str, Label], list[str]]:
    """Merge the labels of a split's tables. Also return a fault for each table that repeats IDs."""
    labels: dict[str, Label] = {}
    faults = []
    for rows in tables:
        if repeated := labels.keys() & rows.tracks:
            faults.append(f"{rows.file.path}: repeated ID: another table has {min(repeated)} too")
        labels |= rows.labels
    return labels, faults


@dataclass
class LabelFinder:
    candidates: Candidates
    _divided: dict[tuple[TableFile, Kind, str | None], Subsets] = field(default_factory=dict)

    def rows(self, kind: Kind, split: str, track: Track) -> list[Rows]:
        """Return the rows of a split and track: from all stated tables, or else from one table."""

        def check(file: TableFile, source: Source) -> Rows | None:
            own_split = split if source in OF_ONE_SPLIT else self._split_of_table(file, kind)
            if own_split not in (split, None):
                return None
            if (ids := self._divide(file, kind, own_split).get((split, track))) is None:
                return None
            rows = Rows(file, kind, source, dict.fromkeys(ids, track))
            is_likely = source != "search" or file.is_named_as_labels or self._has_images(rows)
            return rows if is_likely else None

        offers = first_offers(self._groups(kind, split, track), check)
        if any(rows.source == "search" for rows in offers):
            return [self._sole_table(offers, kind, split, track)]
        return offers

    def has(self, kind: Kind, split: str, track: Track) -> bool:
        try:
            return bool(self.rows(kind, split, track))
        except AmbiguityError:
            return True

    def layout_tracks(self, kind: Kind, split: str) -> list[Track]:
        """Return the tracks in the layout's table, if that is in use."""
        files = self.candidates.table_in_use(kind, split)
        return [track for file in files for _, track in self._divide(file, kind, split)]

    def _groups(self, kind: Kind, split: str, track: Track) -> Iterator[Group[TableFile]]:
        candidates = self.candidates
        yield candidates.stated_tables(kind, split)
        yield candidates.stated_tables(kind)
        named = candidates.layout_tables(kind, split)
        # If the layout matches no training table, its match for valid may be a file of
        # predictions, so it must compete with what the search finds.
        if named and (kind == "manual_concepts" or candidates.layout_tables(kind, "train")):
            yield named
        tables = candidates.listing.tables
        found = [file for file in tables if kind in file.kinds]
        if not found and kind == "captions":
            found = [file for file in tables if file.could_hold_captions]
        # JSON Lines beside a CSV table is most often a team's export of it.
        for files in (
            [file for file in found if not file.is_json_lines],
            [file for file in found if file.is_json_lines],
        ):
            labels = [file for file in files if file.is_named_as_labels and file not in named]
            # A synthetic table is large, so for the original track it is only a last resort.
            yield named | searched(
                file for file in labels if track == "synthetic" or not file.is_synthetic
            )
            yield searched(labels)
            yield searched(file for file in files if not file.is_named_as_labels)

    def _sole_table(self, offers: list[Rows], kind: Kind, split: str, track: Track) -> Rows:
        """Return the first offer, or raise an `AmbiguityError` if it may be the wrong one."""
        training = None
        if kind == "manual_concepts":
            training = self._training_table("concepts", track)
        elif split == "valid":
            training = self._training_table(kind, track)
            if training and (pooled := [rows for rows in offers if rows.file is training]):
                # The training table pools valid too. Only tables named like it compete with it.
                others = (rows for rows in offers if rows.file is not training)
                offers = pooled + [rows for rows in others if self._is_named_like(rows, training)]
        if len(offers) > 1:
            offers = list(filter(self._has_images, offers)) or offers
        first, sources = offers[0], [rows.source for rows in offers]
        subset = f"synthetic {split}" if track == "synthetic" else split
        what = f"{subset} {kind.replace('_', ' ')}"
        # Suggest a key with no split for a pooled table, or all its rows would go to that split.
        is_pooled = any(len(rows.tracks) < len(rows.table.labels) for rows in offers)
        for other in offers[1:]:
            if other.labels != first.labels:
                raise AmbiguityError(
                    f"Two tables that differ could be the {what}: {first.file.path} "
                    f"({len(first.tracks):,} rows) and {other.file.path} "
                    f"({len(other.tracks):,} rows).",
                    files_key(kind, None if is_pooled else split),
                    sources,
                )
        if not training or first.source == "layout":
            return first
        if not any(self._is_named_like(rows, training) for rows in offers):
            # Nobody would notice if a model were scored against its own predictions.
            raise AmbiguityError(
                f"{first.file.path} could be the {what} or something else, such as predictions: "
                f"it is not named like the training table {training.path}.",
                files_key(kind, split),
                sources,
            )
        return first

    def _training_table(self, kind: Kind, track: Track) -> TableFile | None:
        try:
            return next((rows.file for rows in self.rows(kind, "train", track)), None)
        except AmbiguityError:  # Scoring needs no training table.
            return None

    def _is_named_like(self, rows: Rows, training: TableFile) -> bool:
        """Say whether a table's path adds no word, such as `_knn` or `backup/`, to `training`'s."""
        pair = (rows.file, training)
        if names.custom_words(training.stem):  # The team names its files in its own way.
            same_name = rows.file.is_named_as_labels >= training.is_named_as_labels
        else:
            label_word = [bool(names.words(file.stem) & names.LABEL_WORDS) for file in pair]
            numbers = [set(re.findall("[0-9]+", file.stem)) for file in pair]
            adds_nothing = names.is_standard(rows.file.stem) and numbers[0] <= numbers[1]
            same_name = adds_nothing and label_word[0] >= label_word[1]
        words = [set().union(*map(names.custom_words, file.directory.parts)) for file in pair]
        lies_with_images = any(
            folder.path.is_relative_to(rows.file.directory.path) and folder.has_any(rows.tracks)
            for folder in self.candidates.listing.directories
        )
        return same_name and (not words[0] > words[1] or lies_with_images)

    def _has_images(self, rows: Rows) -> bool:
        folders = list(self.candidates.listing.directories)
        for split in (None, *names.SPLITS):
            folders += self.candidates.stated_folders(split)
        return any(folder.has_any(rows.tracks) for folder in folders)

    def _split_of_table(self, file: TableFile, kind: Kind) -> str | None:
        """Return the split of all the table's rows, or None if each row needs its own."""
        candidates = self.candidates
        if file in candidates.stated_tables(kind):
            return None
        if file.split != "train" or candidates.stated_tables(kind, "valid"):
            return file.split
        # `train_data/` may be a team's name for the whole download, if valid has no table.
        tables = candidates.listing.tables
        has_valid = any(table.split == "valid" and kind in table.kinds for table in tables)
        return "train" if has_valid or file in candidates.layout_tables(kind, "train") else None

    def _divide(self, file: TableFile, kind: Kind, split: str | None) -> Subsets:
        """Group a table's IDs as `divide_rows` does, and then give every ID a split."""
        if (file, kind, split) not in self._divided:
            table = file.read(kind)
            subset_of: dict[str, tuple[str, Track]] = {}
            for (known, track), ids in divide_rows(file, table, split).items():
                if known:
                    subset_of |= dict.fromkeys(ids, (known, track))
                else:
                    splits = self._splits_by_folder(set(ids))
                    subset_of |= {key: (splits.get(key, "train"), track) for key in ids}
            divided: Subsets = {}
            for image_id in table.labels:
                divided.setdefault(subset_of[image_id], []).append(image_id)
            if not divided:  # Keep a table with no readable row, so that its faults are reported.
                divided[split or names.split_in(*file.parts) or "train", file.track] = []
            self._divided[file, kind, split] = divided
        return self._divided[file, kind, split]

    def _splits_by_folder(self, labelled: set[str]) -> dict[str, str]:
        """Return the split of each image that lies in a split's folder."""
        splits: dict[str, str] = {}
        folders = self.candidates.listing.directories
        for split in names.SPLITS:  # A copy in valid or test keeps an image out of training.
            found = (folder for folder in folders if folder.split == split)
            for folder in self.candidates.stated_folders(split) or found:
                ids = labelled.intersection(folder.images)
                if split == "test" and 2 * len(ids) < len(folder.images):
                    # The table has no test labels, so these strayed here if they are elsewhere too.
                    elsewhere = (other.images for other in folders if other.split != "test")
                    ids = ids.difference(*elsewhere)
                splits |= dict.fromkeys(ids, split)
        return splits


def divide_ids(ids: Iterable[str], folders: tuple[str, ...] = ()) -> Subsets:
    """Group IDs by the split and track that they name, else that their `folders` name."""
    groups = names.by_prefix(ids)
    tracks, folder_split = names.tracks_of(groups, folders), names.split_in(*folders)
    subsets: Subsets = {}
    for prefix, group in groups.items():
        split = names.split_in(names.dev_as_valid(prefix, groups)) or folder_split
        subsets.setdefault((split, tracks[prefix]), []).extend(group)
    return subsets


def tracks_by_id(ids: Collection[str], folders: tuple[str, ...] = ()) -> dict[str, Track]:
    """Return each ID's track, in the order of `ids`."""
    subsets = divide_ids(ids, folders).items()
    tracks = {image_id: track for (_, track), group in subsets for image_id in group}
    return {image_id: tracks[image_id] for image_id in ids}


def divide_rows(file: TableFile, table: Table, split: str | None) -> Subsets:
    """Group a table's IDs by split and track. A given `split` applies to all rows."""
    splits, unknown = _read_column(file, table, () if split else _SPLIT_HEADINGS, _parse_split)
    # A column that never names a split, such as one of fold numbers, is ignored.
    for image_id, text in unknown.items() if splits else ():
        table.findings.add(UNKNOWN_SPLIT, table.lines[image_id], text)
    tracks, unknown = _read_column(file, table, ("track",), names.track_in)
    tracks = {} if unknown else tracks
    subsets: Subsets = {}
    for (id_split, track), ids in divide_ids(table.labels, file.parts).items():
        if not splits and not tracks:
            subsets.setdefault((split or id_split, track), []).extend(ids)
            continue
        for image_id in ids:
            subset = (split or splits.get(image_id, id_split), tracks.get(image_id, track))
            subsets.setdefault(subset, []).append(image_id)
    return subsets


def _parse_split(cell: str) -> str | None:
    return names.split_in(names.dev_as_valid(cell, ["train"]))


def _read_column(
    file: TableFile, table: Table, headings: Collection[str], parse: Callable[[str], T | None]
) -> tuple[dict[str, T], dict[str, str]]:
    """Parse the column with one of `headings`. Return by ID the values, and the unparsed cells."""
    header = [plain_heading(cell) for cell in table.shape.headings]
    column = next((at for at, heading in enumerate(header) if heading in headings), None)
    if column is None or table.findings.fatal:
        return {}, {}
    cells = file.cells()
    pairs = zip(cells.ids, cells.column(column), strict=True)
    texts = {image_id: text for image_id, text in pairs if text and image_id in table.labels}
    found = {image_id: value for image_id, text in texts.items() if (value := parse(text))}
    return found, {image_id: text for image_id, text in texts.items() if image_id not in found}
