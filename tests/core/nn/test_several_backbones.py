"""`backbone=A+B`: several frozen backbones, with their pooled features concatenated."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import clefkit
from clefkit.api import BackboneOptions, ImageFile, UsageError, backbone_names
from clefkit.api.systems import fetched_names
from clefkit.loader import registry
from clefkit.nn import (
    Pooling,
    concatenated_widths,
    fetch_encoder,
    frozen_features,
    neighbours,
    precision,
)
from support import build, write
from support.neural_captioners import CaptionerHarness
from support.small_sample import small_sample
from support.tagging import in_step

# The ResNet has 96 channels, and the ViT 64 and a class token.
NAMES = ("test_resnet", "test_vit")
BOTH = "backbone=test_resnet+test_vit"
TINY = f"{BOTH},weights=none,image_size=32"
HEAD = "freeze=true,hidden=8,epochs=1"


@pytest.fixture(scope="module")
def small(sample, tmp_path_factory):
    return small_sample(sample, tmp_path_factory.mktemp("small"))


@pytest.fixture
def images(small):
    paths = sorted((small / "valid").iterdir())[:4]
    return [ImageFile(id=path.stem, path=path, digest=path.stem) for path in paths]


def cached_features():
    return set(Path().glob("**/shared-features/*/files/rows.npy"))


def variances(features):
    return [block.var(axis=0).sum() for block in np.split(np.asarray(features), [96], axis=1)]


def test_each_backbone_has_the_size_precision_and_cache_that_it_has_alone(images, monkeypatch):
    # As on a CPU with bf16, where only the larger backbone gains from it.
    monkeypatch.setattr(precision, "_FEWEST_WEIGHTS_FOR_CPU_BF16", 340_000)
    monkeypatch.setattr(precision, "_has_bf16", lambda: True)

    def compare(_, step):
        def features(backbone):
            step.networks.precision, step.networks.stated_precision = {}, "auto"
            encoder = fetch_encoder(BackboneOptions(backbone=backbone, weights="none"), step)
            rows = frozen_features(encoder, Pooling("mean"), images, step)
            return rows, concatenated_widths(encoder)

        alone = [features(name)[0] for name in NAMES]
        before = cached_features()
        together, widths = features("test_resnet+timm/test_vit")
        assert len(before) == 2
        assert cached_features() == before
        assert sorted(step.networks.precision.values()) == ["bf16", "fp32"]
        assert widths == [rows.shape[1] for rows in alone]
        unit = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in alone]
        np.testing.assert_allclose(together, np.hstack(unit), rtol=1e-6)

    in_step(compare)


@pytest.mark.parametrize("centred", [False, True])
def test_a_backbone_whose_vectors_are_all_alike_still_counts_in_a_search(
    images, monkeypatch, centred
):
    # The wide one slightly prefers image 1 as the neighbour of image 0, and the other image 2.
    wide = np.repeat([[1, 0, 0], [0.1, 1, 0], [0, 0, 1], [0, 1, 1]], 32, axis=1)
    alike = 100 + np.array([[1, 0], [0, 1], [1, 0], [0, 1]])
    unit = [one / np.linalg.norm(one, axis=1, keepdims=True) for one in (wide, alike)]
    monkeypatch.setattr(neighbours, "frozen_features", lambda *_: np.hstack(unit, dtype="f4"))
    monkeypatch.setattr(neighbours, "concatenated_widths", lambda *_: [96, 2])
    monkeypatch.setattr(neighbours, "fetch_encoder", lambda *_: images[0].path.parent)

    def search(folder, step):
        neighbours.index_images(None, "mean", images, folder, step, centred=centred)
        return next(neighbours.find_neighbours("mean", images, 1, folder, step))

    assert in_step(search).positions.tolist() == [2]


def test_a_tagger_is_balanced_shared_and_trained_further(small):
    first = build(small, f"cnn:{TINY},{HEAD}", name="first")
    [model] = Path("runs/.cache/fit", first.manifest.stages[0].fit_key).glob("*/model")
    paths = sorted((small / "train").iterdir())
    images = [ImageFile(id=path.stem, path=path, digest=path.stem) for path in paths]
    rows = in_step(
        lambda _, step: frozen_features(model / "backbone", Pooling("gem"), images, step)
    )
    narrow, wide = variances(rows / load_file(model / "head.safetensors")["spread"].numpy())
    assert narrow == pytest.approx(wide, rel=0.1)

    before = cached_features()
    build(small, f"cnn:init=@first,{HEAD}", "knn:encoder=@first", ensemble="union")
    assert cached_features() == before
    for spec in ("cnn:init=@first,hidden=8", "cnn:encoder=@first,freeze=true,rotate=5"):
        with pytest.raises(UsageError, match=r"test_resnet\+test_vit give only pooled, frozen"):
            build(small, spec)
    with pytest.raises(UsageError, match="image_size has no effect with init=@first"):
        build(small, f"cnn:init=@first,{HEAD},image_size=64")


@pytest.mark.parametrize("family", ["gru", "gpt2"])
def test_a_captioner_reads_both_and_is_balanced(tmp_path, family):
    harness = CaptionerHarness(tmp_path)
    run = harness.fit(family, backbone="test_resnet+test_vit")
    encoder, train = run.model().encoder, harness.data.train

    def read(_, step):
        return encoder(**encoder.loader(train, step)(range(len(train))))

    narrow, wide = variances(in_step(read)[:, 0])
    assert encoder.shape == (1, 96 + 128)
    assert narrow == pytest.approx(wide, rel=0.01)
    further = harness.fit(family, backbone="test_resnet+test_vit", init=run)
    assert all(caption for [caption] in harness.caption(further, max_tokens=5))


def test_local_weights_are_found_by_name_and_not_needed_afterwards(small):
    Path("a+b").mkdir()
    spec = f"knn:{BOTH},weights=a+b"
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, "a+b/test_resnet.safetensors")
    with pytest.raises(UsageError, match="has no weights for test_vit"):
        build(small, spec)
    with pytest.raises(UsageError, match="holds only one"):
        build(small, f"{spec}/test_resnet.safetensors")
    torch.save(timm.create_model("test_vit").state_dict(), "a+b/test_vit.pth")
    run = build(small, spec, name="local")
    assert run.manifest.stages[0].facts["weights"] == "local"
    assert list(run.manifest.stages[0].models) == ["backbone", "weights"]
    kept = load_file(next(Path("runs/.cache/fit").glob("**/backbone/0/backbone.safetensors")))
    assert torch.equal(kept["conv1.0.weight"], weights["conv1.0.weight"])

    Path("a+b/test_vit.pth").unlink()
    expected = clefkit.predict(run, small / "valid")
    clefkit.export_run(run, "run.zip")
    for folder in ("runs", "a+b"):
        shutil.rmtree(folder)
    clefkit.import_run("run.zip")
    assert clefkit.predict("local", small / "valid") == expected


def test_the_run_names_the_one_that_fell_back_to_random_weights(small, monkeypatch):
    create, unavailable = timm.create_model, {"test_vit"}

    def create_model(name, pretrained, **arguments):
        if pretrained and name in unavailable:
            raise OSError("no network")
        return create(name, **arguments)

    monkeypatch.setattr(timm, "create_model", create_model)
    spec = f"knn:{BOTH},weights=optional,image_size=32"
    [stage] = build(small, spec).manifest.stages
    assert stage.models == {"backbone": "test_resnet+test_vit", "weights": "pretrained+random"}
    assert (stage.random_weights, stage.facts["weights"]) == (["test_vit"], "random")
    unavailable.clear()
    [stage] = build(small, spec, force=True).manifest.stages
    assert (stage.random_weights, stage.models["weights"]) == ([], "pretrained+pretrained")


def test_doctor_lists_each():
    assert fetched_names(registry.create("tagger", f"knn:{BOTH}")) == list(NAMES)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (f"cnn:{BOTH}", "cannot be trained: use freeze=true"),
        (f"multitask:{BOTH},freeze=true,rotate=5", "rotate has no effect"),
        (f"cnn:{BOTH},freeze=true,learn_gem_power=true", "learn_gem_power has no effect"),
        (f"encoder-decoder:{BOTH},pool_to=1", "set freeze=true,pool_to=1"),
        (f"encoder-decoder:{BOTH},freeze=true,pool_to=4", "set freeze=true,pool_to=1"),
        (f"vit-gpt2:{BOTH},freeze=true,pool_to=1", "rotate=0"),
        ("knn:backbone=test_vit+timm/test_vit", "names test_vit twice"),
        ("vlm:neighbours=1,backbone=test_vit+", "has an empty name"),
    ],
)
def test_what_cannot_work_is_refused_before_any_stage_is_prepared(small, spec, message):
    kind = "taggers" if spec.startswith(("cnn", "multitask", "knn")) else "captioners"
    with pytest.raises(UsageError, match=message):
        clefkit.build_run(clefkit.Recipe(data=small, **{kind: [spec]}))
    assert not Path("runs/.cache/prepare").exists()


def test_another_authors_plugin_cannot_train_them():
    options = BackboneOptions(backbone="no+such")
    with pytest.raises(UsageError, match="cannot be trained"):
        in_step(lambda _, step: fetch_encoder(options, step, to_train=True))


def test_one_models_folder_is_refused_for_two_backbones():
    write("one/config.json", "{}")
    options = BackboneOptions(backbone="some/vit+test_resnet", weights=Path("one"))
    with pytest.raises(UsageError, match="holds only one"):
        in_step(lambda _, step: fetch_encoder(options, step))


def test_a_plus_in_one_models_name_is_kept():
    write("c++/config.json", "{}")
    for name, weights in [
        ("mine/vit+v2", Path("c++")),
        ("mine/vit+v2", Path("deleted")),
        ("open-clip:c++", "required"),
        ("hf-hub:mine/vit@1.0+cpu", "required"),
    ]:
        assert backbone_names(name, weights) == [name]
    assert backbone_names("a + hf-hub:b/c@1+2", "none") == ["a", "hf-hub:b/c@1+2"]
