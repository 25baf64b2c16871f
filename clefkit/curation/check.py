"""Checks a data folder and describes it. Test labels are never read."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clefkit.api import ImageFile, Reporter, Task
from clefkit.curation.duplicates import Duplicate, Vectors, find_duplicates, sketch, sketches
from clefkit.curation.statistics import (
    CaptionStatistics,
    ConceptStatistics,
    describe_captions,
    describe_concepts,
)
from clefkit.data.config import configured_data
from clefkit.data.folder import DataFolder
from clefkit.data.reader import Table, gold_doubts, gold_faults, read_table
from clefkit.data.scan import scan_images
from clefkit.errors import ClefkitError, UsageError
from clefkit.scoring.editions import open_data
from clefkit.store.runs import CACHE, PathLike, runs_folder
from clefkit.store.steps import StepCache

_TASKS: tuple[Task, ...] = ("concepts", "captions")


@dataclass(frozen=True, kw_only=True)
class Problem:
    message: str
    items: list[str]
    """Every ID or file that has it."""


@dataclass(frozen=True, kw_only=True)
class DataCheck:
    folder: Path
    images: dict[str, int]
    """The number of readable images in each split."""
    faults: list[Problem]
    """What would stop a build."""
    doubts: list[Problem]
    duplicates: list[Duplicate]
    """Those across splits come first."""
    concepts: dict[str, ConceptStatistics]
    """For `train`, `valid` and `all`, which is both together."""
    captions: dict[str, CaptionStatistics]

    @property
    def usable(self) -> bool:
        return not self.faults


def check_data(
    folder: PathLike | None = None,
    *,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> DataCheck:
    """Decode every image, hold the tables to the images, and look for duplicates."""
    if (root := configured_data(folder)) is None:
        raise UsageError("Name the data folder to check.")
    cache = StepCache(runs_folder(runs) / CACHE, reporter or Reporter())
    audit = _Audit(_open(root, cache), cache)
    images = {split: audit.split(split) for split in ("train", "valid", "test")}
    audit.across_splits(images)
    vectors = {split: sketches(some, audit.sketches, cache) for split, some in images.items()}
    names = audit.data.concept_names()
    concepts, captions = map(audit.with_total, _TASKS)
    return DataCheck(
        folder=root,
        images={split: len(some) for split, some in images.items()},
        faults=audit.faults,
        doubts=audit.doubts,
        duplicates=find_duplicates(images, vectors, cache),
        concepts={split: describe_concepts(some, names) for split, some in concepts.items()},
        captions={split: describe_captions(some) for split, some in captions.items()},
    )


def _open(root: Path, cache: StepCache) -> DataFolder:
    for task in _TASKS:
        data = open_data(root, task, cache)
        if data.table("train", task) or data.table("valid", task):
            return data
    patterns = ", ".join(one for task in _TASKS for one in data.table_patterns("train", task))
    raise ClefkitError(
        f"{root} has no table of concepts or captions in any edition's layout, such as "
        f"{patterns}. {' '.join(data.damaged_zips)}".strip()
    )


@dataclass
class _Audit:
    data: DataFolder
    cache: StepCache
    faults: list[Problem] = field(default_factory=list)
    doubts: list[Problem] = field(default_factory=list)
    labels: dict[tuple[Task, str], list[Any]] = field(default_factory=dict)
    sketches: dict[str, Vectors] = field(default_factory=dict)

    def split(self, split: str) -> list[ImageFile]:
        files, tables = self.data.images(split), self._tables(split)
        folder = self.data.image_folder(split)
        for table in tables:
            name, listed = table.path.name, table.labels
            # With no test image at all, a build only goes without its submission.
            report = self._doubt if split == "test" and not folder else self._fault
            report(f"IDs of {name} with no {split} image", (i for i in listed if i not in files))
            if listed:
                unlisted = (image_id for image_id in files if image_id not in listed)
                self._doubt(f"Images of {split} with no row in {name}", unlisted)
        if not folder:
            return []
        paths = {image_id: folder / names[0] for image_id, names in files.items()}
        scans = scan_images(list(paths.values()), self.cache.root, self.cache, self._sketch)
        repeated = {i: " and ".join(names) for i, names in files.items() if len(names) > 1}
        broken = {i: f"{p.name} ({scans[p].fault})" for i, p in paths.items() if scans[p].fault}
        for message, cases in (("share an ID", repeated), ("cannot be decoded", broken)):
            # A build opens only the images that a table lists.
            used = {i: not tables or any(i in table.labels for table in tables) for i in cases}
            self._fault(f"Images of {split} that {message}", (cases[i] for i in cases if used[i]))
            unused = (cases[i] for i in cases if not used[i])
            self._doubt(f"Unlisted images of {split} that {message}", unused)
        return [
            ImageFile(id=image_id, path=path, digest=scans[path].digest)
            for image_id, path in paths.items()
            if image_id not in broken
        ]

    def across_splits(self, images: Mapping[str, list[ImageFile]]) -> None:
        ids = Counter(image.id for some in images.values() for image in some)
        self._doubt("IDs in more than one split", (one for one, n in ids.items() if n > 1))
        self._doubt("Splits with no images", (split for split in images if not images[split]))
        self._doubt("Zips that were passed over", self.data.damaged_zips)
        if not any(split == "train" for _, split in self.labels):
            self._fault("Splits with no labels", ["train"])
        lacking = (task for task in _TASKS if (task, "valid") not in self.labels)
        self._doubt(
            "Tables of valid that were not found, so runs of that task get no scores",
            (
                " or ".join(self.data.table_patterns("valid", task))
                for task in lacking
                if (task, "train") in self.labels and images["valid"]
            ),
        )
        train, valid = (
            {cui for concepts in self.labels.get(("concepts", split), ()) for cui in concepts}
            for split in ("train", "valid")
        )
        if train:
            self._doubt("Concepts of valid that no training image has", sorted(valid - train))

    def with_total(self, task: Task) -> dict[str, list[Any]]:
        found = {split: some for (of, split), some in self.labels.items() if of == task}
        everything = [label for some in found.values() for label in some]
        return found | {"all": everything} if found else {}

    def _tables(self, split: str) -> list[Table]:
        if split == "test":
            listing = self.data.id_list(split)
            return [self._read(listing, None)] if listing else []
        if manual := self.data.manual_table(split):
            self._read(manual, "concepts", needed=split == "valid")
        tables = [
            self._read(path, task) for task in _TASKS if (path := self.data.table(split, task))
        ]
        for table in (table for table in tables if table.labels):
            self.labels[table.task, split] = list(table.labels.values())
            blank = (i for i, label in table.labels.items() if not "".join(label).strip())
            what = "Blank captions" if table.task == "captions" else "Images with no concept"
            self._doubt(f"{what} in {table.path.name}", blank)
        return tables

    def _read(self, path: Path, task: Task | None, needed: bool = True) -> Table:
        table = read_table(path, task)
        report = self._fault if needed else self._doubt
        report("Faults in a table", gold_faults(table, ids_only=task is None))
        self._doubt("Doubts about a table", gold_doubts(table) if task else ())
        return table

    def _sketch(self, digest: str, image: Any) -> None:
        self.sketches[digest] = sketch(image)

    def _fault(self, message: str, items: Iterable[str]) -> None:
        if listed := list(items):
            self.faults.append(Problem(message=message, items=listed))

    def _doubt(self, message: str, items: Iterable[str]) -> None:
        if listed := list(items):
            self.doubts.append(Problem(message=message, items=listed))
