"""`clefkit data`: check, download, merge and split data sets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import clefkit
from clefkit.api import Task
from clefkit.cli import options
from clefkit.cli.terminal import (
    TerminalReporter,
    handling_errors,
    print_json,
    print_table,
    say,
)
from clefkit.loader.spec import parse_assignments
from clefkit.output import short_path

if TYPE_CHECKING:
    from clefkit.api import Task
    from clefkit.curation.check import Band, CaptionStatistics, ConceptStatistics, Problem
    from clefkit.data.duplicates import Duplicate
    from clefkit.store.manifest import DataSource

_ITEMS_SHOWN = 5
_PAIRS_SHOWN = 10
_BAR_WIDTH = 30
_CAPTION_WIDTH = 70


def sample(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    as_json: options.AsJson = False,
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
    as_json: options.AsJson = False,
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
    track: options.Track = None,
    encoding: options.Encoding = None,
    skip_bad_images: Annotated[
        bool, Option("--skip-bad-images", help="Leave out the rows whose image is missing.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Merge multi-label image sets into one data folder. Their labels need not be CUIs.

    Of a CSV file's options, `files` and `labels` name its columns of image files and of labels,
    `images` the folder of images, and `separator` the mark between the labels in a cell. Also give
    a separator for a single column of numbered classes, such as grades 0 to 4.
    """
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
    rows = [
        [short_path(source.path), source.images, source.concepts, source.skipped]
        for source in merged.sets
    ]
    print_table(["set", "images", "concepts", "rows left out"], rows)
    copies = f" Images that had to be copied: {merged.copied:,}." if merged.copied else ""
    say(
        f"\nWrote {merged.images:,} images with {merged.concepts:,} concepts, {merged.stand_ins:,} "
        f"under stand-in codes, to {short_path(merged.folder)}. Pass it to --data.{copies}"
    )


def split(
    out: Annotated[Path, Option(metavar="FOLDER", help="The folder for the lists of IDs.")],
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help=options.DATA_HELP)] = None,
    task: Annotated[
        Task | None, Option(help="Default: the recipe's, else concepts if the data has them.")
    ] = None,
    recipe: options.RecipeName = None,
    settings: Annotated[
        list[str] | None,
        options.repeatable("--set", "split.KEY=VALUE", "Set an option of the split."),
    ] = None,
    track: options.Track = None,
    encoding: options.Encoding = None,
    edition: options.Year = None,
    skip_bad_images: Annotated[
        bool, Option("--skip-bad-images", help="Go on without missing or undecodable images.")
    ] = False,
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """Write the train and tune IDs of a build, so that an outside model can leave tune alone."""
    with handling_errors(as_json):
        made = clefkit.split_data(
            folder,
            out,
            task=task,
            recipe=clefkit.Recipe.load(recipe, runs=runs) if recipe else None,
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
        chosen = made.options.model_dump()
        print_json({"task": made.task, "split": chosen, "sizes": sizes, "files": made.files})
        return
    rows = [[name, sizes[name], short_path(file)] for name, file in made.files.items()]
    print_table(["split", "images", "file"], rows)
    say(f"\nFor {made.task}: train on train alone, and predict for tune, valid and test.")


def check(
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help=options.DATA_HELP)] = None,
    track: options.Track = None,
    encoding: options.Encoding = None,
    runs: options.Runs = None,
    as_json: options.AsJson = False,
) -> None:
    """List a data set's faults, duplicates and label statistics."""
    with handling_errors(as_json):
        result = clefkit.check_data(
            folder, track=track, encoding=encoding, runs=runs, reporter=TerminalReporter()
        )
    if as_json:
        sources = {
            task: [file.model_dump() for file in files] for task, files in result.sources.items()
        }
        print_json({"usable": result.usable, **asdict(result), "sources": sources})
    else:
        _print_sources(result.sources)
        if result.concepts:
            _print_concepts(result.concepts)
        if result.captions:
            _print_captions(result.captions)
        _print_duplicates(result.duplicates)
        _print_problems("Worth a look", "bold yellow", result.doubts)
        _print_problems("These would stop a build", "bold red", result.faults)
        sizes = ", ".join(f"{count:,} {split}" for split, count in result.images.items())
        verdict = "can be built on" if result.usable else "has faults"
        say(f"{short_path(result.folder)} {verdict}. Readable images: {sizes}.", "bold")
    raise Exit(0 if result.usable else 1)


def _print_sources(sources: Mapping["Task", Sequence["DataSource"]]) -> None:
    for task, files in sources.items():
        say(f"Files for {task}", "bold")
        _table(
            ["split", "takes", "from", "count"],
            [[file.split or "", file.content, file.path, file.count or ""] for file in files],
        )


def _print_concepts(splits: Mapping[str, "ConceptStatistics"]) -> None:
    say("Concepts", "bold")
    _table(
        ["split", "images", "distinct", "mean per image", "most per image"],
        [
            [
                split,
                stats.images,
                stats.distinct,
                f"{stats.mean_per_image:.2f}",
                stats.most_per_image,
            ]
            for split, stats in splits.items()
        ],
    )
    overall = splits["all"]
    _table(
        ["CUI", "name", "images", "share"],
        [
            [
                concept.cui,
                concept.name or "",
                concept.images,
                f"{concept.images / overall.images:.1%}",
            ]
            for concept in overall.commonest
        ],
    )
    _histogram("images that have it", "concepts", overall.long_tail)


def _print_captions(splits: Mapping[str, "CaptionStatistics"]) -> None:
    say("Captions", "bold")
    _table(
        ["split", "images", "unique", "fewest words", "median", "mean", "most"],
        [
            [
                *(split, stats.images, f"{stats.unique_share:.2%}", stats.fewest_words),
                *(f"{stats.median_words:g}", f"{stats.mean_words:.2f}", stats.most_words),
            ]
            for split, stats in splits.items()
        ],
    )
    overall = splits["all"]
    _histogram("words", "captions", overall.lengths)
    repeated = [[n, shorten(text, _CAPTION_WIDTH)] for text, n in overall.commonest.items()]
    _table(["images", "commonest captions"], repeated)
    words = ", ".join(f"{word} ({count:,})" for word, count in overall.commonest_words.items())
    say(f"Commonest words: {words}\n")


def _print_duplicates(pairs: Sequence["Duplicate"]) -> None:
    if not pairs:
        say("No image is a duplicate or near duplicate of another.\n")
        return
    say("Duplicates", "bold")
    counts = Counter((pair.split, pair.other_split, pair.exact) for pair in pairs)
    _table(
        ["images of", "that repeat one of", "exactly", "nearly"],
        [
            [split, other, counts[split, other, True], counts[split, other, False]]
            for split, other in dict.fromkeys(key[:2] for key in counts)
        ],
    )
    _table(
        ["image", "repeats", "similarity"],
        [
            [
                f"{pair.split}/{pair.path.name}",
                f"{pair.other_split}/{pair.other_path.name}",
                "exact" if pair.exact else f"{pair.similarity:.3f}",
            ]
            for pair in pairs[:_PAIRS_SHOWN]
        ],
    )
    if len(pairs) > _PAIRS_SHOWN:
        say(f"--json lists all {len(pairs):,} pairs.\n")


def _print_problems(heading: str, style: str, problems: Sequence["Problem"]) -> None:
    if not problems:
        return
    say(heading, style)
    for problem in problems:
        more = len(problem.items) - _ITEMS_SHOWN
        rest = f" and {more:,} more" if more > 0 else ""
        say(f"  - {problem.message}: {', '.join(problem.items[:_ITEMS_SHOWN])}{rest}")
    say()


def _histogram(measure: str, counted: str, bands: Sequence["Band"]) -> None:
    peak = max((band.count for band in bands), default=0)
    rows = []
    for band in bands:
        upper = f" to {band.highest:,}" if band.highest > band.lowest else ""
        bar = "#" * round(_BAR_WIDTH * band.count / peak)
        rows.append([f"{band.lowest:,}{upper}", band.count, bar])
    _table([measure, counted, ""], rows)


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print_table(
            headings, [[f"{c:,}" if isinstance(c, int) else c for c in row] for row in rows]
        )
        say()
