"""Recipes: what to build, as typed on the command line or kept in a TOML file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, field_validator

from clefkit import registry
from clefkit.data.config import read_toml
from clefkit.data.discovery.names import TrackChoice
from clefkit.data.discovery.stated import Files, with_absolute_paths
from clefkit.data.splits import SplitOptions
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.spec import Spec, parse_spec
from clefkit.store.runs import RECIPE, PathLike

RECIPE_FORMAT = 1

Entry: TypeAlias = str | dict[str, Any]
"""A SPEC, `@RUN`, `@FILE`, or a table of options with the plugin's name under `plugin`."""


class Recipe(BaseModel):
    """Members, then an optional ensembler, then post-processors."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    data: Path | None = None
    sample: bool = False
    """With no `data`, use the built-in sample even where other data is configured."""
    track: TrackChoice | None = None
    """Default: `original`, where the data has both tracks."""
    files: Files = {}
    """Tables and image folders by name, in place of the working directory's `[files]`."""
    extra_train: Sequence[Path] = ()
    """Data folders whose labelled images join the train split."""
    encoding: str | None = None
    """The encoding of tables and members' files that are not Unicode. Default: Windows-1252."""
    edition: str | None = None
    skip_bad_images: bool = False
    members: int | None = Field(default=None, ge=1)
    """Seeds to train of each tagger or captioner: 3 if one is ensembled by itself, else 1."""
    split: SplitOptions = Field(default_factory=SplitOptions)
    settings: dict[str, Any] = {}
    """Options for every plugin that has them (`lr`), or for one and its presets (`cnn.lr`)."""
    taggers: Sequence[Entry] = ()
    captioners: Sequence[Entry] = ()
    ensemble: Entry | None = None
    post: Sequence[Entry] = ()
    memory_gib: float | None = Field(default=None, gt=0)
    """What `doctor` computes for the largest stage on a GPU. It has no effect on a build."""

    @field_validator("edition", mode="before")
    @classmethod
    def _year_as_text(cls, year: object) -> object:
        return str(year) if isinstance(year, int) else year

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a recipe file, the recipe in a run's folder, or an installed recipe by its name."""
        file = Path(path).expanduser()
        file = file / RECIPE if file.is_dir() else file
        if not file.exists():
            file = _installed(str(path))
        recipe = read_toml(file, cls, RECIPE_FORMAT)
        data = file.parent / recipe.data.expanduser() if recipe.data else None
        paths = {
            "data": data,
            "files": with_absolute_paths(recipe.files, file.parent, data or file.parent),
            "extra_train": [file.parent / path.expanduser() for path in recipe.extra_train],
        }
        return recipe.model_copy(update={key: value for key, value in paths.items() if value})

    def to_toml(self) -> str:
        stated = self.model_dump(mode="json")
        kept = {key: value for key, value in stated.items() if value not in (None, [], {})}
        return tomli_w.dumps({"format": RECIPE_FORMAT, **_without_nulls(kept)})


def spec_of(entry: Entry) -> Spec:
    if isinstance(entry, str):
        return parse_spec(entry)
    if not isinstance(entry.get("plugin"), str):
        raise UsageError(f'A table in the recipe lacks plugin = "NAME": {entry}')
    return Spec(entry["plugin"], {key: value for key, value in entry.items() if key != "plugin"})


def _installed(name: str) -> Path:
    recipes = registry.recipes()
    if name not in recipes:
        raise UsageError(
            f"'{name}' is not a recipe file, a run's folder or an installed recipe. "
            + did_you_mean(name, recipes)
        )
    if len(recipes[name]) > 1:
        files = " and ".join(map(str, recipes[name]))
        raise ClefkitError(f"Two packages have the recipe '{name}'. Give one of {files}.")
    return recipes[name][0]


def _without_nulls(value: Any) -> Any:
    # TOML has no null, and a plugin reads "none" as one.
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return "none" if value is None else value
