"""`clefkit doctor`."""

from dataclasses import asdict
from typing import Annotated

from rich.filesize import decimal
from typer import Exit, Option

import clefkit
from clefkit.cli import options
from clefkit.cli.estimate import print_estimate
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, print_table, say
from clefkit.doctor.units import gibibytes

_TITLE_WIDTH = 15


def doctor(
    recipe: options.RecipeFlags,
    metric: Annotated[
        list[str] | None,
        options.repeatable("--metric", "SPEC", "Also try this metric, `ranking` or `overall`."),
    ] = None,
    edition: Annotated[
        str | None,
        Option(metavar="YEAR", help="Whose ranking is meant. Default: as in a build."),
    ] = None,
    download: Annotated[
        bool, Option("--download", help="Fetch the models, so that no network is needed later.")
    ] = False,
    no_trial: Annotated[
        bool, Option("--no-trial", help="Do not time the build, as on a login node.")
    ] = False,
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """Check this machine, and give the models, time, disk and memory that a build would need.

    Runs one operation on each device, and reports its memory and precision, the disk and the
    installed extras. Describe the build with the options of `run build`.

    Warns if the recipe's stated memory exceeds the smallest card, or the RAM without one; --set
    turns that check off. Tries each metric on two made-up images. With --download, exits with 1 if
    a model or metric is still not ready.
    """
    with handling_errors(as_json):
        planned, overrides = recipe.load(runs)
        found = clefkit.diagnose(
            planned if recipe.name_a_system else None,
            metrics=metric or (),
            edition=edition,
            download=download,
            trial=not no_trial,
            runs=runs,
            overrides=overrides,
            reporter=TerminalReporter(),
        )
    if as_json:
        print_json(asdict(found))
    else:
        _print_diagnosis(found)
    if download and any(needs.problem for needs in found.all_needs):
        raise Exit(1)


def _print_diagnosis(found: "clefkit.Diagnosis") -> None:
    machine = found.machine
    extras = (f"{name} ({'yes' if there else 'no'})" for name, there in machine.extras.items())
    shared_memory = "none" if machine.shared_memory is None else decimal(machine.shared_memory)
    devices = (
        f"{device.name}, {gibibytes(device.memory)}: "
        + (f"works, and precision=auto gives {device.precision}" if device.precision else "FAILS")
        for device in machine.device_checks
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
    if found.needs:
        say()
        rows = (
            [needs.stage, ", ".join(needs.models), "ready" if needs.ready else "not fetched"]
            for needs in found.needs
        )
        print_table(["stage", "models", ""], rows)
    if found.stated_memory_gib:
        say(
            f"\nThe recipe states at least {found.stated_memory_gib:g} GiB for weights and "
            "optimiser state, with its own options."
        )
    if found.metrics:
        say()
        rows = (
            [needs.metric, ", ".join(needs.models), "ready" if needs.ready else "not ready"]
            for needs in found.metrics
        )
        print_table(["metric", "models", ""], rows)
    if any(not (needs.ready or needs.problem) for needs in found.all_needs):
        say("\nAdd --download to fetch the models now.")
    if found.estimate:
        say()
        print_estimate(found.estimate)
    problems = [
        found.why_no_estimate,
        *machine.problems,
        *found.memory_problems,
        *(needs.problem for needs in found.needs),
        *(f"{needs.metric}: {needs.problem}" for needs in found.metrics if needs.problem),
    ]
    for problem in dict.fromkeys(filter(None, problems)):
        say(f"\n{problem}", "yellow")
