"""`weights=optional` tries the hub again, and a hub model counts by its revision."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import transformers

import clefkit
from clefkit.api import ClefkitError
from clefkit.nn.training.loop import _EpochRunner
from stored.record import write_data
from support import Recorder, build, write
from support.cache import as_the_first_release, fit_ids, use_hub_cache
from support.tiny_text_models import write_text_model

TINY = "backbone=test_resnet,image_size=32,freeze=true,epochs=2,hidden=none"
OPTIONAL = f"cnn:{TINY},weights=optional"


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    return use_hub_cache(tmp_path, monkeypatch)


@pytest.fixture
def hub(monkeypatch, hub_cache):
    write_data(Path("data"))
    state, create = SimpleNamespace(online=False, calls=0), timm.create_model

    def create_model(name, pretrained, **arguments):
        state.calls += pretrained
        if pretrained and not state.online:
            raise OSError("no network")
        return create(name, pretrained=False, **arguments)

    monkeypatch.setattr(timm, "create_model", create_model)
    return state


def weights(run, fact="weights"):
    return run.manifest.stages[0].facts[fact]


@pytest.mark.parametrize("stored_by_first_release", [False, True])
def test_the_hub_is_tried_until_it_answers(hub, reporter, stored_by_first_release):
    offline = build("data", OPTIONAL, name="offline")
    if stored_by_first_release:
        as_the_first_release()
    still = build("data", OPTIONAL, name="offline", reporter=reporter)
    assert (hub.calls, fit_ids(still), weights(still)) == (2, fit_ids(offline), "random")
    assert sum("RANDOM" in one for one in reporter.warnings) == 1
    assert "cnn: fitting" not in reporter.notes

    hub.online = True
    for _ in range(2):
        online = build("data", OPTIONAL, name="online")
        assert (hub.calls, weights(online)) == (3, "pretrained")
        assert not any("RANDOM" in one for one in online.manifest.warnings)
    assert fit_ids(online) != fit_ids(offline)
    clefkit.clean_runs()
    assert clefkit.predict("offline", "data/train")
    assert hub.calls == 3


def test_a_run_that_another_uses_does_not_get_pretrained_weights_unasked(hub):
    build("data", OPTIONAL, name="a")
    build("data", "@a", name="b")
    hub.online = True
    with pytest.raises(ClefkitError, match="'b' uses @a"):
        build("data", OPTIONAL, name="a")
    assert clefkit.predict("b", "data/test")


def test_the_members_of_a_build_ask_once(hub):
    for calls in (1, 2):
        build("data", OPTIONAL, ensemble="union")
        assert hub.calls == calls


def test_doctor_downloads_what_fell_back(hub):
    recipe = clefkit.Recipe(data="data", taggers=[OPTIONAL])
    assert "RANDOM" in clefkit.diagnose(recipe, download=True).needs[0].problem
    hub.online = True
    assert not clefkit.diagnose(recipe).needs[0].ready
    assert clefkit.diagnose(recipe, download=True).needs[0].ready


def test_a_checkpoint_from_random_weights_is_not_resumed_as_pretrained(hub, monkeypatch):
    train_epoch = _EpochRunner.train_epoch

    def one_epoch(self, log):
        monkeypatch.setattr(_EpochRunner, "train_epoch", interrupt)
        return train_epoch(self, log)

    def interrupt(self, log):
        monkeypatch.setattr(_EpochRunner, "train_epoch", train_epoch)
        raise KeyboardInterrupt

    monkeypatch.setattr(_EpochRunner, "train_epoch", one_epoch)
    with pytest.raises(KeyboardInterrupt):
        build("data", OPTIONAL)
    hub.online, reporter = True, Recorder()
    assert weights(build("data", OPTIONAL, reporter=reporter)) == "pretrained"
    assert not any("Resuming" in one for one in reporter.notes)


@pytest.mark.parametrize("stored_by_first_release", [False, True])
def test_optional_text_weights_are_tried_again(hub, hub_cache, stored_by_first_release):
    write("data/cui_mapping.csv", "CUI,Name\nC0000001,lung\nC0000010,mass\n")
    tagger = f"contrastive:{TINY},weights=none,text_model=some/bert,text_weights=optional"
    assert weights(build("data", tagger), "text_weights") == "random"
    if stored_by_first_release:
        as_the_first_release()
    write_text_model("bert", hub_cache("some/bert", "a" * 40))
    assert transformers.AutoConfig.from_pretrained("some/bert")
    run = build("data", tagger)
    assert (weights(run), weights(run, "text_weights")) == ("random", "pretrained")


def test_a_new_revision_of_a_backbone_is_another_fit(hub, hub_cache):
    hub.online, runs = True, []
    for commit in "aab":
        hub_cache("timm/test_resnet.r160_in1k", commit * 40)
        runs.append(build("data", f"cnn:{TINY}", name=commit))
    assert fit_ids(runs[0]) == fit_ids(runs[1]) != fit_ids(runs[2])
    assert runs[2].manifest.stages[0].versions == {"timm/test_resnet.r160_in1k": "b" * 40}
    assert hub.calls == 2


def test_a_sweep_knows_a_fallback_by_its_record_and_not_by_its_warning(hub):
    recipe = clefkit.Recipe(data="data", taggers=[OPTIONAL])
    manifest = clefkit.build_sweep(recipe, name="s").runs[0].run.folder / "manifest.json"
    write(manifest, manifest.read_text().replace("RANDOM", "other"))
    hub.online = True
    assert weights(clefkit.build_sweep(recipe, name="s").runs[0].run) == "pretrained"


@pytest.mark.parametrize(
    ("spec", "option"),
    [
        ("encoder-decoder:backbone=test_resnet,weights=none", "decoder_weights"),
        ("vlm:neighbours=1,backbone=test_resnet", "backbone_weights"),
    ],
)
def test_the_advice_for_a_second_model_names_its_own_option(hub, monkeypatch, spec, option):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", offline)
    with pytest.raises(ClefkitError, match=f"pass {option}="):
        build("data", captioners=[spec])
