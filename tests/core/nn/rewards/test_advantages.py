"""The advantages and the loss of training on rewards, against examples worked by hand."""

import math
from types import SimpleNamespace

import pytest
import torch

from clefkit.api import ClefkitError, Example, Metric, RewardOptions, TrainingData, UsageError
from clefkit.loader import registry
from clefkit.nn import Hypothesis
from clefkit.nn.rewards.loss import RewardLoss, group_relative, self_critical
from clefkit.nn.rewards.scorers import Scorers
from clefkit_plugins.metrics.device import inference
from support.rewards import ADVANTAGES, one_grpo_step

NAN = math.nan


def of_one_image(*rewards):
    return torch.tensor(rewards, dtype=torch.float64)[..., None]


def advantages(rewards, *weights):
    return group_relative(rewards, torch.tensor(weights))[:, 0].tolist()


def scorers(specs, judge=None):
    class Toy(Metric):
        name, task = "toy", "captions"

        def measure(self, evaluation, reporter):
            return judge(evaluation)

    metric = Toy()
    create = (lambda spec: metric) if judge else lambda spec: registry.create("metric", spec)
    data = TrainingData(train=[], tune=[], names={"C1": "Lung"})
    return Scorers(specs, data, SimpleNamespace(metric=create))


def examples(*captions):
    return [Example(id=one, path=None, digest=one, caption=one) for one in captions]


def test_each_reward_is_standardised_in_its_group_and_then_weighted():
    # With Bessel's correction the deviations are 0.2 and 0.01, and TRL adds 0.0001 to each.
    rewards = of_one_image([0.2, 0.4, 0.6], [0.86, 0.84, 0.85])
    first, second = 0.2 / 0.2001, 0.01 / 0.0101
    expected = [-3 * first + second, -second, 3 * first]
    assert advantages(rewards, 3, 1) == pytest.approx(expected)


def test_a_tie_or_a_value_that_was_left_out_teaches_nothing():
    rewards = of_one_image([0.1, 0.1, 0.1], [NAN, NAN, NAN], [NAN, 1, NAN], [1, NAN, 0])
    assert advantages(rewards, 1, 1, 1, 2) == pytest.approx([2**0.5, 0, -(2**0.5)], abs=1e-3)


@pytest.mark.parametrize(
    "division",
    [
        {},
        {"accumulate": 2},
        {"largest": lambda with_gradients: 1, "accumulate": 2},
        {"largest": lambda with_gradients: 2 if with_gradients else 4},
        {"largest": lambda with_gradients: 1 if with_gradients else 2, "accumulate": 2},
    ],
    ids=["whole", "parts", "preview too large", "whole too large", "parts too large"],
)
def test_advantages_are_standardised_over_the_whole_batch_however_it_is_divided(division):
    found, _ = one_grpo_step("step", **division)
    torch.testing.assert_close(found, ADVANTAGES, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("accumulate", "passes"), [(1, 1), (2, 2)])
def test_a_sample_is_scored_once_and_rescored_under_the_same_augmentation(accumulate, passes):
    _, trainer = one_grpo_step("step", accumulate=accumulate)
    assert sorted(map(int, trainer.scored)) == list(range(12))
    noise = trainer.table.noise.values()
    assert [len(own) for own in noise] == [passes] * 4
    assert len({value for own in noise for value in own}) == 4


def test_the_self_critical_baseline_is_the_greedy_caption():
    rewards = torch.tensor([[[0.5, 0.1, NAN], [0.25, 0.35, 0.3]]])
    assert self_critical(rewards)[0].tolist() == pytest.approx([0.25, -0.25, 0])


class TwoCaptions:
    """A policy that draws `lung` and `a scan`. Each token's log-probability is a weight."""

    def __init__(self):
        self.weights = torch.nn.Parameter(torch.tensor([-1.0, -2.0, -3.0]))

    def decode(self, options, seeds=()):
        return [[Hypothesis(0, [0]), Hypothesis(0, [1, 2])]]

    def text(self, tokens):
        return " ".join(["lung", "a", "scan"][token] for token in tokens)

    def log_probs(self, captions):
        return self.weights[[token for (tokens,) in captions for token in tokens]]

    def cross_entropy(self):
        return -self.weights[0]


def test_the_loss_adds_the_policy_gradient_the_kl_term_and_cross_entropy():
    policy = TwoCaptions()
    options = RewardOptions(loss="grpo", group_size=2, kl_weight=0.5, cross_entropy_share=0.2)
    loss = RewardLoss(options, 5, [policy.weights], scorers(["rouge1"]), examples("lung"))
    policy.weights.data = torch.tensor([-1.0, -2.0, -1.0])  # Training has moved `scan` by 2.
    loss(policy, torch.tensor([0])).backward()
    # Two values are each 0.707 deviations from their mean, and the loss is the mean of the two.
    advantage = 0.5**0.5
    expected = [0.8 * -advantage / 2 - 0.2, 0.8 * advantage / 2, 0.8 * (advantage + 0.5 * 2) / 2]
    assert policy.weights.grad.tolist() == pytest.approx(expected, abs=1e-4)
    assert policy.weights.tolist() == [-1, -2, -1]


class TwoImages:
    """Draws the same three captions for each of two images. Each sample has its own weight."""

    texts = ("lung", "a scan", "no")

    def __init__(self):
        self.weights = torch.nn.Parameter(torch.zeros(2, 3))

    def decode(self, options, seeds=()):
        return [[Hypothesis(0, [3 * image + at]) for at in range(3)] for image in range(2)]

    def text(self, tokens):
        return self.texts[tokens[0] % 3]

    def log_probs(self, captions):
        return self.weights.flatten()[[token for row in captions for (token,) in row]]


def test_each_sample_is_scored_against_its_own_images_reference_by_every_reward():
    policy, gold = TwoImages(), examples("unused", "a scan of lung", "no")
    reward = "rouge1+concept_f1:weight=3"
    options = RewardOptions(loss="grpo", group_size=3, kl_weight=0, reward=reward)
    RewardLoss(options, 5, [], scorers(options.rewards()), gold)(
        policy, torch.tensor([1, 2])
    ).backward()
    # For the first image ROUGE-1 is (2/5, 2/3, 0) and concept F1 (1, 0, 0), so they disagree.
    rouge, concepts = torch.tensor([[0.1622, 1.1355, -1.2978], [1.4142, -0.7071, -0.7071]])
    # The second's reference names no concept, and its ROUGE-1 is (0, 0, 1).
    summed = torch.stack([rouge + 3 * concepts, concepts.flip(0)])
    torch.testing.assert_close(-6 * policy.weights.grad, summed / summed.std(), atol=1e-3, rtol=0)


def test_tune_has_the_weighted_mean_of_the_rewards_and_each_of_them():
    weights = {"rouge1": 3, "concept_f1": 1}
    found = scorers(weights).on_tune(weights, examples("left lung", "a scan"), ["lung", "no"])
    expected = {"score": 0.5, "score_rouge1": 1 / 3, "score_concept_f1": 1}
    assert found == pytest.approx(expected)


def test_a_rewards_network_runs_in_half_precision_only_when_asked():
    def judge(evaluation):
        with inference():
            return [float((torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.bfloat16)]

    toy, gold = scorers(["toy"], judge), examples("a")
    assert toy.score(["toy"], gold, ["a"], torch.bfloat16).item() == 1
    assert toy.on_tune({"toy": 1}, gold, ["a"]) == {"score": 0}


def test_a_reward_that_overflows_is_computed_again_in_fp32():
    toy = scorers(["toy"], lambda _: [(torch.full((1, 1), 1e5) @ torch.ones(1, 1)).item()])
    assert toy.score(["toy"], examples("a"), ["a"], torch.float16).item() == 1e5
    toy = scorers(["toy"], lambda _: [math.inf])
    with pytest.raises(ClefkitError, match="toy"):
        toy.score(["toy"], examples("a"), ["a"], torch.float16)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cnn-rnn:loss=grpo", "init=@RUN, or train it first with sft_epochs=N"),
        ("cnn-rnn:sft_epochs=2", "sft_epochs matters only with loss=scst or grpo"),
        ("cnn-rnn:loss=scst,sft_epochs=1,kl_weight=1", "kl_weight matters only with loss=grpo"),
        ("cnn-rnn:loss=scst,sft_epochs=1,reward=rouge1+bleu", "for a sum, use loss=grpo"),
        ("cnn-rnn:loss=grpo,sft_epochs=1,reward=rouge1:weight=0", "reward has weight=0"),
        ("cnn-rnn:loss=grpo,sft_epochs=1,group_size=1", "group_size"),
        ("vlm:loss=grpo", "loss matters only with finetune=lora or whole"),
    ],
)
def test_options_that_cannot_work_are_refused(spec, message):
    with pytest.raises(UsageError, match=message):
        registry.create("captioner", spec)


def test_a_plus_within_a_rewards_spec_can_be_escaped():
    spec = "bertscore:model=/models/a+b,layer=2"
    assert RewardOptions(loss="scst", reward=spec.replace("+", r"\+")).rewards() == {spec: 1}
