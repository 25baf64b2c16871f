"""Recipes: what to build, as typed on the command line or kept in a TOML file."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, InstanceOf, field_validator

from clefkit.api import Edition, Plugin, Reporter
from clefkit.api.limits import MEMBERS
from clefkit.data.config import chosen_data, load_toml
from clefkit.data.discovery.candidates import Files, with_absolute_paths
from clefkit.data.discovery.names import TrackChoice
from clefkit.data.splits import SplitOptions
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.loader import registry
from clefkit.loader.classes import source_of
from clefkit.loader.origins import Origin, origins_of, with_origins
from clefkit.loader.spec import Spec, parse_spec, split_file_name
from clefkit.store.manifest import StageRecord
from clefkit.store.migrations import RECIPE_FORMAT
from clefkit.store.runs import (
    MANIFEST,
    RECIPE,
    PathLike,
    Run,
    intact_run,
    runs_folder,
    upstream_folder,
)

Entry: TypeAlias = str | dict[str, Any] | InstanceOf[Plugin]
"""A SPEC, an instance, `@RUN`, `@FILE`, or a table of options with the name under `plugin`."""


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
    edition: str | InstanceOf[Edition] | None = None
    skip_bad_images: bool = False
    members: int | None = Field(default=None, ge=MEMBERS.least, le=MEMBERS.most)
    """Seeds to train of each tagger or captioner: 3 if one is ensembled by itself, else 1."""
    split: SplitOptions = Field(default_factory=SplitOptions)
    settings: dict[str, Any] = {}
    """Options for every plugin that has them (`lr`), or for one and its presets (`cnn.lr`)."""
    taggers: Sequence[Entry] = ()
    captioners: Sequence[Entry] = ()
    ensemble: Entry | None = None
    post: Sequence[Entry] = ()
    skip_idle_options: bool | None = None
    """Pass over the options in its tables that have no effect, instead of refusing them."""
    memory_gib: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The least that its weights and optimiser state take. `doctor` warns of a smaller device.

    It leaves out the copy of the trained weights that GRPO's KL term keeps."""

    @field_validator("edition", mode="before")
    @classmethod
    def _year_as_text(cls, year: object) -> object:
        return str(year) if isinstance(year, int) else year

    @field_validator("edition", "taggers", "captioners", "ensemble", "post", mode="before")
    @classmethod
    def _refuse_classes(cls, value: object) -> object:
        for entry in value if isinstance(value, list | tuple) else [value]:
            if isinstance(entry, type):
                raise UsageError(f"Give an instance, as in {entry.__name__}(), and not the class.")
            if hasattr(entry, "state_dict"):
                raise UsageError(
                    "A torch module is not a plugin. Return it from make_network, in a subclass of "
                    "clefkit.TorchTagger or clefkit.TorchCaptioner."
                )
        return value

    @classmethod
    def load(cls, path: PathLike, *, runs: PathLike | None = None) -> Self:
        """Read a recipe file, the recipe in a run's folder, or an installed recipe by its name.

        A run that was built in `runs`, your runs folder, keeps its data folder if that still
        exists. For any other run, `CLEFKIT_DATA` or `clefkit.toml` wins. A file that states no
        `format` is read as the current one.
        """
        file = Path(path).expanduser()
        file = file / RECIPE if file.is_dir() else file
        if not file.exists():
            file = installed_recipe(str(path))
        recipe = load_toml(file, cls, RECIPE_FORMAT)
        data = file.parent / recipe.data.expanduser() if recipe.data else None
        paths = {
            "data": data,
            "files": with_absolute_paths(recipe.files, file.parent, data or file.parent),
            "extra_train": [file.parent / path.expanduser() for path in recipe.extra_train],
        }
        recipe = recipe.model_copy(update={key: value for key, value in paths.items() if value})
        recipe = map_entries(recipe, partial(_with_file_in, file.parent.absolute()))
        if file.name == RECIPE and (file.parent / MANIFEST).exists():
            return _as_recipe_of_run(recipe, file.parent, runs_folder(runs))
        return recipe


def to_toml(recipe: Recipe) -> str:
    """Return the text of a recipe's file."""
    stated = without_instances(recipe).model_dump(mode="json")
    kept = {key: value for key, value in stated.items() if value not in (None, [], {})}
    return tomli_w.dumps({"format": RECIPE_FORMAT.number, **_without_nulls(kept)})


R = TypeVar("R", bound=Recipe)


def map_entries(recipe: R, change: Callable[[Entry], Entry]) -> R:
    """Return the recipe with each plugin changed, its edition too."""
    lists = {key: getattr(recipe, key) for key in ("taggers", "captioners", "post")}
    single = {key: getattr(recipe, key) for key in ("ensemble", "edition")}
    return recipe.model_copy(
        update={key: list(map(change, entries)) for key, entries in lists.items() if entries}
        | {key: change(entry) for key, entry in single.items() if entry}
    )


def without_instances(
    recipe: Recipe, copies: Path | None = None, reporter: Reporter | None = None
) -> Recipe:
    """Write each instance as a table. `copies` is a folder to which local sources are copied.

    `reporter` is told what a copy lacks, which its reader cannot know.
    """

    def as_table(entry: Entry) -> Entry:
        if not isinstance(entry, Plugin):
            return entry
        name: str | None = registry.resolve(entry.kind, parse_spec(entry)).name
        if (source := source_of(entry)) and copies:
            source.write(copies)
            for warning in source.warnings:
                (reporter or Reporter()).warn(warning)
            name = str(copies / source.stored)
        elif source:
            name = source.original
        if name is None:
            raise UsageError(
                f"A recipe file cannot name {type(entry).__name__}, which has no file of its own. "
                "Build the run: the recipe.toml in its folder names a copy of the class."
            )
        if isinstance(entry, Edition):
            return name
        return {"plugin": name, **entry.model_dump(mode="json", include=entry.model_fields_set)}

    return map_entries(recipe, as_table)


def packed(recipe: Recipe, copies: Path, reporter: Reporter) -> dict[str, Any]:
    """Return the recipe as JSON values, for another process. `copies` gets the local sources."""
    stated = without_instances(recipe, copies, reporter).model_dump(mode="json", exclude_unset=True)
    return {"stated": stated, "loaded_from": [str(origin.path) for origin in origins_of(recipe)]}


def unpacked(recipe: Mapping[str, Any]) -> Recipe:
    origins = [origin for run in recipe["loaded_from"] for origin in origins_of(Recipe.load(run))]
    return with_origins(Recipe.model_validate(recipe["stated"]), origins)


def renamed(entry: Entry, rename: Callable[[str], str]) -> Entry:
    """Change how a SPEC or a table names its plugin."""
    if isinstance(entry, dict) and isinstance(entry.get("plugin"), str):
        return entry | {"plugin": rename(entry["plugin"])}
    return rename(entry) if isinstance(entry, str) else entry


def _with_file_in(folder: Path, entry: Entry) -> Entry:
    def absolute(name: str) -> str:
        file = "" if name.startswith("@") else split_file_name(name)[0]
        return str(folder / Path(file).expanduser()) + name.removeprefix(file) if file else name

    return renamed(entry, absolute)


def _as_recipe_of_run(recipe: R, folder: Path, runs: Path) -> R:
    """Mark a recipe as stated by the run in this folder, and not by the user."""
    if run := intact_run(folder.absolute()):
        recipe = _with_own_data(_with_its_runs(recipe, run), run, runs)
        origin = origin_of_run(run, dict(recipe), run.manifest.stages)
    else:
        origin = Origin(path=folder.resolve(), options=dict(recipe), is_run=True)
    return with_origins(recipe, [origin])


def _with_own_data(recipe: R, run: Run, runs: Path) -> R:
    """Leave out the run's data folder if the user has chosen one, unless the run is their own."""
    if not (theirs := recipe.data):
        return recipe
    is_own = not run.manifest.imported and run.folder.resolve().is_relative_to(runs)
    if (is_own and theirs.is_dir()) or not chosen_data():
        return recipe
    # A relative path is looked up in the user's data folder.
    files = {
        key: [path.relative_to(theirs) if path.is_relative_to(theirs) else path for path in paths]
        for key, paths in recipe.files.items()
    }
    return recipe.model_copy(update={"data": None, "files": files})


def _with_its_runs(recipe: R, run: Run) -> R:
    """Name each `@RUN` of a run's recipe by the folder that has it now, as it may have moved."""
    places = {}
    for record in run.manifest.stages:
        for option in record.upstream:
            if (place := upstream_folder(run, record, option)).is_dir():
                places[record.options[option]] = f"@{place.absolute()}"

    def placed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: placed(inner) for key, inner in value.items()}
        return places.get(value, value) if isinstance(value, str) else value

    return map_entries(recipe, placed)


def origin_of_run(run: Run, options: Mapping[str, Any], records: Sequence[StageRecord]) -> Origin:
    """Return the origin of options that a run states for these stages."""
    imported = run.manifest.imported
    copies = {name: copy for record in records for name, copy in record.metric_sources.items()}
    return Origin(
        path=(run.folder / MANIFEST).resolve().parent,  # A read-only run predicts through links.
        options={**copies, **options},  # A plugin's own code may name a metric that was copied.
        is_run=True,
        copies=copies,
        imported=imported.time.isoformat() if imported else "",
    )


def spec_of(entry: Entry) -> Spec:
    if not isinstance(entry, dict):
        return parse_spec(entry)
    if not isinstance(entry.get("plugin"), str):
        raise UsageError(f'A table in the recipe lacks plugin = "NAME": {entry}')
    return Spec(entry["plugin"], {key: value for key, value in entry.items() if key != "plugin"})


def installed_recipe(name: str) -> Path:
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
