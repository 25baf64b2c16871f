"""Merges several captioners' drafts with a sequence-to-sequence model."""

from collections.abc import Iterable
from pathlib import Path

from clefkit.api import Context, Ensembler, TrainingData, UsageError
from clefkit_plugins.ensemblers.captions.pool import Members
from clefkit_plugins.seq2seq.options import Source
from clefkit_plugins.seq2seq.plugin import Seq2SeqPlugin


class Fuser(Seq2SeqPlugin, Ensembler):
    """A sequence-to-sequence model, trained to write one caption from all the members' captions."""

    name = "fuser"
    tasks = ("captions",)

    source_tokens: int = 256

    def check_members(self, count: int) -> None:
        if count < 2:
            raise UsageError("fuser needs two members or more. For one, use --post denoiser.")

    def fit(self, data: TrainingData, members: Members, folder: Path, context: Context) -> None:
        examples = [*data.train, *data.tune]
        self._train(data, _sources([member.of(examples) for member in members]), folder, context)

    def combine(self, members: Members, folder: Path, context: Context) -> Iterable[str]:
        return self._generate(_sources(members), folder, context)


def _sources(members: Members) -> list[Source]:
    # The numbers let the model learn which member to trust.
    return [
        Source(tuple(f"draft {number}: {draft}" for number, draft in enumerate(drafts, start=1)))
        for drafts in zip(*(member.labels for member in members), strict=True)
    ]
