"""`clefkit data check`: checks a data folder and describes it. Test labels are never read.

The statistics are those of section 2 of Kaliosis et al. (2023).
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

from clefkit.api import Concepts, ImageFile, Label, Reporter, Task
from clefkit.data.config import configured_data
from clefkit.data.discovery import sources
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.images import SplitImages
from clefkit.data.discovery.names import SPLITS, TrackChoice
from clefkit.data.discovery.rows import Rows, join_labels
from clefkit.data.discovery.sources import doubts_of
from clefkit.data.duplicates import Duplicate, Sketchbook, find_duplicates, sketches
from clefkit.data.ids import in_official_order
from clefkit.data.scan import scan_images
from clefkit.data.tables.reader import gold_doubts
from clefkit.errors import UsageError
from clefkit.output import WarningLog
from clefkit.scoring.editions import open_data
from clefkit.store.manifest import DataSource
from clefkit.store.runs import CACHE, PathLike, runs_folder
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS

_COMMONEST = 10
_COMMONEST_CAPTIONS = 5
_IMAGE_BANDS = (1, 2, 5, 10, 100, 1_000, 10_000)
_WORD_BANDS = (0, 1, 5, 10, 20, 40, 80, 160)

_WORD = re.compile(r"[^\W\d_][\w'-]*\w")
_STOP_WORDS_TEXT = """
    about above after all also an and any are as at be been before being below between both but by
    can could did do does during each for from had has have he her his if in into is it its more
    most no nor not of off on only or other our out over same she so some such than that the their
    them then there these they this those through to under until up very was we were when where
    which while who will with within without
"""
_STOP_WORDS = frozenset(_STOP_WORDS_TEXT.split())


@dataclass(frozen=True, kw_only=True)
class Band:
    """A bar of a histogram: how many values lie from `lowest` to `highest`."""

    lowest: int
    highest: int
    count: int


@dataclass(frozen=True, kw_only=True)
class CommonConcept:
    cui: str
    name: str | None
    images: int


@dataclass(frozen=True, kw_only=True)
class ConceptStatistics:
    images: int
    distinct: int
    mean_per_image: float
    most_per_image: int
    commonest: list[CommonConcept]
    long_tail: list[Band]
    """A histogram of the concepts, by their number of images."""


@dataclass(frozen=True, kw_only=True)
class CaptionStatistics:
    images: int
    distinct: int
    unique_share: float
    """The number of distinct captions divided by the number of captions."""
    fewest_words: int
    median_words: float
    mean_words: float
    most_words: int
    lengths: list[Band]
    """A histogram of the captions, by their number of words."""
    commonest: dict[str, int]
    """Only captions that occur more than once."""
    commonest_words: dict[str, int]
    """In lower case, without numbers, single letters and stop words."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    message: str
    items: list[str]
    """The IDs or files that have this problem."""


@dataclass(frozen=True, kw_only=True)
class DataCheck:
    """What `check_data` found in a data folder."""

    folder: Path
    sources: dict[Task, list[DataSource]] = field(default_factory=dict)
    """For each task that the folder has labels for, which files became which split."""
    images: dict[str, int]
    """The number of readable images in each split."""
    faults: list[Problem]
    """What would stop a build."""
    doubts: list[Problem]
    duplicates: list[Duplicate]
    """Pairs across splits come first."""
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
    """Decode every image, check the tables against the images, and look for duplicates.

    The decoding is cached in `runs`, so a later check or build does not repeat it.

    Exact duplicates have the same pixels. Near ones have a cosine of 0.9 or more between the local
    contrasts of their grey thumbnails. That misses most copies that were flipped, rotated, framed,
    or cropped by 2% a side or more, and can match different images of one simple shape. A build is
    stricter: it leaves a training image out as a copy from a cosine of 0.98.
    """
    if (root := configured_data(folder)) is None:
        raise UsageError("Name the data folder to check.")
    cache = StepCache(runs_folder(runs) / CACHE, WarningLog(reporter))
    folders = _open_per_task(root, track, encoding, cache)
    for note in dict.fromkeys(filter(None, map(sources.other_track_note, folders))):
        cache.reporter.note(note)
    checker = _Checker(folders, cache)
    images = {split: checker.check_split(split) for split in SPLITS}
    checker.check_across_splits(images)
    vectors = {split: sketches(part, checker.sketches, cache) for split, part in images.items()}
    names = folders[0].concept_names()
    concepts, captions = checker.labels_by_split("concepts"), checker.labels_by_split("captions")
    return DataCheck(
        folder=root,
        sources={data.task: sources.sources_of(data, ("train", "valid")) for data in folders},
        images={split: len(part) for split, part in images.items()},
        faults=list(checker.faults),
        doubts=list(checker.doubts),
        duplicates=find_duplicates(images, vectors, cache.reporter),
        concepts={split: _describe_concepts(part, names) for split, part in concepts.items()},
        captions={split: _describe_captions(part) for split, part in captions.items()},
    )


def _open_per_task(
    root: Path, track: TrackChoice | None, encoding: str | None, cache: StepCache
) -> list[DataFolder]:
    """Open the folder for each task that has labels: each may have its own copy of the images."""
    first = open_data(root, "concepts", cache, track=track, encoding=encoding)
    folders = [replace(first, task=task) for task in TASKS]
    labelled = [data for data in folders if data.rows("train") or data.rows("valid")]
    for data in labelled or folders:
        sources.require_track(data)
    if not labelled:
        hint = sources.expected_tables(first, list(TASKS))
        raise sources.missing_data_error(first, "table of concepts or captions", hint)
    return labelled


class _Problems(list[Problem]):
    def add(self, message: str, items: Iterable[str]) -> None:
        """Add a problem once: both tasks, or both splits of a pooled table, may report it."""
        problem = Problem(message=message, items=list(items))
        if problem.items and problem not in self:
            self.append(problem)


@dataclass
class _Checker:
    folders: Sequence[DataFolder]
    cache: StepCache
    faults: _Problems = field(default_factory=_Problems)
    doubts: _Problems = field(default_factory=_Problems)
    labels: dict[tuple[Task, str], list[Any]] = field(default_factory=dict)
    sketches: Sketchbook = field(default_factory=Sketchbook)

    def check_split(self, split: str) -> list[ImageFile]:
        """Return the split's readable images, each once."""
        images: dict[str, ImageFile] = {}
        for data in self.folders:
            if split != "test":
                self._check_tables(data, split)
            images = self._check_images(data.images(split), split) | images
        return [images[image_id] for image_id in in_official_order(images)]

    def _check_images(self, found: SplitImages, split: str) -> dict[str, ImageFile]:
        self.faults.add("Faults in a table", found.faults)
        files, name = found.paths(found.folders), found.listed_in or "the split"
        # With no test image at all, a build still succeeds, but writes no submission.
        report = self.doubts.add if split == "test" and not files else self.faults.add
        report(f"IDs of {name} with no {split} image", (i for i in found.ids if i not in files))
        self.doubts.add(f"Images of {split} with no row in {name}", found.unlisted)
        paths = {image_id: some[0] for image_id, some in files.items()}
        reporter = self.cache.reporter
        scans = scan_images(list(paths.values()), self.cache.root, reporter, self.sketches.add)
        repeated = {i: " and ".join(p.name for p in some) for i, some in files.items() if some[1:]}
        broken = {i: f"{p.name} ({scans[p].fault})" for i, p in paths.items() if scans[p].fault}
        for message, cases in (("share an ID", repeated), ("cannot be decoded", broken)):
            # A build opens only the images that a table lists.
            used = (cases[i] for i in cases if i in found.ids)
            self.faults.add(f"Images of {split} that {message}", used)
            unused = (cases[i] for i in cases if i not in found.ids)
            self.doubts.add(f"Unlisted images of {split} that {message}", unused)
        return {
            image_id: ImageFile(id=image_id, path=path, digest=scans[path].digest)
            for image_id, path in paths.items()
            if image_id not in broken
        }

    def check_across_splits(self, images: Mapping[str, list[ImageFile]]) -> None:
        ids = Counter(image.id for some in images.values() for image in some)
        self.doubts.add("IDs in more than one split", (key for key, n in ids.items() if n > 1))
        self.doubts.add("Splits with no images", (split for split in images if not images[split]))
        for data in self.folders:
            self.doubts.add("About the files", doubts_of(data))
        if not any(split == "train" for _, split in self.labels):
            self.faults.add("Splits with no labels", ["train"])
        self.doubts.add(
            "Tables of valid that were not found, so runs of that task get no scores",
            (
                f"{data.task}, such as {' or '.join(data.candidates.patterns(data.task, 'valid'))}"
                for data in self.folders
                if not data.rows("valid") and images["valid"]
            ),
        )
        train, valid = (
            {cui for concepts in self.labels.get(("concepts", split), ()) for cui in concepts}
            for split in ("train", "valid")
        )
        if train:
            self.doubts.add("Concepts of valid that no training image has", sorted(valid - train))

    def labels_by_split(self, task: Task) -> dict[str, list[Any]]:
        found = {split: labels for (of, split), labels in self.labels.items() if of == task}
        everything = [label for labels in found.values() for label in labels]
        return found | {"all": everything} if found else {}

    def _check_tables(self, data: DataFolder, split: str) -> None:
        self._read_labels(data.manual_rows(split), needed=split == "valid")
        if labels := self._read_labels(data.rows(split)):
            self.labels[data.task, split] = list(labels.values())
            blank = (i for i, label in labels.items() if not "".join(label).strip())
            what = TASKS[data.task].unlabelled
            self.doubts.add(f"{what} in {data.images(split).listed_in}", blank)

    def _read_labels(self, tables: Sequence[Rows], needed: bool = True) -> dict[str, Label]:
        labels, repeated = join_labels(tables)
        report = self.faults.add if needed else self.doubts.add
        for rows in tables:
            report("Faults in a table", rows.faults)
            self.doubts.add("Doubts about a table", gold_doubts(rows.table))
        report("Faults in a table", repeated)
        return labels


def _describe_concepts(labels: Sequence[Concepts], names: Mapping[str, str]) -> ConceptStatistics:
    counts = Counter(cui for concepts in labels for cui in concepts)
    return ConceptStatistics(
        images=len(labels),
        distinct=len(counts),
        mean_per_image=fmean(map(len, labels)),
        most_per_image=max(map(len, labels)),
        commonest=[
            CommonConcept(cui=cui, name=names.get(cui), images=images)
            for cui, images in counts.most_common(_COMMONEST)
        ],
        long_tail=_histogram(list(counts.values()), _IMAGE_BANDS),
    )


def _describe_captions(captions: Sequence[str]) -> CaptionStatistics:
    lengths = [len(caption.split()) for caption in captions]
    counts = Counter(" ".join(caption.split()) for caption in captions)
    words = Counter(
        word
        for caption in captions
        for word in _WORD.findall(caption.lower())
        if word not in _STOP_WORDS
    )
    return CaptionStatistics(
        images=len(captions),
        distinct=len(counts),
        unique_share=len(counts) / len(captions),
        fewest_words=min(lengths),
        median_words=median(lengths),
        mean_words=fmean(lengths),
        most_words=max(lengths),
        lengths=_histogram(lengths, _WORD_BANDS),
        commonest={text: n for text, n in counts.most_common(_COMMONEST_CAPTIONS) if n > 1},
        commonest_words=dict(words.most_common(_COMMONEST)),
    )


def _histogram(values: Sequence[int], starts: Sequence[int]) -> list[Band]:
    if not values:
        return []
    least, most = min(values), max(values)
    edges = [*(start for start in starts if start <= most), most + 1]
    return [
        Band(lowest=low, highest=end - 1, count=sum(low <= value < end for value in values))
        for low, end in pairwise(edges)
        if end > least
    ]
