"""What a tagger's early stopping measures on the tune split."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from clefkit.api import Example, TaggerOptions, TrainingData, f1_from_counts
from clefkit.api.decisions.ranking import gold_sizes
from clefkit.distributed.group import map_over_processes
from clefkit.nn.training.batches import Batches

# At one fixed threshold, the first epochs can all score 0, and early stopping would end there.
_THRESHOLDS = [step / 20 for step in range(1, 20)]


def tune_criterion(
    options: TaggerOptions,
    examples: Sequence[Example],
    batches: Batches,
    probabilities: Callable[[Tensor], Tensor],
    data: TrainingData | None = None,
) -> Batches | Callable[[], float]:
    """Return the argument `tune` of `train` for the option `stop_on`.

    `batches` gives the `inputs` and the boolean `targets` of the tune split's `examples`.
    `probabilities` gets inputs on the CPU, and returns images x concepts. With the fit's `data`,
    the loss counts a concept as absent if no training image has it.
    """
    if options.stop_on == "loss":
        return _without_unseen_concepts(batches, data) if data else batches

    def count(starts: Sequence[int]) -> list[Tensor]:
        """Return each batch's true, predicted and gold positives: 3 x thresholds x images."""
        counted = []
        for start in starts:
            batch = batches.load(list(range(start, min(start + options.batch_size, batches.size))))
            scores, gold = probabilities(batch["inputs"]).cpu(), batch["targets"]
            chosen = scores > torch.tensor(_THRESHOLDS).view(-1, 1, 1)
            positives = (chosen & gold, chosen, gold.expand_as(chosen))
            counted.append(torch.stack([one.sum(2) for one in positives]))
        return counted

    def best_f1() -> float:
        starts = range(0, batches.size, options.batch_size)
        hits, predicted, gold = torch.cat(map_over_processes(count, starts), dim=2)
        if options.stop_on == "micro-f1":
            return float((2 * hits.sum(1) / (predicted + gold).sum(1).clamp(min=1)).max())
        sizes = gold_sizes([example.concepts for example in examples])
        return float(np.max(f1_from_counts(hits.numpy(), predicted.numpy(), sizes).mean(axis=1)))

    return best_f1


def _without_unseen_concepts(batches: Batches, data: TrainingData) -> Batches:
    """Clear the targets of the concepts that no training image has, as is common in a fold.

    Training can only lower their scores, so their loss rises in every epoch. On a small data set
    it outweighs what the model learns, and the first epoch would seem the best.
    """
    seen = torch.from_numpy(data.targets(data.train).any(axis=0))

    def load(at: Sequence[int]) -> dict[str, Tensor]:
        batch = batches.load(at)
        return {**batch, "targets": batch["targets"] & seen}

    return replace(batches, load=load)
