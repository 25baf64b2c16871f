"""The options that make up a recipe, shared by `run build` and `doctor`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import clefkit
from clefkit.errors import UsageError
from clefkit.spec import parse_assignments

if TYPE_CHECKING:
    from clefkit import Recipe


def _specs(flag: str, help_text: str) -> Any:
    return Option(flag, metavar="SPEC", help=f"{help_text} Repeat for more.")


Taggers = Annotated[list[str] | None, _specs("--tagger", "A member that tags concepts.")]
Captioners = Annotated[list[str] | None, _specs("--captioner", "A member that writes captions.")]
Post = Annotated[list[str] | None, _specs("--post", "A post-processor.")]
Ensemble = Annotated[str | None, Option(metavar="SPEC", help="How to merge members.")]
RecipeName = Annotated[
    str | None,
    Option(metavar="NAME_OR_FILE", help="An installed recipe, a recipe file or a run's folder."),
]
ExtraTrain = Annotated[
    list[Path] | None,
    Option(metavar="DIR", help="Outside data that joins the train split only. Repeat for more."),
]
Members = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Seeds of each member; 3 if one is ensembled by itself."),
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="An option for every plugin that has it."),
]


def compose(
    source: str | None, assignments: list[str] | None, **typed: Any
) -> tuple["Recipe", dict[str, Any]]:
    """Return the recipe with what was typed laid over it, and the settings that override it."""
    if source and (typed["taggers"] or typed["captioners"]):
        raise UsageError("Give --recipe, or --tagger or --captioner, but not both.")
    assigned = parse_assignments(assignments or [])
    base = clefkit.Recipe.load(source) if source else clefkit.Recipe(settings=assigned)
    stated = {key: value for key, value in typed.items() if value}
    return base.model_copy(update=stated), assigned if source else {}
