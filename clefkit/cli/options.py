"""The arguments and flags that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

import clefkit
from clefkit.analysis.comparison.results import RESAMPLES
from clefkit.api import limits
from clefkit.data.discovery.names import TrackChoice
from clefkit.errors import UsageError
from clefkit.loader.spec import parse_assignments

DATA_HELP = "The data folder. Default: from CLEFKIT_DATA or ./clefkit.toml."


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass as a parameter: each of its fields becomes a flag.

    Typer has no such groups. It reads a command's flags from its signature and type hints alone.
    """
    flags: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            fields = inspect.signature(group).parameters
            groups[name] = group, list(fields)
            flags += fields.values()
        else:
            flags.append(parameter)

    @wraps(command)
    def call(**given: Any) -> None:
        for name, (group, fields) in groups.items():
            given[name] = group(**{field: given.pop(field) for field in fields})
        command(**given)

    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return call


def repeatable(flag: str, metavar: str, help_text: str) -> Any:
    return Option(flag, metavar=metavar, help=f"{help_text} Repeat for more.")


def number(limit: limits.Limit, help_text: str) -> Any:
    return Option(metavar="N", min=limit.least, max=limit.most, help=help_text)


def _complete_run_name(context: Context, incomplete: str) -> list[str]:
    """Return the run names for shell completion. If no run matches, the shell offers files."""
    from clefkit.store.runs import run_folders, runs_folder

    names = (folder.name for folder in run_folders(runs_folder(context.params.get("runs"))))
    return [name for name in names if name.startswith(incomplete)]


def check_one_format(form: str, as_json: bool) -> None:
    if as_json and form != "table":
        raise UsageError("Give --format or --json, but not both.")


Format = Annotated[
    Literal["table", "markdown", "latex", "csv"], Option("--format", help="How to print the table.")
]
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
ScoredSplit = Annotated[
    Literal["tune", "valid"] | None,
    Option(help="Score on tune to choose, and on valid to report. Default: valid."),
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

# Building and predicting.
RecipeName = Annotated[
    str | None,
    Option(metavar="NAME_OR_FILE", help="An installed recipe, a recipe file or a run's folder."),
]
Settings = Annotated[
    list[str] | None, repeatable("--set", "KEY=VALUE", "Set an option in every plugin that has it.")
]
ExtraTrain = Annotated[
    list[Path] | None, repeatable("--extra-train", "DIR", "Extra data, for training only.")
]
SkipBadImages = Annotated[
    bool,
    Option(
        "--skip-bad-images",
        help="Go on without missing or undecodable images. The baseline predicts for them.",
    ),
]
Devices = Annotated[
    int, number(limits.DEVICES, "Share the work among this many GPUs, or CPU processes.")
]


@dataclass
class RecipeFlags:
    """The flags that describe a build. All but `recipe` and `settings` are fields of `Recipe`."""

    taggers: Annotated[
        list[str] | None, repeatable("--tagger", "SPEC", "A concept detection model.")
    ] = None
    captioners: Annotated[
        list[str] | None, repeatable("--captioner", "SPEC", "A captioning model.")
    ] = None
    recipe: RecipeName = None
    ensemble: Annotated[str | None, Option(metavar="SPEC", help="How to combine the models.")] = (
        None
    )
    members: Annotated[
        int | None,
        number(limits.MEMBERS, "Seeds per model. Default: 3 to ensemble one model, else 1."),
    ] = None
    post: Annotated[list[str] | None, repeatable("--post", "SPEC", "A post-processor.")] = None
    settings: Settings = None
    data: Data = None
    track: Track = None
    extra_train: ExtraTrain = None

    @property
    def name_a_system(self) -> bool:
        return any([self.recipe, self.taggers, self.captioners, self.ensemble, self.post])

    def load(
        self, runs: Path | None, **other_fields: Any
    ) -> tuple["clefkit.Recipe", dict[str, Any]]:
        """Return the recipe with the flags applied, and the `--set` values that override a file."""
        if self.recipe and (self.taggers or self.captioners):
            raise UsageError("Give --recipe, or --tagger or --captioner, but not both.")
        fields = vars(self) | other_fields
        source, assigned = fields.pop("recipe"), parse_assignments(fields.pop("settings") or [])
        base = (
            clefkit.Recipe.load(source, runs=runs) if source else clefkit.Recipe(settings=assigned)
        )
        stated = {key: value for key, value in fields.items() if value}
        return base.model_copy(update=stated), assigned if source else {}


@dataclass
class BuildRecipeFlags(RecipeFlags):
    """Adds the flags for reading and scoring the data, which `doctor` does not do."""

    encoding: Encoding = None
    edition: Year = None


@dataclass
class JobFlags:
    """The flags that say where and how `run build` and `run sweep` work."""

    runs: Runs = None
    skip_bad_images: SkipBadImages = False
    no_trial: Annotated[
        bool, Option("--no-trial", help="Do not first try each stage on a few images.")
    ] = False
    devices: Devices = 1
    log_to: Annotated[
        list[str] | None,
        repeatable("--log-to", "TRACKER", "Log curves and scores to tensorboard, wandb or mlflow."),
    ] = None


@dataclass
class ComparisonFlags:
    """The flags of `compare` and `report`, under the names that their Python calls take."""

    split: ScoredSplit = None
    gold: Gold = None
    manual_gold: ManualGold = None
    data: Data = None
    track: ScoredTrack = None
    edition: Year = None
    metrics: Annotated[
        list[str] | None,
        repeatable("--metric", "SPEC", "A metric, in place of the edition's model-free ones."),
    ] = None
    resamples: Annotated[
        int, number(limits.RESAMPLINGS, "Resamples for each interval and test.")
    ] = RESAMPLES
    seed: Annotated[int, number(limits.RESAMPLING_SEED, "The seed of the resampling.")] = 0
    encoding: Encoding = None
    column: Column = None
    runs: Runs = None

    def arguments(self) -> dict[str, Any]:
        return vars(self) | {"metrics": self.metrics or ()}
