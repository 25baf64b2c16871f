"""`vlm` under guidance by concepts (DMMCS)."""

from dataclasses import replace

import pytest

import clefkit
from clefkit.api import ClefkitError, TrainingData, UsageError
from support import build, rows
from support.captioning import Tags
from support.tiny_vlms import FAMILIES
from support.vlm import Workshop


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("vlm"))


def with_masses(shop):
    """These models spell by letter, so a mass is an `m`. It is unseen, and in few captions."""
    images = [replace(one, caption=f"a {'m' if int(one.id) < 4 else 's'}") for one in shop.images]
    data = TrainingData(train=images[:12], tune=images[12:])
    return data, Tags(data, [(), ("C9",), ("C9", "C1")], {"C1": "M"}, word="m")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_guide_of_weight_0_leaves_the_search_as_it_was(shop, family):
    (data, tags), wide = with_masses(shop), {"beams": 3, "candidates": 3, "max_tokens": 4}
    plain = shop.plugin(family, **wide)
    folder = shop.fit(plain, data).folder
    guided = shop.plugin(family, **wide, guide=tags, guide_weight=0)
    assert shop.caption(guided, folder) == shop.caption(plain, folder)


@pytest.mark.parametrize("family", ["smolvlm", "blip"])
def test_a_guide_brings_a_missing_concept_into_its_own_images_caption(shop, family):
    data, tags = with_masses(shop)
    plugin = shop.plugin(family, finetune="whole", epochs=12, prompt="?", beams=3, predict_batch=2)
    folder = shop.fit(plugin, data).folder
    # BLIP's tied vectors make `m` and `s` near synonyms, and so the weight must be high.
    guided = plugin.model_copy(update={"guide": tags, "guide_weight": 0.9999})
    before, after = shop.caption(plugin, folder), shop.caption(guided, folder)
    assert [caption.lower() for (caption,) in before] == ["a s"] * 3
    assert after[:2] == before[:2]
    assert "m" in after[2][0].lower().split()


def test_a_guide_trains_nothing_and_is_kept_for_prediction(shop, sample):
    def writer(name, more=""):
        spec = f"vlm:weights={shop.checkpoint('blip')},max_tokens=3,predict_batch=64{more}"
        return clefkit.build_run(clefkit.Recipe(data=sample, captioners=[spec]), name=name)

    build(sample, "frequent", name="tagger")
    plain, guided = writer("plain"), writer("guided", ",guide=@tagger,guide_weight=0.99")
    assert guided.manifest.stages[0].fit_id == plain.manifest.stages[0].fit_id
    assert not {"guide", "guide_weight"} & set(plain.manifest.stages[0].options)
    clefkit.predict(guided, sample / "test", out="again.csv")
    assert rows("again.csv") == rows(guided.folder / "submission.csv")
    assert rows("again.csv") != rows(plain.folder / "submission.csv")
    with pytest.raises(UsageError, match="guide=@plain must name a run of taggers"):
        writer("wrong", ",guide=@plain")


def test_a_model_fitted_without_its_captions_still_writes_and_says_why_it_takes_no_guide(shop):
    (data, tags), plain = with_masses(shop), shop.plugin("blip", max_tokens=3)
    folder = shop.fit(plain, data).folder
    (folder / "captions.json").unlink()
    assert len(shop.caption(plain, folder)) == 3
    with pytest.raises(ClefkitError, match="another seed"):
        shop.caption(shop.plugin("blip", guide=tags), folder)


def test_a_guide_is_refused_in_sampling(shop):
    with pytest.raises(ValueError, match="cannot go with top_k"):
        shop.plugin("blip", guide=with_masses(shop)[1], top_k=3)
