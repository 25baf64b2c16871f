"""`finetune=lora` in bundled and users' taggers: its two phases, its options, and what is kept."""

import os
import signal
import sys
from collections import OrderedDict
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn

import clefkit
from clefkit.api import UnavailableError, UsageError
from clefkit.api.tagging import lora_rank_of
from clefkit.loader import registry
from clefkit.nn import Backbone, kept_encoder
from clefkit.nn.backbones.lora import linear_weights
from clefkit.nn.tagger import adapting
from clefkit.nn.training.trainer import Trainer
from clefkit.nn.user_network import read_weights
from clefkit.pipeline.recipe.options import Settings
from clefkit.pipeline.recipe.plan import make_plan
from clefkit_plugins.taggers import Cnn
from support import Recorder, build
from support.torch_taggers import Fitted, OwnVit, Small, few_images, tagger_of
from support.training import assert_same, interrupting

pytest.importorskip("peft")

PROBE_EPOCHS = adapting._FEWEST_PROBE_EPOCHS
TINY = {"backbone": "test_vit", "weights": "none", "image_size": 32, "epochs": 1, "batch_size": 8}
LORA = TINY | {"finetune": "lora", "precision": "fp32"}
PIXELS = torch.randint(256, (2, 3, 32, 32), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _short_probe(monkeypatch):
    monkeypatch.setattr(adapting, "_FEWEST_PROBE_EPOCHS", 1)


@pytest.fixture(scope="module")
def few(sample):
    return few_images(sample)


def stored(fitted):
    files = sorted(fitted.folder.rglob("*.safetensors"))
    return {str(file.relative_to(fitted.folder)): load_file(file) for file in files}


def test_the_probe_comes_first_and_only_adapters_and_head_are_trained_and_stored(few, monkeypatch):
    probe = Fitted.of(Cnn(**LORA | {"finetune": "none"}, lr_decay=1), few)
    seen, release = [], Trainer.release

    def look(trainer):
        rates = [group["lr"] for group in trainer.optimizer.param_groups]
        seen.append((rates, set(trainer.model.state_dict())))
        if trainer.model.body.backbone:
            look.trained = trainer.model.body.backbone(PIXELS).grid.detach()
        release(trainer)

    monkeypatch.setattr(Trainer, "release", look)
    lora = Fitted.of(Cnn(**LORA, lr_decay=1, rotate=5), few)
    assert lora.facts["history"] == probe.facts["history"]
    assert lora.facts["best_epoch_2"] == 1
    assert [seen[0][0], seen[-1][0]] == [[1e-3], pytest.approx([1e-4, 2e-4])]
    of_backbone = [name for name in seen[-1][1] if name.startswith("body.backbone")]
    assert len(of_backbone) == 2 * 4 * 6
    assert all(".lora_" in name for name in of_backbone)

    base, kept = (kept_encoder(fitted.folder) for fitted in (probe, lora))
    assert (kept / "backbone.safetensors").samefile(base / "backbone.safetensors")
    assert stored(lora).keys() - stored(probe).keys() == {"backbone/adapters/001.safetensors"}
    for name in ("centre", "spread"):
        assert_same(*(stored(fitted)["head.safetensors"][name] for fitted in (probe, lora)))
    monkeypatch.setitem(sys.modules, "peft", None)
    adapted = Backbone.load(kept)(PIXELS).grid
    torch.testing.assert_close(adapted, look.trained, atol=1e-4, rtol=0)
    assert not torch.allclose(adapted, Backbone.load(base)(PIXELS).grid, atol=1e-2)
    assert np.isfinite(lora.scores()).all()


def test_few_epochs_for_the_adapters_do_not_cut_the_probe_short(few, monkeypatch):
    monkeypatch.setattr(adapting, "_FEWEST_PROBE_EPOCHS", PROBE_EPOCHS)
    multitask = registry.find("tagger", "multitask").cls  # Its head has a row for each epoch.
    facts = Fitted.of(multitask(**LORA, patience=20), few).facts
    assert (facts["history"][-1]["epoch"], facts["history_2"][-1]["epoch"]) == (10, 1)


@pytest.mark.parametrize("options", [{}, {"learn_gem_power": True}], ids=["own", "gem"])
def test_the_adapters_start_from_the_probes_own_features_and_loss(few, options):
    with_own_embedding = {"backbone": "test_vit3"}
    facts = Fitted.of(Cnn(**LORA | with_own_embedding | options), few).facts
    probe, start = facts["history"][-1], facts["history_2"][0]
    assert start["tune_loss"] == pytest.approx(probe["tune_loss"], rel=1e-4)


def test_the_probe_takes_whole_batches_where_the_backbone_needs_smaller_ones(few):
    whole, parts = (Fitted.of(Cnn(**LORA, accumulate=count), few).facts for count in (1, 4))
    assert parts["history"] == whole["history"]


def test_the_probe_is_kept_if_no_epoch_beats_it(few):
    probe, reporter = Fitted.of(Cnn(**LORA | {"finetune": "none", "epochs": 3}), few), Recorder()
    lora = Fitted.of(Cnn(**LORA | {"epochs": 3}, patience=1, backbone_lr=10), few, reporter)
    assert lora.facts["history"] == probe.facts["history"]
    assert lora.facts["best_epoch_2"] == 0
    assert "No epoch of LoRA beat" in reporter.warnings[-1]
    assert_same(stored(lora), stored(probe))
    np.testing.assert_allclose(lora.scores(), probe.scores(), atol=1e-5)


@pytest.mark.parametrize("is_own", [False, True], ids=["multitask", "own network"])
def test_a_fit_that_is_interrupted_in_both_phases_resumes_exactly(few, monkeypatch, is_own):
    options = {"epochs": 2, "ema": 0.5, "rotate": 5, "weight_step": 0.1, "warmup_steps": 0}
    tagger = registry.find("tagger", "multitask").cls(**LORA | options, loss="asymmetric")
    if is_own:
        tagger = OwnVit(finetune="lora", epochs=2, batch_size=8)
    Path("whole").mkdir()
    with chdir("whole"):
        whole = stored(Fitted.of(tagger, few))
    steps, take = [], Trainer.step

    def interrupted(*arguments):
        steps.append(None)
        os.kill(os.getpid(), signal.SIGINT * (len(steps) in (2, 8)))
        return take(*arguments)

    monkeypatch.setattr(Trainer, "step", interrupted)
    for _ in range(2):
        with interrupting(signal.SIGINT), pytest.raises(KeyboardInterrupt):
            Fitted.of(tagger, few)
    assert_same(stored(Fitted.of(tagger, few)), whole)
    assert len(steps) == 12
    assert any("adapters" in file for file in whole)


def test_init_leads_to_lora_and_from_it(few):
    still = {"lr": 1e-12, "epochs": 1, "precision": "fp32"}
    first = Fitted.of(Cnn(**LORA | {"finetune": "whole"}), few)
    lora = Fitted.of(Cnn(finetune="lora", init=first, epochs=1, lr=1e-4, precision="fp32"), few)
    assert lora.facts["best_epoch_2"] == 1
    for more in ({"finetune": "none"}, {}, {"finetune": "lora", "backbone_lr": 1e-12}):
        again = Fitted.of(Cnn(init=lora, **still, **more), few)
        np.testing.assert_allclose(again.scores(), lora.scores(), atol=1e-5)


def test_the_first_layers_may_stay_without_adapters(few):
    adapters = stored(Fitted.of(Cnn(**LORA, freeze_layers=32, lora_rank=3), few))
    shapes = {k: v.shape for k, v in adapters["backbone/adapters/001.safetensors"].items()}
    assert {name.split(".")[1] for name in shapes} == {"5"}
    assert shapes["blocks.5.attn.qkv.weight/down"] == (3, 64)


@pytest.mark.trial
def test_a_run_with_a_final_fit_gives_its_adapted_encoder_to_another(sample):
    vit = "backbone=test_vit,weights=none,image_size=16"
    tagger = f"contrastive:{vit},finetune=lora,epochs=1,batch_size=128,stop_on=f1"
    settings = {"text_weights": "none", "learn_k": True, "split.final": True}
    run = build(sample, tagger, name="lora", settings=settings)
    assert {"history", "history_2", "history_3"} <= run.manifest.stages[0].facts.keys()
    for spec in ("encoder=@lora", vit):
        build(sample, f"knn:{spec}")
    rows = [np.load(file) for file in Path().rglob("shared-features/*/files/rows.npy")]
    largest = [one["mean"] for one in rows if len(one) == max(map(len, rows))]
    assert len(largest) == 2
    assert not np.allclose(*largest, atol=1e-3)


def with_a_head(concepts, _):
    vit = timm.create_model("test_vit", img_size=16, depth=1, num_classes=0)
    return nn.Sequential(OrderedDict(backbone=vit, head=nn.Linear(64, len(concepts))))


class OfTransformers(nn.Module):
    def __init__(self, concepts, _):
        from transformers import ViTConfig, ViTForImageClassification

        super().__init__()
        sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8, "patch_size": 8}
        config = ViTConfig(image_size=16, num_labels=len(concepts), **sizes)
        self.model = ViTForImageClassification(config)

    def forward(self, pixels):
        return self.model(pixels).logits


@pytest.mark.parametrize("make", [with_a_head, OwnVit().make_network, OfTransformers])
def test_a_whole_network_trains_its_head_and_then_its_linear_maps(few, make):
    torch.manual_seed(0)
    start = make(few.concepts, True)
    *_, weight, bias = start.state_dict()
    for finetune, expected in {"none": {weight}, "lora": set(linear_weights(start))}.items():
        fitted = Fitted.of(tagger_of(make, finetune=finetune), few)
        weights = read_weights(fitted.folder)
        changed = {k for k, v in start.state_dict().items() if not torch.equal(v, weights[k])}
        assert changed == expected | {bias}
    assert stored(fitted)["network.safetensors"].keys() == {weight, bias}
    assert (fitted.folder / "base/network.safetensors").stat().st_nlink == 2
    assert np.isfinite(fitted.scores()).all()


def test_what_cannot_be_adapted_is_refused_before_training(few, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: pytest.fail("It trained."))
    resnet = {"backbone": "test_resnet", "weights": "none"}
    for tagger, message in [
        (Cnn(**LORA | resnet), "test_resnet has no attention layer"),
        (Small(finetune="lora"), "Call the pretrained submodule `backbone`.*BackboneTagger"),
        (
            tagger_of(
                lambda cuis, _: timm.create_model("test_resnet", num_classes=len(cuis)),
                finetune="lora",
            ),
            "no attention",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            Fitted.of(tagger, few)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(UnavailableError, match="extra `lora`"):
        Fitted.of(Cnn(finetune="lora"), few)


def planned(entry, config=None, settings=None, overrides=None):
    recipe = clefkit.Recipe(taggers=[entry], settings=settings or {})
    return make_plan(recipe, {"file": Settings(config or {})}, Settings(overrides or {}), None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("freeze=true,finetune=lora", "freeze=true contradicts finetune=lora"),
        ("freeze=false,finetune=none", "freeze=false contradicts finetune=none"),
        ("finetune=lora,backbone=resnet18+resnet34", "several backbones, which cannot be trained"),
        ("finetune=lora,embeddings=a.npz", "finetune=lora needs a backbone and pixels"),
        ("lora_rank=4", "lora_rank matters only with finetune=lora"),
    ],
)
def test_options_that_contradict_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        planned(f"cnn:{options}")


def test_freeze_and_finetune_are_one_option_which_the_later_source_decides():
    class Frozen(Cnn):
        freeze: bool = True

    class Adapted(Cnn):
        finetune: str = "lora"

    def chosen(*sources, **named):
        [tagger] = planned(*sources, **named).systems
        assert tagger.freeze == (tagger.finetune == "none")
        return tagger.finetune

    assert Cnn(freeze="yes") == Cnn(finetune="none")
    assert [Frozen().finetune, Frozen(finetune="lora").freeze] == ["none", False]
    assert [lora_rank_of(Adapted()), Adapted(freeze=True).finetune] == [8, "none"]
    for source in ("config", "settings"):
        assert chosen("cnn:finetune=lora", **{source: {"freeze": True}}) == "lora"
    assert chosen("cnn", settings={"finetune": "lora", "cnn.freeze": True}) == "none"
    for spec in ("cnn", "cnn:freeze=true", "cnn:finetune=lora"):
        [resolved] = planned(spec).entries()["taggers"]
        assert chosen(resolved) == chosen(spec)
        assert chosen(resolved, overrides={"freeze": "true"}) == "none"
        assert chosen(resolved, overrides={"finetune": "lora"}) == "lora"


def test_an_author_who_reads_fields_of_these_names_keeps_them(few):
    class Own(Small):
        finetune: str = "lora"
        lora_rank: int = 0

        def make_network(self, concepts, pretrained):
            assert (self.finetune, self.lora_rank) == ("lora", 0)
            return super().make_network(concepts, pretrained)

    class OnBackbone(Cnn):
        finetune: bool = True

    own = Fitted.of(Own(lora_rank=0), few)
    np.testing.assert_array_equal(own.scores(), Fitted.of(Small(), few).scores())
    assert "lora_rank" not in own.plugin.idle_options()
    assert OnBackbone(freeze=True).finetune is True
