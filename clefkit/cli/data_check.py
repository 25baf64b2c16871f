"""`clefkit data check`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

import clefkit
from clefkit.cli.options import DATA_HELP, AsJson, Encoding, Runs, Track
from clefkit.cli.terminal import (
    TerminalReporter,
    handling_errors,
    print_json,
    print_table,
    say,
    short_path,
)

if TYPE_CHECKING:
    from clefkit.api import Task
    from clefkit.curation.check.check import Problem
    from clefkit.curation.check.statistics import Band, CaptionStatistics, ConceptStatistics
    from clefkit.data.duplicates import Duplicate
    from clefkit.store.manifest import DataSource

_ITEMS_SHOWN = 5
_PAIRS_SHOWN = 10
_BAR_WIDTH = 30
_CAPTION_WIDTH = 70


def check(
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help=DATA_HELP)] = None,
    track: Track = None,
    encoding: Encoding = None,
    runs: Runs = None,
    as_json: AsJson = False,
) -> None:
    """List a data set's faults, duplicates and label statistics."""
    with handling_errors(as_json):
        result = clefkit.check_data(
            folder, track=track, encoding=encoding, runs=runs, reporter=TerminalReporter()
        )
    if as_json:
        sources = {
            task: [one.model_dump() for one in some] for task, some in result.sources.items()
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
    raise typer.Exit(0 if result.usable else 1)


def _print_sources(sources: Mapping["Task", Sequence["DataSource"]]) -> None:
    for task, files in sources.items():
        say(f"Files for {task}", "bold")
        _table(
            ["split", "takes", "from", "count"],
            [[one.split or "", one.content, one.path, one.count or ""] for one in files],
        )


def _print_concepts(splits: Mapping[str, "ConceptStatistics"]) -> None:
    say("Concepts", "bold")
    _table(
        ["split", "images", "distinct", "mean per image", "most per image"],
        [
            [split, one.images, one.distinct, f"{one.mean_per_image:.2f}", one.most_per_image]
            for split, one in splits.items()
        ],
    )
    overall = splits["all"]
    _table(
        ["CUI", "name", "images", "share"],
        [
            [one.cui, one.name or "", one.images, f"{one.images / overall.images:.1%}"]
            for one in overall.commonest
        ],
    )
    _histogram("images that have it", "concepts", overall.long_tail)


def _print_captions(splits: Mapping[str, "CaptionStatistics"]) -> None:
    say("Captions", "bold")
    _table(
        ["split", "images", "unique", "fewest words", "median", "mean", "most"],
        [
            [
                *(split, one.images, f"{one.unique_share:.2%}", one.fewest_words),
                *(f"{one.median_words:g}", f"{one.mean_words:.2f}", one.most_words),
            ]
            for split, one in splits.items()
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
