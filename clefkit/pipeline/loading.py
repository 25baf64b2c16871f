"""Loads a data folder, and any extra training data, as the data to fit on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from clefkit.api import ImageFile, TrainingData
from clefkit.data.config import configured_files
from clefkit.data.dataset import DataSet, ImageSet, load_dataset
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.rows import divide_ids
from clefkit.data.extra import load_extra
from clefkit.data.merged import redraw_valid
from clefkit.data.splits import SplitOptions, train_and_tune
from clefkit.errors import ClefkitError
from clefkit.pipeline.stages.fit_data import FitData, unlabelled
from clefkit.scoring.editions import open_data
from clefkit.store.keys import digest
from clefkit.store.manifest import ExtraRecord


@dataclass(frozen=True)
class LoadedData:
    dataset: DataSet
    fit_data: FitData
    extra: Sequence[ExtraRecord]
    splits: Sequence[Sequence[ImageFile]]
    """The readable images of train, valid and test, then of each folder of extra data."""


def open_extra(paths: Sequence[Path], main: DataFolder) -> list[DataFolder]:
    """Open the `--extra-train` folders. The main set's track and `[files]` do not apply."""
    folders = []
    for path in paths:
        if not path.is_dir():
            raise ClefkitError(f"The extra data {path} does not exist, or is not a folder.")
        files = configured_files(path, own_only=True)
        folders.append(
            open_data(
                path,
                main.task,
                main.cache,
                files=files,
                excluded=[main.root],
                encoding=main.listing.encoding,
            )
        )
    return folders


def load_data(
    files: DataFolder, extra: Sequence[DataFolder], split: SplitOptions, skip_bad_images: bool
) -> LoadedData:
    dataset = load_dataset(
        files, skip_bad_images=skip_bad_images, manual_splits=manual_splits(split)
    )
    known: list[Sequence[ImageFile]] = [
        one.readable for one in (dataset.train, dataset.valid, dataset.test)
    ]
    if split.scheme == "merged":
        dataset = redraw_valid(dataset, split.seed)
    elif not dataset.valid.images:
        _warn_of_no_valid(dataset, files)
    fit_data = _fit_data(dataset, files, split)
    records = []
    for number, folder in enumerate(extra, start=1):
        examples, record = load_extra(
            folder, number, known, fit_data.training.concepts, skip_bad_images
        )
        records.append(record)
        if examples:
            known.append(unlabelled(examples))
            fit_data = fit_data.with_extra(examples)
    return LoadedData(dataset, fit_data, records, known)


def manual_splits(split: SplitOptions) -> tuple[str, ...]:
    """Return the splits whose manual concepts the run needs for scoring."""
    return ("train", "valid") if split.scheme == "merged" else ("valid",)


def hash_of(split: ImageSet) -> str:
    return digest([[(one.id, one.digest) for one in split.images], split.labels, split.manual])


def _warn_of_no_valid(dataset: DataSet, files: DataFolder) -> None:
    files.cache.reporter.warn(
        "The data has no labelled validation split, so the run has no scores on it."
    )
    if any(split == "valid" for split, _ in divide_ids(dataset.train.labels)):
        files.cache.reporter.warn(
            f"{files.images('train').listed_in} is taken as train by its name or folder, but "
            "some of its IDs say valid. To divide it by its IDs, name it in clefkit.toml, under "
            f"[files] as {files.task}."
        )


def _fit_data(dataset: DataSet, files: DataFolder, split: SplitOptions) -> FitData:
    train, tune = train_and_tune(dataset.train.examples(), split)
    data = TrainingData(train=train, tune=tune)
    all_names = cache(files.concept_names)
    if not data.concepts:
        return FitData(data, hash_of(dataset.train), all_names=all_names)

    def of_concepts(names: Mapping[str, str]) -> dict[str, str]:
        return {cui: names[cui] for cui in data.concepts if names.get(cui)}

    return FitData(
        replace(data, names=of_concepts(all_names())),
        hash_of(dataset.train),
        layout_names=of_concepts(files.concept_names_by_layout()),
        all_names=all_names,
    )
