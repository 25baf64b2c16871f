"""MedBERTScore (Ben Abacha et al., 2023): BERTScore in which medical terms weigh more."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from clefkit.api import Citation, Evaluation, LeaderboardColumn, Reporter
from clefkit_plugins.bibliography import works
from clefkit_plugins.metrics.bertscore import TokenMatching
from clefkit_plugins.metrics.medcat import CACHED_TEXTS, PackMetric, load_span_finder
from clefkit_plugins.metrics.text import CompareFn

if TYPE_CHECKING:
    from torch import Tensor

# The authors' 49 semantic types (anatomy, disorders, procedures, substances), as inclusive ranges.
_TYPE_RANGES = (
    (17, 26), (29, 31), (37, 37), (46, 50), (58, 63), (65, 65), (103, 104), (109, 109), (114, 114),
    (116, 116), (120, 123), (125, 127), (129, 131), (184, 184), (190, 192), (195, 197), (200, 200),
)  # fmt: skip
MEDICAL_TYPES = frozenset(f"T{n:03}" for low, high in _TYPE_RANGES for n in range(low, high + 1))


class MedBertScore(TokenMatching, PackMetric):
    """BERTScore F1 of the raw captions, in which the tokens of MedCAT's entities weigh double.

    It follows the code of Ben Abacha et al. (2023); the organisers' settings are unknown. In place
    of idf, a token weighs 2 inside an entity of the authors' 49 semantic types, and otherwise 1.
    Special tokens neither count nor are matched. The authors used the small UMLS pack of 2021.
    Their code misses an entity that opens the text, which this one finds.

    It matches a plain computation from the definition, not the authors' code, to 1e-6 with tiny
    random models and MedCAT 2.9 on a home-made pack.
    """

    name = "medbertscore"
    leaderboard_column = LeaderboardColumn("MedBERTScore", low=-1)

    def settings(self) -> Mapping[str, Any]:
        return {**TokenMatching.settings(self), **PackMetric.settings(self)}

    def model_sources(self) -> dict[str, Any]:
        return TokenMatching.model_sources(self) | PackMetric.model_sources(self)

    def citations(self) -> list[Citation]:
        return super().citations() + works("benabacha2023metrics")

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        # The pack comes first: without it, the encoder would be downloaded in vain.
        entities_in = load_span_finder(self.required_pack(), MEDICAL_TYPES, reporter)
        encoder = self.encoder(reporter)
        from clefkit_plugins.metrics import bertscore_network as network

        scorer = network.BertScorer(encoder, None, self.cache_gb, self.revision)

        @lru_cache(maxsize=CACHED_TEXTS)
        def weights(text: str) -> list[int]:
            entities = entities_in(text)
            return [
                1 + any(start < last and first < end for first, last in entities)
                for start, end in encoder.spans(text)
            ]

        def match(pair: network.Pair, vectors: "dict[network.Tokens, Tensor]") -> network.Matches:
            # Unlike in BERTScore, no token is matched with a special one.
            own = slice(1, -1) if encoder.empty else slice(None)
            return network.closest(*(vectors[text][own] for text in pair))

        def compare(evaluation: Evaluation[str], reporter: Reporter) -> Iterator[float]:
            matched = scorer.apply(match, str.strip, evaluation, reporter)
            rows = zip(matched, evaluation.predicted, evaluation.gold, strict=True)
            with reporter.progress("medcat", len(matched)) as advance:
                for matches, *texts in rows:
                    by_text = (weights(text.strip()) for text in texts)
                    yield network.weighted_f1(matches, by_text) if matches else 0.0
                    advance(1)

        return compare
