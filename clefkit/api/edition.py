"""The interface of editions. An edition is data: the core holds the one reader and writer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from clefkit.api.plugin import Plugin
from clefkit.api.records import Task


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a data set usually keeps its files. What it does not name is searched for.

    The tuples list glob patterns below the data folder, tried in order, in which `{split}` stands
    for the split's name. They also match inside the zips that lie in the data folder.
    """

    images: tuple[str, ...]
    concepts: tuple[str, ...] = ()
    manual_concepts: tuple[str, ...] = ()
    captions: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()
    """A list of the split's IDs in their official order."""
    file_names: tuple[str, ...] = ()
    """A CSV file with a header, of ID and file name, where images are not named by their IDs."""
    concept_names: tuple[str, ...] = ()
    """A CSV file with a header, of CUI and name."""
    split_names: Mapping[str, str] = field(default_factory=dict)
    """What the data set calls `train`, `valid` and `test`, where it differs."""


@dataclass(frozen=True, kw_only=True)
class SubmissionFormat:
    """What the organisers accept. The defaults are the strictest rules, those of 2026."""

    delimiters: str = ","
    """Each character that may separate the columns. The first is the one written."""
    quoting: bool = True
    header: Literal["required", "allowed", "forbidden"] = "required"
    zip_member: str | None = "submission.csv"
    """The name of the one file in the uploaded zip; None if the upload is the bare table."""
    ordered: bool = True
    """Whether rows must come in the official order."""
    strict: bool = True
    """Whether it rejects what the scorer itself would forgive, such as lower-case CUIs."""
    max_concepts: int = 100
    both_tracks: bool = False
    """Whether it holds the test images of both tracks, whichever the run was trained on."""


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How an edition scores one task."""

    metrics: tuple[str, ...]
    """The metrics as SPECs, with the organisers' settings. The primary one comes first."""
    aggregates: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each is the mean of the named metrics and earlier aggregates."""
    unconfirmed: tuple[str, ...] = ()
    """The names of the metrics whose settings no source confirms. They are marked unofficial."""
    caveat: str = ""
    """A warning to give with every score."""
    baseline: str | None = None
    """The SPEC of a system that reads no pixels.

    A run is shown beside it, and an image that cannot be read gets its prediction.
    """


class Edition(Plugin):
    """One year's rules. `name` is the year."""

    kind = "edition"

    layout: ClassVar[Layout]
    submission: ClassVar[SubmissionFormat]
    concepts: ClassVar[Scoring]
    captions: ClassVar[Scoring]
    settled: ClassVar[bool] = True
    """Whether it may be the default: the organisers have fixed its metrics."""

    def scoring(self, task: Task) -> Scoring:
        return self.concepts if task == "concepts" else self.captions
