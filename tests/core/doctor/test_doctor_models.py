"""`doctor` lists and fetches a recipe's models, and warns of those that cannot fit."""

import httpx2
import pytest
import timm
from huggingface_hub import constants

import clefkit
from clefkit.doctor import meta_models
from clefkit.doctor.memory import stage_memory
from clefkit.pipeline.stages.stage import Stage
from clefkit_plugins.taggers.frequent import Frequent
from support import write
from support.described_cards import describe_cards
from support.published_models import configs as published

LARGE = "vlm:model=Qwen/Qwen3-VL-8B-Instruct"
UNCACHED = ["knn:backbone=some/first", "knn:backbone=some/second"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Return a function that has the hub answer with a function of the request."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    requests = []

    def answer_with(answer):
        def handle(request):
            requests.append(request)
            return answer(request)

        client = httpx2.Client(transport=httpx2.MockTransport(handle))
        monkeypatch.setattr(meta_models, "get_session", lambda: client)
        return requests

    return answer_with


def memory_of(*taggers):
    return clefkit.diagnose(clefkit.Recipe(taggers=taggers, ensemble="union", members=1)).memory


def test_doctor_lists_a_recipes_models_and_fetches_them(sample, cli, monkeypatch):
    create, fetched = timm.create_model, []

    def hub(name, pretrained, **arguments):
        if pretrained and name != "test_resnet":
            raise OSError("no such model")
        fetched.extend([name] * pretrained)
        return create(name, pretrained=False, **arguments)

    monkeypatch.setattr(timm, "create_model", hub)
    assert cli("doctor", "--tagger", "knn", "--json").json["needs"][0]["models"] == [
        "facebook/dinov2-small"
    ]
    plan = (
        "--data",
        sample,
        "--tagger",
        "cnn:backbone=test_resnet,weights=required,freeze=true,epochs=1",
    )
    listed = cli("doctor", *plan, "--json").json
    assert listed["needs"] == [
        {"stage": "cnn", "models": ["test_resnet"], "ready": False, "problem": None}
    ]
    assert (listed["machine"]["disk"] > 0, fetched) == (True, [])
    assert "ready" in cli("doctor", *plan, "--download").out
    assert cli("run", "build", *plan).code == 0
    assert fetched == ["test_resnet"]
    refused = cli("doctor", "--tagger", "cnn:backbone=test_vit,image_size=160", "--download")
    assert (refused.code, "could not be fetched" in refused.out) == (1, True)
    assert cli("doctor", "--download").code == 2


def test_a_model_that_cannot_fit_the_smallest_card_is_named_with_a_remedy(cli, monkeypatch):
    describe_cards(monkeypatch, "H100", "T4")
    result = cli("doctor", "--captioner", LARGE)
    out = " ".join(result.out.split())
    assert (result.code, "vlm 16.3 GiB" in out, "lower bound" in out) == (0, True, True)
    assert "vlm needs at least 16.3 GiB for weights and optimiser state, and T4 has 15.0" in out
    assert "quantize=4bit" in out
    assert (
        cli("doctor", "--captioner", f"{LARGE},quantize=4bit", "--json").json["memory_problems"]
        == []
    )
    describe_cards(monkeypatch, "H100")
    assert "needs at least" not in cli("doctor", "--captioner", LARGE).out
    assert "train less of it" in cli("doctor", "--captioner", f"{LARGE},finetune=whole").out


def test_the_warning_comes_before_the_download(monkeypatch, reporter):
    describe_cards(monkeypatch, "T4")
    warned = []
    monkeypatch.setattr(Stage, "prepare", lambda _: warned.extend(reporter.warnings))
    found = clefkit.diagnose(clefkit.Recipe(captioners=[LARGE]), download=True, reporter=reporter)
    assert (warned, len(warned)) == (found.memory_problems, 1)


def test_a_card_that_fails_still_gets_a_report(cli, monkeypatch):
    describe_cards(monkeypatch, "P100")
    result = cli("doctor", "--recipe", "t4-captions")
    assert (result.code, result.out.count("has no kernels"), "vlm" in result.out) == (0, 1, True)


def test_only_the_config_is_fetched_and_the_hubs_cache_is_left_alone(hub, tmp_path):
    config = published()["facebook/dinov2-small"].to_json_string()
    requests = hub(lambda _: httpx2.Response(200, text=config))
    stages = memory_of(UNCACHED[0], "cnn:backbone=some/first")
    assert [one.bytes for one in stages] == [4 * 22_056_576, 16 * 22_056_576]
    assert [one.url.path for one in requests] == ["/some/first/resolve/main/config.json"]
    assert not (tmp_path / "hub").exists()


def test_a_gated_model_is_unknown_and_the_others_are_counted(hub):
    requests = hub(lambda _: httpx2.Response(401))
    *gated, counted = memory_of(*UNCACHED, "knn:backbone=resnet18")
    assert gated[1].why_unknown.startswith(
        "some/second could not be counted (the hub answered 401)"
    )
    assert ([one.bytes for one in gated], len(requests)) == ([None, None], 2)
    assert counted.bytes == 4 * 11_176_512


def test_an_unreachable_hub_is_asked_once_and_briefly(hub):
    def time_out(_):
        raise httpx2.ConnectTimeout("timed out")

    requests = hub(time_out)
    assert all("cannot be reached: timed out" in one.why_unknown for one in memory_of(*UNCACHED))
    assert [one.extensions["timeout"]["connect"] for one in requests] == [5]


def test_offline_the_recipes_stated_figure_stands_in(cli, monkeypatch):
    describe_cards(monkeypatch, "T4")
    write("big.toml", 'memory_gib = 40\ncaptioners = ["vlm:model=some/model"]')
    out = " ".join(cli("doctor", "--recipe", "big.toml").out.split())
    assert "vlm unknown" in out
    assert "some/model could not be counted (the hub is turned off)" in out
    assert "states that it needs at least 40 GiB, and T4 has 15.0 GiB" in out
    changed = cli("doctor", "--recipe", "big.toml", "--set", "quantize=4bit", "--json").json
    assert (changed["stated_memory_gib"], changed["memory_problems"]) == (40, [])


def test_a_plugin_that_states_nothing_is_not_guessed_at():
    class Silent(Frequent):
        model: str = "facebook/dinov2-small"

        def models(self):
            return [self.model]

    [stage] = stage_memory({"silent": Silent(), "frequent": Frequent()})
    assert (stage.bytes, "PretrainedModel" in stage.why_unknown) == (None, True)
