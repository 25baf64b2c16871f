"""Writes the kinds of PNG and TIFF that scanners and array libraries save, and Pillow cannot."""

import io
import struct
import zlib

import numpy as np


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def png(width, height, bits, colour_type, rows):
    chunks = {
        b"IHDR": struct.pack(">2I5B", width, height, bits, colour_type, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in chunks.items()
    )


def png_of_16_bits(values):
    height, width, bands = values.shape
    rows = [row.tobytes() for row in values.astype(">u2")]
    return png(width, height, 16, {2: 4, 3: 2, 4: 6}[bands], rows)


def tiff(values, dtype, *, deflate=False, planes=False, white_is_zero=False, orientation=1):
    """`dtype` is NumPy's name with its byte order, such as `>u2`."""
    order, values = dtype[0], np.atleast_3d(values).astype(dtype)
    height, width, bands = values.shape
    strips = [one.tobytes() for one in (values.transpose(2, 0, 1) if planes else [values])]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes = list(map(len, strips))
    tags = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * bands,
        259: [8 if deflate else 1],
        262: [2 if bands > 2 else 0 if white_is_zero else 1],
        273: [8 + sum(sizes[:at]) for at in range(len(sizes))],
        274: [orientation],
        277: [bands],
        278: [height],
        279: sizes,
        284: [2 if planes else 1],
        **({338: [2]} if bands == 4 else {}),
        339: [" uif".index(values.dtype.kind)] * bands,
    }
    body, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        packed = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(packed) > 4:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        entries += struct.pack(f"{order}2HI4s", tag, 3, len(numbers), packed)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)
