"""Backs up runs, steps and checkpoints, for a notebook whose own disk does not last.

The runs folder itself stays on the local disk. Its image cache alone would fill Kaggle's output or
a free Google Drive. Drive also uploads files late, and keeps each deleted checkpoint in its bin. So
a backup is two zips that are overwritten in turn, and only small files are replaced.

Kaggle's Persistence setting may carry a backup between interactive sessions, but Kaggle does not
guarantee that. Use saved versions for long builds.
"""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from zipfile import BadZipFile, ZipFile

# A build makes the rest of its cache again: downloads, unpacked and decoded images, and features.
_KINDS = ("fit", "score", "tune", "predict", "refits", "durable", "auto", "staging")
_ZIPS = ("backup-a.zip", "backup-b.zip")
_LINKS = "links.json"
_RUNS = "runs/"  # A zip has the runs here, and the cache at its top.
_ATTEMPTS = 20


class Backup:
    """The backup of `runs` in `folder`. `earlier` are read-only folders that may hold others."""

    def __init__(self, runs: Path, folder: Path, earlier: Iterable[Path] = ()) -> None:
        self._runs = runs.resolve()
        self._cache = self._runs / ".cache"
        self._folder = folder
        self._zips = [folder / name for name in _ZIPS]
        self._earlier = [other / name for other in earlier for name in _ZIPS]
        self._saved_at = time.monotonic()

    def restore(self) -> None:
        """Unpack the newest whole backup, once for each runs folder."""
        restored = self._cache / "restored"
        if restored.exists():
            return
        newest = max([*self._zips, *self._earlier], key=_finished_at)
        if _finished_at(newest):
            print(f"Restoring {newest}")
            self._unpack(newest)
        else:
            print(f"{self._folder} holds no backup, so the work starts from the beginning.")
        for kept in self._folder.glob("*/submission.*"):
            # A run that was cut off while it was being replaced is in `staging`.
            homes = (self._runs, self._cache / "staging")
            if not any((home / kept.parent.name).exists() for home in homes):
                raise RuntimeError(
                    f"No backup has the run that made {kept}, so a baseline would replace it. "
                    f"To start afresh, move {kept.parent} out of {self._folder}."
                )
        self._cache.mkdir(parents=True, exist_ok=True)
        restored.touch()

    def save_every(self, minutes: float) -> None:
        if time.monotonic() - self._saved_at >= minutes * 60:
            self.save()

    def save(self) -> None:
        """Overwrite the older zip, and copy its runs beside it. The work may go on meanwhile."""
        self._folder.mkdir(parents=True, exist_ok=True)
        older = min(self._zips, key=_finished_at)
        if not any(self._write(older) for _ in range(_ATTEMPTS)):
            raise RuntimeError(f"No backup was made, as files in {self._runs} keep going missing.")
        self._copy_runs(older)
        self._saved_at = time.monotonic()

    def _write(self, target: Path) -> bool:
        """Return False if a fit or a run ended meanwhile, as the zip may have only part of it."""
        links = {}
        with ZipFile(target, "w") as archive:
            try:
                before, downloads = self._results(), self._downloads()
                folders = [*self._runs.glob("[!.]*"), *(self._cache / kind for kind in _KINDS)]
                for path in _finished_files(folders):
                    if path.is_symlink() and path.readlink().is_relative_to(self._cache):
                        links[self._name(path)] = self._name(path.readlink())
                    elif download := downloads.get(path.stat().st_ino):
                        links[self._name(path)] = download
                    else:
                        archive.write(path, self._name(path))
                if before != self._results():
                    return False
            except FileNotFoundError as error:
                if not Path(error.filename or target).is_relative_to(self._runs):
                    raise
                return False
            archive.writestr(_LINKS, json.dumps(links))
            archive.comment = str(time.time_ns()).encode()
        return True

    def _results(self) -> tuple[set[Path], set[bytes]]:
        manifests = {path.read_bytes() for path in self._runs.glob("*/manifest.json")}
        return set(self._cache.glob("fit/*")), manifests

    def _downloads(self) -> dict[int, str]:
        """Return the pretrained weights by inode. They can be gigabytes, and fits link to them."""
        steps = {
            name
            for record in self._cache.glob("prepare/*/step.json")
            if not record.parent.suffix  # Else it is still being written.
            for name in json.loads(record.read_bytes())["step"]["uses"]
            if "-" not in Path(name).name  # A new session makes KEY, and never a second try, KEY-2.
        }
        files = (path for name in steps for path in (self._cache / name).rglob("*.safetensors"))
        return {path.stat().st_ino: self._name(path) for path in files}

    def _copy_runs(self, source: Path) -> None:
        """Copy from the zip, so that no kept upload is newer than what a new session restores."""
        with ZipFile(source) as archive:
            for name in archive.namelist():
                if not name.startswith(_RUNS) or name.endswith("/"):
                    continue
                kept, content = self._folder / name.removeprefix(_RUNS), archive.read(name)
                if not kept.exists() or kept.read_bytes() != content:
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    (partial := self._folder / "copy.partial").write_bytes(content)
                    partial.replace(kept)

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
        for run in [*(self._cache / _RUNS).glob("*")]:
            shutil.rmtree(self._runs / run.name, ignore_errors=True)  # From a restore that failed.
            run.rename(self._runs / run.name)
        # The links lead nowhere yet. A build downloads a plugin's models before it opens its fit.
        for name, download in links.items():
            (self._cache / name).unlink(missing_ok=True)
            (self._cache / name).symlink_to(self._cache / download)

    def _name(self, path: Path) -> str:
        if path.is_relative_to(self._cache):
            return path.relative_to(self._cache).as_posix()
        return _RUNS + path.relative_to(self._runs).as_posix()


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
