"""`init=@RUN` for the bundled taggers."""

from dataclasses import replace

import numpy as np
import pytest

import clefkit
from clefkit.api import UsageError
from clefkit.loader import registry
from support import build
from support.torch_taggers import Fitted, Small, few_images

HEAD = {"hidden": 8, "epochs": 1, "freeze": True, "warmup_steps": 0}
TINY = {"backbone": "test_resnet", "weights": "none", "image_size": 16, "lr": 0.05}
STILL = 1e-12  # A learning rate at which no weight moves.


def tagger(name, **options):
    return registry.configure(registry.find("tagger", name).cls, HEAD | options)


@pytest.fixture(scope="module")
def few(sample):
    return few_images(sample, train=48)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cnn", {"learn_gem_power": True, "freeze": False}),
        ("multitask", {}),
        ("contrastive", {"text_weights": "none", "mixed": True}),
        ("per-modality", {}),
    ],
)
def test_it_starts_with_the_runs_scores_for_the_shared_concepts(few, reporter, name, options):
    first = Fitted.of(tagger(name, **TINY, **options), few)
    assert first.facts.get("specialists", True)
    shared = few.concepts[::-1]
    again = tagger(name, **options | {"freeze": True}, init=first, lr=STILL, seed=1, epochs=2)
    second = Fitted.of(again, replace(few, concepts=("C9", *shared)), reporter)
    np.testing.assert_allclose(second.scores(shared), first.scores(shared), atol=1e-5)
    assert second.scores(["C9"]).mean() < first.scores().mean()
    assert not any("init=" in one for one in reporter.warnings)
    assert {one for one in reporter.notes if "init=" in one} == {
        "init=@first did not learn 1 of the concepts, whose rows start untrained: C9."
    }


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("multitask", {}, "no model like 'multitask'. It has cnn."),
        ("cnn", {"hidden": 4, "pooling": "max"}, "give pooling=gem,hidden=8. To take only its"),
        ("densenet", {}, "cannot start one of densenet121"),
    ],
)
def test_options_that_do_not_suit_the_run_are_refused(few, name, options, message):
    first = Fitted.of(tagger("cnn", **TINY), replace(few, train=few.train[:4], tune=few.tune[:2]))
    with pytest.raises(UsageError, match=message):
        Fitted.of(tagger(name, init=first, **options), few)
    with pytest.raises(UsageError, match="no model like 'small'"):
        Fitted.of(Small(init=first), few)


def test_each_member_starts_from_the_member_with_its_seed(sample, reporter):
    head = "cnn:hidden=8,epochs=1,freeze=true,image_size=16"
    tiny = "backbone=test_resnet,weights=none"
    options = {"ensemble": "mean", "members": 2}
    first = build(sample, f"{head},{tiny}", name="first", **options)
    second = build(sample, f"{head},init=@first,lr={STILL}", reporter=reporter, **options)
    losses = [
        [stage.facts["history"][0]["tune_loss"] for stage in run.manifest.stages[:2]]
        for run in (first, second)
    ]
    assert losses[1] == pytest.approx(losses[0])
    assert losses[0][0] != pytest.approx(losses[0][1])
    assert second.manifest.stages[0].models == {"init": "@first"}
    assert not [one for one in reporter.warnings if "init=" in one]


@pytest.mark.parametrize("option", ["brightness", "contrast"])
def test_augmentation_reaches_a_frozen_backbone(few, option):
    plain, changed = (Fitted.of(tagger("cnn", **TINY, **{option: by}), few) for by in (1e-9, 0.9))
    assert np.abs(plain.scores() - changed.scores()).max() > 1e-4


def test_contrastive_keeps_the_runs_choice_of_text_model(sample):
    quick = "freeze=true,epochs=1,hidden=8"
    tiny = "backbone=test_resnet,weights=none,image_size=16,text_weights=none"
    build(sample, f"contrastive:{quick},{tiny}", name="first")
    recipe = clefkit.Recipe(data=sample, taggers=[f"contrastive:{quick},init=@first"])
    assert clefkit.preview_run(recipe).recipe.taggers[0]["text_weights"] == "none"
