"""`clefkit doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal
from typer import Option

import clefkit
from clefkit.cli.options import AsJson, Data, Runs, Track
from clefkit.cli.recipe import (
    Assignments,
    Captioners,
    Ensemble,
    ExtraTrain,
    Members,
    Post,
    RecipeName,
    Taggers,
    compose,
)
from clefkit.cli.terminal import TerminalReporter, print_json, print_table, say, working

if TYPE_CHECKING:
    from clefkit import Diagnosis


def doctor(
    taggers: Taggers = None,
    captioners: Captioners = None,
    recipe: RecipeName = None,
    ensemble: Ensemble = None,
    members: Members = None,
    post: Post = None,
    settings: Assignments = None,
    data: Data = None,
    track: Track = None,
    extra_train: ExtraTrain = None,
    download: Annotated[
        bool, Option("--download", help="Fetch the models, so that the build needs no network.")
    ] = False,
    runs: Runs = None,
    as_json: AsJson = False,
) -> None:
    """Check the device, memory, disk and extras, and list the models that a build would need.

    Describe the build as you would to `run build`.
    """
    with working(as_json):
        planned, overrides = compose(
            recipe,
            settings,
            taggers=taggers,
            captioners=captioners,
            ensemble=ensemble,
            members=members,
            post=post,
            data=data,
            track=track,
            extra_train=extra_train,
        )
        found = clefkit.diagnose(
            planned if recipe or taggers or captioners or ensemble or post else None,
            download=download,
            runs=runs,
            overrides=overrides,
            reporter=TerminalReporter(),
        )
    if as_json:
        print_json(asdict(found))
    else:
        _print(found)
    if download and any(needs.problem for needs in found.needs):
        raise typer.Exit(1)


def _print(found: "Diagnosis") -> None:
    machine = found.machine
    extras = (f"{name} ({'yes' if there else 'no'})" for name, there in machine.extras.items())
    facts = {
        "Versions": ", ".join(f"{name} {number}" for name, number in machine.versions.items()),
        "Device": "; ".join(machine.devices) or "the CPU",
        "Cores": machine.cores,
        "Shared memory": "none"
        if machine.shared_memory is None
        else decimal(machine.shared_memory),
        "Free disk": decimal(machine.disk),
        "Extras": ", ".join(extras),
    }
    for title, fact in facts.items():
        say(f"{title + ':':15}{fact}")
    if found.needs:
        say()
        rows = (
            [one.stage, ", ".join(one.models), "ready" if one.ready else "not fetched"]
            for one in found.needs
        )
        print_table(["stage", "models", ""], rows)
    if any(not (one.ready or one.problem) for one in found.needs):
        say("\nAdd --download to fetch them now.")
    for problem in dict.fromkeys([*machine.problems, *(one.problem for one in found.needs)]):
        if problem:
            say(f"\n{problem}", "yellow")
