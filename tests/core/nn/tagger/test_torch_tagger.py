"""`TorchTagger`: what its network gets, what comes back, and what an author is told."""

import importlib
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn

import clefkit
from clefkit.api import ClefkitError, UnavailableError, UsageError, f1_from_sets
from clefkit.nn.training.trainer import Trainer
from clefkit.store.steps import StepCache
from clefkit.testing import check_plugin
from support import build, rows
from support.torch_taggers import Fitted, Small, few_images, tagger_of

PIXELS = 3 * 16 * 16
STILL = 1e-12  # A learning rate at which no weight moves.


@pytest.fixture(scope="module")
def few(sample):
    return few_images(sample)


class Then(nn.Module):
    """A linear classifier, and then any function of its logits."""

    def __init__(self, outputs, function=None):
        super().__init__()
        self.linear, self.function = nn.Linear(PIXELS, outputs), function

    def forward(self, images):
        logits = self.linear(images.view(len(images), -1))
        return self.function(logits) if self.function else logits


def linear(function=None, **options):
    return tagger_of(lambda concepts, _: Then(len(concepts), function), **options)


def weights_of(fitted):
    return load_file(fitted.folder / "network.safetensors")


def test_it_learns_predicts_again_and_starts_another_run(sample, install, reporter):
    install("small", "support.torch_taggers")
    run = build(sample, "small:epochs=4,lr=0.02,loss=focal,contrast=0.1,stop_on=f1", name="first")
    assert run.scores.scores["f1"] > run.scores.baseline.valid["f1"] + 0.2

    spec = f"small:init=@first,lr={STILL},min_count=30"
    second = build(sample, spec, settings={"split.seed": 5}, reporter=reporter)
    assert second.manifest.stages[0].facts["weights"] == "@first"
    for folder in (run.folder, "runs/.cache/score", "runs/.cache/predict"):
        shutil.rmtree(folder)
    predicted = clefkit.predict(second, sample / "valid")
    assert {key: ";".join(cuis) for key, cuis in predicted.items()} == rows(
        second.folder / "run.csv"
    )


@pytest.mark.parametrize("options", [{}, {"pixel_mean": (0, 0.5, 1), "pixel_std": (1, 2, 0.5)}])
def test_scores_are_the_sigmoid_of_the_network_on_normalised_pixels(few, options):
    mean = options.get("pixel_mean", (0.485, 0.456, 0.406))
    std = options.get("pixel_std", (0.229, 0.224, 0.225))
    fitted = Fitted.of(linear(rotate=20, brightness=0.5, **options), few)
    weight, bias = (weights_of(fitted)[f"linear.{name}"].numpy() for name in ("weight", "bias"))

    def expected(view):
        squares = [view(one.open()).resize((16, 16), Image.Resampling.BICUBIC) for one in few.tune]
        inputs = ((np.stack(squares) / 255 - mean) / std).transpose(0, 3, 1, 2)
        return 1 / (1 + np.exp(-inputs.reshape(-1, PIXELS) @ weight.T - bias))

    plain, mirrored = expected(lambda image: image), expected(ImageOps.mirror)
    np.testing.assert_allclose(fitted.scores(), plain, atol=1e-5)
    with_tta = fitted.with_options(tta=("mirror",)).scores()
    np.testing.assert_allclose(with_tta, (plain + mirrored) / 2, atol=1e-5)


@pytest.mark.parametrize("option", [{"brightness": 0.5}, {"contrast": 0.5}, {"loss": "focal"}])
def test_an_option_reaches_the_training(few, option):
    plain, changed = (Fitted.of(linear(**options), few).scores() for options in ({}, option))
    assert np.abs(plain - changed).max() > 1e-4


def test_stopping_on_f1_keeps_the_epoch_with_the_best_f1_on_tune(few):
    fitted = Fitted.of(Small(stop_on="f1", epochs=3, lr=0.05, batch_size=5), few)
    scores, concepts = fitted.scores(), np.array(few.concepts)

    def f1(threshold):
        sets = (set(concepts[row > threshold]) for row in scores)
        return np.mean([*map(f1_from_sets, sets, (set(one.concepts) for one in few.tune))])

    best = max(epoch["tune_score"] for epoch in fitted.facts["history"])
    assert best == pytest.approx(max(f1(step / 20) for step in range(1, 20)))


def test_the_loss_can_be_a_module_made_from_the_data(few):
    class Weighted(Small):
        def make_loss(self, data):
            counts = torch.from_numpy(data.targets(data.train).sum(0))
            return nn.BCEWithLogitsLoss(pos_weight=len(data.train) / counts)

    fitted = Fitted.of(Weighted(), few)
    p, gold, weight = fitted.scores(), few.targets(few.tune), 24 / few.targets(few.train).sum(0)
    expected = -np.where(gold, weight * np.log(p), np.log(1 - p)).mean()
    assert fitted.facts["history"][0]["tune_loss"] == pytest.approx(expected, rel=1e-4)


def test_a_loss_for_each_image_is_refused(few):
    class Unreduced(Small):
        def make_loss(self, data):
            return nn.BCEWithLogitsLoss(reduction="none")

    with pytest.raises(ClefkitError, match=r"shape \(24, .* from `make_loss` .* the batch's mean"):
        Fitted.of(Unreduced(), few)


def test_an_interrupted_fit_resumes_and_ends_with_the_same_weights(
    few, tmp_path, reporter, monkeypatch
):
    tagger = Small(epochs=2, batch_size=12, brightness=0.3, stop_on="f1")
    expected, step, steps = weights_of(Fitted.of(tagger, few)), Trainer.step, []

    def failing_once(*arguments):
        steps.append(None)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return step(*arguments)

    def fit():
        cache = StepCache(tmp_path / "other", reporter)
        return cache.run("fit", {}, lambda folder, context: tagger.fit(few, folder, context))

    monkeypatch.setattr(Trainer, "step", failing_once)
    with pytest.raises(KeyboardInterrupt):
        fit()
    torch.testing.assert_close(weights_of(fit()), expected, rtol=0, atol=0)
    assert "Resuming after epoch 1." in reporter.notes


def test_tied_lazy_and_frozen_layers_are_stored_as_they_are(few):
    made = []

    def make(concepts, _):
        frozen, first, second = nn.BatchNorm2d(3), nn.Linear(6, 6), nn.Linear(6, 6)
        second.weight = first.weight
        layers = [frozen.requires_grad_(False), nn.Flatten(), nn.LazyLinear(6), first, second]
        made.append(nn.Sequential(*layers, nn.Linear(6, len(concepts))))
        return made[-1]

    Fitted.of(tagger_of(make), few).scores()
    trained, loaded = made
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict())
    assert loaded[3].weight is loaded[4].weight
    assert not loaded[0].running_mean.any()


def test_only_a_fit_from_the_start_asks_for_pretrained_weights(few):
    asked = []

    def make(concepts, pretrained):
        asked.append(pretrained)
        return Then(len(concepts))

    first = Fitted.of(tagger_of(make), few)
    first.scores()
    Fitted.of(tagger_of(make, init=first), few)
    assert asked == [True, False, False]


def test_a_failed_download_is_told_from_a_fault_in_the_code(few):
    def offline(concepts, pretrained):
        if pretrained:
            raise OSError("no route")
        return Then(len(concepts))

    with pytest.raises(UnavailableError, match=r"pretrained weights \(no route\)"):
        Fitted.of(tagger_of(offline), few)
    with pytest.raises(ZeroDivisionError):
        Fitted.of(tagger_of(lambda *_: 1 / 0), few)


def test_a_timm_models_pixel_statistics_are_applied_and_stored(few, reporter):
    config = {}

    def make(concepts, _):
        return timm.create_model("test_resnet", False, None, config, num_classes=len(concepts))

    halves = {"pixel_mean": (0.5,) * 3, "pixel_std": (0.5,) * 3}
    expected = Fitted.of(tagger_of(make, **halves), few).scores()
    auto = Fitted.of(tagger_of(make), few, reporter)
    assert auto.facts["pixel_std"] == "0.5,0.5,0.5"
    assert not reporter.warnings
    stated = Fitted.of(tagger_of(make, pixel_std="1,1,1"), few)
    assert (stated.facts["pixel_mean"], stated.facts["pixel_std"]) == ("0.5,0.5,0.5", "1.0,1.0,1.0")
    config["mean"] = (0, 0, 0)  # As in a later timm.
    np.testing.assert_array_equal(auto.scores(), expected)


def test_timm_models_that_differ_in_their_statistics_need_stated_ones(few):
    def make(concepts, _):
        other = {"pretrained_cfg_overlay": {"mean": (0, 0, 0)}}
        return nn.ModuleList(timm.create_model("test_resnet", **one) for one in ({}, other))

    with pytest.raises(UsageError, match=r"differ in pixel_mean: test_resnet expects \(0.5"):
        Fitted.of(tagger_of(make), few)


@pytest.mark.parametrize(
    ("tagger", "message"),
    [
        (linear(torch.sigmoid), "returns probabilities"),
        (linear(lambda x: x.softmax(1).unsqueeze(0).mean(0)), "returns probabilities"),
        (linear(lambda x: (x.sigmoid() + x.softmax(1)) / 2), "returns probabilities"),
        (linear(lambda x: x.log_softmax(1)), "or their logarithms"),
        (linear(lambda x: x[:, :3]), r"of shape \(2, 1\d\), and returns \(2, 3\)"),
        (linear(lambda x: x[..., None]), r"and returns \(2, 1\d, 1\)"),
        (linear(lambda x: (x, x)), "one tensor of logits, and returns a tuple"),
        (linear(torch.Tensor.detach), "depend on no trainable weight"),
        (linear(image_size=20), r"fails on float32 images of shape \(2, 3, 20, 20\): mat1"),
        (tagger_of(lambda *_: None), "None from `make_network` .* a torch.nn.Module"),
    ],
)
def test_a_wrong_network_is_refused_before_any_image_is_read(few, tagger, message, reporter):
    with pytest.raises(ClefkitError, match=message):
        Fitted.of(tagger, few, reporter)
    assert not reporter.notes


def test_logits_between_0_and_1_are_not_taken_for_probabilities(few):
    def make(concepts, _):
        output = nn.Linear(2, len(concepts))
        for weight in output.parameters():
            nn.init.constant_(weight, 0.2)
        return nn.Sequential(Then(2, torch.sigmoid), output)

    assert Fitted.of(tagger_of(make), few).scores().shape == (12, len(few.concepts))


def test_a_network_that_was_edited_after_the_fit_is_named(few):
    edited = replace(Fitted.of(Small(), few), plugin=linear())
    with pytest.raises(ClefkitError, match=r"not the one that was trained: they differ in 0\.bias"):
        edited.scores()


@pytest.mark.parametrize("added", [(), ("C9",), ("C8", "C9")])
def test_init_carries_over_the_rows_of_the_shared_concepts(few, reporter, added):
    class Queries(nn.Module):  # The concepts are on the last axis of its weight.
        def __init__(self, count):
            super().__init__()
            self.features, self.queries = Then(4), nn.Parameter(torch.randn(4, count))

        def forward(self, images):
            return self.features(images) @ self.queries

    first = Fitted.of(tagger_of(lambda concepts, _: Queries(len(concepts))), few)
    shared = few.concepts[:0:-1]
    tagger = first.with_options(init=first, lr=STILL, seed=1).plugin
    second = Fitted.of(tagger, replace(few, concepts=(*added, *shared)), reporter)
    np.testing.assert_allclose(second.scores(shared), first.scores(shared), atol=1e-6)
    notes = {note for note in reporter.notes if "init=" in note}
    assert [note.partition("untrained: ")[2] for note in notes] == (
        [f"{', '.join(added)}."] if added else []
    )


def test_init_says_which_tensors_it_cannot_match(few, reporter):
    class Heads(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.features, self.pairs = Then(4), nn.Parameter(torch.eye(count))
            self.heads = nn.ModuleList(nn.Linear(4, 1, bias=False) for _ in range(count))

        def forward(self, images):
            return torch.cat([head(self.features(images)) for head in self.heads], 1) @ self.pairs

    two = replace(few, concepts=few.concepts[:2])
    first = Fitted.of(tagger_of(lambda concepts, _: Heads(len(concepts))), two)
    tagger = first.with_options(init=first).plugin
    Fitted.of(tagger, replace(few, concepts=few.concepts[1:3]), reporter)
    assert reporter.warnings[0].endswith("untrained: pairs, heads.0.weight, heads.1.weight.")
    with pytest.raises(UsageError, match="none of its tensors"):
        Fitted.of(Small(init=first), two)


def test_the_scaffold_keeps_the_contract(cli, monkeypatch):
    assert cli("plugins", "new", "mine", "--kind", "metric", "--torch").code == 2
    assert cli("plugins", "new", "mine", "--kind", "tagger", "--torch").code == 0
    monkeypatch.syspath_prepend("clefkit-mine")
    try:
        check_plugin(importlib.import_module("clefkit_mine").MineTagger(epochs=1))
    finally:
        del sys.modules["clefkit_mine"]
