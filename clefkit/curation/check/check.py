"""Checks a data folder and describes it. Test labels are never read."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from clefkit.api import ImageFile, Reporter, Task
from clefkit.api.records import Label
from clefkit.curation.check.statistics import (
    CaptionStatistics,
    ConceptStatistics,
    describe_captions,
    describe_concepts,
)
from clefkit.data.config import configured_data
from clefkit.data.discovery.doubts import doubts_of
from clefkit.data.discovery.folder import DataFolder, joined
from clefkit.data.discovery.names import SPLITS, TrackChoice
from clefkit.data.discovery.rows import Rows
from clefkit.data.discovery.sources import (
    expected_tables,
    lacking,
    other_track_note,
    require_track,
    sources_of,
)
from clefkit.data.discovery.splits import SplitImages
from clefkit.data.duplicates import Duplicate, Vectors, find_duplicates, sketch, sketches
from clefkit.data.ids import in_official_order
from clefkit.data.scan import scan_images
from clefkit.data.tables.reader import gold_doubts, gold_faults
from clefkit.errors import UsageError
from clefkit.reporters import WarningLog
from clefkit.scoring.editions import open_data
from clefkit.store.manifest import DataSource
from clefkit.store.runs import CACHE, PathLike, runs_folder
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS

_TASKS: tuple[Task, ...] = ("concepts", "captions")


@dataclass(frozen=True, kw_only=True)
class Problem:
    message: str
    items: list[str]
    """Every ID or file that has it."""


@dataclass(frozen=True, kw_only=True)
class DataCheck:
    folder: Path
    sources: dict[Task, list[DataSource]] = field(default_factory=dict)
    """For each task that the folder has labels for, which files became which split."""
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
    track: TrackChoice | None = None,
    encoding: str | None = None,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> DataCheck:
    """Decode every image, hold the tables to the images, and look for duplicates."""
    if (root := configured_data(folder)) is None:
        raise UsageError("Name the data folder to check.")
    cache = StepCache(runs_folder(runs) / CACHE, WarningLog(reporter))
    folders = _open(root, track, encoding, cache)
    for note in dict.fromkeys(filter(None, map(other_track_note, folders))):
        cache.reporter.note(note)
    audit = _Audit(folders, cache)
    images = {split: audit.split(split) for split in SPLITS}
    audit.across_splits(images)
    vectors = {split: sketches(some, audit.sketches, cache) for split, some in images.items()}
    names = folders[0].concept_names()
    concepts, captions = map(audit.with_total, _TASKS)
    return DataCheck(
        folder=root,
        sources={one.task: sources_of(one, ("train", "valid")) for one in folders},
        images={split: len(some) for split, some in images.items()},
        faults=audit.faults,
        doubts=audit.doubts,
        duplicates=find_duplicates(images, vectors, cache.reporter),
        concepts={split: describe_concepts(some, names) for split, some in concepts.items()},
        captions={split: describe_captions(some) for split, some in captions.items()},
    )


def _open(
    root: Path, track: TrackChoice | None, encoding: str | None, cache: StepCache
) -> list[DataFolder]:
    """Return the folder as each task sees it, as each may have its own copy of the images."""
    first = open_data(root, _TASKS[0], cache, track=track, encoding=encoding)
    folders = [replace(first, task=task) for task in _TASKS]
    labelled = [one for one in folders if one.rows("train") or one.rows("valid")]
    for one in labelled or folders:
        require_track(one)
    if not labelled:
        raise lacking(first, "table of concepts or captions", expected_tables(first, _TASKS))
    return labelled


@dataclass
class _Audit:
    folders: Sequence[DataFolder]
    cache: StepCache
    faults: list[Problem] = field(default_factory=list)
    doubts: list[Problem] = field(default_factory=list)
    labels: dict[tuple[Task, str], list[Any]] = field(default_factory=dict)
    sketches: dict[str, Vectors] = field(default_factory=dict)

    def split(self, split: str) -> list[ImageFile]:
        """Return the split's readable images, each once."""
        images: dict[str, ImageFile] = {}
        for data in self.folders:
            if split != "test":
                self._tables(data, split)
            images = self._images(data.images(split), split) | images
        return [images[image_id] for image_id in in_official_order(images)]

    def _images(self, found: SplitImages, split: str) -> dict[str, ImageFile]:
        self._fault("Faults in a table", found.faults)
        files, name = found.paths(found.folders), found.listed_in or "the split"
        # With no test image at all, a build only goes without its submission.
        report = self._doubt if split == "test" and not files else self._fault
        report(f"IDs of {name} with no {split} image", (i for i in found.ids if i not in files))
        self._doubt(f"Images of {split} with no row in {name}", found.unlisted)
        paths = {image_id: some[0] for image_id, some in files.items()}
        scans = scan_images(
            list(paths.values()), self.cache.root, self.cache.reporter, self._sketch
        )
        repeated = {
            i: " and ".join(path.name for path in some) for i, some in files.items() if some[1:]
        }
        broken = {i: f"{p.name} ({scans[p].fault})" for i, p in paths.items() if scans[p].fault}
        for message, cases in (("share an ID", repeated), ("cannot be decoded", broken)):
            # A build opens only the images that a table lists.
            used = (cases[i] for i in cases if i in found.ids)
            self._fault(f"Images of {split} that {message}", used)
            unused = (cases[i] for i in cases if i not in found.ids)
            self._doubt(f"Unlisted images of {split} that {message}", unused)
        return {
            image_id: ImageFile(id=image_id, path=path, digest=scans[path].digest)
            for image_id, path in paths.items()
            if image_id not in broken
        }

    def across_splits(self, images: Mapping[str, list[ImageFile]]) -> None:
        ids = Counter(image.id for some in images.values() for image in some)
        self._doubt("IDs in more than one split", (one for one, n in ids.items() if n > 1))
        self._doubt("Splits with no images", (split for split in images if not images[split]))
        for data in self.folders:
            self._doubt("About the files", doubts_of(data))
        if not any(split == "train" for _, split in self.labels):
            self._fault("Splits with no labels", ["train"])
        self._doubt(
            "Tables of valid that were not found, so runs of that task get no scores",
            (
                f"{data.task}, such as {' or '.join(data.layout.patterns(data.task, 'valid'))}"
                for data in self.folders
                if not data.rows("valid") and images["valid"]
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

    def _tables(self, data: DataFolder, split: str) -> None:
        if data.task == "concepts":
            self._read(data.rows(split, "manual_concepts"), needed=split == "valid")
        if labels := self._read(data.rows(split)):
            self.labels[data.task, split] = list(labels.values())
            blank = (i for i, label in labels.items() if not "".join(label).strip())
            what = TASKS[data.task].unlabelled
            self._doubt(f"{what} in {data.images(split).listed_in}", blank)

    def _read(self, tables: Sequence[Rows], needed: bool = True) -> dict[str, Label]:
        labels, repeated = joined(tables)
        report = self._fault if needed else self._doubt
        for rows in tables:
            report("Faults in a table", gold_faults(rows.table))
            self._doubt("Doubts about a table", gold_doubts(rows.table))
        report("Faults in a table", repeated)
        return labels

    def _sketch(self, digest: str, image: Any) -> None:
        self.sketches[digest] = sketch(image)

    def _fault(self, message: str, items: Iterable[str]) -> None:
        _add(self.faults, Problem(message=message, items=list(items)))

    def _doubt(self, message: str, items: Iterable[str]) -> None:
        _add(self.doubts, Problem(message=message, items=list(items)))


def _add(problems: list[Problem], problem: Problem) -> None:
    """Both tasks, and both splits of a pooled table, may meet the same problem."""
    if problem.items and problem not in problems:
        problems.append(problem)
