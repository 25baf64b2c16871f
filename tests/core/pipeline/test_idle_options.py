"""An option that cannot take effect is refused, and is not shown as used."""

import tomllib
from pathlib import Path

import pytest
from torch import nn, optim

import clefkit
from clefkit.api import UsageError
from clefkit.api.idle import idle_options_of
from clefkit.loader import registry
from clefkit.store.runs import read_recipe
from stored.record import write_data
from support import build, write
from support.torch_taggers import Small
from support.toy_plugins import Nearest

OWN_LOSS = """
from torch import nn
import clefkit

class Mine(clefkit.TorchTagger):
    image_size: int = 4
    epochs: int = 1

    def make_network(self, concepts, pretrained):
        return nn.Sequential(nn.Flatten(), nn.Linear(48, len(concepts)))

    def make_loss(self, data):
        return nn.BCEWithLogitsLoss()
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    data = write_data(tmp_path_factory.mktemp("tiny") / "data")
    write(data / "cui_names.csv", "CUI,Name\nC0000001,Grey\n")
    return data


def resolved(data, overrides=None, **recipe):
    recipe = recipe.pop("recipe", None) or clefkit.Recipe(**recipe)
    found = clefkit.preview_run(recipe.model_copy(update={"data": data}), overrides=overrides)
    return found.recipe.taggers or found.recipe.captioners


def test_a_sweep_over_a_loss_that_make_loss_replaces_is_refused(tiny, cli):
    write("mine.py", OWN_LOSS)
    flags = ("--data", tiny, "--tagger", "./mine.py:Mine", "--name", "losses")
    result = cli("run", "sweep", *flags, "--grid", "loss=bce,focal")
    assert result.code == 2
    assert "loss has no effect, as the class's make_loss replaces" in " ".join(result.err.split())
    assert not list(Path("runs").glob("losses*")) + list(Path("runs").glob(".cache/fit/*"))


def test_an_idle_option_is_in_no_record_and_no_cache_key(tiny, cli):
    write("mine.py", OWN_LOSS)
    plain = build(tiny, "./mine.py:Mine", name="plain")
    write("clefkit.toml", '[settings]\nloss = "focal"\n')
    run = build(tiny, "./mine.py:Mine", name="mine")
    assert run.manifest.stages[0].fit_id == plain.manifest.stages[0].fit_id
    [entry] = tomllib.loads((run.folder / "recipe.toml").read_text())["taggers"]
    for options in (entry, run.manifest.stages[0].options):
        assert "lr" in options
        assert not {"loss", "focal_gamma", "plateau_factor"} & options.keys()
    assert " loss=" not in cli("run", "show", "mine").out
    plateau = build(tiny, "./mine.py:Mine:schedule=plateau,plateau_factor=0.1")
    assert clefkit.differing_options([run, plateau])[1] == {"schedule": "plateau"}


class Weighted(Small):
    def make_loss(self, data):
        inherited = super().make_loss(data)
        return lambda logits, targets: 2 * inherited(logits, targets)


class Focused(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.gamma = options.focal_gamma


class OwnFocal(Small):
    def make_loss(self, data):
        return Focused(self)


class FixedRate(Small):
    def make_optimizer(self, groups):
        return optim.SGD([group | {"lr": 0.1} for group in groups])


class OwnRule(Nearest):
    def tune(self, scores, gold):
        return {}

    def assign(self, scores, tuned):
        return [()] * len(scores.values)


@pytest.mark.parametrize(
    ("plugin", "used", "idle"),
    [
        (Weighted(loss="focal"), {"loss", "focal_gamma"}, {"negative_focus"}),
        (OwnFocal(), {"focal_gamma"}, {"loss", "focal_alpha"}),
        (FixedRate(), {"weight_decay", "lr_decay"}, {"lr", "backbone_lr"}),
        (OwnRule(), {"k"}, {"decide", "threshold", "min_concepts"}),
    ],
)
def test_an_overridden_method_idles_only_the_options_that_it_does_not_use(plugin, used, idle):
    assert idle_options_of(plugin).keys() & (used | idle) == idle


@pytest.mark.parametrize(
    ("kind", "spec", "cause"),
    [
        ("tagger", "cnn:focal_gamma=2", "loss=focal"),
        ("tagger", "cnn:loss=focal,negative_clip=0.1", "loss=asymmetric"),
        ("tagger", "cnn:pooling=mean,gem_power=2", "pooling=gem"),
        ("tagger", "cnn:pooling=max,learn_gem_power=true", "pooling=gem"),
        ("tagger", "cnn:freeze=true,freeze_layers=3", "not a frozen one"),
        ("tagger", "cnn:plateau_factor=0.1", "schedule=plateau"),
        ("tagger", "cnn:encoder=@a,backbone=resnet18", "encoder=@a"),
        ("tagger", "cnn:init=@a,weights=none", "init=@a"),
        ("tagger", "knn:embeddings=a.npz,pooling=max", "embeddings"),
        ("tagger", "knn:vote=rank,similarity_power=2", "vote=similarity"),
        ("tagger", "contrastive:text_weights=none,text_model=a/b", "text_weights=none"),
        ("captioner", "retrieval:embeddings=a.npz,image_size=64", "embeddings"),
        ("captioner", "cnn-rnn:top_p=0.9,beams=5", "in a search"),
        ("captioner", "cnn-rnn:beams=1,length_penalty=2", "several beams"),
        ("captioner", "cnn-rnn:reward=rouge1", "loss=scst or grpo"),
        ("captioner", "encoder-decoder:freeze=true,backbone_lr=1e-5", "not a frozen one"),
        ("captioner", "vlm:batch_size=4", "finetune=lora or whole"),
        ("captioner", "vlm:finetune=whole,lora_rank=16", "finetune=lora"),
        ("captioner", "vlm:weights=./copy,model=a/b", "folder of weights"),
        ("ensembler", "consensus:utility=rouge1,shortlist=5", "other than rouge1"),
        ("ensembler", "consensus:margin=0,attested=true", "needs a margin above 0"),
        ("post-processor", "bart:drafts=in-sample,draft_folds=3", "drafts=cross-fitted"),
        ("post-processor", "synthesizer:encoder=@a,image_size=64", "encoder=@a"),
    ],
)
def test_a_bundled_plugin_names_why_its_last_option_is_idle(kind, spec, cause):
    key = spec.replace(":", ",").rpartition(",")[2].partition("=")[0]
    with pytest.raises(UsageError, match=f"': {key} .*{cause}"):
        registry.create(kind, spec)


@pytest.mark.parametrize(
    "spec",
    ["cnn-rnn:top_p=0.9,beams=1", "vlm:warmup_steps=0", "encoder-decoder:encoder=@a,weights=none"],
)
def test_what_turns_a_thing_off_or_serves_another_model_is_accepted(spec):
    assert registry.create("captioner", spec).name == spec.partition(":")[0]


def test_a_setting_applies_where_it_can_and_is_refused_if_that_is_nowhere(tiny):
    both = {"taggers": ["cnn", "cnn:loss=focal"], "ensemble": "mean"}
    found = resolved(tiny, **both, settings={"focal_gamma": 3})
    assert [entry.get("focal_gamma") for entry in found] == [None, 3]
    for how in ("settings", "overrides"):
        with pytest.raises(UsageError, match="negative_clip matters only with loss=asymmetric"):
            resolved(tiny, **both, **{how: {"cnn.negative_clip": 0.1}})


def test_an_override_may_make_a_recipes_options_idle_but_hides_no_mistake(tiny):
    entry = {"plugin": "cnn", "loss": "focal", "focal_gamma": 3}
    [found] = resolved(tiny, {"loss": "bce"}, taggers=[entry], settings={"focal_alpha": 0.5})
    assert found["loss"] == "bce"
    assert "focal_gamma" not in found
    with pytest.raises(UsageError, match="focal_gamma matters only"):
        resolved(tiny, {"lr": 0.1}, taggers=[entry | {"loss": "bce"}])
    [found] = resolved(tiny, {"finetune": "none"}, recipe=clefkit.Recipe.load("grpo-2026"))
    assert found["max_side"] == 448
    assert not {"epochs", "reward", "lora_rank"} & found.keys()
    seeds = {"taggers": ["frequent"], "ensemble": "mean", "members": 3}
    assert len(resolved(tiny, {"split.folds": 2}, **seeds)) == 1


def test_a_recipe_that_spells_out_every_option_builds_without_the_idle_ones(tiny):
    cls = registry.find("tagger", "cnn").cls
    options = cls(focal_gamma=5, pooling="max", gem_power=9).model_dump(mode="json")
    spelled = {"plugin": "cnn", **options}
    assert resolved(tiny, taggers=[spelled]) == resolved(tiny, taggers=["cnn:pooling=max"])


def test_a_sweep_over_a_switch_has_one_point_for_the_side_that_an_option_misses(tiny):
    def points(spec, **grid):
        sweep = clefkit.preview_sweep(
            clefkit.Recipe(data=tiny, taggers=[spec]), name="s", grid=grid
        )
        assert not sweep.failures
        return [point.label for point in sweep.points]

    assert points("cnn", freeze=[True, False], backbone_lr=[0.1, 0.2]) == [
        "freeze=true",
        "freeze=false backbone_lr=0.1",
        "freeze=false backbone_lr=0.2",
    ]
    assert points("cnn:focal_gamma=1", loss=["bce", "focal"]) == ["loss=bce", "loss=focal"]
    with pytest.raises(UsageError, match="focal_gamma matters only"):
        points("cnn:focal_gamma=1", loss=["bce", "asymmetric"])
    with pytest.raises(UsageError, match="positive_focus matters only"):
        points("cnn", positive_focus=[0, 1])


def test_a_member_that_is_listed_again_gets_seeds_of_its_own(tiny, reporter):
    recipe = clefkit.Recipe(data=tiny, taggers=["cnn", "cnn"], ensemble="mean", members=2)
    preview = clefkit.preview_run(recipe, reporter=reporter)
    assert [entry["seed"] for entry in preview.recipe.taggers] == [0, 2]
    assert not preview.shares


def test_init_carries_over_what_the_model_was_trained_with(tiny):
    tiny_cnn = "cnn:backbone=test_resnet,weights=none,image_size=16,freeze=true,epochs=1"
    build(tiny, f"{tiny_cnn},pooling=max,hidden=8", name="a")
    write("clefkit.toml", "[settings]\nhidden = 4\nimage_size = 32\n")
    second = build(tiny, f"{tiny_cnn},init=@a", name="b").manifest.stages[0].options
    assert (second["pooling"], second["hidden"]) == ("max", [8])
    assert not {"backbone", "image_size", "gem_power"} & second.keys()
    for source in ("init=@b", "encoder=@b"):  # To repeat the values of @a is harmless.
        assert "backbone" not in resolved(tiny, taggers=[f"{tiny_cnn},{source}"])[0]
        with pytest.raises(UsageError, match=f"image_size has no effect with {source}"):
            resolved(tiny, taggers=[f"cnn:{source},image_size=32"])


def test_init_carries_over_the_images_of_an_own_tagger(tiny):
    write("mine.py", OWN_LOSS.replace("nn.Linear(48, ", "nn.LazyLinear("))
    build(tiny, "./mine.py:Mine:image_size=6,pixel_mean=0,0.5,1", name="a")
    [found] = resolved(tiny, taggers=["./mine.py:Mine:init=@a"])
    assert (found["image_size"], found["pixel_mean"]) == (6, [0, 0.5, 1])
    assert resolved(tiny, taggers=["./mine.py:Mine:init=@a,image_size=8"])[0]["image_size"] == 8


def test_init_keeps_a_captioners_text_cleaning(tiny, tiny_spec):
    spec = tiny_spec("captioner", "cnn-rnn")
    build(tiny, captioners=[f"{spec},clean_text=true,min_count=1"], name="a")
    assert "clean_text" not in resolved(tiny, captioners=[f"{spec},init=@a"])[0]
    with pytest.raises(UsageError, match="clean_text has no effect with init=@a"):
        resolved(tiny, captioners=["cnn-rnn:init=@a,clean_text=false"])


def test_a_vlms_prompt_carries_over_unless_it_is_stated(tiny, tiny_spec):
    prompt = {"neighbours": 1, "backbone": "test_resnet", "backbone_weights": "none"}
    prompt |= {"max_side": 64, "lora_rank": 2, "hints": "@tags"}
    build(tiny, "frequent", name="tags")
    build(tiny, captioners=[tiny_spec("captioner", "vlm")], settings=prompt, name="a")
    [found] = resolved(tiny, captioners=["vlm:init=@a"])
    assert found.items() >= (prompt | {"prompt": "?", "finetune": "lora"}).items()
    [found] = resolved(tiny, captioners=["vlm:init=@a,prompt=auto,neighbours=0"])
    assert (found["prompt"], found["neighbours"], found["max_side"]) == ("auto", 0, 64)
    with pytest.raises(UsageError, match="model has no effect with init=@a"):
        resolved(tiny, captioners=["vlm:init=@a,model=a/b"])


def test_a_manifest_and_a_recipe_hold_every_option_that_has_an_effect(tiny, tiny_spec):
    run = build(tiny, tiny_spec("tagger", "effnet"))
    [stage], cls = run.manifest.stages, registry.find("tagger", "effnet").cls
    assert sorted([*stage.options, *stage.idle_options]) == sorted(cls.model_fields)
    assert {"ema", "schedule", "precision", "brightness", "init"} <= stage.options.keys()
    assert read_recipe(run)["taggers"][0].keys() == {"plugin", *stage.options}
