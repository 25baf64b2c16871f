"""However an image was saved, it is decoded as a viewer shows it, or plainly refused."""

import io
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, UnidentifiedImageError

from clefkit.api import ClefkitError, ImageFile
from support import TESTS, python, write
from support.image_files import png, png_of_16_bits, saved, tiff

FAULTS = TESTS / "faults"
GREY = np.linspace(0, 255, 16 * 24).round().reshape(16, 24).astype(np.uint8)
COLOUR = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])
TWELVE_BITS = COLOUR.astype(int) * 16 + 7
OPAQUE = np.full(GREY.shape, 65535)


def opened(content):
    return ImageFile(id="one", path=write("one.jpg", content), digest="").open()


def decoded(content):
    return np.asarray(opened(content))


def as_rgb(values):
    return np.broadcast_to(np.atleast_3d(values), (*values.shape[:2], 3))


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def test_a_turned_uncompressed_tiff_has_no_stripes():
    content = (FAULTS / "rotated_grey_uncompressed.tif").read_bytes()
    stored = np.frombuffer(content, np.uint8, 96 * 64, offset=134).reshape(96, 64)
    assert np.array_equal(decoded(content), as_rgb(np.rot90(stored, -1)))


def test_a_tiff_in_which_white_is_zero_is_no_negative():
    content = (FAULTS / "white_is_zero_16bit.tif").read_bytes()
    stored = np.frombuffer(content, "<u2", 96 * 64, offset=8).reshape(64, 96)
    assert np.array_equal(decoded(content), as_rgb(((65535 - stored) / 257).round()))


def test_twelve_bits_of_colour_fill_the_range_without_steps():
    pixels = decoded((FAULTS / "rgb_12bit_in_16.png").read_bytes())
    assert (pixels.min(), pixels.max()) == (0, 255)
    assert len(np.unique(pixels)) > 16


@pytest.mark.parametrize(("number", "turns"), [(1, 0), (2, -1), (3, -1)])
def test_damaged_exif_costs_at_most_the_orientation(number, turns):
    path = FAULTS / f"bad_exif_{number}.jpg"
    with Image.open(path) as stored:
        expected = as_rgb(np.rot90(np.asarray(stored), turns))
    image = opened(path.read_bytes())
    assert np.array_equal(image, expected)
    # The preprocessing of transformers does this to the images that it is given.
    assert np.array_equal(ImageOps.exif_transpose(image), expected)


def test_a_resolution_of_the_wrong_type_does_not_hide_the_image():
    tags = exif(6)
    tags.update({0x011A: 72.0, 0x0128: 2})
    as_text = tags.tobytes().replace(b"\x01\x1a\x00\x05", b"\x01\x1a\x00\x02")
    sound, odd = (saved(Image.fromarray(COLOUR), "JPEG", exif=one) for one in (tags, as_text))
    assert sound != odd
    assert np.array_equal(decoded(odd), decoded(sound))


@pytest.mark.parametrize(("dtype", "scale", "shift"), [("<i1", 1, -128), ("<u4", 2**24, 0)])
def test_numbers_do_not_wrap_around(dtype, scale, shift):
    assert np.array_equal(decoded(tiff(GREY.astype(int) * scale + shift, dtype)), as_rgb(GREY))


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_damaged_exif_in_other_formats(kind):
    content = saved(Image.fromarray(COLOUR), kind, exif=b"Exif\0\0not tags", lossless=True)
    assert np.array_equal(decoded(content), COLOUR)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("dtype", ["<u1", "<u2", ">u2", "<i2", ">i2", "<i4", ">i4", "<f4", ">f4"])
def test_every_type_of_grey_tiff_is_turned_and_rescaled(dtype, deflate):
    values = GREY if dtype == "<u1" else GREY.astype(int) * 9 - 1000 * ("u" not in dtype)
    content = tiff(np.rot90(values), dtype, deflate=deflate, orientation=6)
    assert np.array_equal(decoded(content), as_rgb(GREY))


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("dtype", ["<u1", "<u2", "<f4"])
def test_white_is_zero_at_every_depth(dtype, deflate):
    content = tiff(255 - GREY, dtype, deflate=deflate, white_is_zero=True)
    assert np.array_equal(decoded(content), as_rgb(GREY))


FEW_BITS = {
    "png": png_of_16_bits(TWELVE_BITS),
    "png of 10 bits": png_of_16_bits(COLOUR.astype(int) * 4),
    "png of 14 bits": png_of_16_bits(COLOUR.astype(int) * 64),
    "png with alpha": png_of_16_bits(np.dstack([TWELVE_BITS, OPAQUE])),
    "png with 12 bits of alpha": png_of_16_bits(np.dstack([TWELVE_BITS, OPAQUE // 16])),
    "tiff": tiff(TWELVE_BITS, "<u2"),
    "big-endian tiff": tiff(TWELVE_BITS, ">u2"),
    "compressed tiff": tiff(TWELVE_BITS, ">u2", deflate=True),
    "turned tiff": tiff(np.rot90(TWELVE_BITS), "<u2", orientation=6),
    "tiff with alpha": tiff(np.dstack([TWELVE_BITS, OPAQUE]), "<u2"),
    "tiff in planes": tiff(TWELVE_BITS, "<u2", planes=True),
    "big-endian tiff in planes": tiff(TWELVE_BITS, ">u2", planes=True),
}


@pytest.mark.parametrize("name", FEW_BITS)
def test_colour_that_uses_few_of_its_16_bits_is_rescaled(name):
    assert np.array_equal(decoded(FEW_BITS[name]), COLOUR)


def test_compressed_planes_are_rescaled_from_their_high_bytes():
    content = tiff(TWELVE_BITS, "<u2", planes=True, deflate=True)
    assert np.abs(decoded(content) - COLOUR.astype(int)).max() < 16


def test_16_bit_grey_with_alpha_is_rescaled_over_black():
    alpha = np.where(GREY % 2, 65535, 0)
    content = png_of_16_bits(np.dstack([GREY.astype(int) * 16, alpha]))
    assert np.array_equal(decoded(content), as_rgb(GREY * (GREY % 2)))


def test_an_infinite_value_does_not_blacken_the_rest():
    values = np.array([[0, 1, 5, np.inf, -np.inf, np.nan]])
    assert decoded(tiff(values, "<f4"))[0, :, 0].tolist() == [0, 51, 255, 255, 0, 0]


def _ordinary():
    grey, colour = Image.fromarray(GREY), Image.fromarray(COLOUR)
    dim, black = COLOUR // 3 + 20, Image.new("L", grey.size)
    cut_out = Image.merge("LA", [grey, grey.point(lambda value: 255 * (value > 99))])
    pages = {"save_all": True, "append_images": [black]}
    turned = Image.fromarray(np.rot90(COLOUR))
    return {
        "palette png": (saved(grey.convert("P"), "PNG"), GREY, 0),
        "transparent palette": (
            saved(grey.convert("P"), "PNG", transparency=255),
            GREY * (GREY < 255),
            0,
        ),
        "grey with alpha": (saved(cut_out, "PNG"), GREY * (GREY > 99), 0),
        "1-bit png": (saved(Image.fromarray(GREY > 99), "PNG"), 255 * (GREY > 99), 0),
        "fax": (
            saved(Image.fromarray(GREY > 99), "TIFF", compression="group4"),
            255 * (GREY > 99),
            0,
        ),
        "dark 8-bit png": (saved(Image.fromarray(COLOUR // 16), "PNG"), COLOUR // 16, 0),
        "dim 16-bit png": (png_of_16_bits(dim.astype(int) * 256 + 200), dim, 0),
        "dim 16-bit tiff": (tiff(dim.astype(int) * 256 + 200, "<u2"), dim, 0),
        "8-bit planes": (tiff(COLOUR, "<u1", planes=True), COLOUR, 0),
        "cmyk tiff": (saved(colour.convert("CMYK"), "TIFF"), COLOUR, 0),
        "lzw tiff": (saved(colour, "TIFF", compression="tiff_lzw"), COLOUR, 0),
        "pages": (saved(grey, "TIFF", **pages), GREY, 0),
        "animated gif": (saved(grey, "GIF", **pages), GREY, 0),
        "animated png": (saved(grey, "PNG", **pages), GREY, 0),
        "bmp": (saved(colour, "BMP"), COLOUR, 0),
        "turned png": (saved(turned, "PNG", exif=exif(6)), COLOUR, 0),
        "turned webp": (saved(turned, "WEBP", lossless=True, exif=exif(6)), COLOUR, 0),
        "turned jpeg": (saved(turned, "JPEG", quality=98, subsampling=0, exif=exif(6)), COLOUR, 5),
        "progressive jpeg": (saved(grey, "JPEG", quality=98, progressive=True), GREY, 3),
        "cmyk jpeg": (saved(colour.convert("CMYK"), "JPEG", quality=98), COLOUR, 3),
    }


ORDINARY = _ordinary()


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_keep_their_pixels_under_any_ending(name):
    content, expected, loss = ORDINARY[name]
    assert np.abs(decoded(content).astype(int) - as_rgb(expected)).max() <= loss


def test_too_many_pixels_are_refused_with_the_limit(data, cli):
    write(next((data / "train").iterdir()), png(14_000, 14_000, 1, 0, [bytes(1750)] * 14_000))
    result = cli("data", "check", data)
    said = result.out + result.err
    assert (result.code, "attack" in said) == (1, False)
    assert "more than 178,956,970 pixels, which is the limit; scale it down" in said


def test_pillow_prints_no_warning_for_an_image_that_it_decodes():
    cut_short = exif(6).tobytes()[:-8]
    write("large.jpg", saved(Image.fromarray(GREY), "JPEG", exif=cut_short))
    script = (
        "import pathlib, PIL.Image, clefkit.api; PIL.Image.MAX_IMAGE_PIXELS = 300; "
        "clefkit.api.ImageFile(id='', path=pathlib.Path('large.jpg'), digest='').open()"
    )
    result = python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_refusal_is_still_the_error_that_pillow_raised():
    with pytest.raises(UnidentifiedImageError):
        opened(b"<html>")
    with pytest.raises(OSError, match="cut off"):
        opened(ORDINARY["bmp"][0][:-50])


SOUND = [*FEW_BITS.values(), *(content for content, _, _ in ORDINARY.values())]
EDITS = st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 4), st.binary(max_size=4)))


def damaged(content, edits):
    content = bytearray(content)
    for place, removed, added in edits:
        at = place % max(len(content), 1)
        content[at : at + removed] = added
    return bytes(content)


@pytest.mark.filterwarnings("ignore:::PIL")
@settings(max_examples=600)
@given(st.sampled_from(range(len(SOUND))), EDITS, st.none() | st.integers(0, 2000))
def test_a_damaged_file_gives_an_image_or_a_refusal(monkeypatch, number, edits, end):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500_000)  # A damaged size may be huge.
    with suppress(ClefkitError):
        assert opened(damaged(SOUND[number], edits)[:end]).mode == "RGB"


@pytest.mark.filterwarnings("ignore:::PIL")
@settings(max_examples=300)
@given(st.dictionaries(st.integers(0, 70), st.integers(0, 12), min_size=1, max_size=3))
def test_no_damage_to_exif_loses_the_pixels(changes):
    edits = [(at, 1, bytes([value])) for at, value in changes.items()]
    tags = exif(6)
    tags.update({0x010F: "Maker", 0x011A: 72.0, 0x0128: 2})
    block = b"Exif\0\0" + damaged(tags.tobytes()[6:], edits)
    content = saved(Image.fromarray(GREY), "JPEG", exif=block)
    sound = Image.open(io.BytesIO(saved(Image.fromarray(GREY), "JPEG"))).convert("RGB")
    assert opened(content).histogram() == sound.histogram()
