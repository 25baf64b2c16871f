"""The image cache."""

import pytest
import torch

from clefkit.api import ImageFile, UsageError
from clefkit.nn import pixel_loader
from clefkit.nn.images import load_pixels
from clefkit.store.steps import StepCache


@pytest.fixture
def images(sample):
    paths = sorted((sample / "test").iterdir())[:11]
    return [ImageFile(id=path.stem, path=path, digest=path.stem) for path in paths]


@pytest.fixture
def loader(tmp_path, reporter, images, monkeypatch):
    monkeypatch.setattr("clefkit.nn.image_cache._BLOCK", 4)

    def loader(subset, key):
        cache, made = StepCache(tmp_path, reporter), []
        cache.splits.append(images)
        cache.run("fit", {"key": key}, lambda _, step: made.append(pixel_loader(subset, 20, step)))
        return made[0]

    return loader


def test_each_image_is_decoded_once_for_all_subsets(loader, images, reporter, monkeypatch):
    expected = load_pixels(images, 20)
    assert torch.equal(loader(images, 1)([9, 0, 4, 4]), expected[[9, 0, 4, 4]])
    monkeypatch.setattr(ImageFile, "open", None)
    assert torch.equal(loader(images[::-3], 2)([0, 3]), expected[[10, 1]])
    assert reporter.notes == ["Caching the images at 20 px, which takes 13.2 kB of disk."]


def test_past_the_limit_the_files_give_the_same_pixels(loader, images, reporter, monkeypatch):
    monkeypatch.setenv("CLEFKIT_IMAGE_CACHE_GB", "0.00001")
    assert torch.equal(loader(images, 1)([7, 2]), load_pixels(images, 20)[[7, 2]])
    assert "would need 13.2 kB, and may take 10.0 kB" in reporter.notes[0]
    monkeypatch.setenv("CLEFKIT_IMAGE_CACHE_GB", "lots")
    with pytest.raises(UsageError, match="number of gigabytes"):
        loader(images, 2)
