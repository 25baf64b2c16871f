"""Minimum Bayes risk decoding (Kumar and Byrne, 2004) over the captions of a run's members."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from clefkit.api import (
    ClefkitError,
    Concepts,
    Context,
    Ensembler,
    FinishedRun,
    ImageFile,
    Predictions,
    TrainingData,
    UsageError,
)
from clefkit_plugins.ensemblers.captions.mentions import cued, learn_cues, mentions
from clefkit_plugins.ensemblers.captions.mix import Mix, parse_mix
from clefkit_plugins.ensemblers.captions.pool import Floats, pools, with_splices
from clefkit_plugins.ensemblers.captions.utility import (
    SHORTLIST,
    Appraisal,
    Judge,
    Utility,
    fetch_metrics,
    winner,
)
from clefkit_plugins.ensemblers.captions.weight_search import Trials, learn_votes
from clefkit_plugins.text.concept_names import concept_names

Members: TypeAlias = Sequence[Predictions[Any]]

_MODEL = "consensus.json"


class Consensus(Ensembler):
    """Pools the members' candidates, and picks the one with the best expected metric."""

    name = "consensus"
    tasks = ("captions",)

    utility: Mix = "rouge1"
    """A metric, or a sum such as rouge1+bertscore:model=roberta-base:idf=false:weight=3."""
    tune_for: Mix | None = "utility"
    """The metric or sum that tuning raises: `utility` as given, another, or `none`."""
    weighting: Literal["learned", "equal"] | tuple[NonNegativeFloat, ...] = "learned"
    """The members' votes: `learned`, `equal`, or a weight each. With 0, a member only offers."""
    length: float | Literal["auto"] = "auto"
    """Add this times the logarithm of a caption's number of words; `auto` is tuned."""
    concepts: FinishedRun | None = None
    """@RUN: prefer captions that name the concepts which this tagger run predicts."""
    concept_weight: NonNegativeFloat | Literal["auto"] = "auto"
    """Add this times how surely a caption's words point to those concepts; `auto` is tuned."""
    splices: int = Field(default=0, ge=0)
    """Rounds of adding candidates that begin as one caption and end as another."""
    shortlist: int | None = Field(default=SHORTLIST, ge=2)
    """Metrics other than rouge1 judge this many candidates against this many votes."""

    @field_validator("weighting", mode="before")
    @classmethod
    def _read_list(cls, typed: Any) -> Any:
        is_list = isinstance(typed, str) and typed not in ("learned", "equal")
        return typed.split(",") if is_list else typed

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not any(self.weighting):
            raise ValueError("weighting must give some member a weight above 0")
        if self.concepts is None and self.concept_weight != "auto":
            raise ValueError("concept_weight needs a tagger: name its run with concepts=@RUN")
        if self.concepts and self.concept_weight == "auto" and self.tune_for is None:
            raise ValueError("with tune_for=none, concepts needs a concept_weight")
        return self

    def check_members(self, count: int) -> None:
        if isinstance(self.weighting, tuple) and len(self.weighting) != count:
            raise UsageError(
                f"consensus has {len(self.weighting)} weights for {count} members. Give one for "
                "each member, counting every seed and fold."
            )

    def needs_tune(self) -> bool:
        return self.tune_for is not None

    def metrics(self) -> list[str]:
        return list(parse_mix(self.utility) | self._goal())

    def prepare(self, context: Context) -> None:
        if self.concepts:
            concept_names(self.concepts, context)
        fetch_metrics(parse_mix(self.utility) | self._goal(), context)

    def fit(self, data: TrainingData, members: Members, folder: Path, context: Context) -> None:
        if members[0].images and not _warn_if_too_few(members, context):
            _warn_if_all_agree(members, context)
        stated = [0 if one == "auto" else one for one in (self.length, self.concept_weight)]
        model: dict[str, Any] = {
            "corpus": [example.caption for example in data.train if example.caption.strip()],
            "names": concept_names(self.concepts, context) if self.concepts else {},
            "cues": learn_cues(data.train, self.concepts.data.train) if self.concepts else {},
            "votes": None if isinstance(self.weighting, str) else self.weighting,
            "weights": [*parse_mix(self.utility).values(), *stated],
        }
        if self.tune_for is not None:
            if len(data.tune) < 2:
                raise ClefkitError(
                    "consensus needs two tune images or more. Raise split.tune, or give "
                    "tune_for=none."
                )
            gold = [example.caption for example in data.tune]
            if self.weighting == "learned" and len(members) > 1:
                model["votes"] = learn_votes(pools(members), len(members), gold)
            model["weights"] = self._tune(model, members, gold, context)
        self._describe(model, members, context)
        (folder / _MODEL).write_text(json.dumps(model), encoding="ascii")

    def combine(self, members: Members, folder: Path, context: Context) -> Iterable[str]:
        model = json.loads((folder / _MODEL).read_bytes())
        images = members[0].images
        _warn_if_too_few(members, context)  # `fit` sees no captions if a member lacks tune.
        tags = self.concepts.predict(images).labels if self.concepts else [()] * len(images)
        for found, terms in self._appraise(model, members, tags, [None] * len(images), context):
            yield found.captions[winner(terms @ np.array(model["weights"]))]

    def _appraise(
        self,
        model: Mapping[str, Any],
        members: Members,
        tags: Sequence[Concepts],
        gold: Sequence[str | None],
        context: Context,
    ) -> Iterator[tuple[Appraisal, Floats]]:
        """Yield each image's candidates and their terms: the metrics, the length, the concepts."""
        utility = Utility(parse_mix(self.utility), model["corpus"], context, self.shortlist)
        rows = zip(members[0].images, pools(members), tags, gold, strict=True)
        for image, pool, concepts, reference in rows:
            votes = pool.votes(model["votes"] or [1] * len(members))
            captions = with_splices(pool.captions, votes, self.splices)
            found = utility.appraise(image, captions, votes, reference)
            lengths = np.log([len(caption.split()) or 1 for caption in found.captions])
            # The earliest runs stored no cues, and a tagger of other images gives none.
            if cues := model.get("cues"):
                named = cued(found.captions, concepts, cues)
            else:
                named = mentions(found.captions, concepts, model["names"])
            yield found, np.column_stack([found.expected, lengths, named])

    def _tune(
        self, model: Mapping[str, Any], members: Members, gold: Sequence[str], context: Context
    ) -> list[float]:
        images: Sequence[ImageFile] = members[0].images
        tags = self.concepts.predict_unseen(images).labels if self.concepts else [()] * len(images)
        mix, goal, trials = parse_mix(self.utility), self._goal(), Trials()
        others = {spec: Judge(spec, model["corpus"], context) for spec in goal if spec not in mix}
        rows = zip(images, gold, self._appraise(model, members, tags, gold, context), strict=True)
        with context.progress("consensus: tuning", len(images)) as advance:
            for image, reference, (found, terms) in rows:
                for spec, judge in others.items():
                    found.actual[spec] = judge.table(image, found.captions, [reference])[:, 0]
                trials.add(terms, np.sum([found.actual[one] * goal[one] for one in goal], axis=0))
                advance(1)
        start, metrics = np.array(model["weights"], dtype=np.float64), len(mix)
        grids = {term: trials.grid(start, term) for term in range(metrics) if metrics > 1}
        if self.length == "auto":
            grids[metrics] = trials.grid(start, metrics, signed=True)
        if self.concept_weight == "auto":
            grids[metrics + 1] = trials.grid(start, metrics + 1)
        weights = trials.search(start, grids, core=metrics)
        before, after = (round(trials.outcome(one).mean(), 4) for one in (start, weights))
        context.record(goal_on_tune={"as_given": before, "tuned": after})
        return list(map(float, weights))

    def _goal(self) -> dict[str, float]:
        goal = self.utility if self.tune_for == "utility" else self.tune_for
        return parse_mix(goal) if goal else {}

    def _describe(self, model: Mapping[str, Any], members: Members, context: Context) -> None:
        terms = [*parse_mix(self.utility), "length", "concepts"]
        weights = dict(zip(terms, model["weights"], strict=True))
        words = ", ".join(f"{term} {weight:g}" for term, weight in weights.items() if weight)
        if model["votes"]:
            words += "; votes " + ",".join(f"{weight:g}" for weight in model["votes"])
        context.record(mix=words, term_weights=weights, member_weights=model["votes"])
        context.note(f"consensus: {words}")


def _warn_if_too_few(members: Members, context: Context) -> bool:
    if too_few := all(pool.size < 3 for pool in pools(members)):
        context.warn(
            "consensus gets fewer than three captions for an image, too few for a vote. "
            "Give a captioner candidates=N, or add members."
        )
    return too_few


def _warn_if_all_agree(members: Members, context: Context) -> None:
    if all(len(pool.captions) == 1 for pool in pools(members)):
        context.warn(
            "The members all offer the same caption, so consensus has no choice. "
            "Give a captioner candidates=N, or retrieval neighbours=N."
        )
