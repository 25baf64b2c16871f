"""Chooses the table for each split and track: a stated one, else the layout's, else one found."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from clefkit.api.records import Label
from clefkit.data.discovery import names
from clefkit.data.discovery.ambiguity import AmbiguityError
from clefkit.data.discovery.layouts import LayoutFiles
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.names import Track
from clefkit.data.discovery.rows import Rows, divide_rows, rows_of
from clefkit.data.discovery.stated import StatedFiles, key_of
from clefkit.data.discovery.table_file import Kind, TableFile

_Divided = dict[tuple[str, Track], list[str]]


@dataclass
class TableFinder:
    listing: Listing
    stated: StatedFiles
    layout: LayoutFiles
    _divided: dict[tuple[TableFile, Kind, str | None], _Divided] = field(default_factory=dict)

    def rows(self, kind: Kind, split: str, tracks: Sequence[Track]) -> list[Rows]:
        chosen: dict[TableFile, dict[str, Track]] = {}
        for track in tracks:
            for file, ids in self._choose(kind, split, track).items():
                chosen.setdefault(file, {}).update(dict.fromkeys(ids, track))
        return [rows_of(file, file.read(kind), tracks) for file, tracks in chosen.items()]

    def layout_tracks(self, kind: Kind, split: str) -> list[Track]:
        """Return the tracks in the layout's table, unless a stated table takes its place."""
        if self.stated.tables(kind, split) or self.stated.tables(kind):
            return []
        file = self.layout.table(kind, split)
        return [track for _, track in self._divide(file, kind, split)] if file else []

    def has_synthetic_table(self, kind: Kind) -> bool:
        return any(kind in one.kinds and one.is_synthetic for one in self.listing.tables)

    def has(self, kind: Kind, split: str, track: Track) -> bool:
        try:
            return bool(self._choose(kind, split, track))
        except AmbiguityError:
            return True

    def _choose(self, kind: Kind, split: str, track: Track) -> dict[TableFile, list[str]]:
        def having(files: Sequence[TableFile], own: str | None) -> dict[TableFile, list[str]]:
            divided = (
                (file, self._divide(file, kind, own or self._own_split(file, kind)))
                for file in files
            )
            return {file: ids[split, track] for file, ids in divided if (split, track) in ids}

        stated = having(self.stated.tables(kind, split), split)
        if stated := stated or having(self.stated.tables(kind), None):
            return stated
        file = self.layout.table(kind, split)
        named = having([file], split) if file else {}
        # A layout that names no training table may have met a file of predictions.
        if named and (kind == "manual_concepts" or self.layout.table(kind, "train")):
            return named
        found = [
            one
            for one in self.listing.tables
            if kind in one.kinds and self._own_split(one, kind) in (split, None)
        ]
        labels = [one for one in found if one.is_named_as_labels]
        likely = [one for one in labels if track == "synthetic" or not one.is_synthetic]
        candidates = named | (having(likely, None) or having(labels, None))
        if not candidates:
            others = having([one for one in found if not one.is_named_as_labels], None)
            candidates = self._with_images(others)
        if not candidates:
            return {}
        file = self._only_reading(candidates, kind, split, track)
        return {file: candidates[file]}

    def _own_split(self, file: TableFile, kind: Kind) -> str | None:
        """Return the split of all its rows, or None if they are to be divided."""
        if file in self.stated.tables(kind):
            return None
        if file.split != "train" or self.stated.tables(kind, "valid"):
            return file.split
        # `train_data/` may be a team's name for the whole download, if valid has no table.
        divided = any(one.split == "valid" and kind in one.kinds for one in self.listing.tables)
        return "train" if divided or file is self.layout.table(kind, "train") else None

    def _only_reading(
        self, candidates: dict[TableFile, list[str]], kind: Kind, split: str, track: Track
    ) -> TableFile:
        follows_train = split == "valid" and kind != "manual_concepts"
        training = self._training_table(kind, track) if follows_train else None
        if training and training in candidates:
            # A pooled table is not rivalled by what is named like a model's predictions.
            rivals = (
                one for one in candidates if self._is_named_alike(one, training, candidates[one])
            )
            candidates = {one: candidates[one] for one in (training, *rivals)}
        if kind == "manual_concepts":
            training = self._training_table("concepts", track)
        if len(candidates) > 1:
            candidates = self._with_images(candidates) or candidates
        first, *others = candidates

        def labels(file: TableFile) -> dict[str, Label]:
            table = file.read(kind)
            return {image_id: table.labels[image_id] for image_id in candidates[file]}

        what = f"{'synthetic ' if track == 'synthetic' else ''}{split} {kind.replace('_', ' ')}"
        # Stated for one split, a pooled table would be taken whole.
        pooled = any(len(candidates[one]) < len(one.read(kind).labels) for one in candidates)
        for other in others:
            if labels(other) != labels(first):
                raise AmbiguityError(
                    f"Two tables that differ could be the {what}: {first.path} "
                    f"({len(candidates[first]):,} rows) and {other.path} "
                    f"({len(candidates[other]):,} rows).",
                    key_of(kind, None if pooled else split),
                )
        alike = (
            self._is_named_alike(one, training, ids) for one, ids in candidates.items() if training
        )
        if training and first is not self.layout.table(kind, split) and not any(alike):
            # Scores against a model's own predictions would look fine.
            raise AmbiguityError(
                f"{first.path} could be the {what} or something else, such as predictions: "
                f"it is not named like the training table {training.path}.",
                key_of(kind, split),
            )
        return first

    def _is_named_alike(self, file: TableFile, training: TableFile, ids: Sequence[str]) -> bool:
        """Say whether its name and its folders add nothing, as `_knn` or `backup/` would."""
        if names.own_words(training.stem):  # The team names its files in its own way.
            same_name = file.is_named_as_labels >= training.is_named_as_labels
        else:
            said = [bool(names.words(one.stem) & names.LABEL_WORDS) for one in (file, training)]
            same_numbers = _numbers(file) <= _numbers(training)
            same_name = names.is_standard(file.stem) and same_numbers and said[0] >= said[1]
        ours, theirs = (
            set().union(*map(names.own_words, one.directory.parts)) for one in (file, training)
        )
        below = (
            one for one in self.listing.directories if one.path.is_relative_to(file.directory.path)
        )
        with_images = any(not one.images.keys().isdisjoint(ids) for one in below)
        return same_name and (not ours > theirs or with_images)

    def _training_table(self, kind: Kind, track: Track) -> TableFile | None:
        try:
            return next(iter(self._choose(kind, "train", track)), None)
        except AmbiguityError:  # Scoring needs no training table.
            return None

    def _with_images(self, tables: dict[TableFile, list[str]]) -> dict[TableFile, list[str]]:
        folders = self.stated.image_folders() + self.listing.directories
        folders += [one for split in names.SPLITS for one in self.stated.image_folders(split)]
        return {
            file: ids
            for file, ids in tables.items()
            if any(not one.images.keys().isdisjoint(ids) for one in folders if one.images)
        }

    def _divide(self, file: TableFile, kind: Kind, split: str | None) -> _Divided:
        if (file, kind, split) not in self._divided:
            subsets = divide_rows(file, file.read(kind), split)
            # A table with no readable row keeps its place, so that its faults are reported.
            empty = (
                split or names.split_in(*file.parts),
                names.track_in(*file.parts) or "original",
            )
            divided: _Divided = {}
            for (known, track), ids in (subsets or {empty: []}).items():
                if known or not ids:
                    divided.setdefault((known or "train", track), []).extend(ids)
                for one in () if known else ids:
                    divided.setdefault((self._split_of_image(one), track), []).append(one)
            self._divided[file, kind, split] = divided
        return self._divided[file, kind, split]

    def _split_of_image(self, image_id: str) -> str:
        """Go by the image's folder. A labelled image that nothing sets aside is for training."""
        return self._splits_by_folder.get(image_id, "train")

    @cached_property
    def _splits_by_folder(self) -> dict[str, str]:
        splits: dict[str, str] = {}
        for split in names.SPLITS:  # A copy in valid or test keeps an image out of training.
            found = (one for one in self.listing.directories if one.split == split)
            for directory in self.stated.image_folders(split) or found:
                splits |= dict.fromkeys(directory.images, split)
        return splits


def _numbers(file: TableFile) -> set[str]:
    return set(re.findall("[0-9]+", file.stem))
