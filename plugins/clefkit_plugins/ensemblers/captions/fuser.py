"""Merges several captioners' drafts with a sequence-to-sequence model."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from clefkit.api import Context, Ensembler, Predictions, TrainingData, UsageError
from clefkit_plugins.seq2seq.plugin import Rewriting, Source


class Fuser(Rewriting, Ensembler):
    """A sequence-to-sequence model, trained to write one caption from all the members' captions."""

    name = "fuser"
    tasks = ("captions",)

    source_tokens: int = 256

    def check_members(self, count: int) -> None:
        if count < 2:
            raise UsageError("fuser needs two members or more. For one, use --post denoiser.")

    def fit(
        self,
        data: TrainingData,
        members: Sequence[Predictions[str]],
        folder: Path,
        context: Context,
    ) -> None:
        examples = [*data.train, *data.tune]
        self._learn(data, _sources([member.of(examples) for member in members]), folder, context)

    def combine(
        self, members: Sequence[Predictions[str]], folder: Path, context: Context
    ) -> Iterable[str]:
        return self._write(_sources(members), folder, context)


def _sources(members: Sequence[Predictions[str]]) -> list[Source]:
    # The numbers let the model learn which member to trust.
    return [
        Source(tuple(f"draft {number}: {draft}" for number, draft in enumerate(drafts, start=1)))
        for drafts in zip(*(member.labels for member in members), strict=True)
    ]
