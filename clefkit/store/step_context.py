"""The context that a plugin gets for one step, which records what the step depends on."""

import gc
import json
import operator
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from pydantic_core import to_jsonable_python

from clefkit.api import Context, ImageFile, Metric, Reporter
from clefkit.api.context import Networks
from clefkit.api.stopwatch import Stopwatch
from clefkit.errors import ClefkitError, brief_cause
from clefkit.loader import registry
from clefkit.store.code import Code, Reading, is_bundled
from clefkit.store.files import write_json
from clefkit.store.keys import local_path, version_of
from clefkit.store.metrics import Point, StepMetrics, finite_or_none, logged_in
from clefkit.store.migrations import former_shared_key
from clefkit.store.reuse import Dependencies, ReusePolicy
from clefkit.store.step_files import Step

T = TypeVar("T")
Work = Callable[[Path, Context], None]


class KnownSplits(list[Sequence[ImageFile]]):
    """Empty until the build has loaded its data."""

    def containing(self, images: Sequence[ImageFile]) -> Sequence[Sequence[ImageFile]]:
        """Return the splits that hold any of these images, then a list of those that none holds."""
        rest = {image.digest: image for image in images}
        found = []
        for split in self:
            if [image for image in split if rest.pop(image.digest, None)]:
                found.append(split)
        return [*found, list(rest.values())] if rest else found


class StillUnavailable(BaseException):
    """Aborts the retry of a step when the download fails again. Plugins must not catch it."""


class _Cache(Protocol):
    """What a context needs of the `StepCache` that made it."""

    root: Path
    reporter: Reporter
    splits: KnownSplits
    reuse: ReusePolicy
    is_trial: bool
    splits_of_build: KnownSplits
    stopwatch: Stopwatch | None

    def run(self, kind: str, key: Mapping[str, Any], work: Work, depends: Dependencies) -> Step: ...

    def reusable(self, kind: str, key: Mapping[str, Any], depends: Dependencies) -> Step | None: ...


class StepContext(Context):
    def __init__(
        self,
        cache: _Cache,
        scratch: Path,
        depends: Dependencies,
        retry: set[str],
        reading: Reading | None = None,
    ):
        """`retry` are the models for which a cached step with this key got random weights."""
        self._cache = cache
        self.is_trial = cache.is_trial
        self._scratch = scratch
        self._depends = depends
        self._retry = retry
        self._code = depends.code or depends.caller
        self._reading = reading or Reading(depends.code, scratch, reads_log(scratch))
        self.facts: dict[str, Any] = {}
        self._usage: dict[str, dict[str, dict[str, int]]] = {}
        self.warnings: dict[str, None] = {}
        self.metrics = StepMetrics(
            scratch.with_suffix(".metrics"), scratch.is_dir(), cache.reporter
        )
        self.uses: dict[str, None] = {}
        self.networks = Networks(
            stated_precision=depends.precision,
            fitted_precision=depends.fitted.precision if depends.fitted else None,
            splits_of_build=cache.splits_of_build.containing if cache.is_trial else None,
            stopwatch=cache.stopwatch,
        )
        self._models: dict[str, str] = {}
        self._versions: dict[str, str | None] = {}
        self._reusable = True
        self._depend_on(() if depends.fitted else depends.metric_models)

    def outcome(self, seconds: float) -> dict[str, Any]:
        """Return the fields of the finished `Step`."""
        # Hub revisions are read again, as the step may just have downloaded the model.
        fetched = {name: version_of(name) for name in self._versions if not local_path(name)}
        return {
            "id": uuid.uuid4().hex,
            "seconds": round(seconds, 2),
            "facts": self.facts,
            "warnings": list(self.warnings),
            "uses": list(self.uses),
            "usage": self._usage,
            "models": self._models,
            "versions": self._versions | {name: new for name, new in fetched.items() if new},
            "device": self.networks.device,
            "precision": self.networks.precision,
            "refit": self._cache.reuse.refit,
            "reusable": self._reusable,
        }

    def free_trained_models(self) -> None:
        """Take them off the device before prediction loads its own copy.

        A reference cycle, such as one among a first import's frames, may still hold them.
        """
        if self.networks.trained_layers:
            gc.collect()

    def note_changes(self, changed: Iterable[Path]) -> None:
        """Mark the step as not reusable if input files or a metric's model have changed."""
        local = (source for source in self._versions if local_path(source))
        for source in [
            *changed,
            *(name for name in local if version_of(name) != self._versions[name]),
        ]:
            self._reusable = False
            self.warn(
                f"{source} changed while this command ran, so a result may come from either "
                "version. The next build makes it again."
            )

    @property
    def scratch(self) -> Path:
        models = {f"weights of {name}": weights for name, weights in self._models.items()}
        models |= {source: version for source, version in self._versions.items() if version}
        folder = open_scratch(self._scratch, models, self)
        if not any(folder.iterdir()):
            self.metrics.start_afresh()
        return folder

    @property
    def rehearsal(self) -> Mapping[str, Any]:
        return self._depends.rehearsal.facts if self._depends.rehearsal else {}

    def metric(self, spec: str) -> Metric:
        metric: Metric = registry.create("metric", spec, self._depends.origins)
        self._depend_on(map(str, metric.model_sources().values()))
        self._reading.add_code(metric)
        return metric

    def whole_splits(self, images: Sequence[ImageFile]) -> Sequence[Sequence[ImageFile]]:
        return self._cache.splits.containing(images)

    def note(self, message: str) -> None:
        self._cache.reporter.note(message)

    def warn(self, message: str) -> None:
        self.warnings[message] = None
        self._cache.reporter.warn(message)

    def progress(
        self, description: str, total: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        return self._cache.reporter.progress(description, total)

    def record(self, **facts: Any) -> None:
        self.facts.update(to_jsonable_python(facts, fallback=lambda array: array.tolist()))

    def log_metrics(self, values: Mapping[str, float], *, step: int, unit: str = "step") -> None:
        try:
            at = operator.index(step)
            numbers = {str(name): finite_or_none(float(value)) for name, value in values.items()}
        except (TypeError, ValueError, RuntimeError) as error:  # The last is torch's.
            raise ClefkitError(
                f"log_metrics takes numbers, and a whole number as step ({brief_cause(error)})."
            ) from error
        self.metrics.add(
            [Point(name=name, value=value, step=at, unit=unit) for name, value in numbers.items()]
        )

    def record_model(self, name: str, weights: str, *, repository: str | None = None) -> None:
        self._models[name] = weights
        if repository and not local_path(repository):
            self._versions[repository] = version_of(repository)
        if weights == "fallback" and not self._depends.fitted:
            self._cache.reuse.unavailable.add(name)
            if self._retry and self._retry <= self._cache.reuse.unavailable:
                raise StillUnavailable(self)

    def record_usage(self, service: str, request: str, counts: Mapping[str, int]) -> None:
        self._usage.setdefault(service, {})[request] = {key: int(n) for key, n in counts.items()}

    def mark_provisional(self) -> None:
        self._reusable = False

    def durable_folder(self, name: str) -> Path:
        (folder := self._cache.root / "durable" / name).mkdir(parents=True, exist_ok=True)
        return folder

    def load_once(self, name: str, load: Callable[[], T]) -> T:
        if name not in self._depends.loaded:
            known = set(self.warnings)
            value = load()
            self._depends.loaded[name] = (
                value,
                [text for text in self.warnings if text not in known],
            )
        value, warnings = self._depends.loaded[name]
        self.warnings.update(dict.fromkeys(warnings))  # Each part may be reused by itself.
        return cast(T, value)

    def shared(self, kind: str, key: Mapping[str, Any], work: Work) -> Path:
        # The result of clefkit's own work depends on its key alone.
        is_users = not is_bundled(work)
        depends = Dependencies(
            code=self._code if is_users else Code(),
            caller=self._code,
            origins=self._depends.origins,
            images=self._depends.images if is_users else (),
            refits=is_users,
            fitted=self._depends.fitted,
        )
        key = self._with_sources(kind, key) if is_users else key
        step = self._cache.run(f"shared-{kind}", key, work, depends)
        self._reading.inherited |= step.reads
        self.facts.update(step.facts)
        self.metrics.add(logged_in(step, self._cache.reporter))
        self.warnings.update(dict.fromkeys(step.warnings))
        self.uses.update(dict.fromkeys([*step.uses, step.name]))
        self._reusable &= step.reusable
        if not (depends.fitted and step.name in depends.fitted.uses):
            self._versions |= step.versions
        for name, weights in step.models.items():
            self.record_model(name, weights)
        return step.folder

    def has_shared(self, kind: str, key: Mapping[str, Any]) -> bool:
        find = partial(self._cache.reusable, f"shared-{kind}")
        own = Dependencies(code=self._code, fitted=self._depends.fitted)
        return bool(find(key, Dependencies()) or find(self._with_sources(kind, key), own))

    def _with_sources(self, kind: str, key: Mapping[str, Any]) -> Mapping[str, Any]:
        """Add the plugin's source to the key of its own shared work."""
        if not self._code:
            return key
        used = self._depends.fitted.uses if self._depends.fitted else ()
        former = former_shared_key(kind, dict(key), self._code.key, used)
        return {"shared": key, **self._code.key} if former is None else former

    def _depend_on(self, sources: Iterable[str]) -> None:
        for source in sources:
            self._versions.setdefault(source, version_of(source))


def open_scratch(folder: Path, models: Mapping[str, str], reporter: Reporter) -> Path:
    """Make the folder. Empty it if its checkpoints started from other versions of `models`."""
    now = {"models": dict(models)}
    try:
        before = json.loads(_models_record(folder).read_bytes()) if folder.is_dir() else None
    except (FileNotFoundError, ValueError):
        before = None
    if before and any(models.get(name, was) != was for name, was in before["models"].items()):
        reporter.note("The checkpoint is from other weights, so this starts afresh.")
        shutil.rmtree(folder)
    elif before:
        now["models"] = before["models"] | dict(models)
    if now != before:
        write_json(_models_record(folder), now)
    folder.mkdir(exist_ok=True)
    return folder


def remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for record in (_models_record(folder), reads_log(folder)):
        record.unlink(missing_ok=True)


def reads_log(folder: Path) -> Path:
    """Return the list of the files that the checkpoints' plugin has read."""
    return folder.with_suffix(".reads")


def _models_record(folder: Path) -> Path:
    """Return the record of models. It is outside the folder, which plugins expect empty."""
    return folder.with_suffix(".origin")
