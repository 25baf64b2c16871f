"""Merges several captioners' drafts with a sequence-to-sequence model."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

from clefkit.api import Context, Ensembler, Predictions, TrainingData, UsageError
from clefkit.nn import Source, TextToText

Members: TypeAlias = Sequence[Predictions[str]]


class Fuser(TextToText, Ensembler):
    """A sequence-to-sequence model, trained to write one caption from all the members' captions.

    It is a `denoiser` that reads each member's best caption. A member may be a finished run. A file
    is refused unless it has rows for the train and tune splits. On a CPU, give the fuser
    `model=google-t5/t5-small,lr=5e-4` and fewer `source_tokens`.
    """

    name = "fuser"

    source_tokens: int = 256

    def check_members(self, count: int) -> None:
        if count < 2:
            raise UsageError(
                "fuser needs two members or more. For one, build with --post denoiser."
            )

    def stores_captions(self) -> bool:
        return False

    def fit(self, data: TrainingData, members: Members, folder: Path, context: Context) -> None:
        examples = [*data.train, *data.tune]
        sources = _sources([member.of(examples) for member in members])
        self.train_on(data, sources, folder, context)

    def combine(self, members: Members, folder: Path, context: Context) -> Iterable[str]:
        return self.write_from(_sources(members), folder, context)


def _sources(members: Members) -> list[Source]:
    # The numbers let the model learn which member to trust.
    return [
        Source(tuple(f"draft {number}: {draft}" for number, draft in enumerate(drafts, start=1)))
        for drafts in zip(*(member.labels for member in members), strict=True)
    ]
