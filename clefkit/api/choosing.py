"""Chooses between candidates by their scores on the same images, and discounts noise."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def clear_winner(per_image: Mapping[str, NDArray[np.float64]]) -> str:
    """Return the first candidate, unless another beats it by more than a paired standard error."""
    default = next(iter(per_image.values()))

    def gain_lower_bound(name: str) -> float:
        gains = per_image[name] - default
        return float(gains.mean() - gains.std(ddof=1) / len(gains) ** 0.5)

    return max(per_image, key=gain_lower_bound)
