"""`--extra-train`: outside data joins the train split, and changes nothing else."""

import io
from dataclasses import replace

import pytest
from PIL import Image

import clefkit
from clefkit.api import ClefkitError
from support.data_sets import ORIGINAL, baseline, by_split, download_2026, items, of

SPY = """
from clefkit.api import Tagger, hookimpl
import numpy as np

SEEN = []

class Spy(Tagger):
    name = "spy"

    def fit(self, data, folder, context):
        SEEN.append(data)
        (folder / "n").write_text(str(len(data.concepts)))

    def score(self, images, folder, context):
        return np.full((len(images), int((folder / "n").read_text())), 0.5, dtype=np.float32)

@hookimpl
def clefkit_plugins():
    return [Spy]
"""


def as_jpeg(content):
    buffer = io.BytesIO()
    Image.open(io.BytesIO(content)).resize((96, 96)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


@pytest.fixture
def outside():
    """Of its 16 labelled images, 4 are copies and 1 has only a foreign concept.

    Its IDs are the main set's, as two sets may both just number their images.
    """
    some = items(seed=5)
    for at, split in enumerate(("train", "valid", "test")):
        some[at] = replace(some[at], image=of(ORIGINAL, split)[0].image)
    some[3] = replace(some[3], image=as_jpeg(of(ORIGINAL, "valid")[1].image))
    some[4] = replace(some[4], concepts="C0000077")
    return by_split("outside", some)


@pytest.fixture
def seen(install):
    install("spy", "spying_tagger", SPY)
    import spying_tagger

    return spying_tagger.SEEN


def test_only_train_grows_and_copies_are_dropped_and_counted(outside, seen, reporter):
    plain = baseline(download_2026(), taggers=["spy"])
    more = baseline("d", taggers=["spy"], extra_train=[outside], reporter=reporter)
    before, after = seen
    assert (after.tune, after.concepts) == (before.tune, before.concepts)
    assert list(after.train[:11]) == list(before.train)
    assert [one.concepts for one in after.train[11:]] == [("C0000001",)] * 11
    assert len({one.id for one in (*after.train, *after.tune)}) == 23
    for split in ("valid", "test"):
        assert more.manifest.data.hashes[split] == plain.manifest.data.hashes[split]
    record = more.manifest.data.extra[0]
    assert (record.added, record.copies, record.without_concepts) == (11, 4, 1)
    assert "adds 11 images; dropped: 4 copies, 1 with none" in " ".join(reporter.notes)
    assert more.manifest.warnings == []


def test_it_repeats_serves_captions_and_is_declared(outside, cli):
    download_2026()
    by_split("second", items(seed=5)[:8] + items(seed=6)[8:])
    flags = ("--data", "d", "--extra-train", outside, "--extra-train", "second", "--name", "a")
    assert cli("run", "build", "--captioner", "constant", *flags).code == 0
    run = clefkit.open_run("a")
    assert [(one.added, one.copies) for one in run.manifest.data.extra] == [(12, 4), (12, 4)]
    assert run.manifest.data.sizes == {"train": 35, "tune": 1, "valid": 4, "test": 11}
    assert "outside adds 12 images" in cli("run", "show", "a").out
    again = clefkit.build_run(clefkit.Recipe.load(run.folder))
    assert again.manifest.identity == run.manifest.identity


def test_a_fold_holds_out_none_of_it_and_the_final_fit_has_all(outside, seen):
    split = {"folds": 2, "final": True}
    baseline(download_2026(), taggers=["spy"], ensemble="union", extra_train=[outside], split=split)
    assert len(seen) >= 3
    for data in seen:
        assert sum("outside" in one.path.parts for one in data.train) == 11
        assert not any("outside" in one.path.parts for one in data.tune)


def test_it_may_lie_in_the_data_folder(outside):
    inside = outside.rename(download_2026() / "rocov2")
    run = baseline("d", extra_train=[inside])
    assert run.manifest.data.extra[0].added == 11
    assert clefkit.score(run.folder).scores == run.scores.scores


def test_its_faults_stop_the_build_and_a_useless_one_gets_a_warning(outside):
    download_2026()
    with pytest.raises(ClefkitError, match=r"extra data \S+gone does not exist"):
        baseline("d", extra_train=["gone"])
    (outside / f"train/{ORIGINAL[9].id}.png").write_text("cut off")
    with pytest.raises(ClefkitError, match=r"extra data \S+outside has a fault"):
        baseline("d", extra_train=[outside])
    skipping = baseline("d", extra_train=[outside], skip_bad_images=True)
    assert skipping.manifest.data.extra[0].unreadable == 1
    assert "adds no image" in baseline("d", extra_train=[by_split("same")]).manifest.warnings[0]
