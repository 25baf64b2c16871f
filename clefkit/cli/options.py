"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from clefkit.data.discovery.names import TrackChoice


def _run_names(context: Context, incomplete: str) -> list[str]:
    """For shell completion. Where none fits, the shell offers files."""
    from clefkit.store.runs import run_folders, runs_folder

    names = (folder.name for folder in run_folders(runs_folder(context.params.get("runs"))))
    return [name for name in names if name.startswith(incomplete)]


AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
RunName = Annotated[
    str, Argument(metavar="RUN", help="A run's name or folder.", autocompletion=_run_names)
]
RunsOrFiles = Annotated[
    list[str],
    Argument(
        metavar="RUN_OR_FILE...",
        help="Runs, CSV files or zips. The first is the baseline.",
        autocompletion=_run_names,
    ),
]
Runs = Annotated[
    Path | None, Option(metavar="DIR", help="The folder of runs; else CLEFKIT_RUNS, else ./runs.")
]
Data = Annotated[
    Path | None,
    Option(metavar="DIR", help="The data folder; else CLEFKIT_DATA, else from ./clefkit.toml."),
]
Track = Annotated[
    TrackChoice | None,
    Option(help="Which of the data's tracks; else original, where it has both."),
]
ScoredTrack = Annotated[
    TrackChoice | None, Option(help="Which of the data's tracks; else those of the file's IDs.")
]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="That of tables that are not Unicode; else Windows-1252."),
]
Column = Annotated[
    str | None, Option(metavar="NAME", help="The column of predictions, where several could be.")
]
Year = Annotated[
    str | None,
    Option(metavar="YEAR", help="Whose rules apply; else the run's, the IDs' year or the newest."),
]
Gold = Annotated[
    Path | None,
    Option(metavar="FILE", help="The gold labels, which may pool splits; else from the data."),
]
ManualGold = Annotated[
    Path | None, Option(metavar="FILE", help="The manually curated concepts, for f1_manual.")
]
ComparedMetrics = Annotated[
    list[str] | None,
    Option(metavar="SPEC", help="A metric, instead of those that need no model. Repeat for more."),
]
Resamples = Annotated[int, Option(metavar="N", help="Resamples for each interval and test.")]
Seed = Annotated[int, Option(metavar="N", help="The seed of the resampling.")]
SkipBadImages = Annotated[
    bool,
    Option(
        "--skip-bad-images",
        help="Go on without missing or undecodable images. Their rows come from the baseline.",
    ),
]
Devices = Annotated[
    int, Option(metavar="N", min=1, help="Share the work among this many GPUs, or CPU processes.")
]
