"""The one image decoder: any file becomes upright 8-bit RGB."""

import io
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from clefkit.errors import ClefkitError, brief_cause

# Pillow warns of images over half its pixel limit, and of damaged tags, yet decodes both correctly.
# The filters are global because `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")

_NATIVE_ORDER = "L" if sys.byteorder == "little" else "B"
_SIXTEEN_BITS = re.compile(r"(RGB[AX]?|[RGBA]|LA);16([BLN])")
_MAX_HIGH_BYTE_OF_14_BITS = 63
_WHITE_IS_ZERO = 0
_SEPARATE_PLANES = 2
_UNSIGNED, _SIGNED = (1,), (2,)
_JPEG_START = b"\xff\xd8"
_JFIF_OF_72_DPI = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x01\x00\x48\x00\x48\x00\x00"


class DecodingError(ClefkitError, OSError):
    """Says what is wrong with an image. It is an `OSError` too, for callers that catch Pillow's."""


class _NoImageError(DecodingError, UnidentifiedImageError):
    pass


def decode(path: Path, *, least_side: int | None = None) -> Image.Image:
    """Decode the whole file, whatever its extension, so that a truncated image fails here.

    With `least_side`, a JPEG may come out smaller, down to that size, which is much faster.

    Colour profiles are ignored, transparency is laid over black, and of several frames the first is
    taken. TIFFs of 64-bit numbers, and big-endian ones of 16 bits in which white is zero, are
    refused.
    """
    # Given a path, Pillow memory-maps a rotated, uncompressed TIFF with the wrong width.
    with Path(path).open("rb") as file:
        try:
            return _decode(file, least_side)
        except UnidentifiedImageError as error:
            raise _NoImageError("it is not an image of a kind that can be read") from error
        except Image.DecompressionBombError:
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            raise DecodingError(
                f"it has more than {limit:,} pixels, which is the limit; scale it down"
            ) from None
        except Exception as error:  # Pillow's decoders raise many types of error.
            raise DecodingError(f"it is damaged or cut off ({brief_cause(error)})") from error


def _decode(file: BinaryIO, least_side: int | None) -> Image.Image:
    opened = _open(file)
    if least_side:
        opened.draft(None, (least_side, least_side))
    has_16_bits = any(_SIXTEEN_BITS.fullmatch(_raw_mode(tile.args)) for tile in opened.tile)
    image = _upright(opened)
    if image.mode.startswith(("I", "F")) or _sample_format(image) == _SIGNED:
        image = _rescale_to_bytes(_grey_values(image))
    elif has_16_bits and np.asarray(image)[..., :3].max() <= _MAX_HIGH_BYTE_OF_14_BITS:
        # Pillow keeps each colour's high byte, which is nearly black if a scanner used fewer bits.
        image = _rescale_to_bytes(_with_low_bytes(image, file))
    if image.has_transparency_data:
        # Black is the background of a radiograph.
        black = Image.new("RGBA", image.size, "black")
        image = Image.alpha_composite(black, image.convert("RGBA"))
    return image.convert("RGB")


def _open(file: BinaryIO) -> ImageFile:
    try:
        opened = Image.open(file)
    except UnidentifiedImageError:
        file.seek(0)
        if file.read(2) != _JPEG_START:
            raise
        # Pillow fails on a damaged EXIF resolution, but skips it if a JFIF header states one.
        opened = Image.open(io.BytesIO(_JPEG_START + _JFIF_OF_72_DPI + file.read()))
    if opened.format != "TIFF":
        return opened
    if opened.tile[0].codec_name == "libtiff":
        # libtiff returns native byte order, but Pillow reads these modes as big-endian.
        native = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
        _change_raw_modes(opened, lambda mode: native.get(mode, mode))
    elif (
        opened.mode in ("RGB", "RGBA")
        and _tiff_tag(opened, ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
        and _tiff_tag(opened, ExifTags.Base.BitsPerSample) in ((16,) * 3, (16,) * 4)
    ):
        # Pillow assumes that every uncompressed plane has 8 bits.
        file.seek(0)
        order = "L" if file.read(2) == b"II" else "B"
        _change_raw_modes(opened, lambda band: f"{band};16{order}" if len(band) == 1 else band)
    return opened


def _upright(image: ImageFile) -> Image.Image:
    image.load()
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:
        # Pillow could not read the EXIF tags, or rotated the image and could not write them back.
        # Drop the tags, so that a model's own preprocessing does not fail on them too.
        image.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return image


def _grey_values(image: Image.Image) -> NDArray[np.float64]:
    stored = np.asarray(image)
    # Pillow has no mode for signed bytes or unsigned 32 bits, and lets them wrap around.
    if image.mode == "L":
        stored = stored.view(np.int8)
    elif image.mode == "I" and _sample_format(image) == _UNSIGNED:
        stored = stored.view(np.uint32)
    values = stored.astype(np.float64)
    # Pillow inverts white-is-zero images only up to 8 bits.
    inverted = _tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return -values if inverted else values


def _with_low_bytes(high: Image.Image, file: BinaryIO) -> NDArray[np.float64]:
    """Return 16-bit colours on a black background. Pillow has no such mode, so decode again."""
    again = _open(file)
    if _raw_mode(again.tile[0].args) == "LA;16B":
        _change_raw_modes(again, lambda _: "RGBA")
        low = np.asarray(_upright(again))[..., 1:2]
    else:
        _change_raw_modes(again, _other_byte_order)
        low = np.asarray(_upright(again))[..., :3]
    bands = np.asarray(high, dtype=np.float64)
    values: NDArray[np.float64] = bands[..., :3] * 256 + low
    return values * (bands[..., 3:] / 255) if high.mode == "RGBA" else values


def _other_byte_order(raw_mode: str) -> str:
    order = _NATIVE_ORDER if raw_mode.endswith("N") else raw_mode[-1]
    return raw_mode[:-1] + ("B" if order == "L" else "L")


def _rescale_to_bytes(values: NDArray[np.float64]) -> Image.Image:
    # Pillow's own conversion clips everything above 255 to white.
    finite = values[np.isfinite(values)]
    lowest, highest = (finite.min(), finite.max()) if finite.size else (0, 0)
    values = np.nan_to_num(values, copy=False, neginf=lowest, posinf=highest)
    values -= values.min()
    if peak := values.max():
        values *= 255 / peak
    return Image.fromarray(values.round().astype(np.uint8))


def _sample_format(image: Image.Image) -> object:
    return image.format == "TIFF" and (_tiff_tag(image, ExifTags.Base.SampleFormat) or _UNSIGNED)


def _tiff_tag(image: Image.Image, tag: int) -> object:
    return getattr(image, "tag_v2", {}).get(tag)


def _raw_mode(arguments: object) -> str:
    """Return how a tile's bytes are laid out, from the arguments of its decoder."""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _change_raw_modes(image: ImageFile, change: Callable[[str], str]) -> None:
    for index, tile in enumerate(image.tile):
        mode = change(_raw_mode(tile.args))
        arguments = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
        image.tile[index] = tile._replace(args=arguments)
