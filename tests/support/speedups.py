"""Saves the tests work that hundreds of them would repeat, and that changes no result.

The sample's images are drawn, decoded, hashed and sketched once in each pytest process. Any other
image takes the usual path, and so does every image in a process that a test starts. Builds
leave out their trial, except in those processes and in tests with the mark `trial`.
"""

import gc
import os
import runpy
import shutil
from pathlib import Path

import pytest

import clefkit.api.images
from clefkit.data import duplicates, scan
from clefkit.data import sample as folder
from clefkit.data.sample import ID_PREFIX, SIZES
from clefkit.pipeline import build, trial

_STARTUP = Path(__file__).with_name("startup")


def pytest_addoption(parser):
    parser.addoption("--trials", action="store_true", help="start every build with its trial")


def pytest_configure(config):
    config.addinivalue_line("markers", "trial: its builds start with the trial, as users' do")
    runpy.run_path(str(_STARTUP / "sitecustomize.py"))
    paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def pytest_runtest_logfinish():
    """Hide what outlives a test from later collections, such as the one after each fit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _trial_only_where_marked(request, monkeypatch):
    if request.node.get_closest_marker("trial"):
        monkeypatch.setattr(build, "try_stages", trial.try_stages)


@pytest.fixture(scope="session", autouse=True)
def _speedups(request):
    decode, scan_image, write_images = clefkit.api.images.decode, scan._scan, folder._write_images
    sketch = duplicates.sketch
    decoded, scanned, sketched = {}, {}, {}

    def decode_once(path, **options):
        if options or not Path(path).name.startswith(ID_PREFIX):
            return decode(path, **options)
        return _by_content(decoded, Path(path), decode).copy()

    def scan_once(path, visit):
        if not path.name.startswith(ID_PREFIX):
            return scan_image(path, visit)
        result = _by_content(scanned, path, lambda path: scan_image(path, None))
        if visit and not result.fault:
            visit(result.digest, _by_content(decoded, path, decode))
        return result

    def sketch_once(image, *side):
        key = image.size, hash(image.tobytes()), side
        if key not in sketched:
            sketched[key] = sketch(image, *side)
        return sketched[key]

    def copy_into_caches(target):
        if ".cache" not in target.parts:
            write_images(target)
            return
        for split in SIZES:
            shutil.copytree(request.getfixturevalue("whole_sample") / split, target / split)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clefkit.api.images, "decode", decode_once)
        patch.setattr(scan, "_scan", scan_once)
        patch.setattr(duplicates, "sketch", sketch_once)
        patch.setattr(folder, "_write_images", copy_into_caches)
        patch.setattr(os, "fsync", lambda _: None)  # It matters only if the machine loses power.
        if not request.config.getoption("trials"):
            patch.setattr(build, "try_stages", lambda job: None)
        yield


def _by_content(results, path, compute):
    """A test may edit its copy of the sample, so a file counts by its bytes."""
    try:
        key = path.suffix, path.read_bytes()
    except OSError:
        return compute(path)
    if key not in results:
        results[key] = compute(path)
    return results[key]
