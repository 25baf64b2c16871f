"""The cache of embeddings that BERTScore and the image metrics share."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

from clefkit.api import Reporter
from clefkit_plugins.metrics.cache import VectorCache
from support import Recorder

FILE = Path("vectors.sqlite")
WRITER = """
import sys
from pathlib import Path
import numpy as np
from clefkit.api import Reporter
from clefkit_plugins.metrics.cache import VectorCache

cache = VectorCache(Path(sys.argv[1]), 50 * 5000, sys.argv[2], range(20), Reporter())
for item in range(20):
    cache.write({item: np.full(8, item, np.float32)})
    assert all((vector == key).all() for key, vector in cache.read(range(20)).items())
"""


def opened(items, max_bytes=10**9, reporter=None):
    return closing(VectorCache(FILE, max_bytes, "model", items, reporter or Reporter()))


def count_hits(items, max_bytes, floats=8):
    """Go through the items as a metric does, storing each one that is absent."""
    hits = 0
    with opened(items, max_bytes) as cache:
        for item in items:
            if cache.read([item]):
                hits += 1
            else:
                cache.write({item: np.full(floats, item, np.float32)})
    return hits


def test_a_split_that_is_too_large_keeps_the_part_that_fits():
    assert [count_hits(range(10), 6 * 5000) for _ in range(4)] == [0, 6, 6, 6]


def test_the_file_keeps_to_its_limit_and_shrinks_with_it():
    for max_bytes in (4_000_000, 1_000_000):
        count_hits(range(50), max_bytes, floats=30 * 1024)
        assert 0.85 * max_bytes < FILE.stat().st_size < 1.05 * max_bytes


def make_read_only(monkeypatch):
    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda file, **_: connect(f"file:{file}?mode=ro", uri=True)
    )


def test_a_read_only_cache_is_still_read(monkeypatch):
    count_hits([1], 10**9)
    make_read_only(monkeypatch)
    reporter = Recorder()
    with opened([1, 2], reporter=reporter) as cache:
        cache.write({2: np.float32([2])})
        assert list(cache.read([1, 2])) == [1]
    (warning,) = reporter.warnings
    assert "cannot be written" in warning


def test_processes_share_one_file_and_its_limit():
    commands = [[sys.executable, "-c", WRITER, FILE, model] for model in "abc"]
    writers = [subprocess.Popen(command, stderr=subprocess.PIPE) for command in commands]
    assert [(one.communicate()[1], one.returncode) for one in writers] == [(b"", 0)] * 3
    with closing(sqlite3.connect(FILE)) as database:
        assert database.execute("SELECT COUNT(*) FROM vectors").fetchone() == (50,)
