"""The 75/10/15 split of the 2023 paper, whose valid is drawn from all labelled images."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from clefkit.api import ImageFile
from clefkit.data.dataset import DataSet, ImageSet
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.names import tracks_chosen
from clefkit.data.discovery.rows import Rows, divide_ids, rows_of
from clefkit.data.discovery.splits import SplitImages
from clefkit.data.discovery.table_file import Kind
from clefkit.data.ids import in_official_order, name_some
from clefkit.data.splits import MERGED_VALID_SHARE, draw
from clefkit.errors import ClefkitError
from clefkit.store.runs import VALID_GOLD, VALID_MANUAL_GOLD


def redraw_valid(dataset: DataSet, seed: int) -> DataSet:
    train, valid = dataset.train, dataset.valid
    if shared := [image_id for image_id in valid.labels if image_id in train.labels]:
        raise ClefkitError(f"Train and valid cannot be merged: both have {name_some(shared)}.")
    labels = {**train.labels, **valid.labels}
    tracks = {**train.tracks, **valid.tracks}
    manual = {**(train.manual or {}), **(valid.manual or {})}
    by_id = {image.id: image for image in (*train.readable, *valid.readable)}
    pool = [by_id[image_id] for image_id in in_official_order(by_id)]
    rest, drawn = draw(pool, max(1, round(MERGED_VALID_SHARE * len(pool))), ["valid", seed])
    rest += [image for image in (*train.images, *valid.images) if not image.digest]

    def labelled(images: list[ImageFile]) -> ImageSet:
        ids = [image.id for image in images]
        curated = {key: manual[key] for key in ids if key in manual}
        own = {key: labels[key] for key in ids}
        return ImageSet(tuple(images), own, curated or None, {key: tracks[key] for key in ids})

    return replace(dataset, train=labelled(rest), valid=labelled(drawn))


@dataclass(frozen=True, kw_only=True)
class MergedFolder(DataFolder):
    """A data folder as a run with this split sees it. The run keeps the labels of its valid."""

    run: Path

    @classmethod
    def of(cls, folder: DataFolder, run: Path) -> Self:
        return cls(**_arguments(folder), run=run)

    @cached_property
    def official(self) -> DataFolder:
        return DataFolder(**_arguments(self))

    def rows(self, split: str, kind: Kind | None = None) -> list[Rows]:
        if split != "valid":
            return self.official.rows(split, kind)
        name = VALID_MANUAL_GOLD if kind == "manual_concepts" else VALID_GOLD
        if (file := self.listing.file(self.run / name)) is None:
            return []
        table = file.read(kind or self.task)
        subsets = divide_ids(table.labels).items()
        tracks = {image_id: track for (_, track), ids in subsets for image_id in ids}
        # The data's own tracks may be told by its folders, which the run's copy has lost.
        for one in ("train", "valid"):
            for rows in self.official.rows(one):
                tracks |= rows.tracks
        wanted = tracks_chosen(self.track or "both")
        return [rows_of(file, table, {key: one for key, one in tracks.items() if one in wanted})]

    def images(self, split: str) -> SplitImages:
        if split != "valid":
            return self.official.images(split)
        train, valid = self.official.images("train"), self.official.images("valid")
        return SplitImages(
            ids={key: track for rows in self.rows(split) for key, track in rows.tracks.items()},
            folders=train.folders | valid.folders,
            file_names={**train.file_names, **valid.file_names},
        )


def _arguments(folder: DataFolder) -> dict[str, Any]:
    return {one.name: getattr(folder, one.name) for one in fields(DataFolder) if one.init}
