"""Loads a pretrained model of any library, as its `weights` option asks."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from clefkit.api import ClefkitError, Context, UnavailableError, Weights, access_advice, brief_cause

Model = TypeVar("Model")

_option = ContextVar("option", default="weights")


@contextmanager
def chosen_by(option: str) -> Iterator[None]:
    """Advise on this option in place of `weights`, while a plugin's second model is fetched."""
    token = _option.set(option)
    try:
        yield
    finally:
        _option.reset(token)


def pretrained_or_none(
    name: str,
    weights: Weights,
    load: Callable[[], Model],
    context: Context,
    *,
    repository: str | None = None,
) -> Model | None:
    """Return `load()`, or None if the caller should start from random weights.

    The result is None for `weights=none`, and for `weights=optional` if `load` fails.
    `repository` is the model's `OWNER/NAME` on the hub, if that differs from `name`.
    """
    if not repository and "/" in name and not isinstance(weights, Path):
        repository = name
    if weights == "none":
        context.record_model(name, "random", repository=repository)
        return None
    if not isinstance(weights, Path):
        context.note(f"Fetching the pretrained weights of {name}.")
    try:
        model = load()
    except Exception as error:  # The hub, its HTTP client and the model libraries raise many types.
        if isinstance(weights, Path):
            if isinstance(error, ClefkitError):
                raise
            raise ClefkitError(
                f"{weights} holds no weights for '{name}': {brief_cause(error)}"
            ) from error
        problem = f"The pretrained weights of '{name}' could not be fetched ({brief_cause(error)})."
        advice = access_advice(error)
        if weights == "required":
            advice = advice or "Check the network, or build once where the hub can be reached."
            raise UnavailableError(
                f"{problem}\n{advice} Or pass {_option.get()}=PATH for a local copy, or "
                f"{_option.get()}=none to start from random weights."
            ) from error
        context.record_model(name, "fallback")
        fallback = f"{problem} As weights=optional, it starts from RANDOM weights."
        context.warn(f"{fallback} {advice}" if advice else fallback)
        return None
    is_local = isinstance(weights, Path)
    context.record_model(name, "local" if is_local else "pretrained", repository=repository)
    return model


def from_pretrained(
    cls: Any, source: str | Path | None, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Call a transformers class's `from_pretrained`. Return the model and its loading info.

    It runs no code from the hub, and asks the hub for nothing but the model's files.
    """
    # For a model with only .bin weights, transformers would ask the hub to convert them.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    with quiet_transformers():
        loaded: tuple[Any, dict[str, Any]] = cls.from_pretrained(
            source,
            output_loading_info=True,
            trust_remote_code=False,
            use_kernels=False,  # They are fetched at the first `train()` on CUDA, even offline.
            **options,
        )
    return loaded


def refuse_missing(keys: Collection[str]) -> None:
    """Raise if `keys` names any tensor that a checkpoint lacks.

    Call it in `pretrained_or_none`'s `load`: libraries leave such tensors random without an error.
    """
    if keys:
        raise ValueError(f"{len(keys)} tensors are missing, such as {min(keys)}")


@contextmanager
def fetching_description(source: str) -> Iterator[None]:
    """Wrap the fetching of a model's config, which even random weights need, to explain errors."""
    try:
        yield
    except Exception as error:
        if os.path.isfile(f"{source}/adapter_config.json"):  # noqa: PTH113  (It never raises.)
            raise UnavailableError(
                f"{source} holds a peft adapter, and a whole model is needed here.\nSave what "
                "peft's merge_and_unload() returns, with its tokenizer or processor, and give that."
            ) from error
        advice = access_advice(error) or "Check its name and the network."
        raise UnavailableError(
            f"The model '{source}' could not be fetched ({brief_cause(error)}).\n"
            f"{advice} Or pass {_option.get()}=FOLDER for a local copy."
        ) from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bars and warnings. Check for missing tensors yourself."""
    from transformers.utils import logging  # Slow to import, and timm backbones do not need it.

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
