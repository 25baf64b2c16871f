"""Runs a metric on the models that this machine already has."""

from collections.abc import Iterator
from contextlib import contextmanager

from clefkit.api import Metric
from clefkit.errors import UnavailableError
from clefkit.store.keys import local_path, version_of


class NotFetchedError(UnavailableError):
    """A metric's model has not been downloaded."""


@contextmanager
def without_downloads(metric: Metric) -> Iterator[None]:
    """Refuse a metric whose hub models are absent, and keep the hub's client offline."""
    if metric.cheap:
        yield
        return
    from huggingface_hub import constants, errors

    models = [model for model in metric.model_sources().values() if isinstance(model, str)]
    remedy = f"`clefkit doctor --metric {metric.name} --download` fetches it."
    for model in models:
        if not (local_path(model) or version_of(model)):
            raise NotFetchedError(f"{model} is not on this machine. {remedy}")
    # A model may be here in part, as after an interrupted download.
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    except UnavailableError as error:
        if isinstance(error.__cause__, errors.OfflineModeIsEnabled):
            raise NotFetchedError(f"Only a part of its model is here. {remedy}") from error
        raise
    finally:
        constants.HF_HUB_OFFLINE = before
