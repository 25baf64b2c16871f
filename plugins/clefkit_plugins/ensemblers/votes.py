"""Voting rules: Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, section 4.1."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import Field

from clefkit.api import Concepts, Context, Ensembler, Predictions, UsageError


class Vote(Ensembler):
    tasks = ("concepts",)

    @abstractmethod
    def votes_needed(self, members: int) -> int: ...

    def combine(
        self, members: Sequence[Predictions[Concepts]], folder: Path, context: Context
    ) -> Iterator[Concepts]:
        needed = self.votes_needed(len(members))
        for ballots in zip(*(member.labels for member in members), strict=True):
            # Among concepts with equal votes, the one that a member ranked higher comes first.
            ranked = sorted((rank, cui) for ballot in ballots for rank, cui in enumerate(ballot))
            votes = Counter(cui for _, cui in ranked)
            yield tuple(cui for cui, count in votes.most_common() if count >= needed)


class Union(Vote):
    """Assigns the concepts that any member predicts."""

    name = "union"

    def votes_needed(self, members: int) -> int:
        return 1


class Intersection(Vote):
    """Assigns the concepts that all members predict."""

    name = "intersection"

    def votes_needed(self, members: int) -> int:
        return members


class Majority(Vote):
    """Assigns the concepts that more than half of the members predict."""

    name = "majority"

    def votes_needed(self, members: int) -> int:
        return members // 2 + 1


class AtLeast(Vote):
    """Assigns the concepts that at least `votes` of the members predict."""

    name = "at-least"

    votes: int = Field(default=2, ge=1, le=1_000)
    """How many members must predict a concept."""

    def check_members(self, count: int) -> None:
        if self.votes > count:
            raise UsageError(f"at-least asks for {self.votes} votes, and only {count} can be cast.")

    def votes_needed(self, members: int) -> int:
        self.check_members(members)
        return self.votes
