"""Backs up a build's steps and checkpoints, for a notebook whose own disk does not last.

The runs folder itself stays on the local disk. Its image cache alone would fill Kaggle's output
or a free Google Drive. Drive also uploads files late, and keeps each deleted checkpoint in its
bin. So a backup is two zips that are overwritten in turn, and nothing is renamed or deleted.
"""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from zipfile import BadZipFile, ZipFile

# A build makes the rest of its cache again: downloads, unpacked and decoded images, and features.
_KINDS = ("fit", "score", "tune", "predict", "refits", "durable")
_ZIPS = ("backup-a.zip", "backup-b.zip")
_LINKS = "links.json"
_ATTEMPTS = 20


class Backup:
    """The backup of `runs` in `folder`. `earlier` are read-only folders that may hold others."""

    def __init__(self, runs: Path, folder: Path, earlier: Iterable[Path] = ()) -> None:
        self._cache = runs / ".cache"
        self._folder = folder
        self._zips = [folder / name for name in _ZIPS]
        self._earlier = [other / name for other in earlier for name in _ZIPS]
        self._saved_at = time.monotonic()

    def restore(self) -> None:
        """Unpack the newest whole backup, once for each runs folder. Download the models first."""
        restored = self._cache / "restored"
        if restored.exists():
            return
        newest = max([*self._zips, *self._earlier], key=_finished_at)
        if _finished_at(newest):
            print(f"Restoring {newest}")
            self._unpack(newest)
        else:
            print(f"{self._folder} holds no backup, so the build starts from the beginning.")
        self._cache.mkdir(parents=True, exist_ok=True)
        restored.touch()

    def save_every(self, minutes: float) -> None:
        if time.monotonic() - self._saved_at >= minutes * 60:
            self.save()

    def save(self) -> None:
        """Overwrite the older zip. The build may go on meanwhile."""
        self._folder.mkdir(parents=True, exist_ok=True)
        older = min(self._zips, key=_finished_at)
        if not any(self._write(older) for _ in range(_ATTEMPTS)):
            raise RuntimeError(f"No backup was made, as files in {self._cache} keep going missing.")
        self._saved_at = time.monotonic()

    def _write(self, target: Path) -> bool:
        """Return False if a fit ended meanwhile: the zip may lack both it and its checkpoint."""
        fits = set(self._cache.glob("fit/*"))
        # A fit holds its pretrained model as a hard link. That can be gigabytes, so it is left out.
        downloads = {}
        links = {}
        with ZipFile(target, "w") as archive:
            try:
                for path in _finished_files(self._cache.glob("shared-*")):
                    if path.suffix == ".safetensors":
                        downloads[path.stat().st_ino] = self._name(path)
                for path in _finished_files(self._cache / kind for kind in _KINDS):
                    if download := downloads.get(path.stat().st_ino):
                        links[self._name(path)] = download
                    else:
                        archive.write(path, self._name(path))
            except FileNotFoundError as error:
                if not Path(error.filename or target).is_relative_to(self._cache):
                    raise
                return False
            if fits != set(self._cache.glob("fit/*")):
                return False
            archive.writestr(_LINKS, json.dumps(links))
            archive.comment = str(time.time_ns()).encode()
        return True

    def _unpack(self, source: Path) -> None:
        with ZipFile(source) as archive:
            try:
                links = json.loads(archive.read(_LINKS))
                archive.extractall(self._cache, set(archive.namelist()) - {_LINKS})
            except BadZipFile as error:
                raise RuntimeError(
                    f"{source} is damaged ({error}). Remove it, and run all cells in a new "
                    "session to resume from the backup before it."
                ) from error
        for name, download in links.items():
            link, step = self._cache / name, self._cache.joinpath(*Path(name).parts[:2])
            if not step.exists():
                continue
            if (self._cache / download).exists():
                link.unlink(missing_ok=True)
                link.hardlink_to(self._cache / download)
            else:
                print("A fit was left out, as this recipe did not download its pretrained model.")
                shutil.rmtree(step)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._cache).as_posix()


def _finished_files(folders: Iterable[Path]) -> Iterator[Path]:
    """Yield the files and folders within, except those that a build is still writing."""
    for folder in folders:
        for parent, children, files in os.walk(folder):
            children[:] = [name for name in children if not name.endswith(".partial")]
            names = [name for name in files if not name.endswith((".partial", ".lock"))]
            yield from (Path(parent, name) for name in [*children, *names])


def _finished_at(path: Path) -> int:
    """Return when a backup was finished, or 0 if it is missing or was cut off."""
    try:
        with ZipFile(path) as archive:
            return int(archive.comment or 0)
    except (FileNotFoundError, BadZipFile):
        return 0
