"""Chooses the label table for each split and track.

A stated table wins, then the layout's, then one from the search that is named as labels, then
any whose IDs have images. The search raises an `AmbiguityError` if two candidates differ, or if
the validation table could be a model's predictions.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from clefkit.api import Label
from clefkit.data.discovery import names
from clefkit.data.discovery.layouts import LayoutFiles
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.names import Track
from clefkit.data.discovery.rows import Rows, divide_rows, rows_with_ids
from clefkit.data.discovery.stated import AmbiguityError, StatedFiles, files_key
from clefkit.data.discovery.table_file import Kind, TableFile

_IdsBySubset = dict[tuple[str, Track], list[str]]


@dataclass
class TableFinder:
    listing: Listing
    stated: StatedFiles
    layout: LayoutFiles
    _divided: dict[tuple[TableFile, Kind, str | None], _IdsBySubset] = field(default_factory=dict)

    def rows(self, kind: Kind, split: str, tracks: Sequence[Track]) -> list[Rows]:
        chosen: dict[TableFile, dict[str, Track]] = {}
        for track in tracks:
            for file, ids in self._choose(kind, split, track).items():
                chosen.setdefault(file, {}).update(dict.fromkeys(ids, track))
        return [rows_with_ids(file, file.read(kind), tracks) for file, tracks in chosen.items()]

    def layout_tracks(self, kind: Kind, split: str) -> list[Track]:
        """Return the tracks in the layout's table, unless a stated table takes its place."""
        if self.stated.tables(kind, split) or self.stated.tables(kind):
            return []
        file = self.layout.table(kind, split)
        return [track for _, track in self._divide(file, kind, split)] if file else []

    def has(self, kind: Kind, split: str, track: Track) -> bool:
        try:
            return bool(self._choose(kind, split, track))
        except AmbiguityError:
            return True

    def _choose(self, kind: Kind, split: str, track: Track) -> dict[TableFile, list[str]]:
        """Return the tables for a split and track, each with the IDs that it gives them."""

        def with_rows(files: Sequence[TableFile], known: str | None) -> dict[TableFile, list[str]]:
            """Keep the files with rows for the split. `known` is their split, where certain."""
            divided = (
                (file, self._divide(file, kind, known or self._split_of_table(file, kind)))
                for file in files
            )
            return {file: ids[split, track] for file, ids in divided if (split, track) in ids}

        stated = with_rows(self.stated.tables(kind, split), split)
        if stated := stated or with_rows(self.stated.tables(kind), None):
            return stated
        file = self.layout.table(kind, split)
        named = with_rows([file], split) if file else {}
        # If the layout matches no training table, its match for valid may be a file of predictions.
        if named and (kind == "manual_concepts" or self.layout.table(kind, "train")):
            return named
        found = [
            file
            for file in self.listing.tables
            if kind in file.kinds and self._split_of_table(file, kind) in (split, None)
        ]
        labels = [file for file in found if file.is_named_as_labels]
        likely = [file for file in labels if track == "synthetic" or not file.is_synthetic]
        candidates = named | (with_rows(likely, None) or with_rows(labels, None))
        if not candidates:
            others = with_rows([file for file in found if not file.is_named_as_labels], None)
            candidates = self._with_images(others)
        if not candidates:
            return {}
        file = self._single_table(candidates, kind, split, track)
        return {file: candidates[file]}

    def _split_of_table(self, file: TableFile, kind: Kind) -> str | None:
        """Return the split of all the table's rows, or None if each row needs its own."""
        if file in self.stated.tables(kind):
            return None
        if file.split != "train" or self.stated.tables(kind, "valid"):
            return file.split
        # `train_data/` may be a team's name for the whole download, if valid has no table.
        has_valid = any(one.split == "valid" and kind in one.kinds for one in self.listing.tables)
        return "train" if has_valid or file is self.layout.table(kind, "train") else None

    def _single_table(
        self, candidates: dict[TableFile, list[str]], kind: Kind, split: str, track: Track
    ) -> TableFile:
        """Return the first candidate, or raise an `AmbiguityError` if it may be the wrong one."""
        follows_train = split == "valid" and kind != "manual_concepts"
        training = self._training_table(kind, track) if follows_train else None
        if training and training in candidates:
            # The training table pools valid too. Only tables named like it compete with it.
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

        subset = f"synthetic {split}" if track == "synthetic" else split
        what = f"{subset} {kind.replace('_', ' ')}"
        # Suggest a key with no split for a pooled table, or all its rows would go to that split.
        pooled = any(len(candidates[one]) < len(one.read(kind).labels) for one in candidates)
        for other in others:
            if labels(other) != labels(first):
                raise AmbiguityError(
                    f"Two tables that differ could be the {what}: {first.path} "
                    f"({len(candidates[first]):,} rows) and {other.path} "
                    f"({len(candidates[other]):,} rows).",
                    files_key(kind, None if pooled else split),
                )
        alike = (
            self._is_named_alike(one, training, ids) for one, ids in candidates.items() if training
        )
        if training and first is not self.layout.table(kind, split) and not any(alike):
            # Nobody would notice if a model were scored against its own predictions.
            raise AmbiguityError(
                f"{first.path} could be the {what} or something else, such as predictions: "
                f"it is not named like the training table {training.path}.",
                files_key(kind, split),
            )
        return first

    def _is_named_alike(self, file: TableFile, training: TableFile, ids: Sequence[str]) -> bool:
        """Say whether its path adds no word, such as `_knn` or `backup/`, to that of `training`."""
        if names.custom_words(training.stem):  # The team names its files in its own way.
            same_name = file.is_named_as_labels >= training.is_named_as_labels
        else:
            pair = (file, training)
            label_word = [bool(names.words(one.stem) & names.LABEL_WORDS) for one in pair]
            numbers = [set(re.findall("[0-9]+", one.stem)) for one in pair]
            adds_nothing = names.is_standard(file.stem) and numbers[0] <= numbers[1]
            same_name = adds_nothing and label_word[0] >= label_word[1]
        file_words, training_words = (
            set().union(*map(names.custom_words, one.directory.parts)) for one in (file, training)
        )
        with_images = any(
            one.path.is_relative_to(file.directory.path) and not one.images.keys().isdisjoint(ids)
            for one in self.listing.directories
        )
        return same_name and (not file_words > training_words or with_images)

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

    def _divide(self, file: TableFile, kind: Kind, split: str | None) -> _IdsBySubset:
        """Group a table's IDs as `divide_rows` does, and then give every ID a split."""
        if (file, kind, split) not in self._divided:
            subsets = divide_rows(file, file.read(kind), split)
            if not subsets:  # Keep a table with no readable row, so that its faults are reported.
                track = names.track_in(*file.parts) or "original"
                subsets[split or names.split_in(*file.parts), track] = []
            divided: _IdsBySubset = {}
            for (known, track), ids in subsets.items():
                if known or not ids:
                    divided.setdefault((known or "train", track), []).extend(ids)
                    continue
                splits = self._splits_by_folder(set(ids))
                for image_id in ids:  # The image's folder decides, and the default is train.
                    divided.setdefault((splits.get(image_id, "train"), track), []).append(image_id)
            self._divided[file, kind, split] = divided
        return self._divided[file, kind, split]

    def _splits_by_folder(self, labelled: set[str]) -> dict[str, str]:
        splits: dict[str, str] = {}
        for split in names.SPLITS:  # A copy in valid or test keeps an image out of training.
            found = (one for one in self.listing.directories if one.split == split)
            for directory in self.stated.image_folders(split) or found:
                ids = labelled.intersection(directory.images)
                if split == "test" and 2 * len(ids) < len(directory.images):
                    # The table has no test labels, so these strayed here if they are elsewhere too.
                    others = (one for one in self.listing.directories if one.split != "test")
                    ids = ids.difference(*(one.images for one in others))
                splits |= dict.fromkeys(ids, split)
        return splits
