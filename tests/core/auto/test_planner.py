"""The planner of `run auto`, with a fake clock and fake builds."""

import math
import random
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise

import numpy as np
import pytest

from clefkit import Recipe
from clefkit.auto.budget import Budget, OverrunError, seconds_of
from clefkit.auto.ladder import Rung
from clefkit.auto.planner import Cost, Planner
from clefkit.errors import ClefkitError, UsageError
from support import Recorder

IMAGES = 100
TIMING = 0.02
"""The share of a system's cost that its estimate takes."""


@dataclass
class System:
    """Its two fits take half of `cost` each, times `slowdown`."""

    name: str
    cost: float
    score: float
    slowdown: float = 1
    least: float = 1
    timing: float = TIMING
    noise: float = 0
    fails_in: str = ""
    has_models: bool = True
    is_own: bool = False
    is_fallback: bool = False
    is_earlier: bool = False
    has_final_fit: bool = False

    @property
    def rung(self):
        kinds = {key: getattr(self, key) for key in ("is_own", "is_fallback", "is_earlier")}
        return Rung(name=self.name, recipe=Recipe(split={"final": self.has_final_fit}), **kinds)

    @property
    def values(self):
        noise = np.random.default_rng(list(self.name.encode())).normal(size=IMAGES)
        return self.score + self.noise * (noise - noise.mean())


class Climb:
    """A `Builder` whose work only moves the clock."""

    def __init__(self, seconds, *systems, first=None, merge=None):
        self.now, self.calls, self.uploads = 0.0, [], []
        self.first, self.ladder, self.merge = first or System("base", 1, 0.1), systems, merge
        self.systems = {one.name: one for one in (self.first, *systems, merge) if one}
        self.budget, self.reporter = Budget(seconds, lambda: self.now), Recorder()
        self.planner = Planner(self, self.budget, self.reporter)

    def run(self, unavailable=None):
        self.planner.start_from(self.first.rung)
        self.planner.climb([system.rung for system in self.ladder], unavailable or {})
        return self

    @property
    def outcomes(self):
        return {name: attempt.outcome for name, attempt in self.planner.attempts.items()}

    def _work(self, step, rung, share, keep):
        system = self.systems[rung.name]
        self.calls.append((step, rung.name))
        seconds = share * system.cost * (1 if step == "estimate" else system.slowdown)
        if seconds >= (allowed := self.budget.left - keep):
            self.now += allowed + self.budget.to_save if allowed > 0 else 0
            raise OverrunError
        self.now += seconds
        if system.fails_in == step:
            raise ClefkitError(f"Its {step} broke.")
        return system

    def has_models(self, rung):
        return self.systems[rung.name].has_models

    def estimate(self, rung, keep):
        system = self._work("estimate", rung, self.systems[rung.name].timing, keep)
        return Cost(system.cost, system.cost * system.least)

    def score(self, rung, keep):
        return self._work("score", rung, 0 if rung.is_earlier else 0.5, keep).values

    def publish(self, rung, *, final):
        self._work("final" if final else "publish", rung, 0.5 if final else 0.01, 0)
        self.uploads.append((rung.name, final))

    def merged(self, rungs):
        self.calls.append(("merge", [rung.name for rung in rungs]))
        return self.merge and self.merge.rung


def test_each_better_rung_replaces_the_upload_with_its_final_fit():
    climb = Climb(1000, System("a", 10, 0.3), System("b", 30, 0.2), System("c", 90, 0.4)).run()
    assert climb.uploads == [("base", True), ("a", True), ("c", True)]
    assert climb.outcomes == {"base": "replaced", "a": "replaced", "b": "no better", "c": "chosen"}
    last = climb.planner.attempts["c"]
    assert (last.tune, last.estimate, last.seconds) == pytest.approx((0.4, 90, 90 * (1 + TIMING)))


@pytest.mark.parametrize(("gain", "chosen"), [(0.005, "a"), (0.02, "b")])
def test_the_simpler_system_wins_within_noise(gain, chosen):
    climb = Climb(1000, System("a", 10, 0.3), System("b", 30, 0.3 + gain, noise=0.1)).run()
    assert climb.uploads[-1] == (chosen, True)
    assert ("within noise" in climb.planner.attempts["b"].reason) == (chosen == "a")


@pytest.mark.parametrize(("fault", "chosen"), [("", "b"), ("score", "a")])
def test_a_rung_gives_way_to_the_next_and_returns_if_that_fails(fault, chosen):
    b = System("b", 800, 0.4, slowdown=0.9, fails_in=fault)
    climb = Climb(1000, System("a", 300, 0.3), b).run()
    assert climb.uploads[-1] == (chosen, True)
    assert climb.outcomes["a"] == ("chosen" if fault else "passed over")


def test_a_quick_rung_makes_its_upload_before_the_next_is_timed():
    climb = Climb(150, System("a", 34, 0.3, slowdown=3), System("b", 300, 0.4, timing=0.2)).run()
    assert climb.uploads[-1] == ("a", True)
    assert climb.calls.index(("final", "a")) < climb.calls.index(("estimate", "b"))


@pytest.mark.parametrize(("least", "outcome"), [(0.3, "chosen"), (0.9, "too slow")])
def test_spare_time_goes_to_a_rung_that_may_stop_early(least, outcome):
    assert Climb(100, System("a", 200, 0.3, 0.3, least)).run().outcomes["a"] == outcome


def test_no_model_is_fetched_for_a_rung_that_cannot_fit():
    climb = Climb(100, System("a", 200, 0.3), System("b", 900, 0.4, has_models=False)).run()
    assert climb.outcomes["b"] == "too slow"
    assert ("estimate", "b") not in climb.calls


@pytest.mark.parametrize(("cost", "outcome"), [(20, "not tried"), (200, "chosen")])
def test_a_fallback_is_tried_only_if_no_higher_rung_finishes(cost, outcome):
    climb = Climb(100, System("a", 5, 0.3, is_fallback=True), System("b", cost, 0.4)).run()
    assert climb.outcomes["a"] == outcome


@pytest.mark.parametrize(("cost", "chosen"), [(40, "b"), (200, "a")])
def test_timing_a_hopeless_rung_takes_no_others_time(cost, chosen):
    fallback, hopeless = System("a", 5, 0.2, is_fallback=True), System("c", 900, 0.4, timing=0.5)
    climb = Climb(100, fallback, System("b", cost, 0.3), hopeless).run()
    assert (climb.uploads[-1], climb.outcomes["c"]) == ((chosen, True), "too slow")


def test_a_cached_rung_is_tried_above_one_that_is_too_slow():
    assert Climb(100, System("a", 200, 0.3), System("b", 5, 0.4)).run().outcomes["b"] == "chosen"


def test_a_system_of_the_users_that_hangs_leaves_time_for_the_ladder():
    climb = Climb(100, System("own", 5, 0.9, math.inf, is_own=True), System("a", 20, 0.3)).run()
    assert climb.outcomes == {"base": "replaced", "own": "overran", "a": "chosen"}


def test_a_late_rung_makes_an_upload_from_its_first_fit():
    climb = Climb(100, System("a", 60, 0.3, slowdown=2)).run()
    assert climb.uploads[-1] == ("a", False)
    assert "final one ran out of time. Repeat" in climb.reporter.warnings[0]


@pytest.mark.parametrize(("has_final_fit", "uploads"), [(False, [("old", True)]), (True, [])])
def test_an_earlier_run_stays_and_gets_its_missing_final_fit(has_final_fit, uploads):
    old = System("old", 60, 0.5, is_earlier=True, has_final_fit=has_final_fit)
    assert Climb(100, System("a", 10, 0.3), first=old).run().uploads == uploads


def test_the_three_best_rungs_are_merged_in_their_order():
    scores = {"a": 0.3, "b": 0.2, "c": 0.5, "d": 0.4}
    systems = [System(name, 5, score) for name, score in scores.items()]
    climb = Climb(1000, *systems, merge=System("all", 5, 0.6)).run()
    assert ("merge", ["a", "c", "d"]) in climb.calls
    assert climb.uploads[-1] == ("all", True)


def test_a_preview_only_times_what_is_here():
    absent = System("c", 1, 0, has_models=False)
    climb = Climb(100, System("a", 10, 0), System("b", 200, 0), absent, System("d", 1, 0))
    climb.planner.preview([system.rung for system in climb.ladder], {"d": "no card"}, 90)
    assert list(climb.outcomes.values()) == ["would fit", "too slow", "not tried", "unavailable"]
    assert climb.calls == [("estimate", "a"), ("estimate", "b")]


def random_climb(rng):
    def system(name, cost, **kinds):
        return System(
            name,
            cost,
            score=rng.choice([0.05, 0.3, 0.305, 0.31, rng.random()]),
            slowdown=rng.choice([1, 1, 1, 0.5, 2, 5, math.inf]),
            timing=rng.choice([TIMING, TIMING, 0.5]),
            least=rng.choice([1, 0.3]),
            noise=rng.choice([0.05, 0.2]),
            fails_in=rng.choice([""] * 10 + ["estimate", "score", "publish", "final"]),
            has_models=rng.random() < 0.7,
            **kinds,
        )

    own = [system(f"own{n}", rng.uniform(1, 300), is_own=True) for n in range(rng.randrange(3))]
    costs = np.cumprod([rng.uniform(2, 6) for _ in range(rng.randrange(6))])
    rungs = [system(f"r{n}", cost, is_fallback=rng.random() < 0.2) for n, cost in enumerate(costs)]
    unavailable = {rung.name: "no card" for rung in rungs if rng.random() < 0.1}
    seconds, merge = 10 ** rng.uniform(0.7, 4), system("all", rng.uniform(1, 50))
    return Climb(seconds, *own, *rungs, merge=merge).run(unavailable)


def is_clearly_better(new, old):
    gains = new.values - old.values
    return gains.mean() > gains.std(ddof=1) / math.sqrt(IMAGES)


def test_the_promises_hold_for_any_ladder():
    seen = set()
    for seed in range(600):
        climb = random_climb(random.Random(seed))
        attempts, systems = climb.planner.attempts, climb.systems
        seen |= set(climb.outcomes.values())
        assert climb.now <= climb.budget.seconds, seed
        names = list(dict.fromkeys(name for name, _ in climb.uploads))
        for old, new in pairwise(names):
            assert is_clearly_better(systems[new], systems[old]), seed
        held = {name: one for name, one in climb.outcomes.items() if one in ("chosen", "replaced")}
        assert held == dict.fromkeys(names, "replaced") | {names[-1]: "chosen"}, seed
        assert attempts.keys() >= {system.name for system in climb.ladder}, seed
        said = "\n".join(climb.reporter.notes + climb.reporter.warnings)
        for name, attempt in attempts.items():
            if attempt.outcome == "no better":
                assert not all(is_clearly_better(systems[name], systems[n]) for n in names), seed
            elif name not in held:
                assert attempt.reason, seed
                assert attempt.outcome in ("unavailable", "not tried") or name in said, seed
        last, is_final = climb.uploads[-1]
        assert (f"The upload of {last} is from its first fit" in said) != is_final, seed
        assert (attempts[last].reason == "without a final fit") != is_final, seed
    assert len(seen) == 9  # Every outcome but a dry run's.


@pytest.mark.parametrize(
    ("stated", "seconds"),
    [
        ("90s", 90),
        ("45m", 2700),
        ("1.5h", 5400),
        (" 1H 30 m ", 5400),
        (78.5, 78.5),
        (timedelta(days=1), 86400),
    ],
)
def test_a_time_is_read(stated, seconds):
    assert seconds_of(stated) == seconds


@pytest.mark.parametrize(
    "stated", ["", "45", "0s", "-5m", "1h30", "1,5h", "5ms", "2d", "1:30", 0, math.inf, math.nan]
)
def test_an_unclear_time_is_refused(stated):
    with pytest.raises(UsageError, match="such as 90s"):
        seconds_of(stated)
