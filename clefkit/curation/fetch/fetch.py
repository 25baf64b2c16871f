"""Fetches a public data set into a data folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from clefkit.api import Reporter
from clefkit.curation.fetch import zenodo
from clefkit.data.discovery.directory import Archive
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.reporters import default_reporter
from clefkit.store.files import explaining_full_disk
from clefkit.store.runs import PathLike

_RECORDS = {"rocov2": 10821435}
_IMAGE_LICENCES = "license_information.csv"


@dataclass(frozen=True, kw_only=True)
class FetchedData:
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
    with explaining_full_disk(target), zenodo.connect() as client:
        record = zenodo.read_record(client, _RECORDS[name], reporter)
        reporter.note(_licence_note(record))
        kept = [file for file in record.files if _already_downloaded(file, target, reporter)]
        wanted = [file for file in record.files if file not in kept]
        target.mkdir(parents=True, exist_ok=True)
        _require_room(wanted, target)
        for file in sorted(wanted, key=lambda file: file.size):
            reporter.note(f"Downloading {file.name} ({file.size / zenodo.MEGABYTE:,.1f} MB).")
            zenodo.download(client, file, target, reporter)
    for file in record.files:
        if file.name.endswith(".zip"):
            with explaining_full_disk(target):
                Archive(target / file.name).unpack_in_place(reporter)
    return FetchedData(
        folder=target,
        title=record.title,
        doi=record.doi,
        licence=record.licence,
        downloaded=[file.name for file in wanted],
        kept=[file.name for file in kept],
    )


def _licence_note(record: zenodo.Record) -> str:
    licence = record.licence or "the record names none, so read its page before you use the data"
    terms = f"{record.title}\nhttps://doi.org/{record.doi}\nLicence: {licence}."
    if any(file.name == _IMAGE_LICENCES for file in record.files):
        terms += f" Each image's own licence and attribution are in {_IMAGE_LICENCES}."
    return terms


def _already_downloaded(file: zenodo.RecordFile, folder: Path, reporter: Reporter) -> bool:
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


def _require_room(files: list[zenodo.RecordFile], folder: Path) -> None:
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
