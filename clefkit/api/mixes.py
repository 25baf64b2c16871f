"""A weighted sum of metrics, typed as `rouge1+bertscore:model=roberta-base:idf=false:weight=3`."""

import math
import re
import string
from collections.abc import Iterable, Mapping
from typing import Annotated, TypeAlias

from pydantic import AfterValidator

from clefkit.api.context import Context
from clefkit.api.limits import TERMS
from clefkit.api.metric import Metric
from clefkit.errors import UsageError

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_BEFORE_METRIC = re.compile(r"(?<!\\)\+(?!\d)")
# A backslash makes a `+` or a `weight=` part of the metric's own SPEC.
_ESCAPE = re.compile(r"\\(?=\+|weight=)")
# Colons separate the options, since a comma would end the value inside another plugin's SPEC.
_BEFORE_OPTION = re.compile(r"[:,](?=\s*[A-Za-z_][\w-]*=)")


def parse_mix(text: str) -> dict[str, float]:
    r"""Return each metric's SPEC with its weight, from a sum such as `rouge1+bleu:weight=2`.

    Colons separate a metric's options. If these hold a `+`, or the metric has its own option
    `weight`, escape them as `\+` and `\weight=`.
    """
    mix: dict[str, float] = {}
    terms = _BEFORE_METRIC.split(text)
    TERMS.check(len(terms))
    for term in terms:
        name, *options = (part.strip() for part in _BEFORE_OPTION.split(term))
        if not name:
            raise ValueError("should be metrics joined by +, such as rouge1+bleu:weight=2")
        weights = [pair.removeprefix("weight=") for pair in options if pair.startswith("weight=")]
        rest = ",".join(pair for pair in options if not pair.startswith("weight="))
        spec = _ESCAPE.sub("", f"{name}:{rest}" if rest else name)
        if spec in mix or len(weights) > 1:
            raise ValueError(f"gives {spec} more than one weight")
        mix[spec] = _weight(weights[0]) if weights else 1.0
    return mix


def format_mix(mix: Mapping[str, float]) -> str:
    """Return the text that `parse_mix` reads as this sum, with weights of six digits."""
    specs = (re.sub(r"(?=\+|(?<=[:,])weight=)", r"\\", spec) for spec in mix)
    terms = zip(specs, mix.values(), strict=True)
    return "+".join(spec if weight == 1 else f"{spec}:weight={weight:g}" for spec, weight in terms)


def clean_caption(caption: str) -> str:
    """Clean as the organisers have since 2023: `T2 3.5 cm` gives `tnumber numbernumber cm`."""
    return re.sub(r"\d+", "number", caption.lower()).translate(_NO_PUNCTUATION)


def caption_metric(spec: str, context: Context) -> Metric:
    """Return the metric that a SPEC names. Refuse one that scores concepts."""
    metric = context.metric(spec)
    if metric.task != "captions":
        raise UsageError(f"The metric '{metric.name}' does not score captions.")
    return metric


def fetch_metrics(specs: Iterable[str], context: Context) -> None:
    """Check the metrics, and download their models."""
    for spec in dict.fromkeys(specs):
        caption_metric(spec, context).checked_judge(["One caption.", "Another."], context)


def _weight(text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise ValueError(f"has weight={text}, which should be a number above 0")
    return weight


def _checked(text: str) -> str:
    parse_mix(text)
    return text


Mix: TypeAlias = Annotated[str, AfterValidator(_checked)]
"""The type of an option that takes a weighted sum of metrics, as `parse_mix` reads it."""
