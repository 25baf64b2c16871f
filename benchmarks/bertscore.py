"""Times the `bertscore` metric beside the bert-score package, on captions from a data folder.

    pip install bert-score
    python benchmarks/bertscore.py DATA_FOLDER

Each time covers loading the model from its folder, idf, encoding and matching, on one device.
Imports, the download and a warm-up call are not timed. bert-score gets all pairs in one call, at
its default batch size. Each side has its own process, as clefkit tunes the memory allocator.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from bert_score import BERTScorer

from clefkit.api import Evaluation, Reporter, clean_caption
from clefkit.data.tables.reader import read_table
from clefkit.nn import best_device
from clefkit_plugins.metrics.bertscore import BertScore
from clefkit_plugins.metrics.hub import fetch_model

MODEL = "FacebookAI/roberta-base"
LAYER = 10
CASES = ("nothing cached", "references cached")
WARM_UP = (["chest ct", "knee mri"], ["a liver cyst", "the spine"])

Texts = Sequence[str]


def draw_pairs(data: Path, count: int) -> tuple[Texts, Texts]:
    """Draw cleaned captions, all different, so that neither side gains from repeats."""
    tables = sorted([*data.glob("*caption*.csv"), *data.glob("*/caption*.csv")])
    labels = [label for table in tables for label in read_table(table, "captions").labels.values()]
    captions = sorted({clean_caption(str(label)).strip() for label in labels} - {""})
    if len(captions) < 2 * count:
        raise SystemExit(f"{data} has {len(captions):,} captions; {2 * count:,} are needed.")
    drawn = random.Random(0).sample(captions, 2 * count)
    return drawn[:count], drawn[count:]


def with_bert_score(model: Path, candidates: Texts, references: Texts) -> list[float]:
    # No worker processes for idf: starting them takes longer than the counting.
    scorer = BERTScorer(str(model), LAYER, idf=True, nthreads=0, lang="en")
    # Restore the leading space that bert-score asks for and transformers 5 ignores.
    scorer._tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    scorer.compute_idf(references)
    return scorer.score(candidates, references)[2].tolist()


def with_clefkit(model: Path, candidates: Texts, references: Texts, cache: Path) -> list[float]:
    ids = [str(index) for index in range(len(references))]
    evaluation = Evaluation(ids=ids, predicted=candidates, gold=references, cache=cache)
    return BertScore(model=str(model), layer=LAYER).measure(evaluation, Reporter())


def timed(work: Callable[[], list[float]]) -> tuple[float, list[float]]:
    start = time.perf_counter()
    values = work()
    return time.perf_counter() - start, values


def one_round(side: str, model: Path, *texts: Texts) -> dict[str, tuple[float, list[float]]]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if side == "bert-score":
        return {side: timed(partial(with_bert_score, model, *texts))}
    with tempfile.TemporaryDirectory() as cache:
        return {name: timed(partial(with_clefkit, model, *texts, Path(cache))) for name in CASES}


def fastest(model: Path, texts: tuple[Texts, Texts], rounds: int) -> dict[str, tuple]:
    """The sides take turns, so that a change in the machine's speed affects both."""
    spawn, results = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(1, spawn) as theirs, ProcessPoolExecutor(1, spawn) as ours:
        for pairs in [WARM_UP, *[texts] * rounds]:
            results.append(
                theirs.submit(one_round, "bert-score", model, *pairs).result()
                | ours.submit(one_round, "clefkit", model, *pairs).result()
            )
    return {name: min(one[name] for one in results[1:]) for name in results[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a data folder with tables of captions")
    parser.add_argument("--pairs", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=1, help="the fastest of each counts")
    arguments = parser.parse_args()
    if arguments.pairs < 2 or arguments.rounds < 1:
        parser.error("Give at least 2 pairs and 1 round.")

    texts = draw_pairs(arguments.data, arguments.pairs)
    best = fastest(fetch_model(MODEL, Reporter()), texts, arguments.rounds)

    print(f"{arguments.pairs:,} pairs, {MODEL}, {best_device()}, {torch.get_num_threads()} threads")
    their_seconds, their_values = best["bert-score"]
    print(f"{'bert-score':28}{their_seconds:7.1f} s")
    for name in CASES:
        seconds, values = best[name]
        difference = max(abs(a - b) for a, b in zip(values, their_values, strict=True))
        print(
            f"{'clefkit, ' + name:28}{seconds:7.1f} s {their_seconds / seconds:5.2f}x as fast, "
            f"largest difference {difference:.1e}"
        )


if __name__ == "__main__":
    main()
