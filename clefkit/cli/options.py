"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from clefkit.data.discovery.names import TrackChoice

DATA_HELP = "The data folder. Default: from CLEFKIT_DATA or ./clefkit.toml."


def repeatable(flag: str, metavar: str, help_text: str) -> Any:
    return Option(flag, metavar=metavar, help=f"{help_text} Repeat for more.")


def _complete_run_name(context: Context, incomplete: str) -> list[str]:
    """For shell completion. If no run matches, the shell offers files."""
    from clefkit.store.runs import run_folders, runs_folder

    names = (folder.name for folder in run_folders(runs_folder(context.params.get("runs"))))
    return [name for name in names if name.startswith(incomplete)]


AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
RunName = Annotated[
    str, Argument(metavar="RUN", help="A run's name or folder.", autocompletion=_complete_run_name)
]
Runs = Annotated[
    Path | None, Option(metavar="DIR", help="The folder of runs. Default: CLEFKIT_RUNS or ./runs.")
]
Data = Annotated[Path | None, Option(metavar="DIR", help=DATA_HELP)]
Track = Annotated[
    TrackChoice | None, Option(help="The track to use. Default: original, if the data has both.")
]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="The encoding of non-Unicode tables. Default: Windows-1252."),
]
Year = Annotated[
    str | None,
    Option(metavar="YEAR", help="Which year's rules. Default: the run's, the IDs' or the newest."),
]

# Scoring, validating and comparing.
FileOrRun = Annotated[Path, Argument(metavar="FILE_OR_RUN", help="A CSV file, a zip or a run.")]
RunsOrFiles = Annotated[
    list[str],
    Argument(
        metavar="RUN_OR_FILE...",
        help="Runs, CSV files or zips. The first is the baseline.",
        autocompletion=_complete_run_name,
    ),
]
ScoredTrack = Annotated[
    TrackChoice | None, Option(help="The track to use. Default: the tracks of the file's IDs.")
]
Column = Annotated[
    str | None, Option(metavar="NAME", help="The column of predictions, if it is ambiguous.")
]
Gold = Annotated[
    Path | None,
    Option(metavar="FILE", help="The gold labels, of one split or more. Default: the data's."),
]
ManualGold = Annotated[
    Path | None, Option(metavar="FILE", help="The manually curated concepts, for f1_manual.")
]
ComparedMetrics = Annotated[
    list[str] | None,
    repeatable("--metric", "SPEC", "A metric, in place of the edition's model-free ones."),
]
Resamples = Annotated[int, Option(metavar="N", help="Resamples for each interval and test.")]
Seed = Annotated[int, Option(metavar="N", help="The seed of the resampling.")]

# Building and predicting.
Taggers = Annotated[list[str] | None, repeatable("--tagger", "SPEC", "A concept detection model.")]
Captioners = Annotated[list[str] | None, repeatable("--captioner", "SPEC", "A captioning model.")]
Post = Annotated[list[str] | None, repeatable("--post", "SPEC", "A post-processor.")]
Ensemble = Annotated[str | None, Option(metavar="SPEC", help="How to combine the models.")]
RecipeName = Annotated[
    str | None,
    Option(metavar="NAME_OR_FILE", help="An installed recipe, a recipe file or a run's folder."),
]
ExtraTrain = Annotated[
    list[Path] | None, repeatable("--extra-train", "DIR", "Extra data, for training only.")
]
Members = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Seeds per model. Default: 3 to ensemble one model, else 1."),
]
Settings = Annotated[
    list[str] | None, repeatable("--set", "KEY=VALUE", "Set an option in every plugin that has it.")
]
SkipBadImages = Annotated[
    bool,
    Option(
        "--skip-bad-images",
        help="Go on without missing or undecodable images. The baseline predicts for them.",
    ),
]
LogTo = Annotated[
    list[str] | None,
    repeatable("--log-to", "TRACKER", "Log curves and scores to tensorboard, wandb or mlflow."),
]
Devices = Annotated[
    int, Option(metavar="N", min=1, help="Share the work among this many GPUs, or CPU processes.")
]
