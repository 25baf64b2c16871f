"""The scores that an edition's leaderboard has: their names, and the values that they can take."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Self, cast

from clefkit.api import Edition, LeaderboardColumn, Task
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.loader import registry
from clefkit.loader.spec import parse_spec


def column_of(name: str) -> LeaderboardColumn:
    """Return an installed metric's title and range. Any other has its name, and no bounds."""
    column = None
    with suppress(ClefkitError):
        column = vars(registry.find("metric", name).cls).get("leaderboard_column")
    return (
        column
        if isinstance(column, LeaderboardColumn)
        else LeaderboardColumn(name, -math.inf, math.inf)
    )


@dataclass(frozen=True)
class Leaderboard:
    """One task's scores in one edition."""

    edition: str
    task: Task
    columns: Mapping[str, LeaderboardColumn]
    """By name, with the ranking score first. Empty if the edition is not installed."""

    @classmethod
    def of(cls, edition: str | None, task: Task) -> Self:
        """Look the edition up by name, so that no code that came with a run is executed."""
        columns: dict[str, LeaderboardColumn] = {}
        with suppress(ClefkitError):
            rules = cast(type[Edition], registry.find("edition", edition or "").cls)
            scoring = registry.configure(rules, {}).scoring(task)
            names = (parse_spec(spec).name for spec in scoring.metrics)
            columns = {name: column_of(name) for name in names}
            for name, parts in scoring.aggregates.items():
                own = [columns.get(part, column_of(part)) for part in parts]
                lows, highs = (one.low for one in own), (one.high for one in own)
                columns[name] = LeaderboardColumn(name.capitalize(), fmean(lows), fmean(highs))
            last = list(scoring.aggregates)[-1:]
            columns = {name: columns[name] for name in [*last, *scoring.aggregates, *columns]}
        return cls(edition or "", task, columns)

    def name_of(self, typed: str) -> str:
        """Return the name of the score that `typed` spells, or else `typed`."""
        alike = (
            name
            for name, column in self.columns.items()
            if _spelling(typed) in map(_spelling, (name, column.title, *column.aliases))
        )
        return typed if typed in self.columns else next(alike, typed)

    def renamed(self, scores: Mapping[str, float]) -> dict[str, float]:
        """Return stored scores under today's names. Earlier releases kept them as typed."""
        return {self.name_of(typed): value for typed, value in scores.items()}

    def checked(self, scores: Mapping[str, float | str]) -> dict[str, float]:
        """Return the scores as numbers under their names, or raise for one that cannot be right."""
        numbers: dict[str, float] = {}
        for typed, value in scores.items():
            name = self.name_of(typed)
            if self.columns and name not in self.columns:
                raise UsageError(self._unknown(typed))
            if name in numbers:
                raise UsageError(f"The score {name} is given twice.")
            numbers[name] = _in_range(name, value, self.columns.get(name, column_of(name)))
        return numbers

    def _unknown(self, typed: str) -> str:
        hint = did_you_mean(typed.lower(), self.columns)
        listed = f" It has {', '.join(self.columns)}." if hint.endswith("?") else ""
        return f"Edition {self.edition} has no score '{typed}' for {self.task}.{listed} {hint}"


def _spelling(name: str) -> str:
    return re.sub(r"score|average|[\W_]", "", name.lower())


def _in_range(name: str, value: float | str, column: LeaderboardColumn) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"The score {name}={value} is no number. Write it as {name}=0.57.")
    if not column.low <= number <= column.high:
        is_percentage = 0 < number / 100 <= column.high
        remedy = f" If it is a percentage, write {name}={number / 100:g}." if is_percentage else ""
        raise UsageError(
            f"The score {name}={value} is outside its range, {column.low:.3g} to "
            f"{column.high:.3g}.{remedy}"
        )
    return number
