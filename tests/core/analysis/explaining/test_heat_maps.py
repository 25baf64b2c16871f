"""Occlusion, boxes and the test of faithfulness, on scores whose right answer is known."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from clefkit.analysis.explaining.occlusion import occlusion_maps
from clefkit.analysis.explaining.regions import GRID, box_of, measure_faithfulness, normalised
from clefkit.analysis.explaining.results import Box
from clefkit.api import ImageFile


@pytest.fixture
def image():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48), dtype=np.uint8)
    Image.fromarray(pixels).save("a.png")
    return ImageFile(id="a", path=Path("a.png"), digest="a")


def grey(images):
    return torch.tensor(np.array([one.open().convert("L") for one in images])).float()


def test_occlusion_agrees_with_captum(image):
    captum = pytest.importorskip("captum.attr")
    weights = torch.randn(32 * 48, 2, generator=torch.Generator().manual_seed(0)) / 5000

    def model(pixels):
        return (pixels.flatten(1) @ weights).sigmoid()

    maps = occlusion_maps(image, lambda copies: model(grey(copies)).numpy())
    pixels, windows = grey([image]), {"sliding_window_shapes": (8, 12), "strides": (4, 6)}
    windows_over = np.outer(*[[1, 2, 2, 2, 2, 2, 2, 1]] * 2)  # Captum takes the mean.
    for target, ours in enumerate(maps):
        fill = pixels.mean().round().item()
        theirs = captum.Occlusion(model).attribute(pixels, baselines=fill, target=target, **windows)
        np.testing.assert_allclose(ours / windows_over, theirs[0, ::4, ::6], atol=1e-5)


def test_a_box_holds_the_hottest_region_alone():
    heat = np.zeros((GRID, GRID), dtype=np.float32)
    heat[8:16, 32:48], heat[10, 40], heat[40:60, 4:20], heat[16:20, 32:48] = 0.6, 1, 0.9, 0.4
    assert box_of(heat, (128, 640)) == Box(64, 80, 96, 160)


@given(
    arrays(np.float32, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-9, 9, width=32)),
    st.tuples(st.integers(1, 3000), st.integers(1, 3000)),
)
def test_any_map_has_no_box_or_one_inside_the_image(values, size):
    heat = normalised(values)
    if (box := box_of(heat, size)) is None:
        assert not heat.any()
    else:
        assert (heat.min(), heat.max()) == (0, 1)
        assert np.ptp(values)
        assert 0 <= box.left < box.right <= size[0]
        assert 0 <= box.top < box.bottom <= size[1]


def test_a_box_at_a_random_place_passes_about_one_time_in_five(image):
    rng = np.random.default_rng(1)
    corners = rng.integers(0, (41, 25), (150, 2)).tolist()
    boxes = [Box(x, y, x + 8, y + 8) for x, y in corners]
    weights, whole = rng.normal(0, 1e-4, (32 * 48, len(boxes))), grey([image])

    def score(copies):
        return 0.5 + (grey(copies) - whole).flatten(1).numpy() @ weights

    results = measure_faithfulness(image, boxes, score)
    assert 0.12 < np.mean([one.better_than_chance for one in results]) < 0.28
