"""BERTScore: "BERTScore: Evaluating Text Generation with BERT" (Zhang et al., 2020)."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from clefkit.api import Evaluation, Reporter
from clefkit_plugins.metrics.hub import fetch_model
from clefkit_plugins.metrics.text import Comparer, PreparedMetric, clean

if TYPE_CHECKING:
    from clefkit_plugins.metrics.bertscore.encoder import TokenEncoder, Tokens
    from clefkit_plugins.metrics.bertscore.matching import TokenWeights
    from clefkit_plugins.metrics.bertscore.token_cache import TokenCache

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


class BertScore(PreparedMetric):
    """BERTScore F1 of the cleaned captions, without rescaling."""

    name = "bertscore"
    cheap = False

    model: str = Field(default=_OFFICIAL, min_length=1)
    """The text encoder: a name on the Hugging Face hub, or a folder."""
    layer: int | Literal["auto"] = "auto"
    """The layer whose output is compared, from 1. `auto` knows it for the usual models."""
    idf: bool = True
    """Weigh tokens by their rarity among the references, as the organisers do from 2025."""
    cache_gb: float = Field(default=4, ge=0, le=1e6)
    """The most disk space for encoded references, in GB. With 0, the cache is not used."""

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
        return {"model": self._source(), "layer": self._layer(), "idf": self.idf}

    def model_sources(self) -> dict[str, str]:
        return {"model": self._source()}

    def load_encoder(self, reporter: Reporter) -> "TokenEncoder":
        """Load the model, for a caller that compares many texts. It takes them cleaned."""
        folder = fetch_model(self._source(), reporter)
        from clefkit_plugins.metrics.bertscore.encoder import TokenEncoder

        return TokenEncoder(folder, self._layer())

    def comparer(self, references: Sequence[str], reporter: Reporter) -> Comparer:
        encoder = self.load_encoder(reporter)
        from clefkit_plugins.metrics.bertscore.matching import TokenWeights

        if self.idf:
            weights = TokenWeights.idf(encoder.tokenize(map(clean, references)))
        else:
            weights = TokenWeights.equal(encoder)
        return partial(self._match, encoder, weights)

    def _match(
        self,
        encoder: "TokenEncoder",
        weights: "TokenWeights",
        evaluation: Evaluation[str],
        reporter: Reporter,
    ) -> list[float]:
        from clefkit_plugins.metrics.bertscore.matching import score_pairs

        candidates = encoder.tokenize(map(clean, evaluation.predicted))
        references = encoder.tokenize(map(clean, evaluation.gold))
        pairs = list(zip(candidates, references, strict=True))
        worded = [pair for pair in pairs if encoder.empty not in pair]

        def warn(count: int, problem: str) -> None:
            if count:
                reporter.warn(f"BERTScore: in {count:,} of {len(pairs):,} pairs, {problem}.")

        rows = zip(evaluation.predicted, evaluation.gold, strict=True)
        warn(
            len(pairs) - len(worded) - sum(row == ("", "") for row in rows),  # Those score 1.
            "a text is empty after cleaning, so the pair scores 0",
        )
        warn(
            sum(not all(any(weights.of(text)) for text in pair) for pair in worded if self.idf),
            "a text has only tokens that are in every reference, so with idf the pair scores 0. "
            "Score more images at once, or pass idf=false",
        )
        warn(
            sum(max(map(len, pair)) >= encoder.limit for pair in worded),
            f"a text reaches the limit of {encoder.limit:,} tokens, and any more are left out",
        )

        with self._open_cache(evaluation.cache, encoder, references, reporter) as cache:
            scores = score_pairs(worded, encoder, weights, reporter, cache)
        return [scores.get(pair, 0.0) for pair in pairs]

    def _open_cache(
        self,
        folder: Path | None,
        encoder: "TokenEncoder",
        references: Sequence["Tokens"],
        reporter: Reporter,
    ) -> AbstractContextManager["TokenCache | None"]:
        from clefkit_plugins.metrics.bertscore.token_cache import TokenCache

        if folder is None or not self.cache_gb:
            return nullcontext()
        fingerprint = f"{self.revision}:{encoder.fingerprint}"
        return TokenCache(folder, int(self.cache_gb * 1e9), fingerprint, references, reporter)

    def _source(self) -> str:
        """Return the model's full name, unless a folder goes by the short one."""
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
