"""`clefkit run list`."""

import shutil
import textwrap
from collections.abc import Sequence

import clefkit
from clefkit.cli.options import AsJson, Runs
from clefkit.cli.runs import built_at, run_summary
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, print_table, say
from clefkit.escaping import one_line
from clefkit.store.differences import data_name, differing_options
from clefkit.store.runs import Run, runs_folder
from clefkit.store.sweeps import describe_options, sweep_names

_COLUMN_GAP = 3
_NARROWEST_OPTIONS = 20
_LINES_OF_OPTIONS = 3
_MORE = " ..."


def list_runs(runs: Runs = None, as_json: AsJson = False) -> None:
    """List the finished runs, oldest first, with their scores and the options that differ."""
    from clefkit.pipeline.leaks import has_leak  # Too slow for --help.

    with handling_errors(as_json):
        found = clefkit.list_runs(runs=runs, reporter=TerminalReporter())
        sweeps = sweep_names(runs_folder(runs))
    leaked = {run.name for run in found if has_leak(run)}
    by_task: dict[str, list[Run]] = {}
    for run in found:
        by_task.setdefault(run.manifest.task, []).append(run)
    options = {
        run.name: own
        for some in by_task.values()
        for run, own in zip(some, differing_options(some), strict=True)
    }
    if as_json:
        listed = [
            run_summary(run)
            | {"tune": run.tune_scores, "options": options[run.name], "leak": run.name in leaked}
            for run in found
        ]
        print_json({"runs": listed, "sweeps": sweeps})
        return
    if not found:
        say("No runs yet. Try: clefkit run build --tagger effnet --ensemble mean")
    for at, some in enumerate(by_task.values()):
        if at:
            say()
        described = [one_line(describe_options(options[run.name])) for run in some]
        _print_runs(some, described, leaked)
    if sweeps:
        say(f"Sweeps, for `clefkit compare`: {', '.join(sweeps)}")


def _print_runs(runs: Sequence[Run], options: Sequence[str], leaked: set[str]) -> None:
    tune = _score_columns("tune", [run.tune_scores for run in runs])
    valid = _score_columns("valid", [run.scores.scores for run in runs])
    names = [f"{run.name} *" if run.name in leaked else run.name for run in runs]
    columns = {"run": names, "built": [*map(built_at, runs)], **tune, **valid}

    def room() -> int:
        widths = (max(map(len, [heading, *cells])) for heading, cells in columns.items())
        return shutil.get_terminal_size().columns - sum(width + _COLUMN_GAP for width in widths)

    # Where the options need the room, the secondary metrics give way, and then the date.
    optional, hidden = ["built", *list(valid)[1:]], []
    while optional and room() < max(map(len, options)):
        hidden.append(optional.pop())
        del columns[hidden[-1]]
    if any(options):
        width = max(room(), _NARROWEST_OPTIONS)
        columns["options"] = [_wrapped(text, width) for text in options]
    print_table(list(columns), zip(*columns.values(), strict=True))
    say()
    if len(data := {data_name(run) for run in runs}) == 1:
        say(f"Data: {data.pop()}")
    if not leaked.isdisjoint(run.name for run in runs):
        say("* Scored on images that its models were trained on. Build it again, with --force.")
    if any(cell.endswith(_MORE) for cell in columns.get("options", ())):
        hidden.append("more options")
    if hidden:
        say(f"With --json or a wider terminal: {', '.join(hidden)}.")


def _score_columns(split: str, scores: Sequence[dict[str, float]]) -> dict[str, list[str]]:
    return {
        f"{split} {metric}": [f"{one[metric]:.4f}" if metric in one else "" for one in scores]
        for metric in dict.fromkeys(metric for one in scores for metric in one)
    }


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(
        text, width, break_on_hyphens=False, max_lines=_LINES_OF_OPTIONS, placeholder=_MORE
    )
