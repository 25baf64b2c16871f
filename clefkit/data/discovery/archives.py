"""Lists and unpacks a zip of data. No file is ever written outside the target folder."""

import errno
import shutil
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from clefkit.api import Context, Reporter
from clefkit.data.tables.text import ZIP_ERRORS
from clefkit.errors import ClefkitError
from clefkit.store.steps import StepCache


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.folders: dict[str, dict[str, zipfile.ZipInfo]] = {}
        """The zip's entries, by folder and then by file name."""
        try:
            # Kept open: reading the list of 100,000 files again would take a second each time.
            self._zip = zipfile.ZipFile(path)
        except ZIP_ERRORS as error:
            raise damaged(path, error) from error
        except OSError as error:
            raise ClefkitError(f"{path} cannot be read: {error.strerror}.") from error
        for entry in self._zip.infolist():
            folder, _, name = entry.filename.replace("\\", "/").rpartition("/")
            if name and not name.startswith(".") and ":" not in name:
                self.folders.setdefault(folder, {})[name] = entry

    def unpack(self, folder: str, names: Sequence[str], cache: StepCache) -> Path:
        """Unpack files of one folder into the cache, under their bare names, and return where."""
        entries = {name: self.folders[folder][name] for name in names}

        def work(target: Path, step: Context) -> None:
            size = self._require_room(entries.values(), target, "put --runs on another disk")
            if len(entries) > 1:
                step.note(f"Unpacking {size / 1e6:,.0f} MB of {self.path.name} into the cache.")
            paths = {target / self.path.stem / name: entry for name, entry in entries.items()}
            self._extract(paths, step)

        key = {name: [entry.CRC, entry.file_size] for name, entry in entries.items()}
        step = cache.run("unpack", {"zip": self.path.stem, "files": key}, work)
        return step.folder / self.path.stem

    def unpack_in_place(self, reporter: Reporter) -> None:
        """Unpack beside the zip, skipping the files that are already there."""
        for folder in self.folders:
            if folder.startswith("/") or ":" in folder or ".." in folder.split("/"):
                raise ClefkitError(
                    f"{self.path} was not unpacked: its folder '{folder}' would lie outside "
                    f"{self.path.parent}."
                )
        entries = {
            self.path.parent / folder / name: entry
            for folder, files in self.folders.items()
            for name, entry in files.items()
        }
        missing = {path: entry for path, entry in entries.items() if not path.exists()}
        changed = [
            path
            for path, entry in entries.items()
            if path not in missing and path.stat().st_size != entry.file_size
        ]
        if changed:
            reporter.warn(
                f"Files that differ from those in {self.path.name} were left as they are: "
                f"{len(changed):,}, such as {changed[0]}. Delete them to have them restored."
            )
        self._require_room(missing.values(), self.path.parent, "use another disk")
        self._extract(missing, reporter)

    def _require_room(self, entries: Iterable[zipfile.ZipInfo], folder: Path, remedy: str) -> int:
        size = sum(entry.file_size for entry in entries)
        if size > shutil.disk_usage(folder).free:
            raise ClefkitError(
                f"Unpacking {self.path} needs {size / 1e9:.1f} GB, more than is free in "
                f"{folder}. Make room, or {remedy}."
            )
        return size

    def _extract(self, entries: Mapping[Path, zipfile.ZipInfo], reporter: Reporter) -> None:
        try:
            with reporter.progress(f"Unpacking {self.path.name}", len(entries)) as advance:
                for path, entry in entries.items():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    unfinished = path.with_name(".unpacking")
                    with self._zip.open(entry) as source, unfinished.open("wb") as copy:
                        shutil.copyfileobj(source, copy)
                    unfinished.replace(path)
                    advance(1)
        except (*ZIP_ERRORS, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # The disk failed, not the zip.
            raise damaged(self.path, error) from error


def damaged(path: Path, cause: object) -> ClefkitError:
    return ClefkitError(f"{path} is damaged or cut off ({cause}). Download it again.")
