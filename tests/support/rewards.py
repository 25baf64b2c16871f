"""A policy with given samples and rewards, whose gradient shows each sample's advantage."""

from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from clefkit.api import Example, Reporter, RewardOptions, TrainingData
from clefkit.nn import Batches, CaptionTrainer, Hypothesis
from clefkit.store.steps import StepCache
from support.training import run_out_of_memory

# Images x rewards x samples. `None` is a value that the metric leaves out.
REWARDS = [
    [[0.1, 0.2, 0.3], [1, 0, 0.5]],
    [[0.7, 0.7, 0.7], [0, 2, 4]],
    [[0.9, 0.5, 0.1], [None] * 3],
    [[None] * 3, [None] * 3],
]
# Standardised, each reward is -1, 0 and 1 in some order, or nothing. Under the weights 2 and 1,
SUMS = [[-1, -1, 2], [-1, 0, 1], [2, 0, -2], [0, 0, 0]]
# and the nine samples that have a reward have the variance 16 / 8.
ADVANTAGES = torch.tensor(SUMS) / 2**0.5


class Table(nn.Module):
    """Sample `s` of image `i` is the one token `3i + s`, and has a weight of its own."""

    def __init__(self, reward, largest):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(12))
        self.reward, self.largest, self.noise = reward, largest, {}

    def forward(self, positions):
        run_out_of_memory(len(positions) > self.largest(torch.is_grad_enabled()))
        self.images = positions.tolist()
        for image in self.images:
            self.noise.setdefault(image, []).append(torch.rand(()).item())
        return self.reward(self, positions)

    def decode(self, options, seeds=()):
        return [[Hypothesis(0, [3 * image + at]) for at in range(3)] for image in self.images]

    def text(self, tokens):
        return str(tokens[0])

    def log_probs(self, captions):
        return self.weights[[token for row in captions for (token,) in row]]


class TableTrainer(CaptionTrainer):
    def __init__(self, largest, *arguments):
        super().__init__(*arguments)
        self.largest, self.scored = largest, []

    @property
    def _scorers(self):
        def score(specs, examples, texts, dtype):
            self.scored += texts
            values = [[row[int(text) % 3] for row in REWARDS[int(text) // 3]] for text in texts]
            return torch.tensor([[torch.nan if v is None else v for v in row] for row in values]).T

        return SimpleNamespace(
            score=lambda *call: score(*call).contiguous(), on_tune=lambda *_: {"score": 0}
        )

    def loss(self, reward):
        self.table = Table(reward, self.largest)
        return self.table

    def batches(self, split, *, for_rewards=False):
        return Batches(len(REWARDS), lambda batch: {"positions": torch.tensor(batch)})

    def tune_captions(self, positions, options):
        return [""] * len(positions)

    def held_weights(self):
        return []


def one_grpo_step(key, largest=lambda with_gradients: 4, **options):
    """Take a step on all four images. Return the advantages that it used, and the trainer.

    A micro-batch of more than `largest(with_gradients)` images runs out of memory.
    """
    usual = {"loss": "grpo", "reward": "rouge1:weight=2+bleu", "group_size": 3, "kl_weight": 0}
    settings = RewardOptions(epochs=1, batch_size=4, precision="fp32", **usual | options)
    examples = [Example(id=str(at), path=None, digest=str(at), caption="a") for at in range(4)]
    found = []

    def keep_gradient(optimizer, *_):
        found.append(-12 * optimizer.param_groups[0]["params"][0].grad.cpu().view(4, 3))

    def work(folder, step):
        data = TrainingData(train=examples, tune=examples)
        trainer = TableTrainer(largest, settings, 0, data, step)
        with register_optimizer_step_pre_hook(keep_gradient):
            trainer.run()
        found.append(trainer)

    StepCache(Path("cache"), Reporter()).run("fit", {"key": key}, work)
    return found
