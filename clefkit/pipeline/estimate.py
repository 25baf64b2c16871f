"""Estimates a build's time, disk and memory on this machine, less what is cached."""

import copy
import operator
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import psutil

from clefkit.api import Affects, DraftOptions, Reporter
from clefkit.api.limits import DEVICES
from clefkit.api.stopwatch import Stopwatch, UntimedError
from clefkit.distributed.group import single_process
from clefkit.loader.running import explaining_full_gpu
from clefkit.output import WarningLog
from clefkit.pipeline.job import Job
from clefkit.pipeline.miniatures import Growth, Miniatures, TimedFit
from clefkit.pipeline.results import has_out_of_fold
from clefkit.pipeline.stages.chain import count_requests
from clefkit.pipeline.stages.keys import identity_of
from clefkit.pipeline.stages.kinds import DecidingStage
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.pipeline.stored_run import StoredRun, run_of, runs_within
from clefkit.pipeline.uncached import Uncached, uncached_of
from clefkit.store.files import explaining_failed_writes
from clefkit.store.keys import digest

START_UP = "start-up"
READING = "reading, scoring and writing"

_SECONDS_BETWEEN_READINGS = 0.02
_FitSeconds = Callable[[float], float]
"""Gives the time of a stage's first fit on a share of its training images."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What a build would take, with its models downloaded and its images checked.

    Several GPUs are assumed to share the work evenly. A run that has to be fitted again counts with
    the time that its own build recorded. The progress of an interrupted step is not credited.
    """

    seconds: float
    """If every training runs all its epochs."""
    least_seconds: float
    """If early stopping ends every training as soon as it can, and a final fit takes as long."""
    parts: dict[str, float]
    """What `seconds` is the sum of."""
    disk: int
    """The bytes that the build adds to the runs folder, with its largest checkpoint."""
    memory: int
    """The peak bytes of RAM in the timed steps. Arrays with a row for each image add to it."""
    device_memory: int | None = None
    """The peak bytes that torch reserved on a CUDA card."""
    untimed: list[str] = field(default_factory=list)
    """The stages that are left out, as timing them would send requests to a server."""


class TimedLog(WarningLog):
    """Times a command's work, but for that under a progress bar, which is cached once done."""

    def __init__(self, reporter: Reporter | None) -> None:
        super().__init__(reporter)
        self._stopwatch = Stopwatch()
        self._start = self._stopwatch.now()

    @property
    def seconds(self) -> float:
        return self._stopwatch.now() - self._start

    @contextmanager
    def progress(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        with self._stopwatch.stopped(), super().progress(description, total) as advance:
            yield advance


@single_process()
def estimate_job(job: Job, reading: float, *, trial: bool, devices: int) -> Estimate:
    """Fetch a job's models, and time its stages. `reading` is the seconds that its data took."""
    DEVICES.check(devices)
    cache, stages, start = job.predictor.cache, job.predictor.stages, time.process_time()
    for stage in stages:
        stage.prepare()
    imports = time.process_time() - start  # Waiting for a download takes no processor time.
    cache.reporter.note("Timing a few steps of each stage.")
    with (
        explaining_failed_writes(cache.root),
        explaining_full_gpu(),
        _watching_memory() as peak,
        ExitStack() as folders,
        cache.reporter.progress("Timing", len(stages)) as advance,
    ):
        ledger = _Ledger(job, folders)
        for at in range(len(stages)):
            ledger.add_stage(at)
            advance(1)
    for kind, seconds, size in ledger.stopwatch.blocks.values():
        ledger.add(kind, seconds, size=size)
    # Processes on a CPU share the cores that one process would use alone.
    sharing = devices if peak.device else 1
    parts = {
        START_UP: imports + ledger.warm_up + trial * ledger.trial,
        READING: 2 * reading,  # Scoring and writing pass over the same rows as reading does.
        **{part: seconds / sharing for part, seconds in ledger.seconds.items() if seconds},
    }
    return Estimate(
        seconds=sum(parts.values()),
        least_seconds=sum(parts.values()) - ledger.saved_by_stopping / sharing,
        parts=parts,
        disk=ledger.disk + ledger.checkpoint,
        memory=peak.host,
        device_memory=peak.device or None,
        untimed=ledger.untimed,
    )


class _Ledger:
    """Adds up the costs of a job's stages, in order."""

    def __init__(self, job: Job, folders: ExitStack) -> None:
        cache, self._job = job.predictor.cache, job
        self.stopwatch = Stopwatch(digests={one.digest for split in cache.splits for one in split})
        self._miniatures = Miniatures(cache, self.stopwatch, folders)
        self._uncached = uncached_of(job)
        self._fitted: list[Stage[Any]] = []
        """The stages so far, each from the cache or from a trial."""
        self._fits: dict[str, TimedFit] = {}
        self._predictions: dict[str, tuple[Growth, Output]] = {}
        self._costs: list[tuple[_FitSeconds, Growth]] = []
        """Those of each timed stage's fit, and of its predictions."""
        self._counted: set[str] = set()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.saved_by_stopping = self.warm_up = self.trial = 0.0
        self.disk = self.checkpoint = 0
        self.untimed: list[str] = []

    def add(self, part: str, seconds: float, least: float | None = None, size: int = 0) -> None:
        self.seconds[part] += seconds
        self.saved_by_stopping += 0 if least is None else seconds - least
        self.disk += size

    def add_stage(self, at: int) -> None:
        missing, chain = self._uncached[at], self._job.predictor.chain
        stage, is_later = missing.stage, len(chain.members) <= at < len(chain.stages)
        learners = [later.stage.plugin for later in self._uncached[at + 1 :] if later.drafts]
        is_whole = not (missing.fit or missing.final_fit or missing.splits)
        is_remote = bool(count_requests([stage], 1, 0, 0))
        if is_whole and missing.sample and (is_remote or not learners):
            self._miniatures.samples[stage.label] = missing.sample
            self._fitted.append(stage)
            if learners:
                self.untimed.append(f"the drafts of {stage.label}")
        elif is_remote or (is_later and len(self._fitted) < at):
            self.untimed.append(stage.label)
        elif missing.images:
            is_refitted = any(learner.drafts == "cross-fitted" for learner in learners)
            try:
                self._time(missing, list(self._fitted) if is_later else [], is_refitted)
            except UntimedError:  # A run that it uses has a server.
                self.untimed.append(stage.label)

    def _time(self, missing: Uncached, earlier: Sequence[Stage[Any]], is_refitted: bool) -> None:
        """Time a stage. `is_refitted`: it is fitted on folds, for a later stage's drafts."""
        stage = fitted = missing.stage
        recorded = _seconds_of_fits(run) if (run := run_of(stage)) else 0.0
        fit_seconds: _FitSeconds = partial(operator.mul, recorded)
        if run:
            fitted = copy.copy(stage)
            fitted.is_fitted = True
            if missing.final_fit:
                share = len(self._job.everything.training.train) / self._job.sizes["train"]
                self.add(f"{stage.label}: final fit", fit_seconds(share))
        elif not stage.is_fitted or missing.final_fit or is_refitted:
            timed = self._timed_fit(stage, earlier)
            fit_seconds = self._add_fits(timed, missing)
            if not stage.is_fitted:
                fitted = copy.copy(timed.stage)
                fitted.label, fitted.plugin = stage.label, stage.plugin
        for used in stage.upstream.values() if missing.refits else ():
            if isinstance(used, StoredRun) and self._is_new("refit", str(used), stage.fold):
                self.add(f"{used}: fit", _seconds_of_fits(used))
        predicted = self._timed_predictions(fitted, earlier, missing)
        self._add_predictions(predicted, missing)
        if missing.drafts:
            self._add_drafts(stage.label, stage.plugin)
        self._fitted.append(fitted)
        self._costs.append((fit_seconds, predicted))

    def _timed_fit(self, stage: Stage[Any], earlier: Sequence[Stage[Any]]) -> TimedFit:
        """Time a stage's fit, once for the members that differ only in seed, fold or decoding."""
        if (key := _unseeded(stage, Affects.FIT)) not in self._fits:
            self._fits[key] = timed = self._miniatures.fit(stage, earlier, self._job.fit_data)
            self.warm_up += timed.rest.warm_up
            self.trial += (not stage.is_fitted) * timed.rest.first
        return self._fits[key]

    def _timed_predictions(
        self, stage: Stage[Any], earlier: Sequence[Stage[Any]], missing: Uncached
    ) -> Growth:
        """Time a stage's predictions, once for the members that differ only in seed or fold."""
        if (key := _unseeded(stage, Affects.DECISION)) not in self._predictions:
            splits = missing.splits or missing.images
            images = [image for split in splits for image in missing.images[split]]
            self._predictions[key] = growth, _ = self._miniatures.predict(stage, earlier, images)
            self.warm_up += growth.warm_up
            self.trial += missing.fit * growth.first
        growth, sample = self._predictions[key]
        named = replace(sample.predictions, name=stage.label)
        self._miniatures.samples[stage.label] = Output(sample.id, named)
        return growth

    def _add_fits(self, timed: TimedFit, missing: Uncached) -> _FitSeconds:
        """Count the fits that no earlier member shares."""
        stage, job = missing.stage, self._job
        train, tune = float(job.sizes["train"]), float(job.sizes["tune"])
        if stage.fold:
            tune = train / stage.fold[1]
            train -= tune
        sizes = {"fit": (train, tune)} if missing.fit else {}
        if missing.final_fit:
            sizes["final fit"] = len(job.everything.training.train), 0
        for name, size in sizes.items():
            if self._is_new(name, _identity(stage, Affects.FIT)):
                most, least = (timed.seconds(*size, stops_early=early) for early in (False, True))
                self.add(f"{stage.label}: {name}", most, least, timed.rest.bytes(size[0]))
                self.checkpoint = max(self.checkpoint, timed.checkpoint_bytes)
        return lambda share: timed.seconds(share * train, tune, stops_early=False)

    def _add_predictions(self, predicted: Growth, missing: Uncached) -> None:
        stage = missing.stage
        decides = isinstance(stage, DecidingStage)
        identity = _identity(stage, Affects.PREDICTION if decides else Affects.DECISION)
        for split in missing.splits:
            # A tagger scores tune as a part of its fit.
            is_in_fit = split == "tune" and decides and missing.fit and not stage.fold
            if self._is_new("predict", identity, split) and not is_in_fit:
                count = len(missing.images[split])
                seconds, size = predicted.seconds(count), predicted.bytes(count)
                self.add(f"{stage.label}: predicting", seconds, size=size)
        if missing.fit and stage.fold and has_out_of_fold(stage) and not decides:
            count = self._job.sizes["train"] // stage.fold[1]
            self.add(f"{stage.label}: predicting", predicted.seconds(count))

    def _add_drafts(self, label: str, options: DraftOptions) -> None:
        """Count the earlier stages' drafts of train, and their fits without each fold."""
        fits = options.draft_folds if options.drafts == "cross-fitted" else 0
        for fit_seconds, predicted in self._costs:
            seconds = fits * fit_seconds(1 - 1 / options.draft_folds)
            self.add(f"{label}: drafts", seconds + predicted.seconds(self._job.sizes["train"]))

    def _is_new(self, *work: object) -> bool:
        """Say whether no earlier stage shares this work."""
        is_new = (key := digest(work)) not in self._counted
        self._counted.add(key)
        return is_new


def _identity(stage: Stage[Any], affects: Affects) -> str:
    """Return what is equal for the members that share a step."""
    if not stage.is_trained:
        return stage.label
    return digest([identity_of(stage.plugin, affects), stage.fold])


def _unseeded(stage: Stage[Any], affects: Affects) -> str:
    """Return what is equal for the members whose steps cost the same for each image."""
    if not stage.is_trained:
        return stage.label
    return digest(identity_of(stage.plugin.model_copy(update={"seed": 0}), affects))


def _seconds_of_fits(run: StoredRun) -> float:
    """Return how long the first fits of a run took, with those of the runs among its members."""
    manifests = [one.run.manifest for one in (run, *runs_within(run.chain))]
    records = (record for own in manifests for record in own.first_fit or own.stages)
    return sum({record.fit_id: record.fit_seconds for record in records}.values())


@dataclass
class _Peak:
    host: int = 0
    device: int = 0


@contextmanager
def _watching_memory() -> Iterator[_Peak]:
    """Read the memory in use often, as the system's and torch's own peaks are not the block's."""
    peak, done, process = _Peak(), threading.Event(), psutil.Process()

    def read() -> None:
        peak.host = max(peak.host, process.memory_info().rss)
        # A build with no neural model never imports torch, and another thread may be doing so.
        if reserved := getattr(sys.modules.get("torch.cuda"), "memory_reserved", None):
            peak.device = max(peak.device, reserved())

    def watch() -> None:
        while not done.wait(_SECONDS_BETWEEN_READINGS):
            read()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
        read()
