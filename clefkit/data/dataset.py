"""Loads a data set for one task, and lists all its faults before anything is trained."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clefkit.api import Example, ImageFile, Label, Reporter
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.images import SplitImages
from clefkit.data.discovery.names import Track
from clefkit.data.discovery.rows import Rows, join_labels
from clefkit.data.discovery.sources import doubts_of, require_training_files
from clefkit.data.ids import first_few
from clefkit.data.scan import Visitor, scan_images
from clefkit.data.tables.findings import bullets
from clefkit.data.tables.reader import gold_doubts
from clefkit.errors import ClefkitError


@dataclass(frozen=True)
class ImageSet:
    """A split's images in official order. An unreadable image has an empty digest."""

    images: tuple[ImageFile, ...] = ()
    labels: Mapping[str, Label] = field(default_factory=dict)
    manual: Mapping[str, Label] | None = None
    tracks: Mapping[str, Track] = field(default_factory=dict)

    @property
    def readable(self) -> list[ImageFile]:
        return [image for image in self.images if image.digest]

    @property
    def unreadable(self) -> list[str]:
        return [image.id for image in self.images if not image.digest]

    def examples(self) -> list[Example]:
        return [_example(image, self.labels[image.id]) for image in self.readable]


@dataclass(frozen=True)
class DataSet:
    train: ImageSet
    valid: ImageSet
    test: ImageSet


@dataclass
class Inspection:
    """Reads tables and images, and gathers their faults instead of stopping at the first."""

    cache: Path
    reporter: Reporter
    visit: Visitor | None = None
    faults: list[str] = field(default_factory=list)
    bad_images: list[str] = field(default_factory=list)

    def labels(self, tables: Sequence[Rows]) -> dict[str, Label]:
        labels, repeated = join_labels(tables)
        for rows in tables:
            # A table that pools train and valid is inspected twice, so skip known faults.
            self.faults += [fault for fault in rows.faults if fault not in self.faults]
            for doubt in gold_doubts(rows.table):
                self.reporter.warn(doubt)
        self.faults += repeated
        return labels

    def images(
        self, ids: Collection[str], files: Mapping[str, Sequence[Path]], folder: Path
    ) -> tuple[ImageFile, ...]:
        """Decode the images of `ids`. Messages name `folder` as the place of a missing image."""
        paths = {image_id: files[image_id][0] for image_id in ids if image_id in files}
        scans = scan_images(list(paths.values()), self.cache, self.reporter, self.visit)
        images = []
        for image_id in ids:
            if (path := paths.get(image_id)) is None:
                self.bad_images.append(f"{image_id} has no image in {folder}")
                images.append(ImageFile(id=image_id, path=folder / image_id, digest=""))
                continue
            if len(files[image_id]) > 1:
                names = " and ".join(file.name for file in files[image_id])
                self.faults.append(f"{path.parent}: repeated ID: {names} are both {image_id}")
            elif fault := scans[path].fault:
                self.bad_images.append(f"{path} cannot be decoded: {fault}")
            images.append(ImageFile(id=image_id, path=path, digest=scans[path].digest))
        return tuple(images)

    def raise_faults(self, skip_bad_images: bool, subject: str = "The data") -> None:
        """Raise one error that lists every fault, if there is any."""
        faults = self.faults + ([] if skip_bad_images else self.bad_images)
        if not faults:
            return
        count = f"{len(faults):,} faults" if len(faults) > 1 else "a fault"
        remedy = ""
        if self.bad_images and not skip_bad_images:
            remedy = "\nMend the images, or pass --skip-bad-images to go on without them."
        raise ClefkitError(f"{subject} has {count}:{bullets(faults)}{remedy}")


def load_dataset(
    folder: DataFolder, *, skip_bad_images: bool, manual_splits: Sequence[str], visit: Visitor
) -> DataSet:
    require_training_files(folder)
    reporter = folder.cache.reporter
    inspection = Inspection(folder.cache.root, reporter, visit)
    dataset = DataSet(
        train=labelled_split(folder, "train", inspection, "train" in manual_splits),
        valid=labelled_split(folder, "valid", inspection, "valid" in manual_splits),
        test=_test_split(folder, inspection),
    )
    inspection.raise_faults(skip_bad_images)
    for warning in doubts_of(folder):
        reporter.warn(warning)
    if skipped := dataset.train.unreadable:
        reporter.warn(f"Training goes without images that cannot be read: {first_few(skipped)}.")
    if not dataset.test.images:
        reporter.warn("The data has no test images, so the run has no submission.")
    return dataset


def labelled_split(
    folder: DataFolder, split: str, inspection: Inspection, with_manual: bool = False
) -> ImageSet:
    if not (tables := folder.rows(split)):
        return ImageSet()
    labels, manual = inspection.labels(tables), None
    if with_manual and (manual_tables := folder.manual_rows(split)):
        manual = inspection.labels(manual_tables)
    found = folder.images(split)
    if found.unlisted:
        inspection.reporter.warn(
            f"Images with no row in {found.listed_in} are not used: {first_few(found.unlisted)}."
        )
    return ImageSet(_scan_split(found, folder.root, inspection), labels, manual, found.ids)


def _test_split(folder: DataFolder, inspection: Inspection) -> ImageSet:
    found = folder.images("test")
    if not found.folders:
        return ImageSet()
    inspection.faults += found.faults
    if found.unlisted:
        inspection.reporter.warn(
            f"Test images that {found.listed_in} does not list get no row: "
            f"{first_few(found.unlisted)}."
        )
    return ImageSet(_scan_split(found, folder.root, inspection), tracks=found.ids)


def _scan_split(found: SplitImages, root: Path, inspection: Inspection) -> tuple[ImageFile, ...]:
    return inspection.images(found.ids, found.paths(found.ids), [*found.folder_paths, root][0])


def _example(image: ImageFile, label: Label) -> Example:
    if isinstance(label, str):
        return Example(id=image.id, path=image.path, digest=image.digest, caption=label)
    return Example(id=image.id, path=image.path, digest=image.digest, concepts=label)
