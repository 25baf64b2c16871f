"""A request, and its stored reply: one JSON file, named by a hash of the request."""

import base64
import hashlib
import io
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from PIL import Image
from pydantic import BaseModel

from clefkit.api import ClefkitError, ImageFile, Reading, read_reply

_FORMAT = 1
_JPEG_QUALITY = 95
_UP_TO_LAST_SENTENCE = re.compile(r".*(?:[a-z]{2}|[A-Z\d)])[.!?](?= [A-Z(]|$)")


@dataclass(frozen=True)
class Request:
    """One request for a caption."""

    url: str
    image: ImageFile
    picture: Image.Image
    """The image, scaled down."""
    prompt: str
    parameters: dict[str, Any]

    @property
    def key(self) -> str:
        """A hash of all that the reply depends on. If it changes, users pay for replies again."""
        # The pixels and size stand for the JPEG, whose bytes vary with Pillow's version.
        image = [self.image.digest, self.picture.size]
        return json_hash([self.url, self.parameters, self.prompt, *image])

    def messages(self) -> list[Any]:
        self.picture.info.clear()  # Pillow would copy the file's comment, which may name a patient.
        self.picture.save(encoded := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
        url = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
        image = {"type": "image_url", "image_url": {"url": url}}
        return [{"role": "user", "content": [image, {"type": "text", "text": self.prompt}]}]


class Reply(BaseModel):
    """What the server wrote, unchanged, so that a better reading of it needs no new request."""

    format: int = _FORMAT
    image: str
    """The ID of the image for which it was first requested."""
    text: str
    refused: bool = False
    """Whether the server itself marked it as a refusal."""
    cut_off: bool = False
    tokens: dict[str, int] = {}
    """`prompt_tokens` and `completion_tokens`, if the server counts them."""

    @property
    def is_blank(self) -> bool:
        """Whether it has neither text nor a stated cause, as from a server in trouble."""
        return not (self.text.strip() or self.refused or self.cut_off)

    def read(self) -> Reading:
        """Return its caption or its fault. If it was cut off, an unfinished sentence is dropped."""
        if self.refused:
            return Reading("", "refused")
        reading = read_reply(self.text, cut_off=self.cut_off)
        whole = _UP_TO_LAST_SENTENCE.match(reading.caption) if self.cut_off else None
        return replace(reading, caption=whole[0]) if whole else reading


class StoppedError(Exception):
    """The request was not sent, as the job is stopping."""


class RejectedError(ClefkitError):
    """The server does not accept one request. It may still accept the others."""

    def __init__(self, message: str, answer: str) -> None:
        super().__init__(message)
        self.answer = answer


def json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def is_stored(folder: Path, key: str) -> bool:
    return _path(folder, key).exists()


def stored_or_new(folder: Path, key: str, ask: Callable[[], Reply]) -> Reply:
    """Return the stored reply to a request, or ask for it and store it unless it is blank."""
    path = _path(folder, key)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        # Another build, or a copy of the image in this one, may be making the same request.
        with FileLock(lock := path.with_suffix(".lock")):
            if not path.exists():
                reply = ask()
                if reply.is_blank:
                    return reply
                _write(path, reply)
        with suppress(OSError):  # It guards nothing once the reply is there.
            lock.unlink()
    return _read(path)


def _path(folder: Path, key: str) -> Path:
    return folder / key[:2] / f"{key}.json"


def _write(path: Path, reply: Reply) -> None:
    with (partial := path.with_suffix(".partial")).open("w", encoding="ascii") as file:
        json.dump(reply.model_dump(), file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _read(path: Path) -> Reply:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > _FORMAT:
            raise ClefkitError(
                f"{path} has format {stored['format']}, and this clefkit reads up to {_FORMAT}. "
                "Upgrade clefkit."
            )
        return Reply.model_validate(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise ClefkitError(
            f"The stored reply {path} is damaged. Delete that file to send its request again."
        ) from error
