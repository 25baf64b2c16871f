"""A record of Zenodo's REST API (developers.zenodo.org), and the download of its files."""

import hashlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import httpx2
from pydantic import AliasPath, BaseModel, Field, ValidationError

from clefkit.api import Reporter
from clefkit.errors import ClefkitError

T = TypeVar("T")

SERVER = "https://zenodo.org"
MEGABYTE = 10**6

_PAUSES = (2, 10, 30, 60)
"""Seconds before each further try. They outlast the rate limit, which counts by the minute."""


class RecordFile(BaseModel):
    name: str = Field(validation_alias="key", pattern=r"^[^./\\:][^/\\:]*$")
    """A bare name, so that no record can write outside the folder."""
    size: int = Field(ge=0)
    checksum: str = Field(pattern=r"^(md5:)?[0-9a-f]{32}$")
    url: str = Field(validation_alias=AliasPath("links", "self"), pattern=r"^https?://")

    def is_at(self, path: Path) -> bool:
        if path.stat().st_size != self.size:
            return False
        with path.open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
        return found.hexdigest() == self.checksum.removeprefix("md5:")

    def unfinished(self, folder: Path) -> Path:
        return folder / f".{self.name}.partial"

    def bytes_held(self, folder: Path) -> int:
        path = self.unfinished(folder)
        return path.stat().st_size if path.exists() else 0


class Record(BaseModel):
    title: str = Field(validation_alias=AliasPath("metadata", "title"))
    licence: str | None = Field(None, validation_alias=AliasPath("metadata", "license", "id"))
    doi: str
    files: list[RecordFile] = Field(min_length=1)


def connect() -> httpx2.Client:
    # A byte range of a compressed answer would not be a range of the file.
    headers = {"Accept-Encoding": "identity", "User-Agent": "clefkit"}
    try:
        return httpx2.Client(headers=headers, follow_redirects=True, timeout=60)
    except (ImportError, ValueError, httpx2.InvalidURL) as error:
        raise ClefkitError(
            f"The proxy in ALL_PROXY, HTTPS_PROXY or HTTP_PROXY cannot be used: {error}"
        ) from error


def read_record(client: httpx2.Client, number: int, reporter: Reporter) -> Record:
    url = f"{SERVER}/api/records/{number}"

    def ask() -> bytes:
        return client.get(url, headers={"Accept": "application/json"}).raise_for_status().content

    try:
        return Record.model_validate_json(_persist(ask, url, lambda: 0, reporter))
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the answer"
        raise ClefkitError(
            f"{url} did not give a record that clefkit can use ({where}: {fault['msg']}). "
            f"Download the files by hand from {SERVER}/records/{number}."
        ) from None


def download(client: httpx2.Client, file: RecordFile, folder: Path, reporter: Reporter) -> None:
    """Go on from the bytes already held. The file gets its name only once its checksum is right."""
    unfinished = file.unfinished(folder)
    unfinished.touch()
    attempt = partial(_append_rest, client, file, folder, reporter)
    _persist(attempt, file.url, partial(file.bytes_held, folder), reporter)
    if not file.is_at(unfinished):
        unfinished.unlink()
        raise ClefkitError(
            f"{file.name} does not match the record's checksum, and was discarded. "
            "Repeat the command to download it afresh."
        )
    unfinished.replace(folder / file.name)


def _append_rest(client: httpx2.Client, file: RecordFile, folder: Path, reporter: Reporter) -> None:
    held = file.bytes_held(folder)
    if held >= file.size:
        return
    headers = {"Range": f"bytes={held}-"} if held else {}
    with client.stream("GET", file.url, headers=headers) as response:
        response.raise_for_status()
        if held and response.status_code != httpx2.codes.PARTIAL_CONTENT:
            reporter.note(f"The server cannot resume {file.name}, so it starts again.")
            held = 0
        with (
            file.unfinished(folder).open("ab" if held else "wb") as copy,
            reporter.progress(f"{file.name}, in MB", max(1, file.size // MEGABYTE)) as advance,
        ):
            advance(held // MEGABYTE)
            for chunk in response.iter_bytes():
                copy.write(chunk)
                advance((held + len(chunk)) // MEGABYTE - held // MEGABYTE)
                held += len(chunk)
                if held > file.size:
                    return
    if held < file.size:
        raise httpx2.ReadError(f"the answer ended after {held:,} of {file.size:,} bytes")


def _persist(attempt: Callable[[], T], url: str, held: Callable[[], int], reporter: Reporter) -> T:
    """Try again after a passing fault, for as long as the tries get further."""
    failures, furthest = 0, held()
    while True:
        try:
            return attempt()
        except httpx2.HTTPStatusError as error:
            status = error.response.status_code
            cause, passing = f"the server answered {status}", status == 429 or status >= 500
        except httpx2.HTTPError as error:
            cause, passing = str(error).rstrip(".") or type(error).__name__, True
        if held() > furthest:
            failures, furthest = 0, held()
        if not passing or failures == len(_PAUSES):
            raise ClefkitError(
                f"{url} could not be fetched: {cause}. What has arrived is kept: "
                "repeat the command to go on."
            )
        reporter.note(f"{url}: {cause}. Trying again in {_PAUSES[failures]} s.")
        time.sleep(_PAUSES[failures])
        failures += 1
