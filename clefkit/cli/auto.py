"""`clefkit run auto`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

import clefkit
from clefkit.api import Task
from clefkit.cli import options
from clefkit.cli.runs import print_results, run_as_json
from clefkit.cli.terminal import TerminalReporter, handling_errors, print_json, print_table, say
from clefkit.loader.spec import parse_assignments
from clefkit.output import duration


def auto(
    task: Annotated[Task, Option(help="What to predict.")],
    time: Annotated[
        str, Option("--time", metavar="TIME", help="Such as 90s, 45m or 11h. Downloads are extra.")
    ],
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The run's name. Default: auto-TASK.")
    ] = None,
    taggers: Annotated[
        list[str] | None, options.repeatable("--tagger", "SPEC", "Also try this tagger.")
    ] = None,
    captioners: Annotated[
        list[str] | None, options.repeatable("--captioner", "SPEC", "Also try this captioner.")
    ] = None,
    recipes: Annotated[
        list[str] | None, options.repeatable("--recipe", "NAME_OR_FILE", "Also try this recipe.")
    ] = None,
    settings: options.Settings = None,
    data: options.Data = None,
    track: options.Track = None,
    extra_train: options.ExtraTrain = None,
    encoding: options.Encoding = None,
    edition: options.Year = None,
    skip_bad_images: options.SkipBadImages = False,
    runs: options.Runs = None,
    devices: options.Devices = 1,
    download: Annotated[
        bool, Option("--download", help="First fetch every rung's models, for any device.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only time the rungs whose models are here.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Replace the run of this name, even if it is better.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Make the best upload in the time that you have.

    Tries systems from cheap to strong, chooses on tune, and fits the best on all labelled images.
    A valid upload exists from the first minutes. Repeat the command to resume, or with more time
    to go further.
    """
    with handling_errors(as_json):
        result = clefkit.auto_run(
            task,
            time,
            name=name,
            taggers=taggers or (),
            captioners=captioners or (),
            recipes=recipes or (),
            overrides=parse_assignments(settings or []),
            data=data,
            track=track,
            extra_train=extra_train or (),
            encoding=encoding,
            edition=edition,
            skip_bad_images=skip_bad_images,
            runs=runs,
            devices=devices,
            download=download,
            dry_run=dry_run,
            force=force,
            reporter=TerminalReporter(),
        )
    if as_json:
        attempts = [asdict(attempt) for attempt in result.attempts]
        run = result.run and run_as_json(result.run)
        print_json(vars(result) | {"attempts": attempts, "run": run})
        return
    say()
    if result.run:
        print_results(result.run)
        say()
    _print_attempts(result)


def _print_attempts(result: "clefkit.AutoRun") -> None:
    rows = (
        [
            attempt.name,
            "" if attempt.tune is None else attempt.tune,
            "" if attempt.estimate is None else duration(attempt.estimate),
            duration(attempt.seconds) if attempt.seconds else "",
            # The whole of a failure was given as a warning.
            ": ".join(filter(None, [attempt.outcome, attempt.reason.strip().rpartition("\n")[2]])),
        ]
        for attempt in result.attempts
    )
    print_table(["system", "tune", "estimate", "took", ""], rows)
    if result.run:
        say(f"\nChosen by {result.measure} on tune, in {duration(result.seconds)}.")
    else:
        say(f"\nThe least time for this data was {duration(result.least_seconds)}.")
