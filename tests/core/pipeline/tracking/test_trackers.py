"""`--log-to`, read back by each tracker's own reader. Nothing leaves the machine."""

import json
import math
import os
from pathlib import Path

import pytest

import clefkit
from clefkit.pipeline import tracking
from support.logging_plugins import curve, interrupt, lines_of

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    # Its system monitor may ask a cloud's metadata server.
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_CONSOLE": "off",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}
FIRST, SECOND = ([(step, start + step) for step in range(1, 5)] for start in (0, 10))


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    store = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path / 'mlflow.db'}"}
    for name, value in (OFFLINE | folders | store).items():
        monkeypatch.setenv(name, value)
    yield
    from accelerate import PartialState

    PartialState._reset_state()


@pytest.fixture
def build(sample, reporter):
    recipe = clefkit.Recipe(data=sample, taggers=["counting"], ensemble="union", members=2)
    return lambda *names: clefkit.build_run(recipe, name="mine", log_to=names, reporter=reporter)


def events():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator("runs/.tensorboard/mine").Reload()


def scalars(tag):
    return [(event.step, event.value) for event in events().Scalars(tag)]


def test_tensorboard_finds_whole_curves_after_a_resume_and_after_a_reuse(build, hooks, cli, sample):
    from tensorboard.plugins.hparams import metadata

    hooks[3] = interrupt
    with pytest.raises(KeyboardInterrupt):
        build("tensorboard")
    live = []
    hooks[4] = lambda _: live.extend(scalars("counting_1/loss"))
    run = build("tensorboard")
    assert live == scalars("counting_1/loss") == FIRST

    hooks[1] = interrupt
    flags = ["--tagger", "counting", "--ensemble", "union", "--members", 2, "--name", "mine"]
    built = cli("run", "build", "--data", sample, *flags, *["--log-to", "tensorboard"] * 2)
    assert (built.code, built.err.count("tensorboard --logdir")) == (0, 1)
    assert [scalars("counting_1/loss"), scalars("counting_2/loss")] == [FIRST, SECOND]
    assert scalars("valid/f1") == [(0, pytest.approx(run.scores.scores["f1"]))]
    content = events().PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    options = metadata.parse_session_start_info_plugin_data(content).hparams
    assert options["counting_2/seed"].number_value == 1


def test_wandb_gets_each_stage_on_an_axis_of_its_own(build, request):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    request.addfinalizer(wandb.teardown)
    run = build("wandb")
    wandb.teardown()
    stored = next(Path("wandb").glob("offline-run-*/*.wandb")).read_bytes()
    records = [Record.FromString(one) for one in leveldb_records(stored)]

    def of_kind(kind):
        return [getattr(one, kind) for one in records if one.HasField(kind)]

    def as_dict(items):
        return {one.key or one.nested_key[0]: json.loads(one.value_json) for one in items}

    rows = [as_dict(one.item) for one in of_kind("history")]
    for stage, expected in (("counting_1", FIRST), ("counting_2", SECOND)):
        loss, axis = f"{stage}/loss", f"{stage}/step"
        assert [(row[axis], row[loss]) for row in rows if loss in row] == expected
        assert (loss, axis) in {(one.name, one.step_metric) for one in of_kind("metric")}
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    assert rows[-1]["valid/f1"] == run.scores.scores["f1"]
    started = of_kind("run")[0]
    assert (started.project, started.display_name) == ("clefkit", "mine")
    assert as_dict(started.config.update)["counting_2/seed"] == 1


def leveldb_records(stored):
    """W&B's offline log: a header, then records in pieces that cross no block of 32 KiB."""
    at, record = 7, b""
    while at + 7 <= len(stored):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        size, piece = int.from_bytes(stored[at + 4 : at + 6], "little"), stored[at + 6]
        record += stored[at + 7 : at + 7 + size]
        at += 7 + size
        if piece in (1, 4):  # A whole record, or the last piece of one.
            yield record
            record = b""


def test_mlflow_gets_curves_options_and_how_each_build_ended(build, hooks, reporter):
    import mlflow

    hooks[1] = lambda context: context.log_metrics({"recall@5 (%)": math.nan}, step=1)
    hooks[3] = interrupt
    with pytest.raises(KeyboardInterrupt):
        build("mlflow")
    with mlflow.start_run() as callers:
        run = build("mlflow")
        assert mlflow.active_run().info.run_id == callers.info.run_id
    client = mlflow.MlflowClient()
    last, cut = client.search_runs([client.get_experiment_by_name("clefkit").experiment_id])
    assert (cut.info.status, last.info.status, last.info.run_name) == ("FAILED", "FINISHED", "mine")
    for tag, expected in (("counting_1/loss", FIRST), ("counting_2/loss", SECOND)):
        history = client.get_metric_history(last.info.run_id, tag)
        assert [(one.step, one.value) for one in history] == expected
    assert math.isnan(last.data.metrics["counting_1/recall_at_5"])
    assert last.data.metrics["valid/f1"] == run.scores.scores["f1"]
    assert last.data.params["counting_2/seed"] == "1"
    assert not any("MLflow" in warning for warning in reporter.warnings)


def test_a_tracker_that_fails_later_is_one_warning(build, hooks, monkeypatch, reporter):
    def fail(*_, **__):
        raise ConnectionError("no answer")

    hooks[2] = lambda _: monkeypatch.setattr("accelerate.tracking.TensorBoardTracker.log", fail)
    run = build("tensorboard")
    assert sum("TensorBoard has stopped (no answer)" in one for one in reporter.warnings) == 1
    assert scalars("counting_1/loss") == FIRST[:2]
    assert curve(lines_of(run.folder / "metrics.jsonl"), "counting #2", "loss") == SECOND


def test_a_tracker_that_cannot_start_stops_the_build_before_training(build):
    Path("runs").mkdir()
    Path("runs/.tensorboard").touch()
    with pytest.raises(clefkit.api.ClefkitError, match="TensorBoard cannot start"):
        build("tensorboard")
    assert not Path("runs/.cache/fit").exists()


@pytest.mark.parametrize("flags", [[], ["--dry-run"], ["--devices", 2]])
@pytest.mark.parametrize(
    ("name", "code", "said"), [("wandb", 1, 'pip install ".[wandb]"'), ("wand", 2, "mean 'wandb'")]
)
def test_a_missing_tracker_is_a_plain_message(cli, monkeypatch, flags, name, code, said):
    monkeypatch.setattr(tracking, "distributions", lambda name: [])
    built = cli("run", "build", "--tagger", "counting", "--log-to", name, *flags)
    assert (built.code, said in built.err, Path("runs").exists()) == (code, True, False)
