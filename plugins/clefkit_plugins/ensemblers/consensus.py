"""Minimum Bayes risk decoding (Kumar and Byrne, 2004) over the captions of a run's members.

A candidate's score is a weighted sum of terms: its expected score under each metric, its length,
and how well its words match a tagger's concepts. Coordinate ascent on tune finds the weights.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import Field, NonNegativeFloat, model_validator

from clefkit.api import (
    Citation,
    ClefkitError,
    Concepts,
    Context,
    Ensembler,
    Example,
    FinishedRun,
    Mix,
    ObjectiveOptions,
    TrainingData,
    concept_names,
    fetch_metrics,
    parse_mix,
)
from clefkit_plugins.bibliography import works
from clefkit_plugins.ensemblers.candidates import Candidates
from clefkit_plugins.ensemblers.pool import Floats, Members, pools, with_splices
from clefkit_plugins.ensemblers.tuning import Goal, ascend, grid
from clefkit_plugins.ensemblers.utility import PairScorer, ScoredCandidates, Utility, first_argmax
from clefkit_plugins.ensemblers.weighting import Weighting, check_weight_count
from clefkit_plugins.metrics.overlap import Rouge1
from clefkit_plugins.metrics.support import Support
from clefkit_plugins.metrics.text import STOP_WORDS

_MODEL = "consensus.json"

_MEMBER_WEIGHTS = (0, 0.25, 0.5, 1, 2, 4)
_MARGIN = 0.14
_MOST_TUNE_IMAGES = 2_000
"""Enough to tune a handful of weights. It bounds the memory, and the time of a slow `tune_for`."""

Keywords: TypeAlias = Mapping[str, Mapping[str, float]]
"""For each concept, the words that predict it best, each with P(concept | word in caption)."""

_KEYWORDS_PER_CONCEPT = 20
_SMOOTHING = 5
"""Added to the denominator of P(concept | word), so that rare words score low."""


class Consensus(ObjectiveOptions, Ensembler):
    """Pools the members' candidates, and picks the one with the best expected utility.

    Every caption is both a candidate and a pseudo-reference. A member's weight is spread evenly
    over its captions, so one with many counts no more than one with few. A `@RUN` of one captioner
    offers that captioner's candidates, and any other run one caption. A file offers every caption
    that it has for the image. Statistics such as idf come from the training captions.

    Tuning uses at most 2,000 images of tune. It sets the members' weights first, and then those of
    the metrics, `length` and `concepts`. One weight moves at a time, and only if the gain exceeds
    its paired standard error. The manifest has the weights, and the tune score before and after.
    """

    name = "consensus"
    tasks = ("captions",)

    utility: Mix = "rouge1+concept_f1:weight=0.5:optional=true+support:weight=0.5"
    """A metric, or a sum such as rouge1+bertscore:model=roberta-base:idf=false:weight=3.
    `well_formed` in it penalises bad grammar, and `clipscore` compares with the image."""
    tune_for: Mix | None = "utility"
    """What tuning maximises: `objective`, a metric or a sum, `utility` as given, or `none`.
    Its metrics' models are needed only for tuning, not for prediction."""
    weighting: Weighting = "learned"
    """Each member's weight: `learned`, `equal`, or a list. 0: candidates, no pseudo-references."""
    length: float | Literal["auto"] = "auto"
    """The weight of log(number of words) in a candidate's score; `auto` is tuned."""
    concepts: FinishedRun | None = None
    """@RUN: prefer captions that name the concepts which this tagger run predicts.
    A caption matches a concept by the words that best predict it in the training captions. If the
    tagger shares no training image with this run, the words of the concept's name are used."""
    concept_weight: NonNegativeFloat | Literal["auto"] = "auto"
    """The weight of the match between a candidate's words and those concepts; `auto` is tuned."""
    clauses: bool | Literal["auto"] = "auto"
    """Also offer each caption cut at a clause's end, and drop those that read badly. `auto`: do so
    if the utility has `support`."""
    margin: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = "auto"
    """Name a finding only if its share of the pseudo-references is this far above its share of the
    training captions; 0 checks nothing. `auto` is 0.14 if the utility has `support`, and else 0.
    A majority is always enough. Other terms, such as an organ, need a quarter of the margin."""
    attested: bool = False
    """With a margin, also keep to wording that the training captions have, and to terms that one of
    them has together. It suits a small model, whose best-scoring samples are often nonsense."""
    splices: int = Field(default=0, ge=0, le=1_000)
    """Rounds of adding candidates that begin as one caption and end as another.
    Splices are chosen by ROUGE-1 alone. One can say what no member said, or lose a negation."""
    shortlist: Annotated[int, Field(ge=2, le=100_000)] | Literal["auto"] | None = "auto"
    """Metrics other than rouge1 score this many candidates against as many pseudo-references.
    `auto` is all of them for rouge1, concept_f1 and support, and 20 with any other metric.
    Candidates are shortlisted by their expected ROUGE-1. `none` scores all pairs."""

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
        if self.margin == 0:
            idle["attested"] = "needs a margin above 0"
        return idle

    def citations(self) -> list[Citation]:
        return super().citations() + works("kumar2004mbr")

    def metric_sums(self) -> dict[str, str]:
        is_sum = self.tune_for not in (None, "utility")
        return {"utility": self.utility} | ({"tune_for": str(self.tune_for)} if is_sum else {})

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
            self._tune(model, data.tune, members, context)
        self._report(model, context)
        (folder / _MODEL).write_text(json.dumps(model), encoding="ascii")

    def combine(self, members: Members, folder: Path, context: Context) -> Iterable[str]:
        model = json.loads((folder / _MODEL).read_bytes())
        images = members[0].images
        _warn_if_too_few(members, context)  # `fit` skips this when a member has no tune rows.
        tags = self.concepts.predict(images).labels if self.concepts else [()] * len(images)
        utility, offer = self._utility(model, context), self._candidates(model)
        for captions, terms in self._terms(model, utility, offer, members, tags):
            yield captions[first_argmax(terms @ np.array(model["weights"]))]

    def _utility(self, model: Mapping[str, Any], context: Context) -> Utility:
        corpus, names = model["corpus"], model.get("metric_names", {})  # Older runs have none.
        return Utility(parse_mix(self.utility), corpus, names, context, self.shortlist)

    def _candidates(self, model: Mapping[str, Any]) -> Candidates:
        has_support = Support.name in parse_mix(self.utility)
        return Candidates(
            model["corpus"],
            clauses=has_support if self.clauses == "auto" else self.clauses,
            margin=_MARGIN * has_support if self.margin == "auto" else self.margin,
            attested=self.attested,
        )

    def _terms(
        self,
        model: Mapping[str, Any],
        utility: Utility,
        offer: Candidates,
        members: Members,
        tags: Sequence[Concepts],
    ) -> Iterator[ScoredCandidates]:
        """Yield each image's candidates with their terms: expected scores, length and concepts."""
        for image, pool, concepts in zip(members[0].images, pools(members), tags, strict=True):
            references = pool.pseudo_references(model["votes"] or [1] * len(members))
            candidates = with_splices(offer.of(pool.captions, references), references, self.splices)
            captions, expected = utility.score(image, candidates, references)
            lengths = np.log([len(caption.split()) or 1 for caption in captions])
            # Older runs, and those whose tagger was trained on other images, have no keywords.
            if keywords := model.get("cues"):
                match = by_keywords(captions, concepts, keywords)
            else:
                match = by_names(captions, concepts, model["names"])
            yield ScoredCandidates(captions, np.column_stack([expected, lengths, match]))

    def _tune(
        self, model: dict[str, Any], tune: Sequence[Example], members: Members, context: Context
    ) -> None:
        """Set the model's `votes` and `weights`."""
        step = math.ceil(len(tune) / _MOST_TUNE_IMAGES)
        images, utility = members[0].images[::step], self._utility(model, context)
        members = [member.of(images) for member in members]
        corpus, names = model["corpus"], model["metric_names"]
        scorers = {
            utility.scorers.get(spec) or PairScorer(spec, corpus, names, context): weight
            for spec, weight in self._goal().items()
        }
        goal, offer = Goal(scorers, tune[::step]), self._candidates(model)
        if self.weighting == "learned" and len(members) > 1:
            model["votes"] = self._learn_votes(utility, offer, members, goal, context)
        tags = self.concepts.predict_unseen(images).labels if self.concepts else [()] * len(images)
        scored = []
        with context.progress("consensus: ranking the candidates of tune", len(images)) as advance:
            for candidates in self._terms(model, utility, offer, members, tags):
                scored.append(candidates)
                advance(1)
        start, metrics = np.array(model["weights"], dtype=np.float64), len(utility.scorers)
        grids = {term: grid(scored, start, term) for term in range(metrics)} if metrics > 1 else {}
        if self.length == "auto":
            grids[metrics] = grid(scored, start, metrics, signed=True)
        if self.concept_weight == "auto":
            grids[metrics + 1] = grid(scored, start, metrics + 1)
        weights = ascend(scored, goal, start, grids, metrics, context)
        before, after = goal.of_choices(scored, [start, weights]).mean(axis=1)
        context.record(goal_on_tune={"as_given": round(before, 4), "tuned": round(after, 4)})
        model["weights"] = list(map(float, weights))

    def _learn_votes(
        self, utility: Utility, offer: Candidates, members: Members, goal: Goal, context: Context
    ) -> list[float]:
        """Weight the members as sources of pseudo-references.

        This takes all pairs, so it ranks by the utility's fast terms, or by ROUGE-1 if it has none.
        """
        terms = zip(utility.scorers.values(), parse_mix(self.utility).values(), strict=True)
        fast = [(scorer.matrix, weight) for scorer, weight in terms if scorer.matrix]
        fast, scored = fast or [(Rouge1().table, 1.0)], []
        for pool in pools(members):
            offered = offer.of(pool.captions, pool.pseudo_references([1] * len(members)))
            table = np.sum([weight * one(offered, pool.captions) for one, weight in fast], axis=0)
            scored.append(ScoredCandidates(offered, table @ pool.frequencies))
        grids = dict.fromkeys(range(len(members)), _MEMBER_WEIGHTS)
        votes = ascend(scored, goal, np.ones(len(members)), grids, len(members), context)
        return list(map(float, votes))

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
