"""Estimates a build's time, disk and memory on this machine, less what is cached."""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil

from clefkit.api import Affects, DraftOptions, Reporter
from clefkit.api.limits import DEVICES
from clefkit.api.stopwatch import Stopwatch
from clefkit.distributed.group import single_process
from clefkit.loader.running import explaining_full_gpu
from clefkit.output import WarningLog
from clefkit.pipeline.final_fit import chain_for_upload
from clefkit.pipeline.job import Job
from clefkit.pipeline.miniatures import Growth, Miniatures, TimedFit
from clefkit.pipeline.stages.chain import Chain, count_requests
from clefkit.pipeline.stages.keys import identity_of
from clefkit.pipeline.stages.kinds import DecidingStage
from clefkit.pipeline.stages.stage import Stage
from clefkit.pipeline.stored_run import StoredRun, run_of
from clefkit.pipeline.trial import NotCachedError, TrialCache, with_cache
from clefkit.store.files import explaining_failed_writes
from clefkit.store.keys import digest

START_UP = "start-up"
READING = "reading, scoring and writing"

_SECONDS_BETWEEN_READINGS = 0.02


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What a build would take, with its models downloaded and its images checked."""

    seconds: float
    """If every training runs all its epochs."""
    least_seconds: float
    """If early stopping ends every training as soon as it can."""
    parts: dict[str, float]
    """What `seconds` is the sum of."""
    disk: int
    """The bytes that the build adds to the runs folder, with its largest checkpoint."""
    memory: int
    """The peak bytes of RAM in the timed steps."""
    device_memory: int | None = None
    """The same on a CUDA card."""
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


@dataclass(kw_only=True)
class _Missing:
    """What the cache lacks of a stage."""

    fit: bool
    final_fit: bool
    splits: list[str]
    """Those that it has yet to predict."""


class _Ledger:
    """Adds up the costs of a job's stages, in order."""

    def __init__(self, job: Job, folders: ExitStack) -> None:
        cache, self._job = job.predictor.cache, job
        self.stopwatch = Stopwatch(digests={one.digest for split in cache.splits for one in split})
        self._miniatures = Miniatures(cache, self.stopwatch, folders)
        self._lookup = lookup = TrialCache(cache, None)
        self._stages = [
            with_cache(stage.unfitted(lookup), lookup, StoredRun) for stage in job.predictor.stages
        ]
        self._splits = {
            split: [image for image in images if image.digest]
            for split, images in job.to_predict.items()
        }
        self._fitted: list[Stage[Any]] = []
        """The stages so far, each from the cache or from a trial."""
        self._fits: dict[str, TimedFit] = {}
        self._costs: list[tuple[float, Growth]] = []
        """The seconds of each timed stage's fit, and its predictions."""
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
        stage, chain = self._stages[at], self._job.predictor.chain
        is_later = len(chain.members) <= at < len(chain.stages)
        own = Chain(self._stages[: at + 1] if is_later else [stage])
        missing = self._missing(own)
        is_drafted = any(isinstance(later.plugin, DraftOptions) for later in chain.stages[at + 1 :])
        is_remote = bool(count_requests([stage], 1, 0, 0))
        is_whole = not (missing.fit or missing.final_fit or missing.splits)
        if is_whole and (is_remote or not is_drafted):
            if images := next((one for name, one in self._splits.items() if name != "test"), None):
                self._miniatures.samples[stage.label] = own.predict(images)[-1]
            self._fitted.append(stage)
        elif is_remote or (is_later and self.untimed):
            self.untimed.append(stage.label)
        else:
            self._time(stage, list(self._fitted) if is_later else [], missing)

    def _missing(self, chain: Chain) -> _Missing:
        """Look up the steps of a chain's last stage."""
        job, stage, data = self._job, chain.stages[-1], self._job.fit_data
        is_baseline = stage is self._stages[-1] and job.predictor.baseline
        everything = job.everything if job.recipe.split.final and not is_baseline else None
        refits = bool(everything) and (stage.is_trained or bool(run_of(stage)))
        if not _is_cached(lambda: chain.fit(data)):
            # A tagger's model may be there, and only its decisions missing.
            has_model = stage.is_trained and hasattr(stage, "fitted")
            return _Missing(fit=not has_model, final_fit=refits, splits=list(self._splits))
        upload = [chain]
        has_final = _is_cached(
            lambda: upload.append(chain_for_upload(chain, everything, self._lookup))
        )

        def is_predicted(split: str) -> bool:
            used = upload[-1] if split == "test" else chain
            is_ready = has_final or split != "test"
            return is_ready and _is_cached(lambda: used.predict(self._splits[split]))

        splits = [split for split in self._splits if not is_predicted(split)]
        return _Missing(fit=False, final_fit=refits and not has_final, splits=splits)

    def _time(self, stage: Stage[Any], earlier: Sequence[Stage[Any]], missing: _Missing) -> None:
        fitted, fit_seconds = stage, 0.0
        if not stage.is_fitted or (missing.final_fit and stage.is_trained):
            timed = self._timed_fit(stage, earlier)
            fit_seconds = self._add_fits(stage, timed, missing)
            if not stage.is_fitted:
                fitted = with_cache(timed.stage, timed.stage.cache, StoredRun)
                fitted.label, fitted.plugin = stage.label, stage.plugin
        if (run := run_of(stage)) and missing.final_fit:
            fits = {record.fit_id: record.fit_seconds for record in run.records}
            self.add(f"{stage.label}: final fit", sum(fits.values()))
        images = [
            image for split in missing.splits or self._splits for image in self._splits[split]
        ]
        predicted = self._miniatures.predict(fitted, earlier, images)
        for split in missing.splits:
            # A tagger scores tune as a part of its fit.
            if split != "tune" or not (missing.fit and isinstance(stage, DecidingStage)):
                count = len(self._splits[split])
                self.add(
                    f"{stage.label}: predicting",
                    predicted.seconds(count),
                    size=predicted.bytes(count),
                )
        if missing.fit and isinstance(stage.plugin, DraftOptions):
            self._add_drafts(stage.label, stage.plugin)
        self.warm_up += predicted.warm_up
        self.trial += missing.fit * predicted.seconds(predicted.trials[0].images)
        self._fitted.append(fitted)
        self._costs.append((fit_seconds, predicted))

    def _timed_fit(self, stage: Stage[Any], earlier: Sequence[Stage[Any]]) -> TimedFit:
        """Time a stage's fit, once for the members that differ only in seed, fold or decoding."""
        key = stage.label
        if stage.is_trained:
            key = digest(identity_of(stage.plugin.model_copy(update={"seed": 0}), Affects.FIT))
        if key not in self._fits:
            self._fits[key] = timed = self._miniatures.fit(stage, earlier, self._job.fit_data)
            self.warm_up += timed.rest.warm_up
            self.trial += timed.rest.trials[0].seconds - timed.rest.warm_up
            self.checkpoint = max(self.checkpoint, timed.checkpoint_bytes)
        return self._fits[key]

    def _add_fits(self, stage: Stage[Any], timed: TimedFit, missing: _Missing) -> float:
        """Count the fits that no earlier member shares. Return the seconds of a first fit."""
        train, tune = float(self._job.sizes["train"]), float(self._job.sizes["tune"])
        if stage.fold:
            tune = train / stage.fold[1]
            train -= tune
        sizes = {"fit": (train, tune)} if missing.fit else {}
        if missing.final_fit and stage.is_trained:
            sizes["final fit"] = len(self._job.everything.training.train), 0
        shared = digest([identity_of(stage.plugin, Affects.FIT), stage.fold]) if sizes else ""
        if not (stage.is_trained and shared in self._counted):
            for name, size in sizes.items():
                most, least = (timed.seconds(*size, stops_early=early) for early in (False, True))
                self.add(f"{stage.label}: {name}", most, least, timed.rest.bytes(size[0]))
        self._counted.add(shared)
        return timed.seconds(train, tune, stops_early=False)

    def _add_drafts(self, label: str, options: DraftOptions) -> None:
        """Count the earlier stages' drafts of train, and their fits without each fold."""
        fits = options.draft_folds - 1 if options.drafts == "cross-fitted" else 0
        for fit_seconds, predicted in self._costs:
            seconds = fits * fit_seconds + predicted.seconds(self._job.sizes["train"])
            self.add(f"{label}: drafts", seconds)


def _is_cached(work: Callable[[], object]) -> bool:
    try:
        work()
    except NotCachedError:
        return False
    return True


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
