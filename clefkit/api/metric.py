"""The interface of metrics."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, final

from clefkit.api.plugin import Affects, Plugin, options_affecting
from clefkit.api.records import ImageFile, L, Task
from clefkit.api.reporter import Reporter
from clefkit.api.returns import described, in_order, returned, wrong_return


@dataclass(frozen=True, kw_only=True)
class Evaluation(Generic[L]):
    """A whole split to score. Predictions and gold labels are already aligned with `ids`."""

    ids: Sequence[str]
    predicted: Sequence[L]
    gold: Sequence[L]
    images: Sequence[ImageFile] | None = None
    """The images, for a metric that sets `needs_images`."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The data set's concept names by CUI, for a metric that sets `needs_names`."""
    cache: Path | None = None
    """A folder in which the metric may cache work between calls. It may not exist yet."""


class LeaderboardColumn(NamedTuple):
    """A score as the organisers' tables write it, and its range, for `run record` and `paper`."""

    title: str
    low: float = 0
    high: float = 1
    aliases: tuple[str, ...] = ()


class Metric(Plugin):
    """Gives each image a value, and the score is their mean. Set `task`, and define `measure`.

    A system that calls a metric with `needs_images` or `needs_names` must pass those on from its
    `TrainingData`.
    """

    kind = "metric"

    task: ClassVar[Task]
    """The task whose labels it scores."""
    manual_gold: ClassVar[bool] = False
    """Whether the gold labels come from the table of manually curated concepts."""
    needs_images: ClassVar[bool] = False
    """Whether `measure` reads `Evaluation.images`."""
    needs_names: ClassVar[bool] = False
    """Whether `measure` reads `Evaluation.names`."""
    cheap: ClassVar[bool] = True
    """Whether the metric needs no model and no download. A build runs only the cheap metrics."""
    cheap_term: ClassVar[str] = "rouge1"
    """If the metric is not cheap: the SPEC of the one that takes its place in a `proxy`."""
    leaderboard_column: ClassVar[LeaderboardColumn | None] = None
    """A subclass does not inherit it. With none, the title is the name, and any value is taken."""
    pickle_options: ClassVar[tuple[str, ...]] = ()
    """The options that name a file whose loading can run code. They need the user's trust."""

    def settings(self) -> Mapping[str, Any]:
        """Return the options that can change a value. They make up the score's signature."""
        return self.model_dump(mode="json")

    def model_sources(self) -> Mapping[str, str | Path]:
        """Return the files, folders and hub models that the values depend on, keyed by setting.

        Signatures and cached steps record a hash of each path's content, and each hub model's
        revision. The default is the settings of type `Path`.
        """
        options, settings = options_affecting(self, Affects.DECISION), self.settings()
        sources: dict[str, str | Path] = {}
        for key, value in options.items():
            if key in settings and isinstance(value, Path):
                sources[key] = value
            elif key in settings and isinstance(value, tuple | list):
                paths = [item for item in value if isinstance(item, Path)]
                sources |= {f"{key}.{at}": path for at, path in enumerate(paths, start=1)}
        return sources

    def download_data(self, reporter: Reporter) -> None:
        """Fetch what `measure` needs but does not fetch itself, for `doctor --download`."""

    def can_lack_names(self) -> bool:
        """Say whether a system may use this metric, with a warning, on data that has no names."""
        return False

    def is_substitute(self) -> bool:
        """Say whether scores are unofficial whatever the options, as with a user's own model."""
        return False

    @abstractmethod
    def measure(self, evaluation: Evaluation[Any], reporter: Reporter) -> Iterable[float | None]:
        """Yield each image's value, or None to leave the image out of the mean.

        Raise `UnavailableError` when a model or licence is missing: the other metrics still print.
        """

    def judge(
        self, corpus: Sequence[Any], reporter: Reporter
    ) -> Callable[[Evaluation[Any]], Iterable[float | None]]:
        """Return a function like `measure` that suits many small calls, such as training rewards.

        `corpus` is the gold labels of the training images. Override this to load a model only
        once, or to take statistics such as idf from `corpus` instead of each call's few labels.
        """
        return lambda evaluation: self.measure(evaluation, reporter)

    @final
    def checked_judge(
        self, corpus: Sequence[Any], reporter: Reporter
    ) -> Callable[[Evaluation[Any]], list[float | None]]:
        """Return `judge`'s function, with its results checked. Call this to use a metric."""
        needed = "a function from an Evaluation to its values"
        judge = returned(self, "judge", self.judge(corpus, reporter), Callable, needed)
        method = "measure" if type(self).judge is Metric.judge else "judge"
        return lambda evaluation: checked_values(self, method, judge(evaluation), evaluation)


def checked_values(
    metric: Metric, method: str, given: Any, evaluation: Evaluation[Any]
) -> list[float | None]:
    """Return what a metric's method gave, if that is a finite number or None for each image."""
    count = len(evaluation.ids)
    needed = f"a finite number or None for each of the {count:,} images, in order"
    values: list[float | None] = []
    for value in in_order(metric, method, given, needed):
        try:
            number = None if value is None else float(value)
        except (TypeError, ValueError, RuntimeError):  # torch raises the last.
            number = math.nan
        if number is not None and not math.isfinite(number):
            raise wrong_return(metric, method, f"{described(value)} as a value", needed)
        if len(values) == count:
            raise wrong_return(metric, method, "more values than there are images", needed)
        values.append(number)
    if len(values) < count:
        raise wrong_return(metric, method, f"{len(values):,} values", needed)
    return values
