"""The decoding options. They affect only prediction, so changing one never refits its model."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from clefkit.api.citations import Citation, cite
from clefkit.api.idle import in_effect
from clefkit.api.plugin import Affects, Plugin, inherited_options
from clefkit.api.reporter import Reporter
from clefkit.api.runs import FinishedRun
from clefkit.errors import UsageError


class DecodingOptions(Plugin):
    """The options of `clefkit.nn.beam_search` and `sample`. Inherit them beside a plugin kind.

    A sample is seeded by `seed` and the model's input, so it does not depend on the other images.
    On CUDA the batch size follows the free memory, and its rounding can decide a near tie.
    """

    beams: Annotated[int, Affects.PREDICTION] = Field(default=1, ge=1, le=1_000)
    """The beam width; 1 is greedy."""
    length_penalty: Annotated[float, Affects.PREDICTION] = Field(default=1.0, ge=-20, le=20)
    """Rank captions by log-probability / length ** this; 0 favours short ones."""
    top_k: Annotated[int | None, Affects.PREDICTION] = Field(default=None, ge=1, le=1_000_000)
    """Sample from this many of the likeliest tokens, instead of searching."""
    top_p: Annotated[float | None, Affects.PREDICTION] = Field(default=None, gt=0, le=1)
    """Sample from the likeliest tokens that add up to this probability, instead of searching."""
    temperature: Annotated[float, Affects.PREDICTION] = Field(default=1.0, gt=0)
    """Below 1, sampling keeps closer to the likeliest tokens."""
    repetition_penalty: Annotated[float, Affects.PREDICTION] = Field(default=1.0, ge=1)
    """Multiply the log-probability of each token that is already in the caption by this."""
    no_repeat_ngram: Annotated[int, Affects.PREDICTION] = Field(default=0, ge=0, le=100_000)
    """Block repeated n-grams of this many tokens; 0 blocks none."""
    min_tokens: Annotated[int, Affects.PREDICTION] = Field(default=1, ge=1, le=100_000)
    """The fewest tokens in a caption."""
    max_tokens: Annotated[int, Affects.PREDICTION] = Field(default=80, ge=1, le=100_000)
    """The most tokens in a caption."""

    @property
    def samples(self) -> bool:
        """Whether the options ask for sampling instead of a search."""
        return self.top_k is not None or self.top_p is not None

    @model_validator(mode="after")
    def _check_decoding(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens must not be above max_tokens, which is {self.max_tokens}")
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.samples:
            return idle | {"beams": "matters only in a search: leave out top_k and top_p"}
        if self.beams == 1:
            idle["length_penalty"] = "matters only with several beams, such as beams=3"
        return idle | {"temperature": "matters only in sampling: give top_k or top_p as well"}

    def citations(self) -> list[Citation]:
        keys = ["holtzman2020nucleus"] if in_effect(self, "top_p") not in (None, 1) else []
        return super().citations() + cite(*keys)

    def check_candidates(self, count: int) -> None:
        """Raise `ValueError`, as a validator does, unless an image can get `count` captions."""
        if count > self.beams and not self.samples:
            raise ValueError(f"candidates={count} needs as many beams, or top_k or top_p to sample")


class GuidanceOptions(DecodingOptions):
    """`DecodingOptions` for a captioner that offers candidates and takes a `ConceptGuide`."""

    candidates: Annotated[int, Affects.PREDICTION] = Field(default=1, ge=1, le=1_000)
    """Offer this many beams or samples to an ensembler, best first."""
    concepts: Annotated[FinishedRun | None, Affects.PREDICTION] = None
    """@RUN: guide the search towards the concepts that this tagger finds (DMMCS).
    The decoder's own embeddings stand in for the paper's FastText vectors."""
    concept_weight: Annotated[float, Affects.PREDICTION] = Field(default=0.15, ge=0, lt=1)
    """The share of the guidance by `concepts` in a caption's score.
    0 is plain search. Guidance only reorders each beam's 50 likeliest next tokens."""

    @model_validator(mode="after")
    def _check_guidance(self) -> Self:
        self.check_candidates(self.candidates)
        tagger = inherited_options(self).concepts
        if tagger is not None and self.samples:
            raise ValueError("concepts guides the search, so it cannot go with top_k or top_p")
        if isinstance(tagger, FinishedRun) and tagger.task != "concepts":
            raise ValueError(f"concepts needs a run of taggers, and {tagger} writes captions")
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if inherited_options(self).concepts is None:
            idle["concept_weight"] = "needs a tagger: name its run with concepts=@RUN"
        else:
            idle.pop("length_penalty", None)  # It weighs the caption against the guidance.
        return idle

    def citations(self) -> list[Citation]:
        is_guided = in_effect(self, "concepts") and in_effect(self, "concept_weight")
        return super().citations() + (cite("kaliosis2024dmmcs") if is_guided else [])


def concept_names(
    tagger: FinishedRun, reporter: Reporter, *, option: str = "concepts"
) -> dict[str, str]:
    """Return the names of the run's concepts. Call it in `prepare` too, to fail before training."""
    if tagger.task != "concepts":
        raise UsageError(f"{option}={tagger} must name a run of taggers, but it writes captions.")
    data = tagger.data
    if not data.names:
        raise UsageError(
            f"{option}={tagger} needs the concepts' names, but that run's data has no table of "
            "them, such as cui_mapping.csv. Add one, and build that run again."
        )
    if nameless := len(set(data.concepts) - set(data.names)):
        reporter.warn(f"{nameless:,} of the concepts of {tagger} have no name, and are left out.")
    return dict(data.names)
