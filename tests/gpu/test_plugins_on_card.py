"""Every bundled system with a network fits and predicts on a card, in its half precision."""

import pytest

import clefkit
from clefkit.loader import registry
from support import build
from support.tiny_plugins import BACKBONE, BUNDLED, CAPTIONING, WRITING
from support.tiny_vlms import FAMILIES, write_vlm
from support.torch_taggers import Pooled

# Whatever is not listed here is run, so a new plugin cannot be left out.
GRPO = "loss=grpo,reward=rouge1+concept_f1,group_size=2,cross_entropy_share=0.1,accumulate=2"
WITHOUT_NETWORK = {
    "tagger": {"frequent"},
    "captioner": {"constant"},
    "ensembler": {"at-least", "consensus", "intersection", "majority", "mean", "select", "union"},
    "post-processor": {"dedupe"},
}
# Tests on a card may open no connection. Its only network is the backbone of `retrieval`.
NEEDS_A_SERVER = {"served"}
WITH_NETWORK = [
    (kind, name)
    for kind, name in BUNDLED
    if kind not in ("metric", "edition") and name not in WITHOUT_NETWORK[kind] | NEEDS_A_SERVER
]


def recipe_with(kind, spec):
    return {
        "tagger": {"taggers": [spec]},
        "captioner": {"captioners": [spec]},
        "ensembler": {"captioners": ["constant", f"retrieval:{BACKBONE}"], "ensemble": spec},
        "post-processor": {"captioners": ["constant"], "post": [spec]},
    }[kind]


@pytest.fixture
def check(card, few, unseen, work):
    """Build a recipe and predict with it, and check how its last stage used the card."""

    def check(recipe, name=None):
        before = card.allocated()
        run = clefkit.build_run(clefkit.Recipe(data=few, **recipe), name=name)
        assert card.allocated() == before, "The build left tensors on the card."
        stage = run.manifest.stages[-1]
        assert stage.device == card.name
        assert set(stage.precision.values()) == {card.precision}
        check_work()
        assert clefkit.predict(run, unseen).keys() == {file.stem for file in unseen.iterdir()}
        assert card.allocated() == before, "Predicting left tensors on the card."
        check_work()

    def check_work():
        assert ("cuda", card.precision) in work
        assert work <= {("cuda", card.precision), ("cuda", "fp32"), ("cpu", "fp32")}
        work.clear()

    return check


@pytest.mark.parametrize(("kind", "name"), WITH_NETWORK)
def test_a_plugin_fits_and_predicts(check, tiny_spec, kind, name):
    check(recipe_with(kind, tiny_spec(kind, name)))


def test_the_plugins_that_are_left_out_have_no_network():
    for kind, names in WITHOUT_NETWORK.items():
        for name in names:
            assert "precision" not in registry.find(kind, name).cls.model_fields


@pytest.mark.cards("t4", "real")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_of_vlms_trains_and_captions(check, tmp_path, family):
    weights = write_vlm(family, tmp_path / family)
    check({"captioners": [f"vlm:{WRITING},weights={weights},finetune=lora,recompute=true,beams=2"]})


@pytest.mark.parametrize("finetune", ["none", "whole"])
def test_a_vlm_is_prompted_or_trained_whole(check, tiny_spec, finetune):
    options = WRITING if finetune == "whole" else "max_tokens=5"
    check({"captioners": [f"vlm:weights={tiny_spec['qwen']},finetune={finetune},{options}"]})


@pytest.mark.cards("t4", "real")
def test_a_captioner_trains_on_a_reward_and_follows_a_tagger(check, few):
    build(few, f"knn:{BACKBONE}", name="tags")
    gru = f"cnn-rnn:{CAPTIONING},hidden=8,embedding=8"
    check({"captioners": [f"{gru},stop_on=rouge1"]}, name="first")
    check({"captioners": [f"cnn-rnn:{WRITING},init=@first,loss=scst,concepts=@tags"]})
    check({"captioners": [f"cnn-rnn:{WRITING},init=@first,{GRPO}"]})


@pytest.mark.cards("t4", "real")
def test_a_vlm_trains_on_rewards(check, tiny_spec):
    tuned = "finetune=lora,recompute=true"
    check({"captioners": [f"vlm:{WRITING},weights={tiny_spec['qwen']},{tuned},{GRPO}"]})


@pytest.mark.cards("t4", "real")
@pytest.mark.parametrize("name", ["multitask", "small", "cnn-rnn", "vit-pubmedbert"])
def test_a_plugin_gives_gradient_maps(card, few, unseen, tiny_spec, install, name):
    install("squares", "support.squares")
    if name == "small":
        run = build(few, Pooled())
    elif name == "multitask":
        run = build(few, tiny_spec("tagger", name))
    else:
        run = build(few, captioners=[tiny_spec("captioner", name)], post=["inventor:text=nodule"])
    before = card.allocated()
    [image] = clefkit.explain(run, min(unseen.iterdir()), out="page.html").images
    assert {one.heat_map.methods for one in (*image.concepts, *image.phrases)} == {("gradients",)}
    assert card.allocated() == before, "Explaining left tensors on the card."
