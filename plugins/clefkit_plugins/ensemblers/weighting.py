"""What the ensemblers that weight their members share: the option, and how to choose on tune."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat

from clefkit.api import UsageError


def _split_commas(value: Any) -> Any:
    is_list = isinstance(value, str) and value not in ("learned", "equal")
    return value.split(",") if is_list else value


def _not_all_zero(weighting: Any) -> Any:
    if not any(weighting):
        raise ValueError("give some member a weight above 0")
    return weighting


Weighting: TypeAlias = Annotated[
    Literal["learned", "equal"] | tuple[NonNegativeFloat, ...],
    BeforeValidator(_split_commas),
    AfterValidator(_not_all_zero),
]


def check_weight_count(ensembler: str, weighting: Weighting, members: int) -> None:
    """Refuse a list of weights that does not have one for each member."""
    if isinstance(weighting, tuple) and len(weighting) != members:
        raise UsageError(
            f"{ensembler} has {len(weighting)} weights for {members} members. Give one for each "
            "member, counting every seed and fold."
        )


def clear_winner(per_image: Mapping[str, NDArray[np.float64]]) -> str:
    """Return the first candidate, unless another beats it by more than a paired standard error."""
    default = next(iter(per_image.values()))

    def gain_lower_bound(name: str) -> float:
        gains = per_image[name] - default
        return float(gains.mean() - gains.std(ddof=1) / np.sqrt(len(gains)))

    return max(per_image, key=gain_lower_bound)
