"""Decides which rungs to try in the time left, and which one makes the upload."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, Protocol

import numpy as np

from clefkit.api import Reporter, clear_winner
from clefkit.auto.budget import Budget, OverrunError
from clefkit.auto.ladder import Rung
from clefkit.errors import ClefkitError
from clefkit.output import duration

Outcome = Literal[
    "chosen",
    "replaced",
    "no better",
    "passed over",
    "too slow",
    "overran",
    "failed",
    "unavailable",
    "not tried",
    "would fit",
]

_MARGIN = 1.25
"""How far over its estimate a rung may go without being crowded out by a weaker one."""
_SMALL_SHARE = 0.05
"""A rung that takes less of the time left is in no other's way."""
_SECONDS_TO_TIME = 120
"""Timing a strong rung can take this long, so one that takes less is tried first."""
_MOST_MERGED = 3
_PATIENCE = 3
"""A user's system may take so many times its estimate, or half of the time left."""


@dataclass(kw_only=True)
class Attempt:
    """One row of the table of what was tried.

    Its `outcome` is one of these:

    - `chosen`, `replaced`: it is the upload, or was.
    - `no better`: it did not beat the upload by more than one paired standard error.
    - `passed over`: there was time for the next rung, but not for both.
    - `too slow`: it would take longer than the time left.
    - `overran`: it was stopped. Its finished steps and its checkpoint are kept.
    - `failed`: it raised an error, or its process died. The next rung goes on.
    - `unavailable`: this machine lacks its GPU or an extra, or its recipe cannot be used.
    - `not tried`: `reason` says why.
    - `would fit`: a dry run found enough time for it.
    """

    name: str
    outcome: Outcome = "not tried"
    tune: float | None = None
    """Its score on the tune split."""
    estimate: float | None = None
    """The seconds that it was expected to take, with its final fit."""
    seconds: float = 0
    """Those that it took in this command."""
    reason: str = ""


@dataclass(frozen=True)
class Cost:
    seconds: float
    least_seconds: float
    """With early stopping."""


class Builder(Protocol):
    """Does the work. A call raises `OverrunError` once no time, or only `keep`, is left."""

    def has_models(self, rung: Rung) -> bool:
        """Say whether its pretrained models are here, so that timing it downloads nothing."""

    def estimate(self, rung: Rung, keep: float) -> Cost: ...

    def score(self, rung: Rung, keep: float) -> Sequence[float]:
        """Fit it without valid, and return its score on each image of tune."""

    def publish(self, rung: Rung, *, final: bool) -> None:
        """Predict valid and test, and replace the run in one move. `final` makes a final fit."""

    def merged(self, rungs: Sequence[Rung]) -> Rung | None:
        """Return the ensemble of these rungs' members, if that is a new system."""


class Planner:
    """Climbs a ladder. The upload is always that of the best rung so far."""

    def __init__(self, builder: Builder, budget: Budget, reporter: Reporter) -> None:
        self._builder, self._budget, self._reporter = builder, budget, reporter
        self.attempts: dict[str, Attempt] = {}
        self._costs: dict[str, Cost] = {}
        self._finished: list[Rung] = []
        self._best: tuple[Rung, Sequence[float]]
        self._lacks_final_fit = False

    def start_from(self, rung: Rung) -> None:
        """Take an earlier command's run, or make the first upload. A failure ends the command."""
        with self._timing(rung) as attempt:
            values = self._builder.score(rung, 0)
            if not rung.is_earlier:
                self._builder.publish(rung, final=True)
        attempt.outcome, attempt.tune, self._best = "chosen", fmean(values), (rung, values)
        self._lacks_final_fit = rung.is_earlier and not rung.recipe.split.final
        self._say(rung, f"{attempt.tune:.4f} on tune, and an upload")

    def climb(self, rungs: Sequence[Rung], unavailable: Mapping[str, str]) -> None:
        """Try the rungs that fit, then those that might, and then the best ones together."""
        usable = self._usable(rungs, unavailable)
        untimed = self._try_those_that_fit([rung for rung in usable if not rung.is_fallback])
        self._make_final_fit()
        for at, rung in reversed(list(enumerate(usable))):
            # The time that is left has no other use, so a rung gets it if it may stop early.
            is_waiting = self.attempts[rung.name].outcome in ("too slow", "passed over")
            if not rung.is_own and any(other in self._finished for other in usable[at + 1 :]):
                if rung.is_fallback:
                    self.attempts[rung.name].reason = "a stronger rung has finished"
            elif rung.is_fallback or (is_waiting and rung.name in self._costs):
                self._try_if_it_may_fit(rung)
        self._try_merging(usable)
        # These fit only if they are mostly cached. They come last, as timing one can take long.
        for rung in filter(self._builder.has_models, untimed):
            if self._left > 0:
                self.attempts[rung.name] = Attempt(name=rung.name)
                self._try_if_it_may_fit(rung)

    def preview(self, rungs: Sequence[Rung], unavailable: Mapping[str, str], left: float) -> None:
        """Time the rungs whose models are here, and say whether each fits in `left` by itself."""
        for rung in self._usable(rungs, unavailable):
            if not self._builder.has_models(rung):
                self.attempts[rung.name].reason = "add --download to time it"
            elif cost := self._cost(rung):
                fits = cost.least_seconds <= left
                self.attempts[rung.name].outcome = "would fit" if fits else "too slow"

    @property
    def _left(self) -> float:
        return self._budget.left

    def _usable(self, rungs: Sequence[Rung], unavailable: Mapping[str, str]) -> list[Rung]:
        for rung in rungs:
            self.attempts[rung.name] = attempt = Attempt(name=rung.name)
            if rung.name in unavailable:
                attempt.outcome, attempt.reason = "unavailable", unavailable[rung.name]
        return [rung for rung in rungs if rung.name not in unavailable]

    def _try_those_that_fit(self, rungs: Sequence[Rung]) -> list[Rung]:
        """Return the rungs that were not even timed, as a cheaper one is too slow."""
        previous, untimed = 0.0, []
        for at, rung in enumerate(rungs):
            is_new = self.attempts[rung.name].outcome == "not tried"
            if is_new and rung.name not in self._costs and previous > self._left:
                untimed.append(rung)
                self._leave(rung, "too slow", "a cheaper rung needs more than the time left")
            elif cost := self._cost(rung):
                previous = previous if rung.is_own else cost.seconds
                if cost.seconds > self._left:
                    self._too_slow(rung, cost)
                elif stronger := self._crowded_out(rung, cost, rungs[at + 1 :]):
                    self._leave(rung, "passed over", f"to leave time for {stronger.name}")
                else:
                    # A user's system that hangs must not take the ladder's time too.
                    spare = min(self._left / 2, self._left - _PATIENCE * cost.seconds)
                    self._try(rung, cost, keep=max(0, spare) if rung.is_own else 0)
        return untimed

    def _try_merging(self, rungs: Sequence[Rung]) -> None:
        ranked = sorted(self._finished, key=lambda rung: -(self.attempts[rung.name].tune or 0))
        best = [rung for rung in rungs if rung in ranked[:_MOST_MERGED]]
        try:
            merged = self._builder.merged(best) if len(best) > 1 else None
        except ClefkitError as error:
            self._reporter.warn(f"The ladder's merge cannot be used. {error}")
            return
        if merged:
            self.attempts[merged.name] = Attempt(name=merged.name)
            self._try_if_it_may_fit(merged)

    def _try_if_it_may_fit(self, rung: Rung) -> None:
        if (cost := self._cost(rung)) and cost.least_seconds <= self._left:
            self._try(rung, cost, keep=0)
        elif cost and self.attempts[rung.name].outcome != "too slow":
            self._too_slow(rung, cost)

    def _cost(self, rung: Rung, keep: float = 0) -> Cost | None:
        """Estimate a rung, once, and leave `keep` seconds. Return None if that has failed."""
        attempt = self.attempts[rung.name]
        if attempt.outcome == "not tried" and rung.name not in self._costs:
            with self._dropping(rung, "too slow"):
                cost = self._builder.estimate(rung, self._left / 2 if rung.is_own else keep)
                self._costs[rung.name], attempt.estimate = cost, cost.seconds
        return self._costs.get(rung.name)

    def _crowded_out(self, rung: Rung, cost: Cost, later: Sequence[Rung]) -> Rung | None:
        """Return the next rung, if there is time for it but not for both."""
        is_quick = cost.seconds <= max(_SECONDS_TO_TIME, _SMALL_SHARE * self._left)
        # A rung takes at least twice as long as the one below, so need not always be timed.
        if rung.is_own or is_quick or 2 * cost.seconds >= self._left:
            return None
        for stronger in later:
            if other := self._cost(stronger, keep=_MARGIN * cost.seconds):
                both = cost.seconds + _MARGIN * other.seconds
                return stronger if other.seconds <= self._left < both else None
        return None

    def _try(self, rung: Rung, cost: Cost, keep: float) -> None:
        (best, best_values), start = self._best, self._budget.used
        self._say(rung, f"trying it, for about {duration(cost.seconds)}")
        with self._dropping(rung, "overran") as attempt:
            values = self._builder.score(rung, keep)
            attempt.tune, attempt.reason = fmean(values), ""
            if clear_winner({"best": np.array(best_values), "new": np.array(values)}) == "new":
                # If the final fit might not end in time, the first one makes an upload before it.
                is_tight = self._left < max(cost.seconds, self._budget.used - start)
                self._builder.publish(rung, final=not is_tight)
                self._leave(best, "replaced", "")
                attempt.outcome, self._best = "chosen", (rung, values)
                self._lacks_final_fit = is_tight
                self._say(rung, f"{attempt.tune:.4f} on tune, and the new upload")
            else:
                is_ahead = attempt.tune > fmean(best_values)
                reason = f"its gain over {best.name} is within noise" if is_ahead else ""
                self._leave(rung, "no better", reason)
            self._finished.append(rung)
        if attempt.outcome == "chosen":
            self._make_final_fit()

    def _make_final_fit(self) -> None:
        if not self._lacks_final_fit:
            return
        rung, self._lacks_final_fit = self._best[0], False
        try:
            with self._timing(rung) as attempt:
                self._builder.publish(rung, final=True)
        except ClefkitError as error:
            is_late = isinstance(error, OverrunError)
            attempt.reason = "without a final fit"
            self._reporter.warn(
                f"The upload of {rung.name} is from its first fit, as the final one "
                + ("ran out of time. Repeat the command." if is_late else f"failed. {error}")
            )

    def _too_slow(self, rung: Rung, cost: Cost) -> None:
        left = duration(max(0, self._left))
        self._leave(rung, "too slow", f"it needs about {duration(cost.seconds)}, of {left} left")

    def _leave(self, rung: Rung, outcome: Outcome, reason: str) -> None:
        attempt = self.attempts[rung.name]
        attempt.outcome, attempt.reason = outcome, reason
        self._say(rung, ": ".join(filter(None, [outcome, reason])))

    def _say(self, rung: Rung, news: str) -> None:
        self._reporter.note(f"[{duration(self._budget.used)}] {rung.name}: {news}")

    @contextmanager
    def _dropping(self, rung: Rung, if_late: Outcome) -> Iterator[Attempt]:
        """Drop the rung if the block fails or runs out of time."""
        try:
            with self._timing(rung) as attempt:
                yield attempt
        except OverrunError:
            self._leave(rung, if_late, "its time ran out")
        except ClefkitError as error:
            attempt.outcome, attempt.reason = "failed", str(error)
            self._reporter.warn(f"{rung.name} failed, and is dropped. {error}")

    @contextmanager
    def _timing(self, rung: Rung) -> Iterator[Attempt]:
        attempt = self.attempts.setdefault(rung.name, Attempt(name=rung.name))
        start = self._budget.used
        try:
            yield attempt
        finally:
            attempt.seconds += self._budget.used - start
