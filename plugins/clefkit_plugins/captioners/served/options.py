"""The options of `served`. This module loads neither torch nor the openai client."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from clefkit.api import Affects, BackboneOptions, PrecisionOptions, RemoteCaptioner, Weights
from clefkit_plugins.captioners.vlm.prompt_options import PromptOptions


class ServedOptions(PrecisionOptions, PromptOptions, RemoteCaptioner):
    backbone_weights: Weights = "required"
    """The backbone's weights: `required`, `optional` (else random), `none`, or a path."""

    model: Annotated[str, Affects.PREDICTION] = Field(min_length=1)
    """The server's name for a model that reads images."""
    temperature: Annotated[float | None, Affects.PREDICTION] = Field(default=0.0, ge=0)
    """0 is greedy, and more samples. `none` leaves it to the server, as some models demand."""
    top_p: Annotated[float | None, Affects.PREDICTION] = Field(default=None, gt=0, le=1)
    """Sample from the likeliest tokens that add up to this probability."""
    max_tokens: Annotated[int, Affects.PREDICTION] = Field(default=256, ge=1)
    """The most tokens in a reply. A reasoning model needs thousands, as its thinking counts."""
    candidates: Annotated[int, Affects.PREDICTION] = Field(default=1, ge=1)
    """Offer this many samples to an ensembler. Each takes a request."""

    concurrency: Annotated[int, Affects.NOTHING] = Field(default=8, ge=1, le=1000)
    """The most requests that each process has open at once."""
    timeout: Annotated[float, Affects.NOTHING] = Field(default=300.0, gt=0)
    """Seconds to wait for a reply."""
    retries: Annotated[int, Affects.NOTHING] = Field(default=5, ge=0)
    """How often a request is repeated after a time-out, a lost connection or a server's fault."""
    max_wait: Annotated[float, Affects.NOTHING] = Field(default=3600.0, ge=0)
    """Stop if a rate limit lets no request through for this many seconds."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.temperature == 0 and (self.candidates > 1 or self.top_p is not None):
            raise ValueError("candidates and top_p need sampling, as with temperature=0.7")
        return self

    def idle_options(self) -> dict[str, str]:
        keys = [] if self.neighbours else ["precision"]
        return super().idle_options() | dict.fromkeys(keys, "matters only with neighbours=N")

    @property
    def base_url(self) -> str:
        """Providers' pages often give the whole endpoint, and the client appends its last part."""
        return self.url.removesuffix("/chat/completions")

    def retriever(self) -> BackboneOptions:
        return BackboneOptions(backbone=self.backbone, weights=self.backbone_weights)
