"""Minimum Bayes risk decoding (Kumar and Byrne, 2004) over the captions of a run's members."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from clefkit.api import (
    ClefkitError,
    Concepts,
    Context,
    Ensembler,
    FinishedRun,
    TrainingData,
    UsageError,
)
from clefkit_plugins.ensemblers.captions import concept_match, weight_search
from clefkit_plugins.ensemblers.captions.pool import Floats, Members, pools
from clefkit_plugins.ensemblers.captions.splices import with_splices
from clefkit_plugins.ensemblers.captions.utility import (
    SHORTLIST,
    PairScorer,
    ScoredCandidates,
    Utility,
    first_argmax,
)
from clefkit_plugins.metrics.mix import Mix, fetch_metrics, parse_mix
from clefkit_plugins.text.concept_names import concept_names

_MODEL = "consensus.json"


class Consensus(Ensembler):
    """Pools the members' candidates, and picks the one with the best expected utility."""

    name = "consensus"
    tasks = ("captions",)

    utility: Mix = "rouge1+concept_f1:weight=0.2:optional=true+well_formed:weight=0.1"
    """A metric, or a sum such as rouge1+bertscore:model=roberta-base:idf=false:weight=3."""
    tune_for: Mix | None = "utility"
    """The metric or sum that tuning maximises; `utility` is the one above, `none` tunes nothing."""
    weighting: Literal["learned", "equal"] | tuple[NonNegativeFloat, ...] = "learned"
    """Each member's weight: `learned`, `equal`, or a list. 0: candidates, no pseudo-references."""
    length: float | Literal["auto"] = "auto"
    """The weight of log(number of words) in a candidate's score; `auto` is tuned."""
    concepts: FinishedRun | None = None
    """@RUN: prefer captions that name the concepts which this tagger run predicts."""
    concept_weight: NonNegativeFloat | Literal["auto"] = "auto"
    """The weight of the match between a candidate's words and those concepts; `auto` is tuned."""
    splices: int = Field(default=0, ge=0)
    """Rounds of adding candidates that begin as one caption and end as another."""
    shortlist: int | None = Field(default=SHORTLIST, ge=2)
    """Metrics other than rouge1 score this many candidates against as many pseudo-references."""

    @field_validator("weighting", mode="before")
    @classmethod
    def _split_list(cls, value: Any) -> Any:
        is_list = isinstance(value, str) and value not in ("learned", "equal")
        return value.split(",") if is_list else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not any(self.weighting):
            raise ValueError("weighting must give some member a weight above 0")
        if self.concepts and self.concept_weight == "auto" and self.tune_for is None:
            raise ValueError("with tune_for=none, concepts needs a concept_weight")
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.concepts is None:
            idle["concept_weight"] = "needs a tagger: name its run with concepts=@RUN"
        if list(parse_mix(self.utility)) == ["rouge1"]:
            idle["shortlist"] = "matters only with a utility other than rouge1"
        return idle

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
        fetch_metrics(self.metrics(), context)

    def fit(self, data: TrainingData, members: Members, folder: Path, context: Context) -> None:
        if members[0].images and not _warn_if_too_few(members, context):
            _warn_if_all_agree(members, context)
        tagger = self.concepts
        given = [0 if weight == "auto" else weight for weight in (self.length, self.concept_weight)]
        model: dict[str, Any] = {
            "corpus": [example.caption for example in data.train if example.caption.strip()],
            "names": concept_names(tagger, context) if tagger else {},
            "metric_names": dict(data.names),
            "cues": concept_match.learn_keywords(data.train, tagger.data.train) if tagger else {},
            "votes": None if isinstance(self.weighting, str) else self.weighting,  # By member.
            "weights": [*parse_mix(self.utility).values(), *given],  # By term.
        }
        if self.tune_for is not None:
            if len(data.tune) < 2:
                raise ClefkitError(
                    "consensus needs 2 tune images or more. Raise split.tune or give tune_for=none."
                )
            gold = [example.caption for example in data.tune]
            if self.weighting == "learned" and len(members) > 1:
                model["votes"] = weight_search.learn_member_weights(members, gold)
            model["weights"] = self._tune(model, members, gold, context)
        self._report(model, context)
        (folder / _MODEL).write_text(json.dumps(model), encoding="ascii")

    def combine(self, members: Members, folder: Path, context: Context) -> Iterable[str]:
        model = json.loads((folder / _MODEL).read_bytes())
        images = members[0].images
        _warn_if_too_few(members, context)  # `fit` skips this when a member has no tune rows.
        tags = self.concepts.predict(images).labels if self.concepts else [()] * len(images)
        for scored, terms in self._terms(model, members, tags, [None] * len(images), context):
            yield scored.captions[first_argmax(terms @ np.array(model["weights"]))]

    def _terms(
        self,
        model: Mapping[str, Any],
        members: Members,
        tags: Sequence[Concepts],
        gold: Sequence[str | None],
        context: Context,
    ) -> Iterator[tuple[ScoredCandidates, Floats]]:
        """Yield each image's candidates with their terms: expected scores, length and concepts."""
        corpus, names = model["corpus"], model.get("metric_names", {})
        utility = Utility(parse_mix(self.utility), corpus, names, context, self.shortlist)
        rows = zip(members[0].images, pools(members), tags, gold, strict=True)
        for image, pool, concepts, gold_caption in rows:
            references = pool.pseudo_references(model["votes"] or [1] * len(members))
            candidates = with_splices(pool.captions, references, self.splices)
            scored = utility.score(image, candidates, references, gold_caption)
            lengths = np.log([len(caption.split()) or 1 for caption in scored.captions])
            # Older runs, and those whose tagger was trained on other images, have no keywords.
            if keywords := model.get("cues"):
                match = concept_match.by_keywords(scored.captions, concepts, keywords)
            else:
                match = concept_match.by_names(scored.captions, concepts, model["names"])
            yield scored, np.column_stack([scored.expected, lengths, match])

    def _tune(
        self, model: Mapping[str, Any], members: Members, gold: Sequence[str], context: Context
    ) -> list[float]:
        images = members[0].images
        tags = self.concepts.predict_unseen(images).labels if self.concepts else [()] * len(images)
        mix, goal, tune = parse_mix(self.utility), self._goal(), []
        corpus, names = model["corpus"], model["metric_names"]
        extra = {one: PairScorer(one, corpus, names, context) for one in goal if one not in mix}
        rows = zip(images, gold, self._terms(model, members, tags, gold, context), strict=True)
        with context.progress("consensus: tuning", len(images)) as advance:
            for image, reference, (scored, terms) in rows:
                for spec, scorer in extra.items():
                    scored.actual[spec] = scorer.table(image, scored.captions, [reference])[:, 0]
                weighted = [scored.actual[spec] * weight for spec, weight in goal.items()]
                tune.append((terms, np.sum(weighted, axis=0)))
                advance(1)
        start, metrics = np.array(model["weights"], dtype=np.float64), len(mix)
        grid = partial(weight_search.grid, tune, start)
        grids = {term: grid(term) for term in range(metrics)} if metrics > 1 else {}
        if self.length == "auto":
            grids[metrics] = grid(metrics, signed=True)
        if self.concept_weight == "auto":
            grids[metrics + 1] = grid(metrics + 1)
        weights = weight_search.ascend(tune, start, grids, main=metrics)
        before, after = (weight_search.chosen_scores(tune, one).mean() for one in (start, weights))
        context.record(goal_on_tune={"as_given": round(before, 4), "tuned": round(after, 4)})
        return list(map(float, weights))

    def _goal(self) -> dict[str, float]:
        goal = self.utility if self.tune_for == "utility" else self.tune_for
        return parse_mix(goal) if goal else {}

    def _report(self, model: Mapping[str, Any], context: Context) -> None:
        terms = [*parse_mix(self.utility), "length", "concepts"]
        weights = dict(zip(terms, model["weights"], strict=True))
        summary = ", ".join(f"{term} {weight:g}" for term, weight in weights.items() if weight)
        if model["votes"]:
            summary += "; votes " + ",".join(f"{weight:g}" for weight in model["votes"])
        context.record(mix=summary, term_weights=weights, member_weights=model["votes"])
        context.note(f"consensus: {summary}")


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
            "The members all give the same caption, so consensus has no choice. "
            "Give a captioner candidates=N, or add retrieval."
        )
