"""`vlm` under guidance by concepts (DMMCS)."""

from dataclasses import replace

import pytest

import clefkit
from clefkit.api import ClefkitError, TrainingData, UsageError
from support import build, rows
from support.captioning import FakeTaggerRun
from support.tiny_vlms import FAMILIES
from support.vlm import VlmHarness


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return VlmHarness(tmp_path_factory.mktemp("vlm"))


def with_masses(harness):
    """These models spell by letter, so `m` stands for a mass. It is rare, and not in the image."""
    images = [
        replace(one, caption=f"a {'m' if int(one.id) < 4 else 's'}") for one in harness.images
    ]
    data = TrainingData(train=images[:12], tune=images[12:])
    return data, FakeTaggerRun(data, [(), ("C9",), ("C9", "C1")], {"C1": "M"}, word="m")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_guide_of_weight_0_leaves_the_search_as_it_was(harness, family):
    (data, tags), wide = with_masses(harness), {"beams": 3, "candidates": 3, "max_tokens": 4}
    plain = harness.plugin(family, **wide)
    folder = harness.fit(plain, data).folder
    guided = harness.plugin(family, **wide, concepts=tags, concept_weight=0)
    assert harness.caption(guided, folder) == harness.caption(plain, folder)


@pytest.mark.parametrize("family", ["smolvlm", "blip"])
def test_a_guide_brings_a_missing_concept_into_its_own_images_caption(harness, family):
    data, tags = with_masses(harness)
    plugin = harness.plugin(
        family, finetune="whole", epochs=12, prompt="?", beams=3, predict_batch=2
    )
    folder = harness.fit(plugin, data).folder
    # BLIP's tied embeddings make `m` and `s` near synonyms, and so the weight must be high.
    guided = plugin.model_copy(update={"concepts": tags, "concept_weight": 0.9999})
    before, after = harness.caption(plugin, folder), harness.caption(guided, folder)
    assert [caption.lower() for (caption,) in before] == ["a s"] * 3
    assert after[:2] == before[:2]
    assert "m" in after[2][0].lower().split()


def test_a_guide_trains_nothing_and_is_kept_for_prediction(harness, sample):
    def build_vlm(name, more=""):
        spec = f"vlm:weights={harness.checkpoint('blip')},max_tokens=3,predict_batch=64{more}"
        return clefkit.build_run(clefkit.Recipe(data=sample, captioners=[spec]), name=name)

    build(sample, "frequent", name="tagger")
    plain, guided = build_vlm("plain"), build_vlm("guided", ",concepts=@tagger,concept_weight=0.99")
    assert guided.manifest.stages[0].fit_id == plain.manifest.stages[0].fit_id
    assert "concept_weight" not in plain.manifest.stages[0].options
    clefkit.predict(guided, sample / "test", out="again.csv")
    assert rows("again.csv") == rows(guided.folder / "submission.csv")
    assert rows("again.csv") != rows(plain.folder / "submission.csv")
    with pytest.raises(UsageError, match="a run of taggers, and @plain writes captions"):
        build_vlm("wrong", ",concepts=@plain")


def test_a_model_fitted_without_its_captions_still_writes_and_says_why_it_takes_no_guide(harness):
    (data, tags), plain = with_masses(harness), harness.plugin("blip", max_tokens=3)
    folder = harness.fit(plain, data).folder
    (folder / "captions.json").unlink()
    assert len(harness.caption(plain, folder)) == 3
    with pytest.raises(ClefkitError, match="another seed"):
        harness.caption(harness.plugin("blip", concepts=tags), folder)


def test_a_guide_is_refused_in_sampling(harness):
    with pytest.raises(ValueError, match="cannot go with top_k"):
        harness.plugin("blip", concepts=with_masses(harness)[1], top_k=3)
