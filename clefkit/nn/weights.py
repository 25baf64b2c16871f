"""The `weights` policy, for a model of any library."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar

from clefkit.api import ClefkitError, Context, UnavailableError, Weights, brief_cause

Model = TypeVar("Model")


def pretrained_or_none(
    name: str,
    weights: Weights,
    load: Callable[[], Model],
    context: Context,
    *,
    repository: str | None = None,
) -> Model | None:
    """Return the model that `load` gives, or None where the policy allows random weights.

    `repository` is the model's `OWNER/NAME` on the hub, where that is not `name`.
    """
    if not repository and "/" in name and not isinstance(weights, Path):
        repository = name
    context.record(weights="random")
    if weights == "none":
        context.record_model(name, "random", repository=repository)
        return None
    if not isinstance(weights, Path):
        context.note(f"Fetching the pretrained weights of {name}.")
    try:
        model = load()
    except Exception as error:  # The hub, its HTTP client and two model libraries: many kinds.
        if isinstance(weights, Path):
            raise ClefkitError(
                f"{weights} holds no weights for '{name}': {brief_cause(error)}"
            ) from error
        problem = f"The pretrained weights of '{name}' could not be fetched ({brief_cause(error)})."
        if weights == "required":
            raise UnavailableError(
                f"{problem}\nCheck the network, or build once where the hub can be reached; or "
                "pass weights=PATH for a local copy, or weights=none to start from random weights."
            ) from error
        context.record_model(name, "fallback")
        context.warn(f"{problem} As weights=optional, it starts from RANDOM weights.")
        return None
    origin: Literal["local", "pretrained"] = "local" if isinstance(weights, Path) else "pretrained"
    context.record(weights=origin)
    context.record_model(name, origin, repository=repository)
    return model


def refuse_missing(keys: Collection[str]) -> None:
    """Call this within `load`, with the tensors that a library left random in silence."""
    if keys:
        raise ValueError(f"{len(keys)} tensors are missing, such as {min(keys)}")


@contextmanager
def fetching_description(source: str) -> Iterator[None]:
    """Explain a failure to get a model's settings, which even random weights need."""
    try:
        yield
    except Exception as error:
        raise UnavailableError(
            f"The model '{source}' could not be fetched ({brief_cause(error)}). "
            "Check its name and the network, or pass weights=FOLDER for a local copy."
        ) from error
