"""`run auto` through its real worker process."""

import runpy
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from zipfile import ZipFile

import psutil
import pytest

import clefkit
from clefkit.auto import auto, worker
from clefkit.auto.budget import Budget, OverrunError
from support import TESTS, auto_plugins, write

pytestmark = pytest.mark.usefixtures("use_ladder")

IN_A_FILE = """
from clefkit.api import Captioner

class Counter(Captioner):
    words: str = "Nothing"

    def fit(self, data, folder, context):
        (folder / "count").write_text(str(len(data.train)))

    def caption(self, images, folder, context):
        return [f"{self.words} of {(folder / 'count').read_text()}"] * len(images)
"""


def wait_for(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("It never happened.")


def have_all_ended():
    for pid in Path("pids").read_text().split():
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def upload_of(run):
    with ZipFile(run.folder / "submission.zip") as file:
        return file.read(file.namelist()[0]).decode()


def test_the_upload_is_the_final_fit_and_the_recipe_rebuilds_it(sample, use_ladder, cli):
    use_ladder("memory", kind="captioners")
    words = "Frontal chest radiograph showing a mass"
    instance = runpy.run_path(str(write("mine.py", IN_A_FILE).absolute()))["Counter"](words=words)
    result = clefkit.auto_run(
        "captions",
        "1h",
        data=sample,
        captioners=["mine.py:Counter", instance],
        overrides={"objective": "rouge1"},
    )
    assert [attempt.outcome for attempt in result.attempts][::2] == ["replaced", "chosen"]
    assert (result.measure, result.attempts[2].estimate > 0) == ("rouge1", True)
    run = result.run
    assert (run.folder / "run.csv").read_text().count(f"{words} of 45") == 16
    assert upload_of(run).count(f"{words} of 66") == 8
    assert cli("validate", run.folder / "submission.zip", "--ids", sample / "test").code == 0
    Path("mine.py").unlink()
    built = cli("run", "build", "--recipe", "runs/auto-captions", "--runs", "new", "--name", "a")
    assert built.code == 0
    assert upload_of(clefkit.open_run("new/a")) == upload_of(run)


def test_a_candidate_that_breaks_is_dropped_and_named(sample, reporter, monkeypatch):
    def clock():
        """It stands still, but for a leap to over half of the time while a candidate hangs."""
        return 60 * Path("hanging").exists()

    monkeypatch.setattr(auto, "Budget", lambda seconds: Budget(seconds, clock))
    monkeypatch.setattr(Budget, "to_save", 0)
    monkeypatch.setattr(auto.WorkerBuilder, "seconds_to_first_upload", lambda *_: 0)
    faults = {"raises": "a bug", "exits": "code 3", "is-killed": "was killed", "hangs": "ran out"}
    taggers = [f"doomed:fault={fault}" for fault in faults]
    result = clefkit.auto_run("concepts", "100s", data=sample, taggers=taggers, reporter=reporter)
    said = "\n".join(reporter.notes + reporter.warnings)
    for attempt, cause in zip(result.attempts[1:], faults.values(), strict=False):
        assert (cause in attempt.reason, attempt.name in said) == (True, True), attempt
    assert result.attempts[-1].tune > result.attempts[0].tune
    wait_for(have_all_ended)


def test_no_process_outlives_a_killed_command(sample):
    flags = ["--task=concepts", "--time=1h", f"--data={sample}", "--tagger=doomed:fault=sleeps"]
    script = (
        f"import sys; sys.path += ['site', {str(TESTS)!r}]\n"
        "from clefkit.auto import auto; from support.auto_plugins import ladder\n"
        "auto.installed_ladder = lambda *_: ladder('frequent')\n"
        "from clefkit.cli.app import app; app()"
    )
    with subprocess.Popen([sys.executable, "-c", script, "run", "auto", *flags]) as command:
        try:
            wait_for(lambda: Path("hanging").exists() or command.poll() is not None)
        finally:
            command.kill()
    assert command.returncode == -signal.SIGKILL
    wait_for(have_all_ended)
    assert len(upload_of(clefkit.open_run("auto-concepts")).splitlines()) >= 8


def test_the_clock_stops_during_a_download(reporter, monkeypatch):
    now, is_downloading = [0], worker._is_downloading

    def clock():
        now[0] += 0.1 if Path("downloading").exists() else 0
        return now[0]

    def watched(process):
        if now[0] > 3:
            Path("arrived").touch()
            return True  # The file may have been closed since.
        return is_downloading(process)

    monkeypatch.setattr(worker, "_is_downloading", watched)
    budget = Budget(2.5, clock)
    with worker.Worker(budget, reporter) as process:
        assert process.call(auto_plugins.download, {}, keep=0) == "done"
        assert budget.downloading > budget.seconds
        with pytest.raises(OverrunError):
            process.call(auto_plugins.download, {}, keep=2)


@pytest.mark.parametrize(
    ("stated", "spins"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)],
)
def test_threads_soon_give_way_to_other_jobs_unless_the_user_says_otherwise(
    stated, spins, monkeypatch, reporter
):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in stated.items():
        monkeypatch.setenv(name, value)
    with worker.Worker(Budget(3600), reporter) as process:
        assert process.call(auto_plugins.spins, {}, keep=0) == spins
