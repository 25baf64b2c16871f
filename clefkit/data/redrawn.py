"""Data sets whose scored images are not the official valid.

They are a tune split, or the valid of `split.scheme=merged`: the 75/10/15 split of Kaliosis et al.
(2023).
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from clefkit.api import ImageFile
from clefkit.data.dataset import DataSet, ImageSet
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.images import SplitImages
from clefkit.data.discovery.names import tracks_chosen
from clefkit.data.discovery.rows import Rows, tracks_by_id
from clefkit.data.discovery.table_file import Kind
from clefkit.data.ids import first_few, in_official_order
from clefkit.data.splits import MERGED_VALID_SHARE, hold_out
from clefkit.errors import ClefkitError
from clefkit.store.runs import VALID_GOLD, VALID_MANUAL_GOLD


def redraw_valid(dataset: DataSet, seed: int, cases: Mapping[str, str]) -> DataSet:
    train, valid = dataset.train, dataset.valid
    if shared := [image_id for image_id in valid.labels if image_id in train.labels]:
        raise ClefkitError(f"Train and valid cannot be merged: both have {first_few(shared)}.")
    labels = {**train.labels, **valid.labels}
    tracks = {**train.tracks, **valid.tracks}
    manual = {**(train.manual or {}), **(valid.manual or {})}
    by_id = {image.id: image for image in (*train.readable, *valid.readable)}
    pool = [by_id[image_id] for image_id in in_official_order(by_id)]
    count = max(1, round(MERGED_VALID_SHARE * len(pool)))
    rest, drawn = hold_out(pool, count, ["valid", seed], cases)
    rest += [image for image in (*train.images, *valid.images) if not image.digest]

    def labelled(images: list[ImageFile]) -> ImageSet:
        ids = [image.id for image in images]
        own_manual = {key: manual[key] for key in ids if key in manual}
        own_labels = {key: labels[key] for key in ids}
        own_tracks = {key: tracks[key] for key in ids}
        return ImageSet(tuple(images), own_labels, own_manual or None, own_tracks)

    return replace(dataset, train=labelled(rest), valid=labelled(drawn))


@dataclass(frozen=True, kw_only=True)
class RedrawnFolder(DataFolder):
    """A data folder in which other images take the place of valid."""

    drawn_from: Sequence[str]
    """The official splits that hold those images."""

    @classmethod
    def of(cls, folder: DataFolder, **own: Any) -> Self:
        return cls(**_init_arguments(folder), **own)

    @cached_property
    def official(self) -> DataFolder:
        return DataFolder(**_init_arguments(self))

    def images(self, split: str) -> SplitImages:
        if split != "valid":
            return self.official.images(split)
        parts = [self.official.images(name) for name in self.drawn_from]
        return SplitImages(
            ids={key: track for rows in self.rows(split) for key, track in rows.tracks.items()},
            folders={key: folder for part in parts for key, folder in part.folders.items()},
            file_names={key: name for part in parts for key, name in part.file_names.items()},
        )


@dataclass(frozen=True, kw_only=True)
class TuneFolder(RedrawnFolder):
    """A data folder whose valid is a tune split."""

    tune: Collection[str]

    def rows(self, split: str, kind: Kind | None = None) -> list[Rows]:
        if split != "valid":
            return self.official.rows(split, kind)
        return [
            replace(rows, tracks=tracks)
            for name in self.drawn_from
            for rows in self.official.rows(name, kind)
            if (tracks := {key: track for key, track in rows.tracks.items() if key in self.tune})
        ]


@dataclass(frozen=True, kw_only=True)
class MergedFolder(RedrawnFolder):
    """A data folder under the merged scheme. The valid labels come from the run's folder."""

    run: Path

    def rows(self, split: str, kind: Kind | None = None) -> list[Rows]:
        if split != "valid":
            return self.official.rows(split, kind)
        name = VALID_MANUAL_GOLD if kind == "manual_concepts" else VALID_GOLD
        if (file := self.listing.file(self.run / name)) is None:
            return []
        ids = file.ids(kind or self.task)
        tracks = tracks_by_id(ids)
        # The data's folders may name the tracks, and the run's copy of the labels has no folders.
        for rows in self.official.rows("train") + self.official.rows("valid"):
            tracks |= rows.tracks
        wanted = tracks_chosen(self.track or "both")
        tracks = {image_id: tracks[image_id] for image_id in ids if tracks[image_id] in wanted}
        return [Rows(file, kind or self.task, "stated", tracks)]


def _init_arguments(folder: DataFolder) -> dict[str, Any]:
    return {field.name: getattr(folder, field.name) for field in fields(DataFolder) if field.init}
