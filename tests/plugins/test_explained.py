"""Every bundled system is explained, and trained networks' maps point at what they learned."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import clefkit
from clefkit.analysis.explaining.regions import resized
from clefkit.loader import registry
from clefkit.nn import Backbone
from support import REPOSITORY, build
from support.squares import CYST, NODULE, PLACES, holds, picture, write_data
from support.tiny_plugins import BACKBONE, BUNDLED
from support.torch_taggers import ThroughNumpy

IMAGE = "data/test/test_3.png"
# Whatever is not listed here must give gradient maps.
METHODS = dict.fromkeys(["frequent", "constant"], None)
METHODS |= dict.fromkeys(["knn", "retrieval", "served", "vlm"], "occlusion")
PRESETS = {"densenet", "effnet", "effnet-v2", "vit-gpt2"}
MEMBERS = [one for one in BUNDLED if one[0] in ("tagger", "captioner") and one[1] not in PRESETS]


@pytest.fixture
def squares():
    return write_data(Path("data").resolve())


def explain(run, image=IMAGE, **options):
    [found] = clefkit.explain(run, image, out="page.html", **options).images
    return found


@pytest.mark.parametrize(("kind", "name"), MEMBERS)
def test_a_member_is_explained(squares, tiny_spec, install, reporter, kind, name):
    install("squares", "support.squares")
    spec = tiny_spec(kind, name)
    if name in ("multitask", "per-modality"):
        spec += f",modalities={NODULE}"
    # A random decoder may write no phrase, so one is added. It is within `train_tokens`.
    captions = {"captioners": [spec], "post": ["inventor:text=nodule"]}
    run = build(squares, spec) if kind == "tagger" else build(squares, **captions)
    found = explain(run, heat_maps=True, reporter=reporter)
    maps = [one.heat_map for one in (*found.concepts, *found.phrases)]
    assert {one and one.methods[0] for one in maps} == {METHODS.get(name, "gradients")}
    assert len(found.neighbours) == 8
    assert any("more requests" in one for one in reporter.notes) == (name == "served")


def test_several_backbones_are_explained_by_occlusion(squares):
    spec = "cnn:backbone=test_resnet+test_efficientnet,weights=none,image_size=32,freeze=true"
    assert explain(build(squares, spec)).concepts[0].heat_map.methods == ("occlusion",)


def test_the_first_neighbour_of_retrieval_is_the_source_of_its_caption(sample):
    run = build(sample, captioners=[f"retrieval:{BACKBONE},pooling=max,neighbours=1"])
    files = sorted((sample / "test").iterdir())[:6]
    for image in clefkit.explain(run, files, out="page.html", heat_maps=False).images:
        source = image.neighbours[0]
        assert [one for one in image.neighbours if one.is_source] == [source]
        assert source.caption == image.caption
        assert not any(source.id in phrase.neighbours for phrase in image.phrases)


def test_copies_among_the_training_images_are_neighbours_with_their_own_labels(squares):
    for number in range(12):
        shutil.copy(IMAGE, f"data/train/train_{number}.png")
    picture([NODULE, CYST], 999).save("near.png")
    found = explain(build(squares, f"knn:{BACKBONE}"), "near.png", heat_maps=False, neighbours=60)
    assert len({one.id for one in found.neighbours}) == len(found.neighbours) > 50


def test_a_torch_tagger_with_no_gradient_for_its_pixels_gets_occlusion(squares, reporter):
    found = explain(build(squares, ThroughNumpy()), reporter=reporter)
    assert found.concepts[0].heat_map.methods == ("occlusion",)
    assert any("gives no gradients" in one for one in reporter.warnings)


def test_hiding_part_of_a_training_image_does_not_make_it_its_own_neighbour(squares):
    run = build(squares, f"knn:{BACKBONE},neighbours=9,similarity_power=200")
    for concept in explain(run, "data/train/train_3.png").concepts:
        if test := concept.heat_map.faithfulness:
            assert test.score == pytest.approx(concept.score, abs=1e-4)


def test_a_multitask_heads_logits_are_those_of_its_probabilities():
    head = registry.create("tagger", "multitask:modalities=D,B").make_head(4, tuple("ABCDE")).eval()
    pooled = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(head(pooled).sigmoid(), head.probabilities(pooled))


TRAINED = "backbone=test_resnet,weights=none,batch_size=16,lr=0.01,patience=8"


def test_a_findings_map_points_at_it_and_changes_with_random_weights(sample, monkeypatch):
    run = build(sample, f"cnn:{TRAINED},image_size=64,pooling=mean,epochs=8")
    cases = list(runpy.run_path(str(REPOSITORY / "benchmarks/pointing.py"))["phantoms"](10))
    files = [Path(f"{number}.png") for number in range(len(cases))]
    for file, (phantom, _) in zip(files, cases, strict=True):
        phantom.save(file)
    findings = sorted({cui for _, places in cases for cui in places})

    def maps():
        images = clefkit.explain(
            run, files, out="page.html", concepts=findings, neighbours=0
        ).images
        return [
            (resized(one.heat_map.values, image.size), places[one.cui])
            for image, (_, places) in zip(images, cases, strict=True)
            for one in sorted(image.concepts, key=lambda one: one.cui)
            if one.cui in places
        ]

    trained = maps()
    assert np.mean([place.flat[heat.argmax()] for heat, place in trained]) >= 0.7
    load = Backbone.load

    def load_at_random(folder):
        backbone, generator = load(folder), torch.Generator().manual_seed(0)
        for weights in (one.data for one in backbone.parameters() if one.dim() > 1):
            weights.normal_(0, weights.std(), generator=generator)
        return backbone

    monkeypatch.setattr(Backbone, "load", load_at_random)
    random = maps()
    assert np.mean([place.flat[heat.argmax()] for heat, place in random]) < 0.5
    assert all(abs(a - b).max() > 0.2 for (a, _), (b, _) in zip(trained, random, strict=True))


def test_a_decoders_phrases_point_at_their_own_places(squares):
    options = "image_size=64,hidden=32,embedding=16,dropout=0,epochs=20,batch_size=8,lr=0.01"
    run = build(squares, captioners=[f"cnn-rnn:backbone=test_resnet,weights=none,{options}"])
    phrases = {one.text: one.heat_map for one in explain(run).phrases}
    for text, cui in {"nodule": NODULE, "cyst": CYST}.items():
        left, top, right, bottom = PLACES[cui]
        assert holds(phrases[text].box, [(left + right) // 2, (top + bottom) // 2] * 2)
        test = phrases[text].faithfulness
        assert 0.5 < test.score < 1  # A probability, where the caption itself would score 1.
        assert test.drop > max(0.3, test.random_drop)
