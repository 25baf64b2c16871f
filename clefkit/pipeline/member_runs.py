"""Looks inside the members that are runs, of which a chain sees only the last stage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from clefkit.api import ImageFile
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.external_members import RunMember
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.pipeline.stored_run import StoredRun


@dataclass(frozen=True)
class RunOutput(Output):
    """A run's output as a member, with that of each of its own stages."""

    chain: Chain
    outputs: Sequence[Output]


def run_of(stage: Stage[Any]) -> StoredRun | None:
    run = stage.plugin.run if isinstance(stage.plugin, RunMember) else None
    return run if isinstance(run, StoredRun) else None


def runs_within(chain: Chain) -> Iterator[StoredRun]:
    """Yield the members that are runs, and theirs."""
    for run in filter(None, map(run_of, chain.members)):
        yield run
        yield from runs_within(run.chain)


def predict_within(chain: Chain, images: Sequence[ImageFile]) -> list[Output]:
    """Return each stage's output, as a `RunOutput` for a member that is a run."""
    return [
        RunOutput(output.id, output.predictions, run.chain, predict_within(run.chain, images))
        if (run := run_of(stage))
        else output
        for stage, output in zip(chain.stages, chain.predict(images), strict=True)
    ]
