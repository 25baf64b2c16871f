"""Times one stage in trials of growing size, and extends the times to the data's size."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clefkit.api import DraftOptions, ImageFile, TemporaryFolder, TrainingOptions
from clefkit.api.stopwatch import Stopwatch, TimedTraining
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.fit_data import FitData, unlabelled
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.pipeline.trial import ImageT, TrialCache, TrialRun, repeated, spread, with_cache
from clefkit.store.steps import StepCache

_FEWEST_TRAIN, _FEWEST_PREDICTED = 16, 8
_CLEAR_SECONDS = 1.0
"""A trial that takes this much longer than the one before shows the cost of an image."""
_QUICK_SECONDS = 0.1
_SLOW_SECONDS = 20.0
"""Beside so large a difference, the first trial's imports matter little."""
_MOST_FOR_TRAINING = 4096
"""Enough for a captioner's vocabulary, and so each of its steps, to have the real size."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    images: int
    seconds: float
    bytes: int


@dataclass(frozen=True)
class Growth:
    """The trials of some work, smallest first. The last two give its cost at another size."""

    trials: Sequence[Trial]

    def seconds(self, images: float) -> float:
        return self._extended(images, lambda trial: trial.seconds)

    def bytes(self, images: float) -> int:
        return round(self._extended(images, lambda trial: trial.bytes))

    @property
    def warm_up(self) -> float:
        """The seconds that only the first trial took, as for imports."""
        first, second = self.trials[:2]
        return max(0, first.seconds - min(second.seconds, self.seconds(first.images)))

    @property
    def first(self) -> float:
        """The first trial's other seconds. The build's own trial takes as long."""
        return self.trials[0].seconds - self.warm_up

    def _extended(self, images: float, cost: Callable[[Trial], float]) -> float:
        before, last = self.trials[-2:]
        added = last.images - before.images
        slope = max(0, cost(last) - cost(before)) / added if added else 0
        return max(0, cost(last) + slope * (images - last.images))


@dataclass(frozen=True, kw_only=True)
class TimedFit:
    stage: Stage[Any]
    """The last trial's."""
    rest: Growth
    """All but the epochs and the per-image caches."""
    trainings: Sequence[TimedTraining]
    sizes: tuple[int, int]
    """The images of train and tune in the last trial."""

    def seconds(self, train: float, tune: float, *, stops_early: bool) -> float:
        """Return the time of a fit on so many images. A final fit has no tune."""
        total, (own_train, own_tune) = self.rest.seconds(train), self.sizes
        for timed in self.trainings:
            epochs = timed.fewest_epochs if stops_early else timed.epochs
            total += epochs * (timed.train_seconds * train / own_train + timed.checkpoint_seconds)
            total += (epochs + timed.judges_start) * timed.tune_seconds * tune / own_tune
        return total

    @property
    def checkpoint_bytes(self) -> int:
        return sum(timed.checkpoint_bytes for timed in self.trainings)


class Miniatures:
    """Runs the trials. Their files last until `folders` closes."""

    def __init__(self, real: StepCache, stopwatch: Stopwatch, folders: ExitStack) -> None:
        self._real, self._stopwatch, self._folders = real, stopwatch, folders
        self.samples: dict[str, Output] = {}
        """By label, some predictions of each earlier stage. Later stages get them repeated."""

    def fit(self, stage: Stage[Any], earlier: Sequence[Stage[Any]], data: FitData) -> TimedFit:
        train, tune, stopwatch = data.training.train, data.training.tune, self._stopwatch
        stage = with_cache(stage, stage.cache, TrialRun)
        stage.fold = None
        if isinstance(stage.plugin, DraftOptions):
            stage.plugin = stage.plugin.model_copy(update={"drafts": "in-sample"})
        tried: list[tuple[Stage[Any], tuple[int, int]]] = []
        files = ExitStack()  # Only the last trial's, as each may hold a large model.
        self._folders.enter_context(files)

        def work(count: int) -> Path:
            tune_count = max(_FEWEST_PREDICTED, count * len(tune) // len(train))
            if _evaluating(stopwatch) >= _CLEAR_SECONDS:
                tune_count = tried[-1][1][1]  # Its cost is known, and more could take minutes.
            small = data.with_examples(_sample(train, count), spread(tune, tune_count))
            with stopwatch.stopped():
                files.close()
            folder = files.enter_context(TemporaryFolder(self._real.root))
            cache = TrialCache(self._real, folder, stopwatch)
            cache.splits[:] = [unlabelled(small.training.train), small.tune_images]
            stopwatch.trainings = [] if tried else None
            own = with_cache(stage.unfitted(cache), cache, TrialRun)
            _Replayed([*earlier, own], self.samples).fit(small)
            stopwatch.set_aside += _evaluating(stopwatch)  # `TimedFit` counts each evaluation.
            tried.append((own, (len(small.training.train), len(small.training.tune))))
            return folder

        trains = isinstance(stage.plugin, TrainingOptions)
        most = min(len(train), _MOST_FOR_TRAINING) if trains else len(train)
        try:
            rest = self._grow(work, _FEWEST_TRAIN, most, is_cheap=trains)
            trainings = stopwatch.trainings or []
        finally:
            stopwatch.trainings = None
        return TimedFit(stage=tried[-1][0], rest=rest, trainings=trainings, sizes=tried[-1][1])

    def predict(
        self, stage: Stage[Any], earlier: Sequence[Stage[Any]], images: Sequence[ImageFile]
    ) -> tuple[Growth, Output]:
        """Time a fitted stage's predictions. Return the last trial's too."""
        outputs: list[Output] = []

        def work(count: int) -> Path:
            folder = self._folders.enter_context(TemporaryFolder(self._real.root))
            cache = TrialCache(self._real, folder, self._stopwatch)
            cache.splits[:] = [some := _sample(images, count)]
            chain = _Replayed([*earlier, with_cache(stage, cache, TrialRun)], self.samples)
            outputs[:] = chain.predict(some)
            return folder

        return self._grow(work, _FEWEST_PREDICTED, len(images)), outputs[-1]

    def _grow(
        self, work: Callable[[int], Path], fewest: int, most: int, *, is_cheap: bool = False
    ) -> Growth:
        """Run `work` on ever more images, until their cost stands out or there are no more.

        It returns the folder of its files. `is_cheap`: the stopwatch leaves out most of its cost.
        """
        trials: list[Trial] = []
        count, is_clear = min(fewest, most), False
        while True:
            start = self._stopwatch.now()
            try:
                folder = work(count)
            except Exception:  # A plugin may need more images, as to form 100 clusters.
                if trials or count >= min(most, _MOST_FOR_TRAINING):
                    raise
                folder = None
            if folder is None:
                gc.collect()  # A failed fit leaves its model in reference cycles, on the device.
                count = min(most, 16 * count)
                continue
            seconds = self._stopwatch.now() - start
            trials.append(Trial(images=count, seconds=seconds, bytes=_own_bytes(folder)))
            if len(trials) > 1:
                before = trials[-2].seconds
                is_clear |= seconds - before >= max(_CLEAR_SECONDS, before / 2)
                # The first trial's imports would hide a part of the growth from it.
                is_warm = len(trials) > 2 or seconds - before >= _SLOW_SECONDS
                if count == most or (is_clear and is_warm):
                    return Growth(trials)
            factor = 16 if is_cheap or seconds < _QUICK_SECONDS else 4
            count = min(most, count * (2 if is_clear else factor))


@dataclass(frozen=True)
class _Replayed(Chain):
    samples: Mapping[str, Output]

    def _output(
        self, stage: Stage[Any], images: Sequence[ImageFile], inputs: Sequence[Output]
    ) -> Output:
        sample = self.samples.get(stage.label)
        return repeated(sample, images) if sample else stage.predict(images, inputs)


def _sample(images: Sequence[ImageT], count: int) -> list[ImageT]:
    """Take them in reverse, so that a trial on all images never finds the build's step cached."""
    return spread(images, count)[::-1]


def _evaluating(stopwatch: Stopwatch) -> float:
    """Return the seconds that the last trial's trainings took to evaluate on tune."""
    return sum(timed.tune_seconds for timed in stopwatch.trainings or ())


def _own_bytes(folder: Path) -> int:
    """Count the bytes of a folder's files, but for links to a pretrained model."""
    sizes = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum(size.st_size for size in sizes if size.st_nlink == 1)
