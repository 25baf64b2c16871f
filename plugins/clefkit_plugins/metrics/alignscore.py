"""AlignScore: Zha et al. 2023, in its `nli_sp` mode.

The organisers pass model="roberta-large" with the base checkpoint. That network is built and then
discarded: the loader makes a new one from the checkpoint's own settings, so RoBERTa-base runs.
Only the tokenizer comes from roberta-large, and its files are those of roberta-base.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from clefkit.api import Citation, Evaluation, LeaderboardColumn, Reporter, UnavailableError
from clefkit_plugins.bibliography import works
from clefkit_plugins.metrics.hub import fetch_model, fetch_nltk_data
from clefkit_plugins.metrics.support import SupportByModel
from clefkit_plugins.metrics.text import CompareFn

_CHECKPOINT = "AlignScore-base.ckpt"
_BACKBONE = "FacebookAI/roberta-base"
_BACKBONE_FILES = ("config.json", "tokenizer.json")
_CHUNK_WORDS = 350

Splitter = Callable[[str], list[str]]


class AlignScore(SupportByModel):
    """The mean probability that the reference supports each sentence of the caption.

    Each sentence gets the highest probability from any chunk of the reference. The texts are not
    cleaned, and an empty caption scores 0. It needs `python -m nltk.downloader punkt_tab`.

    It matches AlignScore's code to 9e-8 with tiny random models, and with RoBERTa-base under a
    random head. The loader follows that code, and has not read the published checkpoint.
    """

    name = "alignscore"
    leaderboard_column = LeaderboardColumn("AlignScore")

    model: str = "yzha/AlignScore"
    """A name on the hub, or a folder, that holds AlignScore-base.ckpt. RoBERTa's config.json and
    tokenizer.json are read from the folder if both are there, and fetched otherwise."""

    def model_sources(self) -> dict[str, str]:
        has_backbone = _has_backbone(Path(self.model).expanduser())
        return {"model": self.model} | ({} if has_backbone else {"backbone": _BACKBONE})

    def citations(self) -> list[Citation]:
        return super().citations() + works("zha2023alignscore")

    def download_data(self, reporter: Reporter) -> None:
        fetch_nltk_data("tokenizers/punkt_tab", reporter)

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        split = _sentence_splitter()
        folder = fetch_model(self.model, reporter, weights=(_CHECKPOINT,), settings=())
        if not (folder / _CHECKPOINT).is_file():
            raise UnavailableError(
                f"{folder} has no {_CHECKPOINT}. Copy it there from yzha/AlignScore on the hub."
            )
        backbone = _backbone_folder(folder, reporter)
        from clefkit_plugins.metrics.alignscore_network import AlignScorer

        scorer = AlignScorer(folder / _CHECKPOINT, backbone)

        def compare(evaluation: Evaluation[str], reporter: Reporter) -> list[float]:
            chunks = [_chunks(reference, split) for reference in evaluation.gold]
            claims = [split(candidate) for candidate in evaluation.predicted]
            rows = zip(claims, evaluation.predicted, evaluation.gold, strict=True)
            if empty := sum(not found and bool(caption or gold) for found, caption, gold in rows):
                reporter.warn(
                    f"alignscore: empty captions score 0 ({empty:,} of {len(claims):,}). "
                    "The organisers' scorer crashes on them."
                )
            return scorer.score(chunks, claims, reporter)

        return compare


def _sentence_splitter() -> Splitter:
    # There is no fallback: other rules split at other abbreviations, and so give other scores.
    try:
        from nltk.tokenize import PunktTokenizer

        split: Splitter = PunktTokenizer("english").tokenize
    except ImportError as error:
        raise UnavailableError(
            'AlignScore splits sentences with NLTK: pip install "nltk>=3.9.1", '
            "then python -m nltk.downloader punkt_tab"
        ) from error
    except (LookupError, OSError) as error:
        raise UnavailableError(
            "AlignScore needs NLTK's sentence model: python -m nltk.downloader punkt_tab"
        ) from error
    return split


def _has_backbone(folder: Path) -> bool:
    return all((folder / name).is_file() for name in _BACKBONE_FILES)


def _backbone_folder(folder: Path, reporter: Reporter) -> Path:
    if _has_backbone(folder):
        return folder
    config, tokenizer = _BACKBONE_FILES
    try:
        return fetch_model(_BACKBONE, reporter, weights=(tokenizer,), settings=(config,))
    except UnavailableError as error:
        raise UnavailableError(
            f"{error} That folder needs {_CHECKPOINT}, and RoBERTa's {config} and {tokenizer}."
        ) from error


def _chunks(reference: str, split: Splitter) -> list[str]:
    """Split into chunks of about 350 words at most, with equal numbers of sentences."""
    sentences = split(reference) or [""]
    size = max(len(sentences) // (len(reference.split()) // _CHUNK_WORDS + 1), 1)
    return [" ".join(sentences[start : start + size]) for start in range(0, len(sentences), size)]
