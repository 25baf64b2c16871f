"""`clefkit data fetch`: downloads a data set through Zenodo's REST API (developers.zenodo.org)."""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import httpx2
from pydantic import AliasPath, BaseModel, Field, ValidationError

from clefkit.api import Reporter
from clefkit.data.discovery.directory import Archive
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.output import default_reporter
from clefkit.store.files import explaining_failed_writes
from clefkit.store.runs import PathLike

T = TypeVar("T")

SERVER = "https://zenodo.org"
MEGABYTE = 10**6

_PAUSES = (2, 10, 30, 60)
"""Seconds to wait before each retry. Together they outlast the per-minute rate limit."""

_RECORDS = {"rocov2": 10821435}
_IMAGE_LICENCES = "license_information.csv"


class RecordFile(BaseModel):
    name: str = Field(validation_alias="key", pattern=r"^[^./\\:][^/\\:]*$")
    """A bare name, so that no record can write outside the folder."""
    size: int = Field(ge=0)
    checksum: str = Field(pattern=r"^(md5:)?[0-9a-f]{32}$")
    url: str = Field(validation_alias=AliasPath("links", "self"), pattern=r"^https?://")

    def matches(self, path: Path) -> bool:
        if path.stat().st_size != self.size:
            return False
        with path.open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
        return found.hexdigest() == self.checksum.removeprefix("md5:")

    def partial_path(self, folder: Path) -> Path:
        return folder / f".{self.name}.partial"

    def bytes_received(self, folder: Path) -> int:
        path = self.partial_path(folder)
        return path.stat().st_size if path.exists() else 0


class Record(BaseModel):
    title: str = Field(validation_alias=AliasPath("metadata", "title"))
    licence: str | None = Field(None, validation_alias=AliasPath("metadata", "license", "id"))
    doi: str
    files: list[RecordFile] = Field(min_length=1)


@dataclass(frozen=True, kw_only=True)
class FetchedData:
    """The data set that `fetch_data` downloaded."""

    folder: Path
    title: str
    doi: str
    licence: str | None
    """As the record names it, such as `cc-by-nc-4.0`."""
    downloaded: list[str]
    kept: list[str]
    """The files that were already there, with the right checksum."""


def fetch_data(name: str, folder: PathLike, *, reporter: Reporter | None = None) -> FetchedData:
    """Download, verify and unpack a data set. Repeating the call does only what is left to do."""
    if name not in _RECORDS:
        raise UsageError(f"No data set is called '{name}'. {did_you_mean(name, _RECORDS)}")
    target = Path(folder).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise UsageError(f"{target} is a file. Name a folder.")
    reporter = reporter or default_reporter()
    with (
        explaining_failed_writes(target),
        _advising_manual_download(_RECORDS[name], target),
        _connect() as client,
    ):
        record = _read_record(client, _RECORDS[name], reporter)
        reporter.note(_licence_note(record))
        kept = [file for file in record.files if _already_downloaded(file, target, reporter)]
        wanted = [file for file in record.files if file not in kept]
        target.mkdir(parents=True, exist_ok=True)
        _require_room(wanted, target)
        for file in sorted(wanted, key=lambda file: file.size):
            reporter.note(f"Downloading {file.name} ({file.size / MEGABYTE:,.1f} MB).")
            _download(client, file, target, reporter)
    for file in record.files:
        if file.name.endswith(".zip"):
            with explaining_failed_writes(target):
                Archive(target / file.name).unpack_in_place(reporter)
    return FetchedData(
        folder=target,
        title=record.title,
        doi=record.doi,
        licence=record.licence,
        downloaded=[file.name for file in wanted],
        kept=[file.name for file in kept],
    )


class _RefusedError(ClefkitError):
    """An answer that would be the same if the command were repeated."""


@contextmanager
def _advising_manual_download(number: int, folder: Path) -> Iterator[None]:
    try:
        yield
    except _RefusedError as error:
        raise ClefkitError(
            f"{error} Download the files by hand from {SERVER}/records/{number} into {folder}, "
            "and give that folder as --data."
        ) from None


def _licence_note(record: Record) -> str:
    licence = record.licence or "the record names none, so read its page before you use the data"
    terms = f"{record.title}\nhttps://doi.org/{record.doi}\nLicence: {licence}."
    if any(file.name == _IMAGE_LICENCES for file in record.files):
        terms += f" Each image's own licence and attribution are in {_IMAGE_LICENCES}."
    return terms


def _already_downloaded(file: RecordFile, folder: Path, reporter: Reporter) -> bool:
    path = folder / file.name
    if not path.exists():
        return False
    reporter.note(f"Verifying {file.name}, which is already there.")
    if not file.matches(path):
        raise ClefkitError(
            f"{path} is not the record's file of that name, and clefkit will not overwrite it. "
            "Move it away, or name another folder."
        )
    return True


def _require_room(files: list[RecordFile], folder: Path) -> None:
    # Images hardly compress, so a zip takes about its own size again when it is unpacked.
    needed = sum(
        file.size * (2 if file.name.endswith(".zip") else 1) - file.bytes_received(folder)
        for file in files
    )
    if needed > (free := shutil.disk_usage(folder).free):
        raise ClefkitError(
            f"Downloading and unpacking need {needed / 1e9:.1f} GB, and {folder} has "
            f"{free / 1e9:.1f} GB free. Make room, or name a folder on another disk."
        )


def _connect() -> httpx2.Client:
    agent = f"clefkit/{version('clefkit')} (ImageCLEFmedical Caption toolkit)"
    # With compression, a byte range of the response would not be that range of the file.
    headers = {"Accept-Encoding": "identity", "User-Agent": agent}
    try:
        return httpx2.Client(headers=headers, follow_redirects=True, timeout=60)
    except (ImportError, ValueError, httpx2.InvalidURL) as error:
        raise ClefkitError(
            f"The proxy in ALL_PROXY, HTTPS_PROXY or HTTP_PROXY cannot be used: {error}"
        ) from error


def _read_record(client: httpx2.Client, number: int, reporter: Reporter) -> Record:
    url = f"{SERVER}/api/records/{number}"

    def request() -> bytes:
        return client.get(url, headers={"Accept": "application/json"}).raise_for_status().content

    try:
        return Record.model_validate_json(_retry(request, url, lambda: 0, reporter))
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the answer"
        raise _RefusedError(
            f"{url} did not give a record that clefkit can use ({where}: {fault['msg']})."
        ) from None


def _download(client: httpx2.Client, file: RecordFile, folder: Path, reporter: Reporter) -> None:
    """Download the rest of a file. It gets its final name once its checksum matches."""
    unfinished = file.partial_path(folder)
    unfinished.touch()
    attempt = partial(_resume, client, file, folder, reporter)
    _retry(attempt, file.url, partial(file.bytes_received, folder), reporter)
    if not file.matches(unfinished):
        unfinished.unlink()
        raise ClefkitError(
            f"{file.name} does not match the record's checksum, and was discarded. "
            "Repeat the command to download it afresh."
        )
    unfinished.replace(folder / file.name)


def _resume(client: httpx2.Client, file: RecordFile, folder: Path, reporter: Reporter) -> None:
    received = file.bytes_received(folder)
    if received >= file.size:
        return
    headers = {"Range": f"bytes={received}-"} if received else {}
    with client.stream("GET", file.url, headers=headers) as response:
        response.raise_for_status()
        if received and response.status_code != httpx2.codes.PARTIAL_CONTENT:
            reporter.note(f"The server cannot resume {file.name}, so its download restarts.")
            received = 0
        with (
            file.partial_path(folder).open("ab" if received else "wb") as copy,
            reporter.progress(f"{file.name}, in MB", max(1, file.size // MEGABYTE)) as advance,
        ):
            advance(received // MEGABYTE)
            for chunk in response.iter_bytes():
                copy.write(chunk)
                advance((received + len(chunk)) // MEGABYTE - received // MEGABYTE)
                received += len(chunk)
                if received > file.size:
                    return
    if received < file.size:
        raise httpx2.ReadError(f"the answer ended after {received:,} of {file.size:,} bytes")


def _retry(call: Callable[[], T], url: str, received: Callable[[], int], reporter: Reporter) -> T:
    """Retry after transient errors. The retry count resets whenever `received()` has grown."""
    failures, furthest = 0, received()
    while True:
        try:
            return call()
        except httpx2.HTTPStatusError as error:
            status = error.response.status_code
            cause, transient = f"the server answered {status}", status == 429 or status >= 500
        except httpx2.HTTPError as error:
            cause, transient = str(error).rstrip(".") or type(error).__name__, True
        if received() > furthest:
            failures, furthest = 0, received()
        if not transient:
            raise _RefusedError(f"{url} could not be fetched: {cause}.")
        if failures == len(_PAUSES):
            raise ClefkitError(
                f"{url} could not be fetched: {cause}. What has arrived is kept: "
                "repeat the command to go on."
            )
        reporter.note(f"{url}: {cause}. Trying again in {_PAUSES[failures]} s.")
        time.sleep(_PAUSES[failures])
        failures += 1
