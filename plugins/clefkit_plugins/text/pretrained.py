"""For the plugins that start from a transformers model, beside or without a backbone."""

from pathlib import Path

from clefkit.api import FinishedRun, PretrainedModel, Weights


def transformers_model(
    name: str, weights: Weights | FinishedRun, name_option: str, weights_option: str
) -> PretrainedModel:
    """A folder of weights brings its own settings, so the name then plays no part."""
    return PretrainedModel(
        name=None if isinstance(weights, Path) else name,
        weights=weights,
        name_option=name_option,
        weights_option=weights_option,
    )
