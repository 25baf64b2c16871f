"""Data that is still in its zips, unpacked so that no file can land outside its folder."""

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
        self._folders: dict[str, dict[str, zipfile.ZipInfo]] = {}
        try:
            # Kept open: reading the list of 100,000 files again would take a second each time.
            self._zip = zipfile.ZipFile(path)
        except ZIP_ERRORS as error:
            raise self._damaged(error) from error
        except OSError as error:
            raise ClefkitError(f"{path} cannot be read: {error.strerror}.") from error
        for entry in self._zip.infolist():
            folder, _, name = entry.filename.replace("\\", "/").rpartition("/")
            if name and not name.startswith(".") and ":" not in name:
                self._folders.setdefault(folder, {})[name] = entry

    def folders(self) -> list[str]:
        return sorted(self._folders)

    def names(self, folder: str) -> list[str]:
        return sorted(self._folders[folder])

    def size(self, folder: str, name: str) -> int:
        return self._folders[folder][name].file_size

    def unpack(self, folder: str, names: Sequence[str], cache: StepCache) -> Path:
        """Return a folder with these files. Only bare names are used, so none can land outside."""
        entries = {name: self._folders[folder][name] for name in names}

        def work(target: Path, step: Context) -> None:
            size = self._require_room(entries.values(), target, "put --runs on another disk")
            if len(entries) > 1:
                step.note(f"Unpacking {size / 1e6:,.0f} MB of {self.path.name} into the cache.")
            home = target / self.path.stem
            self._extract({home / name: entry for name, entry in entries.items()}, step)

        key = {name: [entry.CRC, entry.file_size] for name, entry in entries.items()}
        step = cache.run("unpack", {"zip": self.path.stem, "files": key}, work)
        return step.folder / self.path.stem

    def unpack_in_place(self, reporter: Reporter) -> None:
        """Write the files that are not yet beside the zip. None is overwritten."""
        for folder in self._folders:
            if folder.startswith("/") or ":" in folder or ".." in folder.split("/"):
                raise ClefkitError(
                    f"{self.path} was not unpacked: its folder '{folder}' would lie outside "
                    f"{self.path.parent}."
                )
        entries = {
            self.path.parent / folder / name: entry
            for folder, files in self._folders.items()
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
                raise  # A fault of the disk.
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> ClefkitError:
        return ClefkitError(f"{self.path} is damaged or cut off ({error}). Download it again.")
