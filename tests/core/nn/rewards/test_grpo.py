"""Each family of captioners under `loss=grpo`, on tiny models."""

from dataclasses import replace

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from clefkit.api import DecodingOptions, FittedModel, TrainingData, UsageError
from clefkit.nn.training import loop
from clefkit_plugins.captioners.vlm import loading
from clefkit_plugins.captioners.vlm.decoding import VlmGenerator
from clefkit_plugins.captioners.vlm.loading import image_encoders
from clefkit_plugins.captioners.vlm.losses import VlmRewardLoss
from support.captioning import ToyRun
from support.neural_captioners import CaptionerHarness
from support.tiny_vlms import FAMILIES
from support.vlm import VlmHarness

GRPO = {"loss": "grpo", "reward": "rouge1+concept_f1:weight=2", "group_size": 4, "train_tokens": 3}


@pytest.fixture(scope="module")
def neural(tmp_path_factory):
    return CaptionerHarness(tmp_path_factory.mktemp("neural"))


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    harness = VlmHarness(tmp_path_factory.mktemp("vlm"))
    model, processor = harness.model_and_processor("smolvlm")
    model.lm_head.weight.data *= 4  # LoRA leaves it frozen, and could make no token likely.
    harness.peaked = harness.root / "peaked"
    loading.save(model, processor, harness.peaked)
    return harness


def labelled(harness, caption_of):
    train, tune = (
        [replace(one, caption=caption_of(int(one.id))) for one in split]
        for split in (harness.data.train[:12], harness.data.tune)
    )
    return TrainingData(train=train, tune=tune, names={"C1": "l"})


def misleading(harness):
    """A model that is trained on this favours `s`, which earns nothing."""
    return labelled(harness, lambda number: "l" if number < 4 else "s")


def as_run(plugin, step):
    run = ToyRun()
    run.members = [FittedModel(plugin=plugin, folder=step.folder)]
    return run


@pytest.fixture(params=["gru", "bert", "lora", "whole"])
def fit(request, neural, vlm):
    """Return a function that trains a misled model by GRPO, and returns its step."""
    if (family := request.param) in ("gru", "bert"):
        start = neural.fit(family, misleading(neural), epochs=8, batch_size=6)
        data, options = labelled(neural, lambda _: "l"), {"lr": 0.01, "batch_size": 6}
        return lambda key=None: neural.fit(
            family, data, key, init=start, epochs=5, **GRPO | options
        )
    own = {"finetune": family, "weights": vlm.peaked}
    first = vlm.plugin("smolvlm", epochs=10, batch_size=12, lr_decay=0.5, **own)
    start = as_run(first, vlm.fit(first, misleading(vlm)))
    plugin = vlm.plugin("smolvlm", init=start, epochs=4, recompute=True, accumulate=2, **own | GRPO)
    return lambda key=None: vlm.fit(plugin, labelled(vlm, lambda _: "l"), key)


def test_it_raises_two_rewards_and_resumes_exactly(fit, monkeypatch, request):
    whole = fit()
    start, best = (whole.facts["history"][at] for at in (0, whole.facts["best_epoch"]))
    for curve in ("tune_score", "tune_score_rouge1", "tune_score_concept_f1"):
        assert (start[curve], best[curve]) == (0, 1)
    assert not whole.warnings

    def save_and_crash(path, trainer, state, save=loop.save_checkpoint):
        save(path, trainer, state)
        if (state.epochs_done, state.steps) == (1, 1):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(loop, "save_checkpoint", save_and_crash)
        with pytest.raises(KeyboardInterrupt):
            fit(request.node.name)
    resumed = fit(request.node.name)
    assert resumed.facts["history"] == whole.facts["history"]
    for file in whole.folder.rglob("*.safetensors"):
        assert file.read_bytes() == (resumed.folder / file.relative_to(whole.folder)).read_bytes()


def test_rewards_teach_each_image_its_own_caption(neural):
    start = neural.fit("gru", labelled(neural, lambda number: "ls"[number // 3 % 2]), epochs=4)
    data = neural.relabelled(lambda one: "l" if one.caption.startswith("CT") else "s")
    options = GRPO | {"reward": "rouge1", "train_tokens": 20, "sample_tokens": 3, "kl_weight": 0}
    run = neural.fit("gru", data, init=start, epochs=8, **options)
    assert run.facts["history"][0]["tune_score"] < 1
    assert neural.caption(run, beams=1) == [[one.caption] for one in data.tune]


def test_sft_epochs_give_what_a_run_and_init_do(neural):
    data = labelled(neural, lambda number: "ls"[number % 3 == 0])
    start = neural.fit("gru", data, epochs=2, lr=0.02)
    in_two = neural.fit("gru", data, init=start, epochs=2, **GRPO)
    in_one = neural.fit("gru", data, sft_epochs=2, sft_lr=0.02, epochs=2, **GRPO)
    assert in_one.facts["history"] == start.facts["history"]
    assert in_one.facts["history_2"] == in_two.facts["history"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_vlm_encodes_an_image_once_and_rescores_what_it_drew(vlm, family):
    generator = VlmGenerator(*vlm.model_and_processor(family))
    prompts = ["Go.", "Go on." if generator.format.can_pad else "Go."]
    (encoder,), layers = image_encoders(generator.model), []
    sampling = DecodingOptions(top_p=1, max_tokens=4)

    def reward(policy, positions):
        with torch.no_grad():
            drawn = policy.decode(sampling, [[1, 2], [3, 4]])
        first_pass = len(layers)
        # A hypothesis's score is from before the bans. Only that of an empty caption stays.
        generator.vocabulary.banned.zero_()
        generator.vocabulary.is_word.fill_(True)
        samples = [one for row in zip(*drawn, strict=True) for one in row]
        log_probs = policy.log_probs(
            [[one.tokens for one in samples[at : at + 2]] for at in (0, 2)]
        )
        means = [one.mean().item() for one in log_probs.split([len(s.tokens) for s in samples])]
        assert means == pytest.approx([one.score for one in samples], abs=0.006)
        loss = log_probs.sum() + policy.cross_entropy()
        assert len(layers) == first_pass > 0
        return loss

    def count(module, *_):
        if module is not encoder and module in set(encoder.modules()):
            layers.append(module)

    loss = VlmRewardLoss(generator, str, [[5, generator.format.end]] * 2, 2, reward).train()
    inputs = generator.format.generation_inputs(vlm.pictures[:2], prompts, 4)
    with register_module_forward_hook(count):
        loss(**inputs, positions=torch.arange(2)).backward()
    assert any(weight.grad is not None for weight in encoder.parameters())
    assert "forward" not in vars(encoder)


def test_a_vlm_goes_on_only_from_a_model_that_suits_it(vlm):
    first = vlm.plugin("smolvlm", finetune="lora", lora_rank=2, prompt="Go.")
    start = as_run(first, vlm.fit(first))
    whole = vlm.plugin("smolvlm", finetune="whole", init=start, lr=1e-12)
    merged = vlm.fit(whole)
    as_first = whole.model_copy(update={"prompt": "Go."})
    assert vlm.caption(as_first, merged.folder) == vlm.caption(first, start.members[0].folder)
    with pytest.raises(UsageError, match="whose model has lora_rank=2"):
        vlm.fit(vlm.plugin("smolvlm", finetune="lora", lora_rank=4, init=start))
    second = vlm.plugin("smolvlm", finetune="lora", init=start)
    third = vlm.plugin(
        "smolvlm", finetune="lora", lora_rank=4, init=as_run(second, vlm.fit(second))
    )
    with pytest.raises(UsageError, match="whose model has lora_rank=2"):
        vlm.fit(third)
    with pytest.raises(UsageError, match="no model like 'vlm'"):
        vlm.fit(vlm.plugin("smolvlm", finetune="lora", init=ToyRun()))
