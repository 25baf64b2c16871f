"""The interface of editions. An edition only states rules: clefkit does the reading and writing."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from clefkit.api.plugin import Plugin
from clefkit.api.records import Task


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a data set usually keeps its files. clefkit searches for files that no pattern finds.

    Each tuple lists glob patterns relative to the data folder, which are tried in order. `{split}`
    stands for the split's name. Patterns also match inside zip files in the data folder.
    """

    images: tuple[str, ...]
    concepts: tuple[str, ...] = ()
    manual_concepts: tuple[str, ...] = ()
    captions: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()
    """A file that lists the split's IDs in their official order."""
    file_names: tuple[str, ...] = ()
    """A CSV file of ID and file name, with a header, for images that are not named by their IDs."""
    concept_names: tuple[str, ...] = ()
    """A CSV file of CUI and name, with a header."""
    split_names: Mapping[str, str] = field(default_factory=dict)
    """The data set's own names for `train`, `valid` and `test`, where they differ."""


@dataclass(frozen=True, kw_only=True)
class SubmissionFormat:
    """What the organisers accept. The defaults are the strictest rules, those of 2026."""

    delimiters: str = ","
    """The characters that may separate the columns. clefkit writes the first."""
    quoting: bool = True
    header: Literal["required", "allowed", "forbidden"] = "required"
    zip_member: str | None = "submission.csv"
    """The name of the one file in the uploaded zip; None if the upload is the bare table."""
    ordered: bool = True
    """Whether rows must come in the official order."""
    strict: bool = True
    """Whether to reject faults that the scorer itself would forgive, such as lower-case CUIs."""
    max_concepts: int = 100
    both_tracks: bool = False
    """Whether a submission covers the test images of both tracks, whichever the run trained on."""


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How an edition scores one task."""

    metrics: tuple[str, ...]
    """The metrics as SPECs, with the organisers' settings. The primary one comes first."""
    aggregates: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each aggregate's name, and the metrics or earlier aggregates whose mean it is."""
    stand_ins: Mapping[str, str | None] = field(default_factory=dict)
    """For each ranking metric that is large or licensed: the SPEC of a small, open one that takes
    its place in an estimate of the ranking, or None to leave it out."""
    unconfirmed: tuple[str, ...] = ()
    """The names of the metrics whose settings no source confirms. They are marked unofficial."""
    also_shown: tuple[str, ...] = ()
    """The SPECs of unofficial metrics that a build shows beside `metrics`. They need no model."""
    caveat: str = ""
    """A warning to give with every score."""
    baseline: str | None = None
    """The SPEC of a system that reads no pixels. Runs are compared with this baseline, and an
    unreadable image or an empty caption gets the baseline's prediction."""

    def ranking(self, without: Collection[str] = ()) -> dict[str, float]:
        """Return each metric's weight in the last aggregate, or else the primary metric's, by name.

        The metrics in `without` are left out of each mean, so the weights still add up to 1.
        """

        def weights(name: str) -> dict[str, float]:
            if name not in self.aggregates:
                return {} if name in without else {name: 1.0}
            parts = list(filter(None, map(weights, self.aggregates[name])))
            total: defaultdict[str, float] = defaultdict(float)
            for metric, weight in (item for part in parts for item in part.items()):
                total[metric] += weight / len(parts)
            return dict(total)

        return weights(next(reversed(list(self.aggregates)), self.metrics[0].partition(":")[0]))


class Edition(Plugin):
    """One year's rules. Set `name`, usually the year, and the four class variables below.

    clefkit does the reading and writing. To score a run under an edition that is not installed,
    pass it again with `--edition`.
    """

    kind = "edition"

    layout: ClassVar[Layout]
    """Where the data set keeps its files."""
    submission: ClassVar[SubmissionFormat]
    """What the organisers accept as an upload."""
    concepts: ClassVar[Scoring]
    """How concept detection is scored."""
    captions: ClassVar[Scoring]
    """How caption prediction is scored."""
    settled: ClassVar[bool] = True
    """Whether the organisers have fixed the metrics. Only a settled edition can be the default."""

    def scoring(self, task: Task) -> Scoring:
        """Return how this task is scored."""
        return self.concepts if task == "concepts" else self.captions
