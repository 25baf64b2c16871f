"""How much better each sample is than its baseline.

`rewards` has the shape (rewards, samples, images). NaN marks a value that a metric left out.
"""

from torch import Tensor

_EPSILON = 1e-6


def group_relative(rewards: Tensor, weights: Tensor) -> Tensor:
    """Standardise each reward among an image's samples, and then take their weighted mean.

    That is GRPO (Shao et al., 2024) as GDPO decouples it (Liu et al., 2026). If the rewards were
    added first, the one that varies most would drown the others.
    """
    centred = rewards - rewards.nanmean(dim=1, keepdim=True)
    deviation = centred.square().nanmean(dim=1, keepdim=True).sqrt()
    standardised = (centred / (deviation + _EPSILON)).nan_to_num(0)
    return (standardised * weights[:, None, None]).sum(dim=0) / weights.sum()


def self_critical(rewards: Tensor) -> Tensor:
    """Subtract the last caption's reward, which is the greedy one's (Rennie et al., 2017)."""
    return (rewards[0, :-1] - rewards[0, -1]).nan_to_num(0)
