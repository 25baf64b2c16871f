"""Precomputed embeddings in place of a backbone."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import clefkit
from clefkit.api import ClefkitError, ImageFile, UsageError
from clefkit.data.arrays import find_rows, require_embeddings
from clefkit.loader import registry
from clefkit.nn import Backbone, fetch_encoder
from support import build, rows
from support.tagging import in_step

SPLITS = ("train", "valid", "test")
FILES = "embeddings=train.npz,valid.npz,test.npz"


@pytest.fixture
def arrays(sample):
    """Write each split's embeddings, shuffled. They spell out the labels, where there are any."""
    tables = [rows(next(sample.glob(f"{split}*concepts.csv"))) for split in SPLITS[:2]]
    labels = {key: cuis.split(";") for table in tables for key, cuis in table.items()}
    concepts = sorted({cui for cuis in labels.values() for cui in cuis})
    rng, saved = np.random.default_rng(0), {}
    for split in SPLITS:
        ids = rng.permutation([path.stem for path in sorted((sample / split).iterdir())])
        hot = np.array([[cui in labels.get(key, concepts) for cui in concepts] for key in ids])
        saved[split] = {"ids": ids, "embeddings": hot + rng.normal(0, 0.01, hot.shape)}
        np.savez(split, **saved[split])
    return saved


@pytest.mark.parametrize(
    "tagger", ["knn:neighbours=1", "cnn:hidden=none,dropout=0,lr=0.05,epochs=3"]
)
def test_a_tagger_learns_from_the_rows_of_its_images(sample, arrays, tagger):
    run = build(sample, f"{tagger},{FILES}")
    assert run.scores.scores["f1"] > 0.95
    assert list(run.manifest.stages[0].models) == ["embeddings"]
    assert registry.create("tagger", f"{tagger},{FILES}").models() == []


def test_a_run_predicts_without_the_files_but_not_for_a_new_image(sample, arrays):
    run = clefkit.build_run(clefkit.Recipe(data=sample, captioners=[f"retrieval:{FILES}"]))
    for split in SPLITS:
        Path(f"{split}.npz").unlink()
    shutil.rmtree("runs/.cache/shared-embeddings")
    image = min((sample / "valid").iterdir())
    expected = clefkit.predict(run, sample / "valid")[image.stem]
    Path("images").mkdir()
    shutil.copy(image, "images")
    assert clefkit.predict(run, "images") == {image.stem: expected}
    shutil.copy(image, "images/new.jpg")
    with pytest.raises(ClefkitError, match=r"no row for new\. It cannot encode new images"):
        clefkit.predict(run, "images")


def test_the_key_holds_the_content_and_not_the_path(sample, arrays):
    def fitted(files):
        return build(sample, f"knn:{files}").manifest.stages[0].fit_id

    first = fitted(FILES)
    shutil.copy("train.npz", "moved.npz")
    assert fitted(FILES.replace("train", "moved")) == first
    np.savez("train", ids=arrays["train"]["ids"], embeddings=2 * arrays["train"]["embeddings"])
    assert fitted(FILES) != first
    with pytest.raises(UsageError, match="no member of that run has a backbone"):
        build(sample, f"knn:encoder=@{build(sample, f'knn:{FILES}').folder.name}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids, values: (ids[1:], values[1:]), "1 of the .* images have no embedding"),
        (lambda ids, values: (ids, values * np.nan), "test.npz: .* NaN"),
        (lambda ids, values: (ids, values[:, :2]), "test.npz have 2"),
    ],
)
def test_a_fault_is_found_before_any_member_trains(sample, arrays, change, message):
    ids, values = change(*arrays["test"].values())
    np.savez("test", ids=ids, embeddings=values)
    with pytest.raises(ClefkitError, match=message):
        build(sample, "frequent", f"knn:{FILES}", ensemble="union")
    assert not Path("runs/.cache/fit").exists()


def test_an_extra_image_is_found_by_its_file_name_unless_another_has_that_id():
    np.savez("all", ids=["a", "b"], embeddings=np.eye(2))
    own = ImageFile(id="b", path=Path("train/b.jpg"), digest="1")
    extra = ImageFile(id="extra1_train_b", path=Path("extra/b.jpg"), digest="2")
    assert find_rows([extra], ["a", "b"]) == ([1], [])
    with pytest.raises(ClefkitError, match="different images with the same ID, b"):
        require_embeddings([Path("all.npz")], [[own], [extra]])


@pytest.mark.parametrize("option", ["freeze=false", "rotate=5", "tta=zoom", "backbone_lr=1"])
def test_an_option_that_needs_pixels_is_refused(option):
    with pytest.raises(UsageError, match=f"{option.partition('=')[0]}.* needs a backbone"):
        registry.create("tagger", f"cnn:{FILES},{option}")


def test_a_plugin_that_loads_the_backbone_gets_a_message(arrays):
    options = registry.create("tagger", f"knn:{FILES}")
    with pytest.raises(UsageError, match="has to see the pixels"):
        in_step(lambda _, step: Backbone.load(fetch_encoder(options, step)))


def test_prediction_and_export_say_that_rows_are_found_by_name(sample, arrays, reporter):
    build(sample, f"knn:{FILES}", name="inner")
    run = build(sample, "@inner")
    clefkit.predict(run, sample / "valid", reporter=reporter)
    assert any("rows of knn are found by file name" in one for one in reporter.warnings)
    assert any(
        "rows for new images" in one for one in clefkit.export_run(run, "r.zip").contents.needs
    )
