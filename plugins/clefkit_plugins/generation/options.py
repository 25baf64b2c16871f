"""How a model that writes token by token chooses its text. These options never train again."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from clefkit.api import Affects, Plugin


class DecodingOptions(Plugin):
    """Beam search, of which greedy is the narrowest; or sampling, with `top_k` or `top_p`."""

    beams: Annotated[int, Affects.PREDICTION] = Field(default=1, ge=1)
    """The width of the search; 1 is greedy."""
    length_penalty: Annotated[float, Affects.PREDICTION] = 1.0
    """Captions are ranked by log-probability over length to this power; 0 favours short ones."""
    top_k: Annotated[int | None, Affects.PREDICTION] = Field(default=None, ge=1)
    """Sample, in place of the search, from this many of the likeliest tokens."""
    top_p: Annotated[float | None, Affects.PREDICTION] = Field(default=None, gt=0, le=1)
    """Sample, in place of the search, from the likeliest tokens with this much probability."""
    temperature: Annotated[float, Affects.PREDICTION] = Field(default=1.0, gt=0)
    """Below 1, sampling keeps closer to the likeliest tokens."""
    repetition_penalty: Annotated[float, Affects.PREDICTION] = Field(default=1.0, ge=1)
    """Multiply the log-probability of each token that is already in the caption by this."""
    no_repeat_ngram: Annotated[int, Affects.PREDICTION] = Field(default=0, ge=0)
    """No run of this many tokens may come twice in a caption; 0 allows any."""
    min_tokens: Annotated[int, Affects.PREDICTION] = Field(default=1, ge=1)
    """The fewest tokens to write."""
    max_tokens: Annotated[int, Affects.PREDICTION] = Field(default=80, ge=1)
    """The most tokens to write."""

    @property
    def samples(self) -> bool:
        return self.top_k is not None or self.top_p is not None

    @model_validator(mode="after")
    def _check_decoding(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens must not be above max_tokens, which is {self.max_tokens}")
        if self.temperature != 1 and not self.samples:
            raise ValueError("temperature matters only in sampling: give top_k or top_p as well")
        return self
