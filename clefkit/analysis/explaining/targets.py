"""The targets of one image's explanation: its concepts, or its caption's phrases."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from clefkit.analysis.explaining.occlusion import Floats
from clefkit.api import Context, ImageFile, Predictions
from clefkit.errors import ClefkitError
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.stage import Output, Stage


@dataclass(frozen=True)
class Targets(ABC):
    """Scores are from 0 to 1, as images x targets. `outputs` has one for each stage of `chain`."""

    image: ImageFile
    averages_members: ClassVar[bool] = False
    """Whether faithfulness is tested on the members' mean score, without the later stages."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def member_scores(self, output: Output) -> Floats: ...

    @abstractmethod
    def run_scores(self, chain: Chain, outputs: Sequence[Output]) -> Floats: ...

    @abstractmethod
    def predicted_by(self, predictions: Predictions[Any]) -> list[bool]:
        """Say for each target whether the first image's label has it."""

    @abstractmethod
    def contributions(self, chain: Chain, outputs: Sequence[Output]) -> Floats:
        """Return members x targets: what each member adds for this image, on any scale."""

    @abstractmethod
    def gradient_maps(self, stage: Stage[Any], context: Context) -> Sequence[ArrayLike] | None:
        """Return a member's own map for each target, or None if it offers none."""

    def own_scores(self, stage: Stage[Any], images: Sequence[ImageFile]) -> Floats | None:
        """Return finer scores than a member's predictions give, if it offers any."""
        return None


def overrides_only_prediction(stage: Stage[Any], optional: str, predicting: str) -> bool:
    """True for a subclass that predicts in its own way, but keeps its base's optional method."""
    defines = ({optional, predicting} & vars(cls).keys() for cls in type(stage.plugin).__mro__)
    return optional not in next(filter(None, defines))


def checked_array(given: ArrayLike, rows: int, axes: int, method: str, stage: Stage[Any]) -> Floats:
    try:
        values = np.asarray(given, dtype=np.float32)
    except (TypeError, ValueError, RuntimeError):  # torch raises the last.
        values = np.empty(0, dtype=np.float32)
    has_shape = values.ndim == axes and len(values) == rows and values.size
    if not (has_shape and np.isfinite(values).all()):
        raise ClefkitError(
            f"`{method}` of {stage.label} did not give a {axes}-D array of finite numbers, of "
            f"length {rows}. This is a fault in the plugin."
        )
    return values
