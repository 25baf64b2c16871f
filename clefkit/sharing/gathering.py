"""Finds what an export holds: the runs that a run uses, and the steps that predictions read."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from clefkit.errors import ClefkitError
from clefkit.pipeline.stored_run import StoredRun
from clefkit.sharing.index import STEP_NAME, files_in, folded
from clefkit.store.manifest import StageRecord
from clefkit.store.runs import Run
from clefkit.store.step_files import Step, read_record, read_step
from clefkit.store.steps import StepCache

_PREDICTING = ("score", "tune", "predict")


@dataclass(frozen=True, kw_only=True)
class GatheredRun:
    name: str
    """Its name in the zip. Runs of two runs folders may have had the same one."""
    run: Run
    upstream: dict[str, str]
    steps: dict[str, Step]


@dataclass
class Gathering:
    cache: StepCache
    runs: list[GatheredRun] = field(default_factory=list)
    """Each run follows those that it uses."""
    missing: list[str] = field(default_factory=list)
    """What is gone from the runs folders, and prediction may need."""
    _names: dict[tuple[Path, str | None], str] = field(default_factory=dict)

    def add(self, run: Run) -> str:
        """Gather the run and those that it uses, and return its name in the zip."""
        if (run.folder, None) in self._names:
            return self._names[run.folder, None]
        name = self._name_for(run.folder, None)
        upstream = {
            str(record.options[option]): self._add_upstream(run, record, option)
            for record in run.manifest.records
            for option in record.upstream
        }
        # A fit of a run that it uses may be in that run's cache, or in this one's.
        caches = [one.cache for one in (run, *(each.run for each in self.runs))]
        fits = [_fit_of(run, record, caches) for record in run.manifest.records_for_prediction]
        steps = {step.name: step for step in (*fits, *self._shared_steps(run, fits))}
        self.runs.append(GatheredRun(name=name, run=run, upstream=upstream, steps=steps))
        return name

    def _add_upstream(self, run: Run, record: StageRecord, option: str) -> str:
        folder = run.upstream_folder(record, option)
        try:
            used = StoredRun(folder, self.cache, record.upstream[option]).run
        except ClefkitError as error:
            if record.kind == "run":
                raise ClefkitError(
                    f"'{run.name}' cannot predict, nor be exported. {error}"
                ) from None
            # A plugin may have copied what it needs, as for `encoder=@RUN`.
            self.missing.append(
                f"the run of {option}={record.options[option]} in {record.label}, which has been "
                "deleted or built again"
            )
            return self._name_for(folder, record.upstream[option])
        return self.add(used)

    def _name_for(self, folder: Path, lost_fingerprint: str | None) -> str:
        if (folder, lost_fingerprint) not in self._names:
            # A run's folder may have been given any name since its build.
            stem = re.sub(r"[^\w.+-]|^\W", "_", folder.name)[:100] or "run"
            name, number = stem, 1
            while folded(name) in map(folded, self._names.values()):
                name = f"{stem[:90]}-{(number := number + 1)}"
            self._names[folder, lost_fingerprint] = name
        return self._names[folder, lost_fingerprint]

    def _shared_steps(self, run: Run, fits: list[Step]) -> list[Step]:
        """Return what prediction passes to `context.shared`, unless it is of certain images."""
        cache = run.cache
        listed = [name for name in run.manifest.steps if re.fullmatch(STEP_NAME, name)]
        read = {
            used
            for name in listed
            if _kind(name) in _PREDICTING and (cache / name).is_dir()
            for used in read_record(cache / name).uses
        }
        # Those records may have been deleted. A kind that no fit used was made for prediction.
        earlier = [step for one in self.runs for step in one.steps.values() if step.kind == "fit"]
        of_fits = {_kind(used) for fit in (*fits, *earlier) for used in fit.uses}
        steps = []
        for name in (one for one in listed if one.startswith("shared-")):
            if not (run.manifest.imported or name in read or _kind(name) not in of_fits):
                continue
            if (cache / name).is_dir():
                if files_in(cache / name / "files") != ["rows.npy"]:  # As `image_rows` writes.
                    steps.append(read_step(cache / name))
            elif _kind(name) not in of_fits:
                self.missing.append(
                    f"the training data of '{run.name}', as its step {_kind(name)} is no longer "
                    "cached. To avoid that, predict with the run once and export it again"
                )
        return steps


def _fit_of(run: Run, record: StageRecord, caches: list[Path]) -> Step:
    name = f"fit/{record.fit_key}"
    for cache in caches if re.fullmatch(STEP_NAME, name) else ():
        if (cache / name).is_dir() and (step := read_step(cache / name)).id == record.fit_id:
            return step
    raise ClefkitError(
        f"The fitted model of {record.label} is not in {caches[0]}, so '{run.name}' cannot be "
        "exported. Build it again from its recipe.toml."
    )


def _kind(step: str) -> str:
    return step.partition("/")[0]
