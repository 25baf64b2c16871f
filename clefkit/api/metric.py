"""The interface of metrics."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic

from clefkit.api.plugin import Affects, Plugin, options_affecting
from clefkit.api.records import ImageFile, L, Task
from clefkit.api.reporter import Reporter


@dataclass(frozen=True, kw_only=True)
class Evaluation(Generic[L]):
    """A whole split to score. The core has joined predictions and gold labels by ID."""

    ids: Sequence[str]
    predicted: Sequence[L]
    gold: Sequence[L]
    images: Sequence[ImageFile] | None = None
    """The images, for a metric that sets `needs_images`."""
    cache: Path | None = None
    """A folder of the metric's own, perhaps not made yet, for work that is worth keeping."""


class Metric(Plugin):
    """Gives each image a value. The score is their mean. Set `task`."""

    kind = "metric"

    task: ClassVar[Task]
    manual_gold: ClassVar[bool] = False
    """Whether the gold labels come from the table of manually curated concepts."""
    needs_images: ClassVar[bool] = False
    cheap: ClassVar[bool] = True
    """Whether it needs no model and no download. A build scores with the cheap metrics only."""

    def settings(self) -> Mapping[str, Any]:
        """Return the options that can change a value. They make up the score's signature."""
        return self.model_dump(mode="json")

    def model_sources(self) -> Mapping[str, str | Path]:
        """Return by setting the files, folders and hub models on which the values depend.

        Signatures and cached steps hold their content, or a hub model's revision. By default
        these are the settings of type `Path`.
        """
        options, settings = options_affecting(self, Affects.DECISION), self.settings()
        sources: dict[str, str | Path] = {}
        for key, value in options.items():
            if key in settings and isinstance(value, Path):
                sources[key] = value
            elif key in settings and isinstance(value, tuple | list):
                paths = [one for one in value if isinstance(one, Path)]
                sources |= {f"{key}.{at}": path for at, path in enumerate(paths, start=1)}
        return sources

    def is_substitute(self) -> bool:
        """Say whether something besides the options, such as a user's file, is not official."""
        return False

    @abstractmethod
    def measure(self, evaluation: Evaluation[Any], reporter: Reporter) -> Iterable[float | None]:
        """Yield each image's value, or None to leave the image out of the mean.

        Raise `UnavailableError` when a model or licence is missing: the other metrics still print.
        """

    def judge(
        self, corpus: Sequence[Any], reporter: Reporter
    ) -> Callable[[Evaluation[Any]], Iterable[float | None]]:
        """Return a function like `measure`, for many small calls such as rewards.

        Override it to load a model once, and to take statistics such as idf from `corpus`, the
        gold labels of the training images, rather than from each call's few.
        """
        return lambda evaluation: self.measure(evaluation, reporter)
