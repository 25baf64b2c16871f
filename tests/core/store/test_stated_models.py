"""What a run says of its models is what its plugins state."""

import shutil
from pathlib import Path

import pytest

import clefkit
from clefkit.loader import registry
from stored.record import write_data
from support import TESTS, build, write
from support.cache import as_the_first_release
from support.tiny_text_models import write_text_model

RANDOM = "backbone=test_resnet,weights=none,image_size=32"
QUICK = "epochs=1,max_tokens=4,train_tokens=8,beams=1"
THEIRS = """
from pathlib import Path
from clefkit.api import BackboneOptions, Captioner, hookimpl

class Theirs(Captioner):
    name = "theirs"
    teacher: str = "big/teacher"
    class_weights: str = "balanced"
    lexicon: Path | None = None

    def models(self):
        return [self.teacher]

    def fit(self, data, folder, context):
        pass

    def caption(self, images, folder, context):
        return [f"Image {image.id}" for image in images]

class Towers(Theirs):
    name = "towers"

    def fit(self, data, folder, context):
        from clefkit.nn import pretrained_or_none

        pretrained_or_none("small/eyes", "none", object, context)
        pretrained_or_none(self.teacher, "required", object, context)

class Seeing(Theirs, BackboneOptions):
    name = "seeing"

@hookimpl
def clefkit_plugins():
    return [Theirs, Towers, Seeing]
"""


@pytest.fixture(autouse=True)
def _data(install):
    write_data(Path("data"))
    install("theirs", "their_models", THEIRS)


def outside(run):
    return list(clefkit.describe_run(run).outside_models.values())


def test_an_encoder_and_a_decoder_have_a_fact_each(cli):
    decoder = write_text_model("gpt2", Path("gpt2").absolute())
    spec = f"encoder-decoder:{RANDOM},{QUICK},decoder_weights=gpt2"
    facts = build("data", captioners=[spec], name="a").manifest.stages[0].facts
    assert (facts["weights"], facts["decoder_weights"]) == ("random", "local")

    def check_what_is_shown():
        shown = cli("run", "show", "a").out
        assert "random weights, not pretrained ones: test_resnet" in shown
        assert "outcome: weights=random" in shown
        assert outside("a") == [
            {"backbone": "test_resnet", "weights": "random", "decoder_weights": str(decoder)}
        ]

    check_what_is_shown()
    as_the_first_release(weights="local")
    check_what_is_shown()
    assert build("data", captioners=[spec], name="a").manifest.stages[0].facts == facts


def test_a_synthesizer_and_its_backbone_have_a_fact_each():
    write_text_model("t5", Path("t5"))
    backbone = "backbone=test_resnet,backbone_weights=none,image_size=32"
    post = f"synthesizer:weights=t5,{backbone},{QUICK},drafts=in-sample"
    stage = build("data", captioners=["constant"], post=[post]).manifest.stages[1]
    assert (stage.facts["weights"], stage.facts["backbone_weights"]) == ("local", "random")
    assert stage.random_weights == ["test_resnet"]


def test_anyones_plugin_is_shown_by_its_statements_and_not_by_its_options_names(cli):
    lexicon = write("words.txt", "lung").absolute()
    build("data", captioners=[f"theirs:lexicon={lexicon}"], name="a")
    expected = [{"models": "big/teacher", "lexicon": str(lexicon)}]
    assert outside("a") == expected
    assert "Outside models:\n  models=big/teacher" in cli("run", "show", "a").out
    as_the_first_release()
    assert outside("a") == expected


def test_a_run_is_shown_without_its_plugin():
    build("data", captioners=["theirs"], name="a")
    shutil.rmtree("site/theirs-1.0.dist-info")
    registry._load_group.cache_clear()
    assert outside("a") == [{"models": "big/teacher"}]
    as_the_first_release()
    assert outside("a") == [{"models": "unknown without theirs 1.0"}]


def test_each_model_that_anyones_plugin_loads_is_reported(cli):
    build("data", captioners=["towers"], name="a")
    assert outside("a") == [{"small/eyes": "random", "big/teacher": "pretrained"}]
    assert "random weights, not pretrained ones: small/eyes" in cli("run", "show", "a").out


def test_inheriting_the_backbone_options_states_a_backbone():
    build("data", captioners=[f"seeing:{RANDOM}"], name="a")
    assert outside("a") == [
        {"backbone": "test_resnet", "weights": "random", "models": "big/teacher"}
    ]


def test_the_stored_runs_show_their_models():
    runs = TESTS / "stored" / "weights-0.1.0" / "runs"
    shown = {run.name: outside(run.folder)[-1] for run in clefkit.list_runs(runs=runs)}
    assert shown["cnn-borrowed"] == {"encoder": "@cnn"}
    assert shown["vlm-lora"] == {
        "weights": "models/smolvlm",
        "backbone": "tiny/dino",
        "backbone_weights": "models/dino",
    }
    assert shown["synthesizer"]["hints"] == "@cnn"
    assert not [name for name, models in shown.items() if "models" in models]
