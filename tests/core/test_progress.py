"""Progress where there is no terminal: in a redirected log, and in a notebook."""

import logging
import time
from types import SimpleNamespace

import pytest

from clefkit import output
from clefkit.cli import terminal
from clefkit.cli.terminal import TerminalReporter
from clefkit.output import default_reporter
from support import build


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    clock.monotonic = lambda: clock.seconds
    clock.strftime = lambda form: time.strftime(form, time.gmtime(clock.seconds))
    for module in (terminal, output):
        monkeypatch.setattr(module, "time", clock)
    return clock


def work(reporter, clock, *, title="  epoch 1/2", total=6000, done=0, count=1000, seconds=25):
    with reporter.progress(title, total) as advance:
        advance(done)
        for _ in range(done, total, count):
            clock.seconds += seconds
            advance(count)


@pytest.mark.parametrize("as_in_jupyter", [False, True])
def test_a_log_gets_a_line_a_minute(monkeypatch, capsys, clock, as_in_jupyter):
    if as_in_jupyter:
        monkeypatch.setenv("FORCE_COLOR", "1")
    work(TerminalReporter(), clock)
    assert capsys.readouterr().err.splitlines() == [
        "[1970-01-01 00:01:15] epoch 1/2: 3,000 of 6,000, 40.0/s, 0:01:15 left",
        "[1970-01-01 00:02:30] epoch 1/2: 6,000 of 6,000, 40.0/s, 0:00:00 left",
    ]


def test_work_from_before_a_resume_is_not_speed(capsys, clock):
    work(TerminalReporter(), clock, total=1000, done=996, count=1, seconds=20)
    assert capsys.readouterr().err.endswith("999 of 1,000, 20.0 s each, 0:00:20 left\n")


@pytest.mark.parametrize("seconds", [0.5, 5])
def test_many_short_parts_still_give_a_line_a_minute(capsys, clock, seconds):
    reporter = TerminalReporter()
    while clock.seconds < 330:
        work(reporter, clock, seconds=seconds)
    assert len(capsys.readouterr().err.splitlines()) == 5


@pytest.fixture
def shown(monkeypatch):
    """Pretend to be in a kernel, and return all that its one output has shown."""
    shown = []

    def display(content, **_):
        shown.append(content)
        return SimpleNamespace(update=display)

    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(kernel=None))
    monkeypatch.setattr("IPython.display.display", display)
    return shown


def test_a_notebook_shows_a_bar_and_then_clears_it(shown, clock):
    work(default_reporter(), clock, title="<b>", seconds=0.25)
    assert [one["text/plain"][:10] for one in shown] == [
        "<b>: 2,000",
        "<b>: 4,000",
        "<b>: 6,000",
        "",
    ]
    assert 'value="2000" max="6000"></progress> <code>&lt;b&gt;' in shown[0]["text/html"]


def test_a_build_speaks_in_a_notebook_unless_the_user_handles_its_notes(
    shown, sample, capsys, caplog, reporter
):
    build(sample, "frequent")
    assert "frequent: fitting" in capsys.readouterr().out
    build(sample, "frequent", reporter=reporter)
    with caplog.at_level(logging.INFO, "clefkit"):
        build(sample, "frequent")
    assert (capsys.readouterr().out, "reusing the fitted model" in caplog.text) == ("", True)


@pytest.mark.parametrize("shell", [None, SimpleNamespace()], ids=["script", "ipython"])
def test_a_build_is_quiet_elsewhere(shown, monkeypatch, sample, capsys, shell):
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    build(sample, "frequent")
    assert (capsys.readouterr().out, shown) == ("", [])
