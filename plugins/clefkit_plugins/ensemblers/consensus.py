"""Minimum Bayes risk decoding (Kumar and Byrne, 2004) over the captions of a run's members.

A candidate's score is a weighted sum of terms: its expected score under each metric, its length,
and how well its words match a tagger's concepts. Coordinate ascent on tune finds the weights.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import Field, NonNegativeFloat, model_validator

from clefkit.api import (
    ClefkitError,
    Concepts,
    Context,
    Ensembler,
    Example,
    FinishedRun,
    Mix,
    TrainingData,
    concept_names,
    fetch_metrics,
    parse_mix,
)
from clefkit_plugins.ensemblers.pool import Floats, Members, pools, with_splices
from clefkit_plugins.ensemblers.utility import (
    SHORTLIST,
    PairScorer,
    ScoredCandidates,
    Utility,
    first_argmax,
)
from clefkit_plugins.ensemblers.weighting import Weighting, check_weight_count, clear_winner
from clefkit_plugins.metrics.overlap import Rouge1
from clefkit_plugins.metrics.text import STOP_WORDS

_MODEL = "consensus.json"

_SCALES = 2.0 ** np.arange(-4, 3)
_SWEEPS = 3
_MEMBER_WEIGHTS = (0, 0.25, 0.5, 1, 2, 4)

TuneSet = Sequence[tuple[Floats, Floats]]
"""For each tune image: the terms, shaped (candidates, terms), and the candidates' true scores."""

Keywords: TypeAlias = Mapping[str, Mapping[str, float]]
"""For each concept, the words that predict it best, each with P(concept | word in caption)."""

_KEYWORDS_PER_CONCEPT = 20
_SMOOTHING = 5
"""Added to the denominator of P(concept | word), so that rare words score low."""


class Consensus(Ensembler):
    """Pools the members' candidates, and picks the one with the best expected utility."""

    name = "consensus"
    tasks = ("captions",)

    utility: Mix = "rouge1+concept_f1:weight=0.2:optional=true+well_formed:weight=0.1"
    """A metric, or a sum such as rouge1+bertscore:model=roberta-base:idf=false:weight=3."""
    tune_for: Mix | None = "utility"
    """The metric or sum that tuning maximises; `utility` is the one above, `none` tunes nothing."""
    weighting: Weighting = "learned"
    """Each member's weight: `learned`, `equal`, or a list. 0: candidates, no pseudo-references."""
    length: float | Literal["auto"] = "auto"
    """The weight of log(number of words) in a candidate's score; `auto` is tuned."""
    concepts: FinishedRun | None = None
    """@RUN: prefer captions that name the concepts which this tagger run predicts."""
    concept_weight: NonNegativeFloat | Literal["auto"] = "auto"
    """The weight of the match between a candidate's words and those concepts; `auto` is tuned."""
    splices: int = Field(default=0, ge=0, le=1_000)
    """Rounds of adding candidates that begin as one caption and end as another."""
    shortlist: int | None = Field(default=SHORTLIST, ge=2, le=100_000)
    """Metrics other than rouge1 score this many candidates against as many pseudo-references."""

    @model_validator(mode="after")
    def _check(self) -> Self:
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
        check_weight_count(self.name, self.weighting, count)

    def stores_captions(self) -> bool:
        return True  # They are its metrics' corpus.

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
            "cues": learn_keywords(data.train, tagger.data.train) if tagger else {},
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
                model["votes"] = _learn_member_weights(members, gold)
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
        corpus, names = model["corpus"], model.get("metric_names", {})  # Older runs have none.
        utility = Utility(parse_mix(self.utility), corpus, names, context, self.shortlist)
        rows = zip(members[0].images, pools(members), tags, gold, strict=True)
        for image, pool, concepts, gold_caption in rows:
            references = pool.pseudo_references(model["votes"] or [1] * len(members))
            candidates = with_splices(pool.captions, references, self.splices)
            scored = utility.score(image, candidates, references, gold_caption)
            lengths = np.log([len(caption.split()) or 1 for caption in scored.captions])
            # Older runs, and those whose tagger was trained on other images, have no keywords.
            if keywords := model.get("cues"):
                match = by_keywords(scored.captions, concepts, keywords)
            else:
                match = by_names(scored.captions, concepts, model["names"])
            yield scored, np.column_stack([scored.expected, lengths, match])

    def _tune(
        self, model: Mapping[str, Any], members: Members, gold: Sequence[str], context: Context
    ) -> list[float]:
        images = members[0].images
        tags = self.concepts.predict_unseen(images).labels if self.concepts else [()] * len(images)
        mix, goal, tune = parse_mix(self.utility), self._goal(), []
        corpus, names = model["corpus"], model["metric_names"]
        extra = {spec: PairScorer(spec, corpus, names, context) for spec in goal if spec not in mix}
        rows = zip(images, gold, self._terms(model, members, tags, gold, context), strict=True)
        with context.progress("consensus: tuning", len(images)) as advance:
            for image, reference, (scored, terms) in rows:
                for spec, scorer in extra.items():
                    scored.actual[spec] = scorer.table(image, scored.captions, [reference])[:, 0]
                weighted = [scored.actual[spec] * weight for spec, weight in goal.items()]
                tune.append((terms, np.sum(weighted, axis=0)))
                advance(1)
        start, metrics = np.array(model["weights"], dtype=np.float64), len(mix)
        grid = partial(_grid, tune, start)
        grids = {term: grid(term) for term in range(metrics)} if metrics > 1 else {}
        if self.length == "auto":
            grids[metrics] = grid(metrics, signed=True)
        if self.concept_weight == "auto":
            grids[metrics + 1] = grid(metrics + 1)
        weights = _ascend(tune, start, grids, main=metrics)
        before, after = (_chosen_scores(tune, tried).mean() for tried in (start, weights))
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


def _chosen_scores(tune: TuneSet, weights: Floats) -> Floats:
    """Return the true score of the candidate that these weights choose for each image."""
    return np.array([scores[first_argmax(terms @ weights)] for terms, scores in tune])


def _grid(tune: TuneSet, start: Floats, term: int, *, signed: bool = False) -> list[float]:
    """Return 0, and weights that give a term from 1/16 to 4 times the spread of the whole sum."""
    sum_spread = np.mean([(terms @ start).std() for terms, _ in tune])
    term_spread = np.mean([terms[:, term].std() for terms, _ in tune])
    if term_spread < 1e-9:
        return []
    steps = _SCALES * (sum_spread / term_spread if sum_spread > 1e-9 else 1)
    return [0.0, *(float(f"{step:.2g}") for step in (*steps, *(-steps if signed else ())))]


def _ascend(
    tune: TuneSet, start: Floats, grids: Mapping[int, Sequence[float]], main: int
) -> Floats:
    """Move one weight at a time, where the gain exceeds the paired standard error.

    At least one of the first `main` terms keeps a weight other than 0.
    """
    weights = start
    for _ in range(_SWEEPS):
        before = weights
        for term, values in grids.items():
            moves = [np.where(np.arange(len(start)) == term, value, weights) for value in values]
            tried = {str(move): move for move in (weights, *moves) if move[:main].any()}
            scores = {name: _chosen_scores(tune, move) for name, move in tried.items()}
            weights = tried[clear_winner(scores)]
        if weights is before:
            break
    return weights


def _learn_member_weights(members: Members, gold: Sequence[str]) -> list[float]:
    """Weight the members as sources of pseudo-references, by ROUGE-1: it needs no shortlist."""
    tune = []
    for pool, reference in zip(pools(members), gold, strict=True):
        table = Rouge1().table(pool.captions, [*pool.captions, reference])
        tune.append((table[:, :-1] @ pool.frequencies, table[:, -1].copy()))
    grids = dict.fromkeys(range(len(members)), _MEMBER_WEIGHTS)
    return list(map(float, _ascend(tune, np.ones(len(members)), grids, main=len(members))))


def learn_keywords(captioned: Sequence[Example], tagged: Sequence[Example]) -> Keywords:
    """Return each concept's keywords, from the images that have both a caption and concepts.

    Names can mislead: captions of `X-Ray Computed Tomography` say `CT`, not `X-ray`.
    """
    concepts_of = {example.digest: example.concepts for example in tagged}
    totals: Counter[str] = Counter()
    by_concept: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for example in captioned:
        if example.digest not in concepts_of:
            continue
        words = sorted(_words(example.caption))
        totals.update(words)
        for cui in concepts_of[example.digest]:
            by_concept[cui].update(words)
    keywords = {}
    for cui, counts in by_concept.items():
        scored = [(word, count / (totals[word] + _SMOOTHING)) for word, count in counts.items()]
        keywords[cui] = dict(sorted(scored, key=lambda pair: -pair[1])[:_KEYWORDS_PER_CONCEPT])
    return keywords


def by_keywords(captions: Sequence[str], concepts: Concepts, keywords: Keywords) -> Floats:
    """For each caption, average over the concepts the probability of its best keyword."""
    tables = [keywords[cui] for cui in concepts if cui in keywords]
    best = [
        [max((table[word] for word in words & table.keys()), default=0) for table in tables]
        for words in map(_words, captions)
    ]
    return np.array([fmean(row) if row else 0.0 for row in best])


def by_names(captions: Sequence[str], concepts: Concepts, names: Mapping[str, str]) -> Floats:
    """For each caption, average over the concepts the fraction of the name's words that it has."""
    named = [words for cui in concepts if (words := _words(names.get(cui, "")))]
    sums = [sum(len(words & name) / len(name) for name in named) for words in map(_words, captions)]
    return np.array([total / len(named) if named else 0.0 for total in sums])


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower())) - STOP_WORDS
