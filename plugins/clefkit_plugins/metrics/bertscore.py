"""BERTScore: "BERTScore: Evaluating Text Generation with BERT" (Zhang et al., 2020)."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from clefkit.api import Citation, LeaderboardColumn, Reporter
from clefkit_plugins.bibliography import works
from clefkit_plugins.metrics.hub import fetch_model
from clefkit_plugins.metrics.text import CompareFn, PreparedMetric

if TYPE_CHECKING:
    from clefkit_plugins.metrics.bertscore_network import TokenEncoder

_OFFICIAL = "microsoft/deberta-xlarge-mnli"
# The layers that bert-score 0.3.13 uses.
_LAYERS = {
    _OFFICIAL: 40,
    "microsoft/deberta-xlarge": 18,
    "microsoft/deberta-large-mnli": 18,
    "microsoft/deberta-large": 16,
    "microsoft/deberta-base-mnli": 9,
    "microsoft/deberta-base": 9,
    "FacebookAI/roberta-large-mnli": 19,
    "FacebookAI/roberta-large": 17,
    "FacebookAI/roberta-base": 10,
    "FacebookAI/xlm-roberta-large": 17,
    "FacebookAI/xlm-roberta-base": 9,
    "google-bert/bert-large-uncased": 18,
    "google-bert/bert-base-uncased": 9,
    "google-bert/bert-base-multilingual-cased": 9,
    "distilbert/distilroberta-base": 5,
    "distilbert/distilbert-base-uncased": 5,
    "distilbert/distilbert-base-multilingual-cased": 5,
    "allenai/scibert_scivocab_uncased": 8,
    "allenai/scibert_scivocab_cased": 9,
}
_FULL_NAMES = {name.partition("/")[2]: name for name in _LAYERS}


class TokenMatching(PreparedMetric):
    """A metric that matches the tokens of two texts by their embeddings."""

    cheap = False

    model: str = Field(default=_OFFICIAL, min_length=1)
    """The text encoder: a name on the Hugging Face hub, or a folder."""
    layer: Annotated[int, Field(ge=1, le=1_000)] | Literal["auto"] = "auto"
    """The layer whose output is compared, from 1. `auto` is bert-score's choice for the model."""
    cache_gb: float = Field(default=4, ge=0, le=1e6)
    """The disk space for cached embeddings of references, in GB. 0 turns the cache off."""

    @field_validator("layer", mode="before")
    @classmethod
    def _check_layer(cls, layer: Any) -> Any:
        if layer != "auto" and not (str(layer).isdecimal() and int(layer) > 0):
            raise ValueError("should be a whole number from 1, or auto")
        return layer

    @model_validator(mode="after")
    def _require_layer(self) -> Self:
        self._layer()
        return self

    def settings(self) -> Mapping[str, Any]:
        return {"model": self._source(), "layer": self._layer()}

    def model_sources(self) -> dict[str, str]:
        return {"model": self._source()}

    def citations(self) -> list[Citation]:
        return super().citations() + works("zhang2020bertscore")

    def encoder(self, reporter: Reporter) -> "TokenEncoder":
        folder = fetch_model(self._source(), reporter)
        from clefkit_plugins.metrics.bertscore_network import TokenEncoder

        return TokenEncoder(folder, self._layer())

    def _source(self) -> str:
        """Expand a short name such as `roberta-base`, unless a folder has that name."""
        if self.model in _FULL_NAMES and not Path(self.model).is_dir():
            return _FULL_NAMES[self.model]
        return self.model

    def _layer(self) -> int:
        if self.layer != "auto":
            return self.layer
        if (layer := _LAYERS.get(_FULL_NAMES.get(self.model, self.model))) is None:
            raise ValueError(
                f"No layer is known for the model '{self.model}'. Give it as layer=N; for a copy "
                f"of {_OFFICIAL}, that is layer={_LAYERS[_OFFICIAL]}"
            )
        return layer


class BertScore(TokenMatching):
    """BERTScore F1 of the cleaned captions, without rescaling.

    The official model is read at layer 40, in fp32. A local or less common model needs `layer`. It
    warns if a text is empty after cleaning, which scores 0, or is cut at DeBERTa's 4,096 tokens.
    With `idf`, a single image has no score.

    The references' token embeddings are cached in
    `runs/.cache/metrics/bertscore/references.sqlite`. At `cache_gb`, the least recently used are
    evicted.

    It matches bert-score (on transformers 4.49) to 1e-5 with the real RoBERTa-base and DistilBERT,
    and to 1e-7 with a tiny random DeBERTa.
    """

    name = "bertscore"
    leaderboard_column = LeaderboardColumn("BERTScore", low=-1)

    idf: bool = True
    """Weigh tokens by their rarity among the references, as the organisers do from 2025."""

    def settings(self) -> Mapping[str, Any]:
        return {**super().settings(), "idf": self.idf}

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        encoder, corpus = self.encoder(reporter), references if self.idf else None
        from clefkit_plugins.metrics.bertscore_network import BertScorer

        return BertScorer(encoder, corpus, self.cache_gb, self.revision).compare
