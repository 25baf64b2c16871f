"""Describes a transformers model for a plugin's `pretrained_models`."""

from pathlib import Path

from clefkit.api import FinishedRun, PretrainedModel, Weights

IN_THE_FOLDER = "has no effect with a folder of weights, which holds its own configuration"


def transformers_model(
    name: str, weights: Weights | FinishedRun, name_option: str, weights_option: str
) -> PretrainedModel:
    """A folder of weights holds its own configuration, so `name` is then ignored."""
    return PretrainedModel(
        name=None if isinstance(weights, Path) else name,
        weights=weights,
        name_option=name_option,
        weights_option=weights_option,
    )
