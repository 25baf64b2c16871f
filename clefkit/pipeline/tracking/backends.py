"""TensorBoard, Weights & Biases and MLflow, each through accelerate's tracker for it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

Config = Mapping[str, str | float | bool]
_PROJECT = "clefkit"


class Backend(ABC):
    title: ClassVar[str]
    distributions: ClassVar[tuple[str, ...]]
    """Any one of these will do."""
    tracker: Any

    @abstractmethod
    def start(self, run: Path, config: Config) -> str:
        """Open a log for the run with this folder, and return where the user finds it."""

    @abstractmethod
    def log(self, values: Mapping[str, float], step: int | None, axis: str) -> None:
        """`axis` is a name for what `step` counts. A final score has no step."""

    @abstractmethod
    def finish(self, failed: bool) -> None: ...


class TensorBoard(Backend):
    title = "TensorBoard"
    distributions = ("tensorboard", "tb-nightly")

    def start(self, run: Path, config: Config) -> str:
        from accelerate.tracking import TensorBoardTracker
        from torch.utils.tensorboard.summary import hparams

        root = run.parent / ".tensorboard"
        # Every build logs its curves whole, so an earlier build's would be drawn twice.
        for events in (root / run.name).glob("events.out.tfevents.*"):
            events.unlink()
        self.tracker = TensorBoardTracker(run.name, root)
        self.tracker.start()
        # `store_init_configuration` would put the options in a run of their own, with no scores.
        _, session_start, _ = hparams(dict(config), {})
        self.tracker.writer.file_writer.add_summary(session_start)
        return f"tensorboard --logdir {root}"

    def log(self, values: Mapping[str, float], step: int | None, axis: str) -> None:
        self.tracker.log(values, step=step or 0)

    def finish(self, failed: bool) -> None:
        self.tracker.finish()


class WeightsAndBiases(Backend):
    title = "Weights & Biases"
    distributions = ("wandb",)

    def start(self, run: Path, config: Config) -> str:
        from accelerate.tracking import WandBTracker

        project = os.environ.get("WANDB_PROJECT") or _PROJECT
        # `create_new` leaves alone a run that the caller's script has open.
        self.tracker = WandBTracker(project, name=run.name, config=config, reinit="create_new")
        self.tracker.start()
        self._defined: set[str] = set()
        started = self.tracker.run
        return f"offline, in {Path(started.dir).parent}" if started.offline else str(started.url)

    def log(self, values: Mapping[str, float], step: int | None, axis: str) -> None:
        if step is not None:
            # W&B drops a value whose step is below the last, and every stage starts again at 0.
            for name in values.keys() - self._defined:
                self.tracker.run.define_metric(name, step_metric=axis)
            self._defined |= values.keys()
            values = {**values, axis: step}
        self.tracker.log(dict(values))

    def finish(self, failed: bool) -> None:
        self.tracker.run.finish(exit_code=int(failed))


class MLflow(Backend):
    title = "MLflow"
    distributions = ("mlflow-skinny", "mlflow")
    _run_id: str | None = None

    def start(self, run: Path, config: Config) -> str:
        import mlflow
        from accelerate.tracking import MLflowTracker

        inside_a_run = mlflow.active_run() is not None
        self.tracker = MLflowTracker(_PROJECT, run_name=run.name, nested_run=inside_a_run)
        self.tracker.start()
        self._run_id = self.tracker.active_run.info.run_id
        self.tracker.store_init_configuration(dict(config))
        return f"run {self._run_id} of the experiment '{self.tracker.experiment_name}'"

    def log(self, values: Mapping[str, float], step: int | None, axis: str) -> None:
        self.tracker.log(values, step=step or 0, run_id=self._run_id)

    def finish(self, failed: bool) -> None:
        import mlflow

        # The active run may be the caller's own, if this one never started.
        if (active := mlflow.active_run()) and active.info.run_id == self._run_id:
            mlflow.end_run("FAILED" if failed else "FINISHED")


BACKENDS: Mapping[str, type[Backend]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}
