"""Builds with `served` against a mock server, and reads what was sent and stored."""

import base64
import io
from pathlib import Path

from PIL import Image

import clefkit

KEY, KEY_VARIABLE = "sk-0123456789abcdefXYZW", "CLEFKIT_KEY_127_0_0_1"
REQUESTS = 7  # One tune image, three of valid and three of test.


def recipe(server, options="", **rest):
    spec = f"served:url={server.url},model=m,{options}".rstrip(",")
    return clefkit.Recipe(data="data", captioners=[spec], **rest)


def build(server, options="", name=None, reporter=None, **rest):
    return clefkit.build_run(recipe(server, options, **rest), name=name, reporter=reporter)


def grey_of(call):
    """The images are flat: valid's are 140 to 160, and test's 170 to 190."""
    return picture_of(call).getpixel((0, 0))[0]


def picture_of(call):
    return Image.open(io.BytesIO(base64.b64decode(call.image.partition(",")[2])))


def usage_of(run):
    [usage] = run.manifest.usage.values()
    return usage


def stored_replies():
    return list(Path("runs/.cache/durable/replies").glob("*/*.json"))
