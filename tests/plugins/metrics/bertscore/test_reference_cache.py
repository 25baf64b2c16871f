"""BERTScore's cache of encoded references."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from clefkit.api import Reporter
from clefkit_plugins.metrics.cache import VectorCache
from support import Recorder
from support.bertscore import CANDIDATES, REFERENCES, score, sentences
from support.tiny_metric_models.bertscore import write_model


def query(cache, statement, *values):
    with closing(sqlite3.connect(cache / "references.sqlite")) as database, database:
        return database.execute(statement, values).fetchall()


def entries(cache):
    return query(cache, "SELECT key, vector FROM vectors")


def test_cached_references_are_not_encoded_again(model, tmp_path, encoded):
    first = score(model, cache=tmp_path / "new")
    encoded.clear()
    assert score(model, cache=tmp_path / "new") == first
    assert len(encoded) == len(CANDIDATES)
    assert len(entries(tmp_path / "new")) == len(REFERENCES)


def test_the_cache_serves_no_other_layer_or_changed_model(tmp_path):
    model, cache = write_model(tmp_path / "model"), tmp_path / "cache"
    before = score(model, cache=cache)
    assert score(model, cache=cache, layer=1) == score(model, layer=1)
    # The same size and, as after `cp -p`, the same modification time.
    weights = model / "pytorch_model.bin"
    status = weights.stat()
    shutil.copyfile(write_model(tmp_path / "other", seed=1) / weights.name, weights)
    if os.name != "nt":
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert score(model, cache=cache) == score(model) != before


def test_damaged_entries_are_encoded_again_and_mended(model, tmp_path, encoded):
    expected = score(model, cache=tmp_path)
    emptied, cut, zeroed, swapped, whole = entries(tmp_path)
    damage = {emptied: b"", cut: cut[1][:100], zeroed: bytes(len(zeroed[1])), swapped: whole[1]}
    for (key, _), vector in damage.items():
        query(tmp_path, "UPDATE vectors SET vector = ? WHERE key = ?", vector, key)
    for encoded_again in (4, 0):
        encoded.clear()
        assert score(model, cache=tmp_path) == pytest.approx(expected, abs=1e-6)
        assert len(encoded) == len(CANDIDATES) + encoded_again


def test_a_full_cache_keeps_what_fits(model, tmp_path, encoded):
    predicted, gold, reporter = ["ct"] * 10, sentences(10, seed=1), Recorder()
    score(model, predicted, gold, tmp_path, reporter, cache_gb=31e-6)  # Six entries of 5,000 bytes.
    assert "Raise cache_gb" in reporter.notes[0]
    encoded.clear()
    score(model, predicted, gold, tmp_path, cache_gb=31e-6)
    assert (len(entries(tmp_path)), len(encoded)) == (6, 1 + 4)
    score(model, predicted, gold, tmp_path, cache_gb=11e-6)
    assert len(entries(tmp_path)) == 2


def test_the_longest_unused_references_make_room(model, tmp_path, encoded):
    def encodes(seed):
        encoded.clear()
        score(model, ["ct"] * 3, sentences(3, seed), tmp_path, cache_gb=31e-6)
        return len(encoded) - 1

    assert [encodes(seed) for seed in (1, 2, 1, 3, 1, 2)] == [3, 3, 0, 3, 0, 3]


def test_a_size_of_0_turns_the_cache_off(model, tmp_path):
    assert score(model, cache=tmp_path / "cache", cache_gb=0) == score(model)
    assert not (tmp_path / "cache").exists()


def test_a_second_scorer_uses_the_cache_while_the_first_has_it_open(model, tmp_path, encoded):
    score(model, CANDIDATES[:2], REFERENCES[:2], tmp_path)
    expected, reporter = score(model), Recorder()
    encoded.clear()
    with closing(VectorCache(tmp_path / "references.sqlite", 10**9, "other", [], Reporter())):
        assert score(model, cache=tmp_path, reporter=reporter) == pytest.approx(expected, abs=1e-6)
    assert (len(encoded), len(entries(tmp_path)), reporter.warnings) == (5 + 3, 5, [])


def test_a_cache_that_cannot_be_made_does_not_lose_the_score(model, tmp_path):
    (tmp_path / "file").touch()
    reporter = Recorder()
    assert score(model, cache=tmp_path / "file" / "cache", reporter=reporter) == score(model)
    (warning,) = reporter.warnings
    assert "cannot be written" in warning


def test_a_full_disk_does_not_lose_the_score(model, tmp_path, monkeypatch):
    def connect(*arguments, connect=sqlite3.connect, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 8")  # Room for the empty tables only.
        return database

    monkeypatch.setattr(sqlite3, "connect", connect)
    reporter = Recorder()
    assert score(model, cache=tmp_path, reporter=reporter) == score(model)
    (warning,) = reporter.warnings
    assert "disk is full" in warning


def test_a_damaged_file_does_not_lose_the_score(model, tmp_path):
    expected, reporter = score(model, cache=tmp_path), Recorder()
    os.truncate(tmp_path / "references.sqlite", 5000)
    assert score(model, cache=tmp_path, reporter=reporter) == expected
    (warning,) = reporter.warnings
    assert "delete it" in warning
