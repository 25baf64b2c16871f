"""Times an epoch of `cnn-rnn` and its decoding, on made-up captions and on ten times as many.

python benchmarks/vocabulary.py                        with the default limit on the vocabulary
python benchmarks/vocabulary.py --max-vocabulary none  with every word that occurs four times
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

import clefkit
from clefkit.api import Reporter
from clefkit.nn.generation.word_vocabulary import WordVocabulary

# The Zipf-Mandelbrot law and the log-normal lengths are fitted to roco-mini's training captions.
# From 400 to 3,226 captions, the number of words that occur four times is within 3% of theirs, and
# grows as the text's length to the power 0.77.
WORDS, EXPONENT, SHIFT = 200_000, 1.372, 48
LOG_LENGTH, LOG_LENGTH_SPREAD = 2.99, 0.71
SHARES = {"train": 1, "valid": 0.2, "test": 0.01}

# The backbone's features are cached, and not timed. Random words teach no length, so it is fixed.
CAPTIONER = "cnn-rnn:backbone=test_resnet,weights=none,image_size=32,min_tokens=20,max_tokens=20"


class Stopwatch(Reporter):
    """Adds up the seconds under each progress bar, less those under the bars within it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.seconds = clock, Counter[str]()

    def warn(self, message: str) -> None:
        """Ignore the warnings about a model that has learned nothing."""

    @contextmanager
    def progress(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        started, counted = self.clock(), self.seconds.total()
        yield lambda count: None
        self.seconds[description] += self.clock() - started - (self.seconds.total() - counted)

    def total(self, title: str) -> float:
        return sum(seconds for bar, seconds in self.seconds.items() if title in bar)


def generate(folder: Path, size: int) -> int:
    """Write a data set. Return the size of its training captions' vocabulary, with no limit."""
    rng, captions = np.random.default_rng(0), {}
    weights = (np.arange(1, WORDS + 1) + SHIFT) ** -EXPONENT
    for split, share in SHARES.items():
        (folder / split).mkdir(parents=True)
        lengths = np.ceil(rng.lognormal(LOG_LENGTH, LOG_LENGTH_SPREAD, round(share * size)))
        ends = lengths.astype(int).cumsum()
        rows = np.split(rng.choice(WORDS, ends[-1], p=weights / weights.sum()), ends[:-1])
        captions[split] = [" ".join(f"w{word}" for word in row) for row in rows]
        for number in range(len(rows)):
            pixels = rng.integers(256, size=(32, 32), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / split / f"{split}_{number}.jpg")
        if split != "test":
            lines = (f"{split}_{at},{caption}\n" for at, caption in enumerate(captions[split]))
            (folder / f"{split}_captions.csv").write_text("ID,Caption\n" + "".join(lines))
    return len(WordVocabulary().extended(captions["train"], min_count=4))


def measure(data: Path, spec: str, clock: Callable[[], float]) -> np.ndarray:
    """Return the seconds of an epoch, and of decoding tune, valid and test."""
    watch = Stopwatch(clock)
    with tempfile.TemporaryDirectory() as runs:
        recipe = clefkit.Recipe(data=data, captioners=[f"{spec},epochs=1"])
        clefkit.build_run(recipe, runs=runs, trial=False, reporter=watch)
    return np.array([watch.total("epoch 1/1"), watch.total("cnn-rnn: predicting")])


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--captions", type=int, default=3226, help="the smaller size")
    parser.add_argument("--max-vocabulary", help="in place of the default")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    given = parser.parse_args()
    clock = time.process_time if given.cpu_time else time.perf_counter
    spec = CAPTIONER + (f",max_vocabulary={given.max_vocabulary}" if given.max_vocabulary else "")
    tiny, small, large = sizes = 100, given.captions, 10 * given.captions
    words = {size: generate(folder / str(size), size) for size in sizes}
    measure(folder / str(tiny), spec, clock)  # A first build also pays for torch's start.
    # The short build runs on both sides of the long one, in case the machine's speed drifts.
    before, long, after = (measure(folder / str(n), spec, clock) for n in (small, large, small))
    short = (before + after) / 2
    for size, (epoch, decoding) in ((small, short), (large, long)):
        print(
            f"{size:,} captions, with {words[size]:,} words that occur four times: "
            f"an epoch {epoch:.1f} s, decoding {decoding:.1f} s"
        )
    print("ratios: an epoch {:.1f}, decoding {:.1f}".format(*long / short))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
