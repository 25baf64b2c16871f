"""`clefkit run auto`: gathers the rungs, and has the planner climb them in a worker process."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from clefkit.api import Edition, Reporter, Task, TemporaryFolder
from clefkit.api.limits import DEVICES
from clefkit.auto.budget import Budget, OverrunError, seconds_of
from clefkit.auto.builder import FROM_BEFORE, WorkerBuilder
from clefkit.auto.ladder import Rung, installed_ladder
from clefkit.auto.planner import Attempt, Planner
from clefkit.auto.record import Record
from clefkit.auto.worker import Worker
from clefkit.data.config import configured_settings
from clefkit.data.discovery.names import TrackChoice
from clefkit.data.splits import SplitOptions
from clefkit.distributed.torchrun import started_by_torchrun
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.loader.running import running_plugins
from clefkit.output import WarningLog
from clefkit.pipeline.job import stated_data_of
from clefkit.pipeline.recipe.options import Settings
from clefkit.pipeline.recipe.plan import numbered, resolve_split, task_of
from clefkit.pipeline.recipe.recipe import Entry, Recipe, spec_of
from clefkit.store import runs as store
from clefkit.store.files import explaining_failed_writes
from clefkit.store.runs import PathLike, Run
from clefkit.tasks import TASKS

_SPREAD = 1.2
"""The least time is measured anew by each command, so the time that is advised is a little more."""


@dataclass(frozen=True, kw_only=True)
class AutoRun:
    """What `auto_run` tried, and the run that it left."""

    run: Run | None
    """None after a dry run."""
    attempts: list[Attempt]
    measure: str
    """The metrics behind each attempt's `tune`."""
    seconds: float
    """The time that it took, downloads aside."""
    least_seconds: float
    """The least `time` that it accepts, as the cache stood."""


@running_plugins()
def auto_run(
    task: Task,
    time: str | float | timedelta,
    *,
    name: str | None = None,
    taggers: Sequence[Entry] = (),
    captioners: Sequence[Entry] = (),
    recipes: Sequence[Recipe | PathLike] = (),
    overrides: Mapping[str, Any] | None = None,
    data: PathLike | None = None,
    track: TrackChoice | None = None,
    extra_train: Sequence[PathLike] = (),
    encoding: str | None = None,
    edition: str | Edition | None = None,
    skip_bad_images: bool = False,
    runs: PathLike | None = None,
    devices: int = 1,
    download: bool = False,
    dry_run: bool = False,
    force: bool = False,
    reporter: Reporter | None = None,
) -> AutoRun:
    """Make the best upload that `time` allows, such as "45m", and leave it in the run `name`.

    It tries each of `taggers`, `captioners` and `recipes`, and then the installed ladder, and
    chooses on tune. `overrides` go to every plugin that has the option. `download` first fetches
    every rung's models. A `dry_run` only times the rungs. `force` starts without the run `name`.

    Your own systems may also be `@RUN` or `@FILE`. They are tried right after the baseline, so they
    win a tie with the later rungs. All get this call's data and tune split, whatever their recipes
    say. In case one hangs, each is stopped after three times its estimate or half of the time left,
    whichever is longer.

    The override `objective`, such as `rouge1`, changes the metric that chooses. With `split.folds`,
    a rung that has no ensembler gets `mean` or `consensus`.

    `time` is wall time. The clock stops during `download`, and while a model downloads from the
    Hugging Face hub. A time too short to check the images is refused, but data in Parquet files is
    unpacked before that is known.
    """
    budget, log = Budget(seconds_of(time)), _Log(reporter)
    if task not in TASKS:
        raise UsageError(f"There is no task '{task}'. {did_you_mean(str(task), TASKS)}")
    if started_by_torchrun():
        raise UsageError("`run auto` starts its own processes. Leave torchrun out: use --devices.")
    DEVICES.check(devices)
    store.check_name(name := name or f"auto-{task}")
    root, ladder = store.runs_folder(runs), installed_ladder(task, log)
    stated: dict[str, Any] = {"data": data, "track": track, "extra_train": extra_train, "files": {}}
    stated |= {"encoding": encoding, "edition": edition, "skip_bad_images": skip_bad_images}
    stated |= {"sample": False}
    checked = Recipe.model_validate(stated)
    own = _own_rungs(task, {"taggers": taggers, "captioners": captioners}, recipes, root)
    first, *rungs = _named_apart([ladder.rungs[0], *own, *ladder.rungs[1:]])
    settings = Settings(overrides or {})
    configs = [Settings(*one) for one in configured_settings(stated_data_of(checked)).values()]
    rungs = [_with_folds(rung, configs, settings) for rung in rungs]
    settings.stated.pop("split.folds", None)
    with (
        explaining_failed_writes(root),
        TemporaryFolder() as sources,
        Record(root / name).locked() as record,
        Worker(budget, log) as worker,
    ):
        earlier = record.earlier_rung(force)
        builder = WorkerBuilder(
            worker=worker,
            record=record,
            data={key: getattr(checked, key) for key in stated},
            overrides=settings,
            merge=ladder.merge,
            devices=devices,
            is_dry_run=dry_run,
            sources=sources,
            reporter=log,
        )
        least = budget.least_for(builder.seconds_to_first_upload(first))
        if least > budget.seconds:
            raise UsageError(
                f"--time {time} is too short. To check this data and make a first upload, give "
                f"--time {_rounded_up(_SPREAD * least)} or more."
            )
        planner = Planner(builder, budget, log)
        try:
            unavailable = builder.survey([first, *rungs], download)
            if dry_run:
                planner.preview([first, *rungs], unavailable, budget.seconds - least)
            else:
                planner.start_from(_rung_of(record, earlier) if earlier else first)
                planner.climb(rungs, unavailable)
        except OverrunError:
            raise ClefkitError(
                f"--time {time} ran out before a first system was ready. What was done is kept: "
                f"repeat the command, with --time {_rounded_up(2 * budget.seconds)} or more."
            ) from None
    return AutoRun(
        run=None if dry_run else store.open_run(root / name),
        attempts=list(planner.attempts.values()),
        measure=builder.measure,
        seconds=budget.used,
        least_seconds=least,
    )


def _own_rungs(
    task: Task,
    members: Mapping[str, Sequence[Entry]],
    recipes: Sequence[Recipe | PathLike],
    runs: Path,
) -> list[Rung]:
    named = [
        (entry if isinstance(entry, str) else spec_of(entry).name, Recipe(**{key: [entry]}))
        for key, entries in members.items()
        for entry in entries
    ]
    named += [
        ("recipe", one) if isinstance(one, Recipe) else (str(one), Recipe.load(one, runs=runs))
        for one in recipes
    ]
    if other := [name for name, recipe in named if task_of(recipe) != task]:
        raise UsageError(f"{other[0]} does not predict {task}, which --task asks for.")
    return [Rung(name=name, recipe=recipe, is_own=True) for name, recipe in named]


def _named_apart(rungs: Sequence[Rung]) -> list[Rung]:
    names = numbered([rung.name for rung in rungs])
    return [replace(rung, name=name) for rung, name in zip(rungs, names, strict=True)]


def _with_folds(rung: Rung, configs: Sequence[Settings], overrides: Settings) -> Rung:
    """Give a rung the folds that are asked for, if it has a member to train, and an ensembler."""
    recipe = rung.recipe
    folds = resolve_split(recipe, configs, [Settings(recipe.settings), overrides]).folds
    entries = recipe.taggers or recipe.captioners
    if folds == 1 or all(isinstance(entry, str) and entry.startswith("@") for entry in entries):
        return replace(rung, recipe=recipe.model_copy(update={"split": SplitOptions()}))
    ensemble = recipe.ensemble or TASKS[task_of(recipe)].usual_ensembler
    update = {"split": SplitOptions(folds=folds), "members": None, "ensemble": ensemble}
    return replace(rung, recipe=recipe.model_copy(update=update))


def _rung_of(record: Record, name: str) -> Rung:
    recipe = Recipe.load(record.folder, runs=record.folder.parent)
    return Rung(name=name + FROM_BEFORE, recipe=recipe, is_earlier=True)


def _rounded_up(seconds: float) -> str:
    return f"{math.ceil(seconds)}s" if seconds < 120 else f"{math.ceil(seconds / 60)}m"


class _Log(WarningLog):
    """Gives a sentence once. Every rung's build says the same ones about the data."""

    def __init__(self, reporter: Reporter | None) -> None:
        super().__init__(reporter)
        self._said: set[str] = set()

    def note(self, message: str) -> None:
        if message not in self._said:
            super().note(message)
        if message.endswith(".") or "\n" in message:
            self._said.add(message)
