"""Metrics as rewards, and as the score that picks the best epoch."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from statistics import fmean

import torch
from torch import Tensor

from clefkit.api import Context, Evaluation, Example, TrainingData, caption_metric
from clefkit.errors import PluginError
from clefkit.nn.precision import autocast

_DTYPE = ContextVar("dtype", default=torch.float32)


def metric_dtype() -> torch.dtype:
    """Return the dtype for a metric's network: fp32, unless it now serves as a reward."""
    return _DTYPE.get()


@contextmanager
def reward_precision(dtype: torch.dtype) -> Iterator[None]:
    """Set `metric_dtype` in this block. A reward need only rank some samples."""
    token = _DTYPE.set(dtype)
    try:
        yield
    finally:
        _DTYPE.reset(token)


class Scorers:
    """Scores captions under some metrics, whose models stay loaded."""

    def __init__(self, specs: Iterable[str], data: TrainingData, context: Context) -> None:
        self._names = data.names
        corpus = [example.caption for example in data.train]
        self._metrics = {spec: caption_metric(spec, context) for spec in dict.fromkeys(specs)}
        self._judges = {
            spec: metric.checked_judge(corpus, context) for spec, metric in self._metrics.items()
        }

    def score(
        self,
        specs: Iterable[str],
        examples: Sequence[Example],
        captions: Sequence[str],
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Return metrics x captions, with NaN where a metric leaves the image out.

        A metric gets all the captions in one call, so its model encodes each reference once.
        """
        ids = [example.id for example in examples]
        gold = [example.caption for example in examples]
        evaluation = Evaluation(
            ids=ids, predicted=captions, gold=gold, images=examples, names=self._names
        )
        rows = []
        for spec in specs:
            values = self._values(spec, evaluation, dtype)
            rows.append([math.nan if value is None else value for value in values])
        return torch.tensor(rows, dtype=torch.float64)

    def _values(
        self, spec: str, evaluation: Evaluation[str], dtype: torch.dtype
    ) -> list[float | None]:
        try:
            with autocast(dtype), reward_precision(dtype):
                return self._judges[spec](evaluation)
        except PluginError:
            if dtype == torch.float32:
                raise
        return self._values(spec, evaluation, torch.float32)  # Half precision may overflow.

    def on_tune(
        self, weights: Mapping[str, float], examples: Sequence[Example], captions: Sequence[str]
    ) -> dict[str, float]:
        """Return the metrics' weighted mean as `score`, and if there are several, each one's."""
        values = self.score(self._judges, examples, captions).nanmean(dim=1).nan_to_num(0)
        means = dict(zip(self._judges, values.tolist(), strict=True))
        results = {"score": fmean([means[spec] for spec in weights], list(weights.values()))}
        names = [metric.name for metric in self._metrics.values()]
        for name, (spec, mean) in zip(names, means.items(), strict=True) if len(means) > 1 else ():
            results[f"score_{name if names.count(name) == 1 else spec}"] = mean
        return results
