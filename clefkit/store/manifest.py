"""The stored records of a run: `manifest.json` and `scores.json`."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from clefkit.api import Citation, Task
from clefkit.store.keys import digest

WEIGHT_OPTIONS = ("init", "encoder")
"""The options that take the weights of one of a run's members, and not the run's predictions."""


class Record(BaseModel):
    """The base of what is stored as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class StageRecord(Record):
    """One fitted plugin: enough to predict with it again, and to say how it was made."""

    label: str
    kind: str
    plugin: str
    revision: int
    package: str
    version: str
    source: str | None = None
    """Unless the plugin is bundled, the SPEC of the run's copy, as `./code/HASH/FILE.py:CLASS`."""
    reads: dict[str, str | None] = {}
    """The hash of each file that the plugin read by itself, and not through an option."""
    options: dict[str, Any]
    idle_options: list[str] = []
    """The options that had no effect, and that `options` lacks."""
    upstream: dict[str, str]
    """For each option that names a finished run, that run's fingerprint."""
    other_fits: dict[str, list["StageRecord"]] = {}
    """For those of them that serve with other models than their upload's, their stages."""
    fold: tuple[int, int] | None
    training_images: int | None = None
    """The number of images that a tagger or captioner was trained on."""
    fit_key: str
    fit_id: str
    fit_seconds: float
    facts: dict[str, Any]
    tuned: dict[str, Any]
    metrics: list[tuple[str, dict[str, Any]]] = []
    """The name and settings of each metric that it uses."""
    metric_sources: dict[str, str] = {}
    """For each metric that an option names as `FILE.py:CLASS`, the SPEC of the run's copy."""
    models: dict[str, str] = {}
    """The models, runs and files that the plugin says it uses."""
    random_weights: list[str] = []
    """The models that started from random weights."""
    versions: dict[str, str] = {}
    """The revision of each hub model, and a hash of each metric's local model."""
    device: str | None = None
    """The device that fitted its networks. None if it has none."""
    precision: dict[str, str] = {}
    """The precision of its frozen `features` and of its own `model`, where it has them."""
    stores_captions: bool | None = None
    """Whether its fitted model holds training captions. None if the plugin does not say."""
    citations: list[Citation] | None = None
    """Its methods, models and metrics. None if the release that built it did not record them."""

    def for_prediction(self) -> Iterator["StageRecord"]:
        """Yield this record and, at any depth, the other fits that its predictions use."""
        yield self
        for option, records in self.other_fits.items():
            for record in records if option not in WEIGHT_OPTIONS else ():
                yield from record.for_prediction()


def fingerprint_of(stages: Sequence[Mapping[str, Any]]) -> str:
    """Hash what decides a run's predictions, so that other runs know it under any name."""

    def hashed(stage: Mapping[str, Any]) -> list[Any]:
        own = [stage[field] for field in ("fit_id", "options", "upstream", "tuned")]
        others = sorted(stage.get("other_fits", {}).items())
        return own + [[option, fingerprint_of(records)] for option, records in others]

    return digest(list(map(hashed, stages)))


class DataSource(Record):
    """A table or a folder of images, and what was taken from it."""

    split: str | None
    content: str
    path: str
    """Relative to the data folder, if inside it. It may be a path inside a zip."""
    count: int | None
    """The number of rows or images that the split takes from it."""


class ExtraRecord(Record):
    """A folder of outside data that joined the train split."""

    path: str
    added: int
    copies: int
    """The images that were dropped as copies of the main set's, or of an earlier folder's."""
    without_concepts: int
    """The images that were dropped as they have none of the main set's concepts."""
    unreadable: int

    def __str__(self) -> str:
        dropped = {
            "with none of the main set's concepts": self.without_concepts,
            "that cannot be read": self.unreadable,
        }
        others = "".join(f", {count:,} {why}" for why, count in dropped.items() if count)
        return f"{self.path} adds {self.added:,} images; dropped: {self.copies:,} copies{others}"


class DataRecord(Record):
    path: str
    """Absolute, or relative to the run's folder for the built-in sample."""
    sample: bool
    sizes: dict[str, int]
    hashes: dict[str, str]
    """For each split, a hash of its IDs, pixels and labels."""
    valid_labels: str
    """A hash of the validation labels alone."""
    tune_labels: str = ""
    """The same for tune. Empty if the run did not record it."""
    unreadable: list[str]
    track: Literal["original", "synthetic", "both"] | None = None
    """As the user stated it."""
    files: dict[str, list[Path]] = {}
    """What `[files]` named."""
    encoding: str | None = None
    sources: list[DataSource] = []
    extra: list[ExtraRecord] = []
    labelled: int = 0
    """The number of images that a final fit trains on."""
    left_out: list[str] = []
    """The IDs of the training images that no fit uses, as they are copies of validation images."""


class ImportRecord(Record):
    file: str
    """The name of the zip."""
    time: datetime
    upstream: dict[str, str]
    """For each `@RUN` in the stages' options, that run's name in this runs folder."""


class Manifest(Record):
    format: int
    """The format in which it was stored. `read_manifest` gives all other fields today's form."""
    fingerprint: str = Field(default="", exclude=True)
    """`fingerprint_of` its stages. It is computed on reading, so that no file can claim one."""
    created: datetime
    task: Task
    edition: str
    edition_source: str | None = None
    """As a stage's `source`."""
    identity: str
    """A hash of the recipe and the data's content. Equal identities mean the same run."""
    data: DataRecord
    stages: list[StageRecord]
    """As they made the upload."""
    first_fit: list[StageRecord] = []
    """The stages as they were scored, if a final fit made the upload."""
    training_images: dict[str, int | None] = {}
    """For each member, also within runs, how many images its model for the upload was trained on.
    None for a file."""
    checked_for_leaks: bool = True
    """If False, copies of valid stayed in train, and the runs that it uses may have seen tune."""
    final_fit_reaches_runs: bool = True
    """If False, its final fit left out the members that are runs."""
    baseline: StageRecord | None
    steps: list[str]
    files: dict[str, str]
    """The SHA-256 of each of the run's other files."""
    libraries: dict[str, str]
    warnings: list[str]
    imported: ImportRecord | None = None
    usage: dict[str, dict[str, int]] = {}
    """By service, the requests and tokens behind the predictions, whichever command paid."""

    @property
    def records(self) -> list[StageRecord]:
        """The stages, and the baseline."""
        return [*self.stages, *filter(None, [self.baseline])]

    @property
    def records_for_prediction(self) -> list[StageRecord]:
        """Those records, and the ones within them whose models prediction needs."""
        return [inner for record in self.records for inner in record.for_prediction()]

    @property
    def sources(self) -> list[str]:
        """The SPEC of the run's copy of each plugin that is not bundled."""
        stated = [self.edition_source, *(stage.source for stage in self.records)]
        stated += [copy for stage in self.records for copy in stage.metric_sources.values()]
        return list(dict.fromkeys(filter(None, stated)))

    def upstream_name(self, record: StageRecord, option: str) -> str:
        """Return the name of the run that an option names, or its path in another runs folder."""
        text = str(record.options[option])
        return (self.imported.upstream if self.imported else {}).get(text, text.removeprefix("@"))


class OvernamedFinding(Record):
    """A word, with the shares of a system's captions and of the references that affirm it."""

    word: str
    captions: float
    references: float

    @property
    def excess(self) -> float:
        return self.captions - self.references


class StageScores(Record):
    label: str
    tune: dict[str, float]
    valid: dict[str, float]
    tracks: dict[str, dict[str, float]] = {}
    """Where valid has both tracks, the scores on each."""
    style: dict[str, float] = {}
    """For captions on valid: `mean_words`, and the shares `distinct`, `repeated_words` and
    `ill_formed`."""
    overnamed: list[OvernamedFinding] = []
    """For captions on valid, the findings that it names far more often than the references do."""
    threshold_curve: list[tuple[float, float]]
    """For a stage with scores, thresholds and the F1 of each on tune."""


class RunScores(Record):
    """`scores` is the run's result on the validation split, and `stages` has each stage's."""

    format: int = 1
    scores: dict[str, float]
    unavailable: dict[str, str]
    signatures: dict[str, str]
    costly: list[str]
    """The edition's metrics that need a model, and that a build leaves to `clefkit score`."""
    stages: list[StageScores]
    baseline: StageScores | None
    reference_style: dict[str, float] = {}
    """The `style` of valid's gold captions."""
    calibration: list[list[float]] = []
    """For concepts, points [the run's score, the share that are correct on tune]. A final fit is
    trained on tune, so only the build can measure this."""
    out_of_fold: dict[str, dict[str, float]] = {}
    """With `split.folds`, each tagger's or captioner's scores on train, where each image is
    predicted by the member that was not trained on it."""
