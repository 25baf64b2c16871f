"""The stored replies: one JSON file for each request."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from clefkit.api import ClefkitError

_FORMAT = 1


class Reply(BaseModel):
    """What the server wrote, before any cleaning, so that better cleaning needs no new request."""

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
