"""Decodes every image before training, and caches the pixel hashes of unchanged files."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from clefkit.api import ImageFile, Reporter
from clefkit.api.records import Stamp, record_stamp, stamp_of
from clefkit.data.ids import IMAGE_ENDINGS, is_image_name
from clefkit.store.files import write_bytes
from clefkit.store.keys import digest

if TYPE_CHECKING:
    from PIL.Image import Image

_INDEX_FORMAT = 2
"""Raise it whenever the decoder gives other pixels for some file."""
_THREADS = min(os.cpu_count() or 1, 16)

Visitor = Callable[[str, "Image"], None]
"""Called in a worker thread with the digest and the pixels of each newly decoded image."""


class Scan(NamedTuple):
    digest: str
    """A hash of the decoded pixels; empty if there is a fault."""
    fault: str


def scan_images(
    paths: Sequence[Path], cache: Path, reporter: Reporter, visit: Visitor | None = None
) -> dict[Path, Scan]:
    by_folder: dict[Path, list[Path]] = {}
    for path in paths:
        by_folder.setdefault(path.parent, []).append(path)
    scans: dict[Path, Scan] = {}
    for folder, in_folder in by_folder.items():
        scans |= _scan_folder(folder, in_folder, cache, reporter, visit)
    return scans


def _scan_folder(
    folder: Path, paths: Sequence[Path], cache: Path, reporter: Reporter, visit: Visitor | None
) -> dict[Path, Scan]:
    index_file = _index_file(folder, cache)
    index = _read_index(index_file)
    stamps = {path: stamp_of(path) for path in paths}
    keys = {path: _index_key(path, stamp) for path, stamp in stamps.items()}
    scans = {path: Scan(index[key], "") for path, key in keys.items() if key in index}
    if pending := [path for path in paths if path not in scans]:
        pool = ThreadPoolExecutor(_THREADS)
        try:
            with reporter.progress(f"Checking images in {folder.name}", len(pending)) as advance:
                fresh = pool.map(partial(_scan, visit=visit), pending)
                for path, scan in zip(pending, fresh, strict=True):
                    scans[path] = scan
                    advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
            good = {keys[path]: scan.digest for path, scan in scans.items() if not scan.fault}
            # The folder may also hold another split, whose entries stay.
            names = {path.name for path in paths}
            kept = {key: index[key] for key in index if key.partition("/")[0] not in names}
            write_bytes(index_file, json.dumps(kept | good).encode())
    for path, scan in scans.items():
        record_stamp(path, scan.digest, None if scan.fault else stamps[path])
    return scans


def seconds_to_scan(paths: Sequence[Path], cache: Path, visit: Visitor) -> float:
    """Time the decoding of those images that `scan_images` has not cached. Nothing is stored."""
    folders = {path.parent for path in paths}
    known = {folder: _read_index(_index_file(folder, cache)) for folder in folders}
    pending = [path for path in paths if _index_key(path, stamp_of(path)) not in known[path.parent]]
    if not pending:
        return 0
    _scan(pending[0], visit)  # It loads the decoders.
    start = time.perf_counter()
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(partial(_scan, visit=visit), pending))
    return time.perf_counter() - start


def _index_file(folder: Path, cache: Path) -> Path:
    return cache / "image-index" / f"{digest([_INDEX_FORMAT, str(folder)])}.json"


def _index_key(path: Path, stamp: Stamp | None) -> str:
    return "/".join([path.name, *map(str, stamp)]) if stamp else ""


def _read_index(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}  # The index only saves time, so without it every image is decoded again.


def _scan(path: Path, visit: Visitor | None) -> Scan:
    from PIL import UnidentifiedImageError  # Most scoring needs no Pillow.

    if not is_image_name(path.name):
        return Scan("", _unknown_ending(path))
    try:
        image = ImageFile(id=path.name, path=path, digest="").open()
    except UnidentifiedImageError:
        return Scan("", "it is not an image")
    except Exception as error:  # Pillow's decoders raise many kinds.
        return Scan("", str(error) or type(error).__name__)
    pixels = hashlib.sha256(repr(image.size).encode())
    pixels.update(image.tobytes())
    if visit:
        visit(pixels.hexdigest(), image)
    return Scan(pixels.hexdigest(), "")


def _unknown_ending(path: Path) -> str:
    if path.suffix.lower() in (".dcm", ".dicom"):
        return "DICOM is not read; convert it to PNG"
    return f"its ending is unknown; rename or convert it to one of {', '.join(IMAGE_ENDINGS)}"
