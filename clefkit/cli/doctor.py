"""`clefkit doctor`."""

from dataclasses import asdict
from typing import Annotated

import typer
from rich.filesize import decimal
from typer import Option

import clefkit
from clefkit.cli import options
from clefkit.cli.build import recipe_from_flags
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, print_table, say
from clefkit.doctor.units import gibibytes

_TITLE_WIDTH = 15


def doctor(
    taggers: options.Taggers = None,
    captioners: options.Captioners = None,
    recipe: options.RecipeName = None,
    ensemble: options.Ensemble = None,
    members: options.Members = None,
    post: options.Post = None,
    settings: options.Settings = None,
    data: options.Data = None,
    track: options.Track = None,
    extra_train: options.ExtraTrain = None,
    download: Annotated[
        bool, Option("--download", help="Fetch the models, so that the build needs no network.")
    ] = False,
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """Check this machine, and list the models and memory that a build would need.

    Runs one operation on each device, and reports its memory and precision, the disk and the
    installed extras. Describe the build with the options of `run build`.
    """
    with handling_errors(as_json):
        planned, overrides = recipe_from_flags(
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


def _print(found: "clefkit.Diagnosis") -> None:
    machine = found.machine
    extras = (f"{name} ({'yes' if there else 'no'})" for name, there in machine.extras.items())
    shared_memory = "none" if machine.shared_memory is None else decimal(machine.shared_memory)
    devices = (
        f"{one.name}, {gibibytes(one.memory)}: "
        + (f"works, and precision=auto gives {one.precision}" if one.precision else "FAILS")
        for one in machine.device_checks
    )
    facts = {
        "Versions": ", ".join(f"{name} {number}" for name, number in machine.versions.items()),
        "Device": ("\n" + " " * _TITLE_WIDTH).join(devices),
        "Cores": machine.cores,
        "Shared memory": shared_memory,
        "Free disk": decimal(machine.disk),
        "Extras": ", ".join(extras),
    }
    for title, fact in facts.items():
        say(f"{title + ':':{_TITLE_WIDTH}}{fact}")
    if found.needs or found.memory:
        _print_stages(found)
    if found.stated_memory_gib:
        say(f"The recipe states {found.stated_memory_gib:g} GiB, for its own options on a GPU.")
    if any(not (one.ready or one.problem) for one in found.needs):
        say("\nAdd --download to fetch the models now.")
    problems = [*machine.problems, *found.memory_problems, *(one.problem for one in found.needs)]
    for problem in dict.fromkeys(filter(None, problems)):
        say(f"\n{problem}", "yellow")


def _print_stages(found: "clefkit.Diagnosis") -> None:
    models = {
        one.stage: [", ".join(one.models), "ready" if one.ready else "not fetched"]
        for one in found.needs
    }
    memory = {
        one.stage: "unknown" if one.bytes is None else gibibytes(one.bytes) for one in found.memory
    }
    rows = (
        [stage, memory.get(stage, ""), *models.get(stage, ["", ""])] for stage in memory | models
    )
    say()
    print_table(["stage", "memory", "models", ""], rows)
    say("\nMemory is a computed lower bound: weights and optimiser state, without activations.")
    for reason in dict.fromkeys(one.why_unknown for one in found.memory):
        if reason and reason not in found.machine.problems:
            say(f"Unknown: {reason}")
