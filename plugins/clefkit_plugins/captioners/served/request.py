"""One request for a caption, and the hash under which its reply is stored."""

import base64
import hashlib
import io
import json
from dataclasses import dataclass
from typing import Any

from PIL import Image

from clefkit.api import ImageFile
from clefkit_plugins.captioners.served.options import ServedOptions
from clefkit_plugins.captioners.vlm.prompts import open_images

_JPEG_QUALITY = 95


@dataclass(frozen=True)
class Request:
    image: ImageFile
    picture: Image.Image
    """The image, scaled down."""
    prompt: str
    parameters: dict[str, Any]
    key: str
    """A hash of all that the reply depends on. If it changes, users pay for their replies again."""

    def messages(self) -> list[Any]:
        self.picture.info.clear()  # Pillow would copy the file's comment, which may name a patient.
        self.picture.save(encoded := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
        url = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
        image = {"type": "image_url", "image_url": {"url": url}}
        return [{"role": "user", "content": [image, {"type": "text", "text": self.prompt}]}]


def make_request(options: ServedOptions, image: ImageFile, prompt: str, candidate: int) -> Request:
    """Each candidate is a request, since many servers refuse the parameter `n`, or ignore it."""
    [picture] = open_images([image], options.max_side)
    # A seed of 31 bits, which every server can hold. Greedy decoding does not depend on it.
    seed = int(_hash([options.seed, image.original_digest, candidate])[:8], 16) >> 1
    stated = {
        "model": options.model,
        "max_tokens": options.max_tokens,
        "temperature": options.temperature,
        "top_p": options.top_p,
        "seed": None if options.temperature == 0 else seed,
    }
    parameters = {name: value for name, value in stated.items() if value is not None}
    # The pixels and size stand for the JPEG, whose bytes vary with Pillow's version.
    key = _hash([options.base_url, parameters, prompt, image.digest, picture.size])
    return Request(image, picture, prompt, parameters, key)


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
