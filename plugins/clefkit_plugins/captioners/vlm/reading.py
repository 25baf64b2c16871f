"""Takes the captions out of a vision-language model's replies, and counts those that have none."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from clefkit.api import ClefkitError, Reporter
from clefkit.nn import CaptionTokenizer, Hypothesis
from clefkit_plugins.captioners.vlm.decoding import VlmGenerator

WITHOUT_THINKING = (
    "Use a version of it that does not think, add finetune=lora, or prompt it through `served`."
)
_TRIAL_IMAGES = 20


class ReplyReader:
    """Reads a generator's replies, for prediction, for tune and for rewards."""

    def __init__(
        self, generator: VlmGenerator, tokenizer: CaptionTokenizer, reporter: Reporter
    ) -> None:
        self._generator, self._tokenizer, self._reporter = generator, tokenizer, reporter
        self._replies = 0
        self._failures: Counter[str] = Counter()

    def text(self, tokens: Sequence[int]) -> str:
        """Return the caption in a reply. It is empty if the reply has none."""
        reading = self._generator.read(tokens, self._tokenizer)
        self._replies += 1
        if not reading.caption:
            # Being cut off is never the cause, as such a reply still gives its start.
            fault = "unclear" if reading.fault == "cut_off" else str(reading.fault)
            self._failures["thinking" if reading.thinks else fault] += 1
        return reading.caption

    def candidates(self, found: Iterable[list[Hypothesis]], count: int) -> Iterator[list[str]]:
        """Yield each image's best `count` captions. Stop if the first images get none."""
        for images, hypotheses in enumerate(found, 1):
            captions = filter(None, (self.text(hypothesis.tokens) for hypothesis in hypotheses))
            best = list(islice(captions, count))
            if images == _TRIAL_IMAGES and 0 < self._failures.total() == self._replies:
                raise ClefkitError(f"{self._summary('of the model')}. {self._remedy()}")
            yield best
        self.report("of the model", "and are left out")

    def report(self, source: str, result: str) -> None:
        """Warn of the replies that had no caption, if any."""
        if self._failures:
            self._reporter.warn(f"{self._summary(source)}, {result}. {self._remedy()}")

    def _summary(self, source: str) -> str:
        faults = ", ".join(f"{count:,} {fault}" for fault, count in self._failures.most_common())
        counts = f"{self._failures.total():,} of {self._replies:,}"
        return f"{counts} replies {source} had no clear caption ({faults})"

    def _remedy(self) -> str:
        if "thinking" in self._failures:
            return f"The model thinks before it answers. {WITHOUT_THINKING}"
        return "Try a prompt that asks for the caption alone, or more fine-tuning."
