"""The processes of one build. Each runs the same code, and only the first keeps what it makes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from typing import TypeVar, cast

from clefkit.errors import ClefkitError, brief_cause

T = TypeVar("T")


class TeammateStoppedError(ClefkitError):
    """The cause is most likely in another process."""


class Team:
    """A team of one. All members of a larger one must make the same calls in the same order."""

    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, value: T) -> T:
        """Return the leader's value."""
        return value

    def from_leader(self, work: Callable[[], T]) -> T:
        """Return to every member what the leader alone works out."""
        return cast(T, self.share(work() if self.leads else None))

    def add_up(self, values: Sequence[float]) -> list[float]:
        """Return the sums of all members' values."""
        return list(values)

    def meet(self) -> None:
        self.add_up([0])


_teams = [Team()]


def current_team() -> Team:
    return _teams[-1]


@contextmanager
def working_as(team: Team) -> Iterator[None]:
    _teams.append(team)
    try:
        yield
    finally:
        _teams.pop()


@contextmanager
def together() -> Iterator[None]:
    """Surround a call that all members make at once, and that fails when one of them is gone."""
    try:
        yield
    except RuntimeError as error:
        raise TeammateStoppedError(
            f"The other processes of this command cannot be reached ({brief_cause(error)}). If one "
            "has stopped, its output says why. Finished steps are kept, so repeat the command."
        ) from error


def divide(steps: Sequence[Callable[[], T]]) -> list[T]:
    """Have each cached step done by one member, and return all their results to every member."""
    team = current_team()
    with working_as(Team()):
        # Neighbouring steps go to one member, as they tend to need the same shared work.
        first, end = (ceil(len(steps) * rank / team.size) for rank in (team.rank, team.rank + 1))
        own = {at: steps[at]() for at in range(first, end)}
        team.meet()
        return [own[at] if at in own else step() for at, step in enumerate(steps)]
