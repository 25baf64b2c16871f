"""Does what the planner asks for, by calls in the worker."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clefkit.api import Reporter
from clefkit.auto import builds
from clefkit.auto.budget import OverrunError
from clefkit.auto.ladder import Rung
from clefkit.auto.least_time import seconds_to_first_upload
from clefkit.auto.planner import Cost
from clefkit.auto.record import Record
from clefkit.auto.worker import Worker
from clefkit.data.splits import SplitOptions
from clefkit.doctor.units import GIB
from clefkit.errors import ClefkitError
from clefkit.loader import registry
from clefkit.pipeline.estimate import START_UP
from clefkit.pipeline.job import manifest_in
from clefkit.pipeline.recipe.options import Settings
from clefkit.pipeline.recipe.plan import SPLIT_KEYS, task_of
from clefkit.pipeline.recipe.recipe import Entry, Recipe, packed, spec_of
from clefkit.tasks import TASKS

UNLIMITED = -math.inf
"""As the seconds to keep, this lets a call take any time."""
FROM_BEFORE = ", from before"
_FINAL = "split.final"
_SECONDS_TO_LAUNCH = 15
"""For torchrun to start, and its processes to import the model libraries."""


@dataclass(kw_only=True)
class WorkerBuilder:
    """Call `survey` first."""

    worker: Worker
    record: Record
    data: Mapping[str, Any]
    """The fields of `Recipe` that state the data, for every rung."""
    overrides: Settings
    merge: Entry | None
    devices: int
    is_dry_run: bool
    sources: Path
    """A folder for the copies of local plugins."""
    reporter: Reporter
    measure: str = ""
    """The names of the metrics that score the rungs."""
    _overrides: dict[str, dict[str, Any]] = field(default_factory=dict)
    _with_models: set[str] = field(default_factory=set)
    _estimated: set[str] = field(default_factory=set)
    _scored: dict[str, dict[str, Any]] = field(default_factory=dict)

    def seconds_to_first_upload(self, first: Rung) -> float:
        arguments = {"recipe": self._packed(first), "runs": self.record.folder.parent}
        return float(self.worker.call(seconds_to_first_upload, arguments, UNLIMITED))

    def survey(self, rungs: Sequence[Rung], download: bool) -> dict[str, str]:
        """Check the rungs, and return why each one that cannot be tried here cannot."""
        machine = self._call(builds.machine, 0) if _have_needs(rungs) else {}
        lacking = {rung.name: _lacking_extras(rung, machine) for rung in rungs}
        reasons = {rung.name: _lacking_card(rung, machine) or lacking[rung.name] for rung in rungs}
        stated = [
            {"recipe": self._packed(rung), "is_own": rung.is_own, "is_idle": reasons[rung.name]}
            for rung in rungs
        ]
        request = {"overrides": self.overrides.stated, "runs": self.record.folder.parent}
        found = self._call(builds.survey, 0, rungs=stated, **request)
        for rung, facts in zip(rungs, found, strict=True):
            self._overrides[rung.name], fault = facts["overrides"], facts["fault"]
            # For any device, as the work may be meant for another machine than the download.
            if download and not (fault or lacking[rung.name]):
                facts["has_models"] = not (fault := self._download(rung))
            if facts["has_models"]:
                self._with_models.add(rung.name)
            reasons[rung.name] = reasons[rung.name] or fault
        return {name: reason for name, reason in reasons.items() if reason}

    def has_models(self, rung: Rung) -> bool:
        return rung.name in self._with_models

    def estimate(self, rung: Rung, keep: float) -> Cost:
        self._estimated.add(rung.name)
        found = self._call(builds.estimate, keep, **self._request(rung), devices=self.devices)
        # The worker has started already. Under --devices, both of a rung's calls start others.
        change = 2 * _SECONDS_TO_LAUNCH * (self.devices > 1) - found["parts"][START_UP]
        return Cost(found["seconds"] + change, found["least_seconds"] + change)

    def score(self, rung: Rung, keep: float) -> Sequence[float]:
        request = self._request(rung)
        if rung.is_earlier:  # It must be the run as it stands.
            request["overrides"] = request["overrides"] | {_FINAL: rung.recipe.split.final}
        found = self._call(
            builds.score,
            keep,
            **request,
            devices=self._devices_for(rung),
            name=self.record.folder.name if rung.is_earlier else None,
            objective=self.overrides.stated.get("objective"),
        )
        if any(other["tune"] != found["tune"] for other in self._scored.values()):
            raise ClefkitError("It has a tune split of its own, so cannot be compared.")
        self._scored[rung.name], self.measure = found, found["measure"]
        return list(found["values"])

    def publish(self, rung: Rung, *, final: bool) -> None:
        self.record.add(self._scored[rung.name]["fits"], rung.name.removesuffix(FROM_BEFORE))
        request = self._request(rung)
        request["devices"] = self._devices_for(rung)
        if not (final and self._scored[rung.name]["can_refit"]):
            request["overrides"] = request["overrides"] | {_FINAL: False}
        before = manifest_in(folder := self.record.folder)
        try:
            self._call(builds.publish, 0, **request, name=folder.name)
        except OverrunError:
            if manifest_in(folder) == before:  # Else it was stopped only after the replacement.
                raise

    def merged(self, rungs: Sequence[Rung]) -> Rung | None:
        members: list[Entry] = []
        for member in (one for rung in rungs for one in self._scored[rung.name]["members"]):
            members += [] if member in members else [member]
        if not self.merge or any(members == self._scored[rung.name]["members"] for rung in rungs):
            return None
        key = f"{TASKS[task_of(rungs[0].recipe)].member_kind}s"
        ensembler, stated = spec_of(self.merge), self.overrides
        options = stated.options_for(registry.resolve("ensembler", ensembler))
        # The members state their options already.
        ensemble = {"plugin": ensembler.name, **ensembler.options, **options}
        split = SplitOptions(folds=max(rung.recipe.split.folds for rung in rungs))
        merged = Rung(
            name=f"{ensembler.name} over {', '.join(rung.name for rung in rungs)}",
            recipe=Recipe.model_validate(
                {key: members, "ensemble": ensemble, "split": split, "skip_idle_options": True}
            ),
        )
        can_refit = any(self._scored[rung.name]["can_refit"] for rung in rungs)
        self._overrides[merged.name] = self._split | ({} if can_refit else {_FINAL: False})
        return merged

    @property
    def _split(self) -> dict[str, Any]:
        return {key: value for key, value in self.overrides.stated.items() if key in SPLIT_KEYS}

    def _download(self, rung: Rung) -> str | None:
        """Fetch a rung's models, off the clock. Return the reason if that fails."""
        budget = self.worker.budget
        used = budget.used
        try:
            self.worker.call(builds.download, self._request(rung), UNLIMITED)
        except ClefkitError as error:
            self.reporter.warn(f"The models of {rung.name} could not be fetched. {error}")
            return str(error)
        finally:
            budget.downloading += budget.used - used
        return None

    def _devices_for(self, rung: Rung) -> int:
        """The first rung is never timed, and takes less than starting several processes would."""
        return self.devices if rung.name in self._estimated or rung.is_earlier else 1

    def _request(self, rung: Rung) -> dict[str, Any]:
        overrides = self._split if rung.is_earlier else self._overrides[rung.name]
        runs = self.record.folder.parent
        return {"recipe": self._packed(rung), "overrides": overrides, "runs": runs}

    def _packed(self, rung: Rung) -> dict[str, Any]:
        # The rest of a recipe's own split would give it other images to be scored on.
        stated = {**self.data, "split": SplitOptions(final=True, folds=rung.recipe.split.folds)}
        return packed(rung.recipe.model_copy(update=stated), self.sources, self.reporter)

    def _call(self, function: Callable[..., Any], keep: float, /, **arguments: Any) -> Any:
        return self.worker.call(function, arguments, UNLIMITED if self.is_dry_run else keep)


def _have_needs(rungs: Sequence[Rung]) -> bool:
    return any(rung.gpu_gib or rung.extras for rung in rungs)


def _lacking_card(rung: Rung, machine: Mapping[str, Any]) -> str | None:
    is_met = not rung.gpu_gib or machine["card"] >= rung.gpu_gib * GIB
    return None if is_met else f"it needs a GPU of {rung.gpu_gib:g} GiB"


def _lacking_extras(rung: Rung, machine: Mapping[str, Any]) -> str | None:
    missing = [extra for extra in rung.extras if extra not in machine["extras"]]
    return f"it needs clefkit[{','.join(missing)}]" if missing else None
