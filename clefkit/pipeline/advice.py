"""Advice on a poor result that names only what the plugins behind it have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from clefkit.api.idle import idle_options_of
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.external_members import StageOfFiles
from clefkit.pipeline.stages.stage import Stage
from clefkit.pipeline.stored_run import runs_within


@dataclass(frozen=True)
class Advice:
    """Each sentence begins with a space, or is empty if no plugin could follow it."""

    used: frozenset[str]
    """The options that have an effect in some plugin."""
    has_outside_model: bool

    @classmethod
    def of(cls, stages: Sequence[Stage[Any]]) -> Self:
        """Return the advice for these stages, and for those of the runs among them."""
        within = (stage for run in runs_within(Chain(list(stages))) for stage in run.chain.stages)
        used: set[str] = set()
        has_outside_model = False
        for stage in (*stages, *within):
            used |= type(stage.plugin).model_fields.keys() - idle_options_of(stage.plugin)
            has_outside_model |= isinstance(stage, StageOfFiles) and stage.is_outside
        return cls(frozenset(used), has_outside_model)

    @property
    def options(self) -> str:
        return "options, such as the learning rate" if "lr" in self.used else "options"

    @property
    def on_length(self) -> str:
        return " max_tokens may cut them short." if "max_tokens" in self.used else ""

    @property
    def on_repetition(self) -> str:
        options = self._either("no_repeat_ngram", "repetition_penalty")
        return f" Check the training, and try {options}." if options else ""

    @property
    def on_rewards(self) -> str:
        if options := self._either("kl_weight", "cross_entropy_share"):
            return f" A reward may be the cause: raise {options}, to stay nearer to the start."
        if self.has_outside_model:
            return " If the model was trained on a reward, hold it nearer to its start."
        return ""

    def _either(self, *options: str) -> str:
        return " or ".join(option for option in options if option in self.used)
