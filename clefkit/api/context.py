"""The services that clefkit gives a plugin during one cached step, such as a fit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar
from weakref import WeakSet

from clefkit.api.metric import Metric
from clefkit.api.records import ImageFile
from clefkit.api.reporter import Reporter
from clefkit.api.stopwatch import Stopwatch

T = TypeVar("T")


@dataclass(kw_only=True)
class Networks:
    """What `clefkit.nn` needs to know about a step's networks, and what it notes of them."""

    stated_precision: str | None = None
    """The plugin's option `precision`, if it has it."""
    fitted_precision: Mapping[str, str] | None = None
    """In a step that applies a fitted model, that fit's `precision`."""
    precision: dict[str, str] = field(default_factory=dict)
    """The precision that each part runs in. It is stored with the step, as `device` is."""
    device: str | None = None
    trained_layers: WeakSet[object] = field(default_factory=WeakSet)
    """The modules that were trained. Any that outlive the step are collected."""
    splits_of_build: Callable[[Sequence[ImageFile]], Sequence[Sequence[ImageFile]]] | None = None
    """In the trial, `whole_splits` as the build has it. Their features may be cached already."""
    stopwatch: Stopwatch | None = None
    """Set in a trial that serves to estimate the build's time."""


class Context(Reporter, ABC):
    """The services that a plugin's method gets: messages, records, caches and folders.

    `note`, `warn` and `progress` come from `Reporter`. A warning is cached with the step, and
    repeated whenever the step is reused.
    """

    is_trial: bool = False
    """Whether this is the trial before a build, on a few images. One step of training suffices."""

    @property
    @abstractmethod
    def scratch(self) -> Path:
        """A folder for checkpoints. It survives a crash, and is deleted when the step ends."""

    @property
    @abstractmethod
    def rehearsal(self) -> Mapping[str, Any]:
        """The facts that the first fit recorded. Empty, except in a final fit on all labelled data.

        There the tune split is part of `train`, so reuse the first fit's choices instead of tuning.
        """

    @cached_property
    def networks(self) -> Networks:
        """The state that `clefkit.nn` keeps for this step. A plugin has no need of it."""
        return Networks()

    @abstractmethod
    def metric(self, spec: str) -> Metric:
        """Return the metric that a SPEC names, such as `bertscore:model=roberta-base`."""

    @abstractmethod
    def whole_splits(self, images: Sequence[ImageFile]) -> Sequence[Sequence[ImageFile]]:
        """Return the splits that contain these images, then a list of any images in no split.

        Give `shared` whole splits to work on, and every fold and seed can reuse the result.
        """

    @abstractmethod
    def record(self, **facts: Any) -> None:
        """Store JSON values with the step. Facts recorded in `fit` appear in the run's manifest."""

    def log_metrics(
        self, values: Mapping[str, float], *, step: int, unit: Literal["step", "epoch"] = "step"
    ) -> None:
        """Add a point to each named curve, for `metrics.jsonl` and `--log-to`. Call it in `fit`.

        `unit` says what `step` counts. A name has one value at each step, the last one given.
        `clefkit.nn.train` calls this itself. Only the main process's values are kept.
        """

    def record_model(
        self,
        name: str,
        weights: Literal["pretrained", "local", "random", "fallback"],
        *,
        repository: str | None = None,
    ) -> None:
        """Record where a model's weights came from. `clefkit.nn.pretrained_or_none` calls this.

        `fallback` means random weights after a failed download, which the next build tries again.
        `repository` is the model's `OWNER/NAME` on the hub. A new revision there redoes the step.
        """

    def record_usage(self, service: str, request: str, counts: Mapping[str, int]) -> None:
        """Record what one request to a service took, such as its tokens, even if it was cached.

        The run's manifest has each service's totals, in which each `request` ID counts once.
        """

    def mark_provisional(self) -> None:
        """Use this step's result in this command only, as after a failure that may pass.

        The next command does the step again, and so every step that read its result.
        """

    def durable_folder(self, name: str) -> Path:
        """Return a folder for results that cost money. All runs share it; `run clean` leaves it.

        Other processes may be writing there, so give each file its name only when it is whole.
        """
        (folder := self.scratch / name).mkdir(parents=True, exist_ok=True)
        return folder

    def load_once(self, name: str, load: Callable[[], T]) -> T:
        """Return `load()`, such as the fitted model, and keep it for the split's other parts.

        A large split is predicted in several calls. What is kept is freed after the last.
        """
        return load()

    @abstractmethod
    def shared(
        self, kind: str, key: Mapping[str, Any], work: "Callable[[Path, Context], None]"
    ) -> Path:
        """Return the cached folder for `kind` and `key`, which `work(folder, context)` fills once.

        The key must hold everything that the result depends on, as JSON values. A `Path` in it
        stands for the content of that file or folder. Treat the returned folder as read-only.

        All members, folds and runs share it. Keep a cache of your own here or in a hidden file, as
        a change to any other file that a plugin reads trains it again.
        """

    @abstractmethod
    def has_shared(self, kind: str, key: Mapping[str, Any]) -> bool:
        """Say whether the folder that `shared` would return is already cached."""
