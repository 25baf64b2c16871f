"""The taggers' losses, augmentation and stopping metrics, against values computed otherwise."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from clefkit.api import Example, ImageFile, TaggerOptions, TrainingData
from clefkit.nn import Batches, augment, concept_loss, tta_views, tune_criterion


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return 3 * torch.randn(9, 5), torch.rand(9, 5) < 0.3


@pytest.mark.parametrize(("gamma", "alpha"), [(2, 0.25), (0.5, 0.8), (0, 0.5)])
def test_the_focal_loss_is_torchvisions(batch, gamma, alpha):
    logits, targets = batch
    options = TaggerOptions(loss="focal", focal_gamma=gamma, focal_alpha=alpha)
    expected = sigmoid_focal_loss(logits, targets.float(), alpha, gamma, reduction="sum") / 9
    torch.testing.assert_close(concept_loss(options, logits, targets), expected)


@pytest.mark.parametrize(("focus", "clip", "positive"), [(4, 0.05, 0), (0.5, 0.2, 1.5), (0, 0, 1)])
def test_the_asymmetric_loss_is_the_papers(batch, focus, clip, positive):
    logits, targets = batch
    options = TaggerOptions(
        loss="asymmetric", negative_focus=focus, negative_clip=clip, positive_focus=positive
    )
    p = logits.double().sigmoid()
    shifted = (p - clip).clamp(min=0)
    terms = torch.where(
        targets, (1 - p) ** positive * p.log(), shifted**focus * (1 - shifted).log()
    )
    torch.testing.assert_close(concept_loss(options, logits, targets), -terms.sum().float() / 9)


@pytest.mark.parametrize("loss", ["asymmetric", "focal"])
@pytest.mark.parametrize(("focus", "clip"), [(4, 0.05), (0.5, 0.2), (0, 0)])
def test_a_loss_and_its_gradient_stay_finite(loss, focus, clip):
    powers = dict.fromkeys(["negative_focus", "positive_focus", "focal_gamma"], focus)
    options = TaggerOptions(loss=loss, negative_clip=clip, **powers)
    extreme = torch.tensor([[-200.0, 200.0] * 2], requires_grad=True)
    value = concept_loss(options, extreme, torch.tensor([[True, True, False, False]]))
    value.backward()
    assert value.isfinite()
    assert extreme.grad.isfinite().all()


def test_the_default_loss_is_summed_over_concepts_and_averaged_over_images(batch):
    logits, targets = batch
    expected = functional.binary_cross_entropy(logits.sigmoid(), targets.float()).item() * 5
    assert concept_loss(TaggerOptions(), logits, targets).item() == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("option", "enhancer"),
    [("brightness", ImageEnhance.Brightness), ("contrast", ImageEnhance.Contrast)],
)
def test_brightness_and_contrast_are_pillows_with_a_factor_for_each_image(option, enhancer):
    images = np.random.default_rng(0).integers(0, (256, 90, 200), (6, 8, 8, 3), dtype=np.uint8)
    torch.manual_seed(0)
    factors = torch.empty(6).uniform_(0.4, 1.6).tolist()
    expected = [
        enhancer(Image.fromarray(a)).enhance(f) for a, f in zip(images, factors, strict=True)
    ]
    torch.manual_seed(0)
    changed = augment(torch.from_numpy(images).permute(0, 3, 1, 2), **{option: 0.6})
    np.testing.assert_allclose(changed.permute(0, 2, 3, 1), np.stack(expected), atol=1.5)


def test_rotating_and_cropping_draw_only_their_four_numbers_for_each_image():
    torch.manual_seed(0)
    expected = torch.rand(4 * 2 + 1)[-1]
    torch.manual_seed(0)
    augment(torch.zeros(2, 3, 4, 4), rotate=10, crop=0.5)
    assert torch.rand(()) == expected


@pytest.mark.parametrize(
    ("stop_on", "expected"),
    [
        # The best threshold is 0.2 for both. It gives {A}, {A, B}, {B} and nothing.
        ("micro-f1", 2 * 3 / (4 + 4)),
        ("f1", (2 / 3 + 2 / 3 + 2 / 3 + 1) / 4),  # The concept Z has no column, and costs recall.
    ],
)
def test_each_f1_is_taken_at_its_best_threshold(tmp_path, stop_on, expected):
    gold = [("A", "B"), ("A",), ("B", "Z"), ()]
    probabilities = torch.tensor([[0.42, 0.01], [0.32, 0.32], [0.12, 0.22], [0.17, 0.0]])
    tune = [Example(id="", path=tmp_path, digest="", concepts=cuis) for cuis in gold]
    targets = torch.from_numpy(TrainingData(train=tune[:1], tune=tune).targets(tune))
    batches = Batches(4, lambda at: {"inputs": probabilities[at], "targets": targets[at]})
    options = TaggerOptions(stop_on=stop_on, batch_size=3)
    assert tune_criterion(options, tune, batches, lambda rows: rows)() == pytest.approx(expected)


def test_each_view_has_its_own_pixels_and_digest(tmp_path, reporter):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    image = ImageFile(id="a", path=tmp_path / "a.png", digest="d")
    views = [view for (view,) in tta_views([image], ["mirror", "zoom", "rotate", "zoom"], reporter)]
    assert len({view.digest for view in views}) == len({v.open().tobytes() for v in views}) == 5
    np.testing.assert_array_equal(views[1].open(), pixels[:, ::-1])
    np.testing.assert_array_equal(views[2].open(), pixels[2:-2, 3:-3])
    assert "swaps left and right" in reporter.warnings[0]
