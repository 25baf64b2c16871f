"""Rules for the two commonest faults of generated captions: repeats and cut-off endings."""

from collections.abc import Iterable
from pathlib import Path

from clefkit.api import Context, PostProcessor, Predictions
from clefkit.nn import is_finished, split_sentences


class Dedupe(PostProcessor):
    """Drops repeated sentences, and an unfinished last one. It needs no training."""

    name = "dedupe"
    tasks = ("captions",)

    keep_tail: bool = False
    """Keep a last sentence that has no full stop. A caption's only sentence is always kept.
    Many references end without a full stop, and a captioner trained on them does the same."""

    def stores_captions(self) -> bool:
        return False

    def revise(self, drafts: Predictions[str], folder: Path, context: Context) -> Iterable[str]:
        for caption in drafts.labels:
            sentences = split_sentences(caption)
            if len(sentences) > 1 and not self.keep_tail and not is_finished(sentences[-1]):
                sentences.pop()
            distinct: dict[str, str] = {}
            for sentence in sentences:
                distinct.setdefault(sentence.casefold().rstrip(".!? "), sentence)
            yield " ".join(distinct.values())
