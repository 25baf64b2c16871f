"""The step cache."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from clefkit.api import ClefkitError
from clefkit.output import WarningLog
from clefkit.store.keys import digest
from clefkit.store.steps import StepCache
from support import Recorder, write


def make_file(folder, context):
    (folder / "result").write_text("whole")


def test_scratch_outlives_a_crash_and_goes_with_the_commit(tmp_path, reporter):
    def crash(folder, context):
        write(context.scratch / "progress", "half")
        raise RuntimeError

    def resume(folder, context):
        context.record(found=(context.scratch / "progress").read_text())

    with pytest.raises(RuntimeError):
        StepCache(tmp_path, reporter).run("fit", {}, crash)
    assert StepCache(tmp_path, reporter).run("fit", {}, resume).facts == {"found": "half"}
    assert not list(tmp_path.rglob("progress"))


def test_a_shared_steps_warning_is_repeated_on_every_reuse(tmp_path):
    def work(folder, context):
        context.shared("model", {}, lambda _, inner: inner.warn("random weights"))

    for key in (1, 2, 1):
        reporter = Recorder()
        StepCache(tmp_path, WarningLog(reporter)).run("fit", {"key": key}, work)
        assert reporter.warnings == ["random weights"]


def test_two_builds_do_one_step_once(tmp_path):
    started, waiting = threading.Event(), threading.Event()

    class Waiting(Recorder):
        def note(self, message):
            waiting.set()

    def slow(folder, context):
        started.set()
        assert waiting.wait(60)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(StepCache(tmp_path, Recorder()).run, "fit", {}, slow)
        assert started.wait(60)
        assert StepCache(tmp_path, Waiting()).run("fit", {}, make_file).id == first.result().id


def test_a_damaged_step_is_named(tmp_path, reporter):
    cache = StepCache(tmp_path, reporter)
    write(cache.run("fit", {}, make_file).folder / "result", "wh")
    with pytest.raises(ClefkitError, match=r"damaged.*Delete that folder"):
        cache.run("fit", {}, make_file)


def test_a_path_in_a_key_counts_by_its_content():
    same, copy, other = (write(*file) for file in (("a", "x"), ("b", "x"), ("c", "y")))
    assert (
        digest({"w": same, "n": 1}) == digest({"n": 1, "w": copy}) != digest({"n": 1, "w": other})
    )
