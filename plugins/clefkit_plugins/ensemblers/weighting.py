"""What the ensemblers that weight their members share: the option `weighting`."""

from typing import Annotated, Any, Literal, TypeAlias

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
