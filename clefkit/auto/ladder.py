"""A task's ladder: systems from cheap to strong, which installed packages list in TOML files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from clefkit.api import Reporter, Task
from clefkit.data.config import describe_errors, load_toml
from clefkit.errors import ClefkitError
from clefkit.loader import registry
from clefkit.pipeline.recipe.plan import task_of
from clefkit.pipeline.recipe.recipe import Recipe, installed_recipe
from clefkit.store.migrations import LADDER_FORMAT


@dataclass(frozen=True, kw_only=True)
class Rung:
    """A system that `run auto` may try."""

    name: str
    recipe: Recipe
    is_own: bool = False
    """Whether the user named it. Its place then says nothing of its cost."""
    is_earlier: bool = False
    """Whether it is the run that an earlier command left."""
    is_fallback: bool = False
    """Whether it is tried only if no higher rung has finished."""
    gpu_gib: float | None = None
    extras: Sequence[str] = ()


@dataclass(frozen=True)
class Ladder:
    rungs: list[Rung]
    merge: str | dict[str, Any] | None
    """The ensembler that gets the members of the best rungs."""


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class _StatedRung(_Table):
    name: str = Field(min_length=1)
    level: float = Field(allow_inf_nan=False)
    recipe: Recipe | None = None
    """Default: the installed recipe of that name."""
    fallback: bool = False
    gpu_gib: float | None = Field(default=None, gt=0)
    extras: list[str] = []


class _StatedLadder(_Table):
    merge: str | dict[str, Any] | None = None
    rungs: list[dict[str, Any]] = Field(min_length=1)


def installed_ladder(task: Task, reporter: Reporter) -> Ladder:
    """Join the packages' ladders by level. One that cannot be read is left out, with a warning."""
    found: list[tuple[float, Rung, str | dict[str, Any] | None]] = []
    for folder in registry.recipe_folders():
        if (file := folder / "ladders" / f"{task}.toml").is_file():
            try:
                ladder = load_toml(file, _StatedLadder, LADDER_FORMAT)
                found += [(*_rung(table, task, file), ladder.merge) for table in ladder.rungs]
            except ClefkitError as error:
                reporter.warn(f"A ladder is left out. {error}")
    if not found:
        raise ClefkitError(f"No installed package has a ladder for {task}. Reinstall clefkit.")
    found.sort(key=lambda entry: entry[0])
    merges = (merge for _, _, merge in reversed(found) if merge)
    return Ladder([rung for _, rung, _ in found], next(merges, None))


def _rung(table: dict[str, Any], task: Task, file: Path) -> tuple[float, Rung]:
    """Return a rung's level, and the rung."""
    fault = f"{file}: the rung '{table.get('name', '')}' cannot be used."
    try:
        stated = _StatedRung.model_validate(table)
        # By its file, as a folder of that name in the working directory would be taken for a run.
        recipe = stated.recipe or Recipe.load(installed_recipe(stated.name))
        if task_of(recipe) != task:
            raise ClefkitError(f"It does not predict {task}.")
    except ValidationError as error:
        raise ClefkitError(f"{fault} {describe_errors(error, _StatedRung)}") from None
    except ClefkitError as error:
        raise ClefkitError(f"{fault} {error}") from None
    return stated.level, Rung(
        name=stated.name,
        recipe=recipe,
        is_fallback=stated.fallback,
        gpu_gib=stated.gpu_gib,
        extras=stated.extras,
    )
