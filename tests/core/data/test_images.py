"""Decoding the images that real data sets hold, and drawing the sample."""

import numpy as np
import pytest
from PIL import Image

import clefkit
from clefkit.api import ClefkitError, ImageFile
from support import rows, write


def decoded(tmp_path, image, kind="PNG", **options):
    path = tmp_path / "named.jpg"
    image.save(path, kind, **options)
    return np.asarray(ImageFile(id="named", path=path, digest="").open())


def test_sixteen_bits_are_rescaled_and_not_clipped(tmp_path):
    image = Image.fromarray(np.array([[0, 1000, 4000]], dtype=np.uint16))
    assert decoded(tmp_path, image)[0, :, 0].tolist() == [0, 64, 255]


def test_cmyk_becomes_rgb(tmp_path):
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert decoded(tmp_path, red, "JPEG")[0, 0] == pytest.approx([255, 0, 0], abs=2)


def test_transparent_pixels_become_black(tmp_path):
    assert not decoded(tmp_path, Image.new("RGBA", (2, 2), (255, 255, 255, 0))).any()


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decoded(tmp_path, Image.new("L", (16, 8)), "JPEG", exif=exif).shape == (16, 8, 3)


def test_the_sample_is_the_same_every_time_and_says_that_it_is_synthetic(sample, tmp_path, cli):
    assert cli("data", "sample", "again").code == 0
    for file in sample.rglob("*.*"):
        assert file.read_bytes() == (tmp_path / "again" / file.relative_to(sample)).read_bytes()
    assert "Synthetic" in (sample / "README.md").read_text()
    assert len(set(rows(sample / "train_captions.csv").values())) > 200


def test_the_sample_overwrites_nothing():
    with pytest.raises(ClefkitError, match="not an empty folder"):
        clefkit.write_sample(write("data/train_concepts.csv", "mine").parent)
