"""ROCOv2 as Hugging Face publishes it."""

import sys
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

import clefkit
from clefkit.api import ClefkitError
from support.data_sets import baseline, by_split, download_2026, hashes, items, of

ROCO = items("ROCOv2_2023_{split}_{number:06}", seed=3)


def publish(some=ROCO):
    Path("hub/data").mkdir(parents=True)
    for split, name in (("train", "train"), ("valid", "validation"), ("test", "test")):
        own = of(some, split)
        for at, shard in enumerate((own[:3], own[3:])):
            columns = {
                "image": [{"bytes": item.image, "path": None} for item in shard],
                "image_id": [item.id for item in shard],
                "caption": [item.caption for item in shard],
                "cui": [item.concepts.split(";") for item in shard],
            }
            parquet.write_table(pa.table(columns), f"hub/data/{name}-{at:05}-of-00002.parquet")
    return Path("hub")


@pytest.mark.parametrize("task", ["concepts", "captions"])
def test_it_is_the_same_data_as_the_unpacked_files(task):
    run = baseline(publish(), task)
    assert run.manifest.data.hashes == hashes(by_split("clean", ROCO), task)
    assert clefkit.check_data("hub").usable
    assert clefkit.validate(run.upload, ids="hub").valid
    assert not list(Path("runs/.cache/unpack").rglob("test_*.csv"))


def test_it_serves_as_extra_training_data():
    assert baseline(download_2026(), extra_train=[publish()]).manifest.data.extra[0].added == 16


def test_a_lost_or_damaged_shard_is_named():
    (publish() / "data/test-00001-of-00002.parquet").unlink()
    assert "should be 2 files, and is 1" in " ".join(baseline("hub").manifest.warnings)
    shard = Path("hub/data/train-00001-of-00002.parquet")
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(ClefkitError, match=r"train-00001-of-00002\.parquet is damaged"):
        baseline("hub")


def test_an_id_never_leads_out_of_the_cache():
    publish([replace(item, id=f"../../../../../{item.id}") for item in ROCO])
    assert hashes("hub") == hashes(by_split("clean", ROCO))
    assert not list(Path().glob("*.jpg"))


def test_without_pyarrow_the_extra_is_named(monkeypatch):
    publish()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ClefkitError, match=r"\.\[parquet\]"):
        baseline("hub")


def test_one_file_names_its_split_also_as_a_link_in_the_hubs_cache():
    run = baseline(publish())
    for at, file in enumerate(sorted(Path("hub/data").iterdir())):
        file.symlink_to(file.rename(f"blob{at}").resolve())
    train, valid, test = (
        f"hub/data/{name}-00000-of-00002.parquet" for name in ("train", "validation", "test")
    )
    assert clefkit.score(run.folder, gold=valid).scores == run.scores.scores
    assert clefkit.validate(run.upload, ids=test).valid
    files = {"train_concepts": train, "test_images": test}
    assert hashes("hub", files=files) == run.manifest.data.hashes
