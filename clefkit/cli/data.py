"""`clefkit data`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import clefkit
from clefkit.api import Task
from clefkit.cli.options import (
    DATA_HELP,
    AsJson,
    Encoding,
    RecipeName,
    Runs,
    Track,
    Year,
    repeatable,
)
from clefkit.cli.terminal import (
    TerminalReporter,
    handling_errors,
    print_json,
    print_table,
    say,
    short_path,
)
from clefkit.spec import parse_assignments


def sample(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    as_json: AsJson = False,
) -> None:
    """Write the built-in synthetic sample, in the challenge's layout."""
    with handling_errors(as_json):
        written = clefkit.write_sample(folder)
    if as_json:
        print_json({"folder": written})
    else:
        say(f"Wrote the synthetic sample to {short_path(written)}. Pass it to --data.")


def fetch(
    name: Annotated[str, Argument(metavar="NAME", help="The data set: rocov2.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder to download into.")],
    as_json: AsJson = False,
) -> None:
    """Download a public data set, verify it and unpack it. Repeat the command to resume."""
    with handling_errors(as_json):
        fetched = clefkit.fetch_data(name, folder, reporter=TerminalReporter())
    if as_json:
        print_json(asdict(fetched))
    else:
        say(
            f"{short_path(fetched.folder)} is complete and verified. Pass it to --data. "
            f"Licence: {fetched.licence or 'not stated'}; see https://doi.org/{fetched.doi}."
        )


def merge(
    sets: Annotated[
        list[str],
        Argument(
            metavar="SET...",
            help="A data folder, or a CSV file that lists image files and their labels. A file "
            "takes options: FILE:files=COLUMN,labels=COLUMNS,images=DIR,separator=MARK.",
        ),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    track: Track = None,
    encoding: Encoding = None,
    skip_bad_images: Annotated[
        bool, Option("--skip-bad-images", help="Leave out the rows whose image is missing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Merge multi-label image sets into one data folder. Their labels need not be CUIs."""
    with handling_errors(as_json):
        merged = clefkit.merge_data(
            sets,
            out,
            track=track,
            encoding=encoding,
            skip_bad_images=skip_bad_images,
            reporter=TerminalReporter(),
        )
    if as_json:
        print_json(asdict(merged))
        return
    rows = [[short_path(one.path), one.images, one.concepts, one.skipped] for one in merged.sets]
    print_table(["set", "images", "concepts", "rows left out"], rows)
    copies = f" Images that had to be copied: {merged.copied:,}." if merged.copied else ""
    say(
        f"\nWrote {merged.images:,} images with {merged.concepts:,} concepts, {merged.stand_ins:,} "
        f"under stand-in codes, to {short_path(merged.folder)}. Pass it to --data.{copies}"
    )


def split(
    out: Annotated[Path, Option(metavar="FOLDER", help="The folder for the lists of IDs.")],
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help=DATA_HELP)] = None,
    task: Annotated[
        Task | None, Option(help="Default: the recipe's, else concepts if the data has them.")
    ] = None,
    recipe: RecipeName = None,
    settings: Annotated[
        list[str] | None, repeatable("--set", "split.KEY=VALUE", "Set an option of the split.")
    ] = None,
    track: Track = None,
    encoding: Encoding = None,
    edition: Year = None,
    skip_bad_images: Annotated[
        bool, Option("--skip-bad-images", help="Go on without missing or undecodable images.")
    ] = False,
    runs: Runs = None,
    as_json: AsJson = False,
) -> None:
    """Write the train and tune IDs of a build, so that an outside model can leave tune alone."""
    with handling_errors(as_json):
        made = clefkit.split_data(
            folder,
            out,
            task=task,
            recipe=clefkit.Recipe.load(recipe) if recipe else None,
            settings=parse_assignments(settings or []),
            track=track,
            encoding=encoding,
            edition=edition,
            skip_bad_images=skip_bad_images,
            runs=runs,
            reporter=TerminalReporter(),
        )
    sizes = {name: len(getattr(made, name)) for name in made.files}
    if as_json:
        options = made.options.model_dump()
        print_json({"task": made.task, "split": options, "sizes": sizes, "files": made.files})
        return
    rows = [[name, sizes[name], short_path(file)] for name, file in made.files.items()]
    print_table(["split", "images", "file"], rows)
    say(f"\nFor {made.task}: train on train alone, and predict for tune, valid and test.")
