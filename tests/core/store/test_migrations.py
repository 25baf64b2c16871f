"""Each file of an earlier release is read in today's form, and means what it meant."""

import json
import shutil
import tomllib
from functools import partial
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError, UsageError, parse_mix
from clefkit.loader import classes, registry
from clefkit.loader.importing import import_source
from clefkit.pipeline.recipe.recipe import to_toml
from clefkit.store import migrations
from clefkit.store.keys import digest
from clefkit.store.runs import cache_of
from clefkit.store.step_files import read_record
from stored.record import write_data
from support import TESTS, build, write

FIRST, SECOND = (TESTS / "stored" / name / "runs" for name in ("weights-0.1.0", "release-77f6d07"))
SERVED = "served:model=m,url=http://localhost:8000/v1"
OLD_VLM = {"concepts": "@hints", "guide": "@guide", "guide_weight": 0.3}


def stored_manifest(run):
    return json.loads((run / "manifest.json").read_text())


def read(stored):
    return migrations.read_manifest(stored, Path("manifest.json"))


def recipe(text):
    return clefkit.Recipe.load(write("recipe.toml", text))


def planned(text):
    """Return the options of a recipe's first captioner, and of the others."""
    loaded = recipe(text).model_copy(update={"data": Path("data")})
    return clefkit.preview_run(loaded).recipe.captioners


@pytest.fixture
def taggers():
    data = write_data(Path("data"))
    for name in ("a", "b"):
        build(data, "frequent", name=name)


def test_migrations_run_in_order_from_the_files_own_format():
    form = migrations.Format(
        lambda stored, _: stored["seen"].append(1), lambda stored, _: stored["seen"].append(2)
    )
    stored = {"format": 1, "seen": []}
    assert form.migrated(stored, Path()) == {"format": 3, "seen": [1, 2]}
    assert stored == {"format": 1, "seen": []}
    assert form.migrated(stored | {"format": 2}, Path())["seen"] == [2]
    with pytest.raises(ClefkitError, match="Upgrade clefkit"):
        form.migrated(stored | {"format": 4}, Path())


def test_a_fingerprint_is_of_the_options_as_they_were_stored():
    borrower = clefkit.open_run(FIRST / "cnn-borrowed").manifest.stages[0]
    assert clefkit.open_run(FIRST / "cnn").manifest.fingerprint == borrower.upstream["encoder"]
    claimed = stored_manifest(FIRST / "knn") | {"fingerprint": borrower.upstream["encoder"]}
    assert read(claimed).fingerprint != borrower.upstream["encoder"]


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (FIRST / "effnet", {"focal_gamma": 2, "ema": 0, "embeddings": [], "precision": "auto"}),
        (FIRST / "vlm-lora", {"concept_weight": 0.15, "quantize": "none", "group_size": 8}),
        (SECOND / "own-tagger", {"brightness": 0, "schedule": "linear", "init": None}),
        (SECOND / "served", {"precision": "auto", "hints": None, "max_cut_off": 1}),
        (SECOND / "vlm", {"verbatim": True}),
        (FIRST / "cnn-rnn", {"max_vocabulary": None}),
        (SECOND / "own-captioner", {"max_vocabulary": None}),
    ],
)
def test_omitted_options_get_the_defaults_of_their_day(run, expected):
    assert clefkit.open_run(run).manifest.stages[0].options.items() >= expected.items()


def test_a_manifest_has_todays_names_wherever_it_names_an_option():
    stored = stored_manifest(SECOND / "vlm")
    for field in ("options", "upstream", "models"):
        stored["stages"][0][field] |= {"concepts": "@hints", "guide": "@guide"}
    [stage] = read(stored).stages
    for named in (stage.options, stage.upstream, stage.models):
        assert (named["hints"], named["concepts"], "guide" in named) == ("@hints", "@guide", False)
    assert clefkit.open_run(FIRST / "cnn-rnn-guided").manifest.stages[0].upstream.keys() == {
        "concepts"
    }


def test_a_self_critical_reward_stays_one_metric():
    stored = stored_manifest(FIRST / "cnn-rnn")
    stored["stages"][0]["options"] |= {"loss": "scst", "reward": "mine:model=a+b,weight=2,lr=1e+3"}
    reward = read(stored).stages[0].options["reward"]
    assert parse_mix(reward) == {"mine:model=a+b,weight=2,lr=1e+3": 1}


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (FIRST / "fuser", [True, True, False]),
        (FIRST / "synthesizer", [True, True]),
        (SECOND / "served-samples", [False, False, False, True]),
        (SECOND / "own-captioner", [None]),
        (SECOND / "own-tagger", [False]),
    ],
)
def test_a_stored_stage_says_whether_it_holds_captions(run, expected):
    assert [stage.stores_captions for stage in clefkit.open_run(run).manifest.stages] == expected


def test_a_step_keeps_the_dependencies_that_it_recorded():
    run = clefkit.open_run(SECOND / "cnn")
    step = read_record(cache_of(run) / "fit" / run.manifest.stages[0].fit_key)
    assert (step.device, step.precision["model"], step.reads) == ("the CPU", "fp32", {})


@pytest.mark.parametrize("former", [{"size": 1}, {"key": {"size": 1}, "sources": ["a"]}])
def test_a_fit_finds_the_work_that_its_plugin_shared_under_a_former_key(former):
    find = partial(migrations.former_shared_key, "table", {"size": 1}, {"sources": ["a"]})
    assert find([f"shared-table/{digest(former)}-2"]) == former
    assert find([f"shared-other/{digest(former)}"]) is None


def test_a_recipe_is_renamed_only_if_it_states_format_1():
    entries = """
        captioners = [
            "vlm:concepts=@a,guide=@b",
            { plugin = "vlm", guide = "@b", guide_weight = 0.3 },
            "cnn-rnn:concepts=@a",
            "@run",
        ]
        post = [{ plugin = "synthesizer", concepts = "@a" }]
    """
    old = recipe(f"format = 1\n{entries}")
    assert old.captioners == [
        "vlm:hints=@a,concepts=@b",
        {"plugin": "vlm", "concepts": "@b", "concept_weight": 0.3},
        "cnn-rnn:concepts=@a",
        "@run",
    ]
    assert old.post == [{"plugin": "synthesizer", "hints": "@a"}]
    assert recipe(entries).captioners[0] == "vlm:concepts=@a,guide=@b"
    assert recipe(to_toml(old)).captioners == old.captioners


@pytest.mark.parametrize(
    ("captioners", "settings", "expected"),
    [
        (["vlm", "cnn-rnn"], "concepts = '@a'", [("@a", None), (None, "@a")]),
        (["vlm", "constant"], "concepts = '@a'\nguide = '@b'", [("@a", "@b"), (None, None)]),
        (["vlm", "cnn-rnn"], "vlm.concepts = '@b'\nconcepts = '@a'", [("@b", None), (None, "@a")]),
        ([SERVED, "constant"], "concepts = '@a'", [("@a", None), (None, None)]),
    ],
)
def test_a_recipes_settings_reach_the_same_plugins(taggers, captioners, settings, expected):
    text = f"format = 1\nensemble = 'consensus'\ncaptioners = {captioners}\n[settings]\n{settings}"
    if SERVED in captioners:  # No plugin of this one has `concepts` now.
        text = text.replace("'consensus'", "'fuser'")
    assert [(entry.get("hints"), entry.get("concepts")) for entry in planned(text)] == expected


def test_a_configs_settings_reach_the_same_plugins(taggers):
    write("clefkit.toml", "format = 1\n[settings]\nconcepts = '@a'\nconcept_weight = 0.4")
    vlm, gru = planned("ensemble = 'consensus'\ncaptioners = ['vlm', 'cnn-rnn']")
    assert (vlm["hints"], vlm["concepts"]) == ("@a", None)
    assert (gru["concepts"], gru["concept_weight"]) == ("@a", 0.4)


def test_a_configs_finetune_stays_with_vlm():
    write_data(Path("data"))
    write("clefkit.toml", "format = 1\n[settings]\nfinetune = 'lora'\nlora_rank = 4")
    [vlm] = planned("captioners = ['vlm']")
    assert (vlm["finetune"], vlm["lora_rank"]) == ("lora", 4)
    [cnn] = clefkit.preview_run(recipe("data = 'data'\ntaggers = ['cnn']")).recipe.taggers
    assert cnn["finetune"] == "whole"


def test_a_copy_of_a_runs_recipe_may_spell_out_idle_options_and_a_typed_one_may_not():
    write_data(Path("data"))
    text = (SECOND / "retrieval" / "recipe.toml").read_text()
    entry = "[[captioners]]\nplugin = 'cnn-rnn'\nloss = 'cross-entropy'\nreward = 'bleu'"
    assert "reward" not in planned(text.partition("[[captioners]]")[0] + entry)[0]
    with pytest.raises(UsageError, match="reward matters only"):
        planned(f"format = 1\n{entry}")


@pytest.mark.parametrize("fault", ["captioners = 3", "settings = 3", "captioners = [3, 'vlm:x']"])
def test_a_faulty_recipe_of_format_1_gets_the_usual_error(fault):
    with pytest.raises(ClefkitError, match=fault.split()[0]):
        recipe(f"format = 1\n{fault}")


@pytest.mark.parametrize(("run", "concepts"), [("vlm", "hints"), ("grpo", "concepts")])
def test_a_sweeps_keys_are_renamed_as_its_plugins_options_are(run, concepts):
    stored = json.loads((SECOND / "sweep" / "sweep.json").read_text())
    stored["points"][0] |= {"options": OLD_VLM, "runs": [{"name": run}]}
    sweep = migrations.SWEEP_FORMAT.migrated(stored, SECOND / "sweep" / "sweep.json")
    assert list(sweep["points"][0]["options"]) == [concepts, "vlm.concepts", "vlm.concept_weight"]


def test_an_earlier_export_still_warns_of_its_captions(reporter):
    imported = clefkit.import_run(SECOND.parent / "exports" / "consensus.zip", reporter=reporter)
    assert "consensus of 'consensus'" in imported.contents.training_captions
    assert "constant (baseline) of 'consensus'" in imported.contents.baseline_captions
    assert "holds training captions" in reporter.warnings[0]


def test_the_bundled_recipes_need_no_migration():
    files = [file for [file] in registry.recipes().values()]
    formats = {tomllib.loads(file.read_text())["format"] for file in files}
    assert formats == {migrations.RECIPE_FORMAT.number}


OLD_CODE = """
from clefkit import api
from clefkit.api import (
    EmbeddingOptions as Backbone,
    FineTuningOptions,
    LoadedModel,
)
from clefkit_plugins.taggers.neural.plugins import Cnn
from clefkit_plugins.taggers.frequent import Frequent

class Old(Backbone, FineTuningOptions, api.TrainingOptions, Frequent):
    name = "old"

    def models(self):
        assert Cnn.name == "cnn" and isinstance(self, api.OptimizerOptions)
        assert dict(trained=1) == {"trained": 1}
        text = api.PretrainedModel(name="é", weights="none", alone=True, overrides={
            "is_decoder": True
        }, lora_rank=8, name_option="text", weights_option="text_weights")
        assert (text.name, text.name_option) == ("é", "text")
        return self.backbone_models() + self.stated_backbone(trained=True)

    def loaded_models(self):
        return [[LoadedModel(self.pretrained_backbone())]]
"""


def test_a_runs_code_may_use_the_names_of_its_day_and_a_users_file_may_not(monkeypatch, cli):
    data, spec = write_data(Path("data")), f"./{write('old.py', OLD_CODE)}:Old"
    with pytest.raises(ClefkitError, match="cannot import name 'EmbeddingOptions'"):
        build(data, spec)
    with monkeypatch.context() as patch:  # Stands in for the release that had those names.
        patch.setattr(classes, "import_source", lambda code, **_: import_source(code, stored=True))
        run = build(data, spec, name="old")
    Path("old.py").unlink()
    classes._sources.clear()
    assert next(run.folder.glob("code/*/old.py")).read_text() == OLD_CODE
    clefkit.predict("old", "data/test", out="again.csv")
    assert Path("again.csv").read_bytes() == (run.folder / "submission.csv").read_bytes()
    assert cli("run", "build", "--recipe", run.folder, "--name", "again").code == 0


@pytest.mark.parametrize(("rank", "kept"), [(16, False), (4, True)])
def test_the_default_rank_of_a_vlm_with_init_was_no_request(rank, kept):
    entry = f"[[captioners]]\nplugin = 'vlm'\ninit = '@a'\nlora_rank = {rank}"
    assert ("lora_rank" in recipe(f"format = 1\n{entry}").captioners[0]) == kept


def test_a_users_subclass_of_vlm_gets_the_new_names_too():
    stored = stored_manifest(FIRST / "vlm-lora")
    stage = stored["stages"][0]
    stage |= {"plugin": "mine", "package": "local", "models": {}}
    stage["options"] |= OLD_VLM
    options = read(stored).stages[0].options
    assert (options["hints"], options["concepts"]) == ("@hints", "@guide")
    table = "plugin = './mine.py:Mine'\ntiles = false\nfinetune = 'none'\nmax_side = 64"
    [entry] = recipe(f"format = 1\n[[captioners]]\n{table}\nconcepts = '@a'").captioners
    assert (entry["hints"], "concepts" in entry) == ("@a", False)


@pytest.mark.parametrize(
    ("stored", "today"),
    [
        ("concept_f1", "concept_f1:negation=false"),
        ("concept_f1 + rouge1", "concept_f1:negation=false+ rouge1"),
        ("bleu+concept_f1:weight=2", "bleu+concept_f1:negation=false,weight=2"),
        ("./concept_f1.py+concept_f1_mine", "./concept_f1.py+concept_f1_mine"),
    ],
)
def test_a_stored_sum_keeps_its_metrics_as_they_scored(stored, today):
    manifest = stored_manifest(SECOND / "consensus")
    manifest["stages"][-1]["options"]["tune_for"] = stored
    manifest["stages"][-1]["metrics"].append(["concept_f1", {}])
    stage = read(manifest).stages[-1]
    assert (stage.options["utility"], stage.options["tune_for"]) == ("rouge1", today)
    assert stage.metrics[-1] == ("concept_f1", {"negation": False})


VOTER = """
from clefkit.api import Captioner

class Voter(Captioner):
    name = "voter"

    def fit(self, data, folder, context):
        pass

    def caption(self, images, folder, context):
        return [["No mass.", "A mass.", "The mass."] for _ in images]
"""


def test_a_stored_consensus_chooses_as_it_did_before_negation(sample):
    data = shutil.copytree(sample, Path("data"))
    write("data/cui_mapping.csv", "CUI,Name\nC0000001,Mass\n")
    write("voter.py", VOTER)
    ensemble = "consensus:utility=concept_f1,tune_for=none"
    run = build(data, captioners=["./voter.py:Voter"], ensemble=ensemble)
    first, second, *_ = sorted((data / "train").iterdir())
    assert list(clefkit.predict(run.folder, first).values()) == ["A mass."]
    write(run.folder / "manifest.json", json.dumps(stored_manifest(run.folder) | {"format": 2}))
    assert list(clefkit.predict(run.folder, second).values()) == ["No mass."]


def test_a_stored_consensus_chooses_by_the_former_grammar(sample):
    loop, unseen = "Chest X-ray of the chest", "It has been there"
    write("voter.py", VOTER.replace('["No mass.", "A mass.", "The mass."]', repr([loop, unseen])))
    ensemble = "consensus:utility=rouge1+well_formed:weight=9,tune_for=none"
    run = build(sample, captioners=["./voter.py:Voter"], ensemble=ensemble)
    first, second, *_ = sorted((sample / "train").iterdir())
    assert list(clefkit.predict(run.folder, first).values()) == [unseen]
    write(run.folder / "manifest.json", json.dumps(stored_manifest(run.folder) | {"format": 2}))
    assert list(clefkit.predict(run.folder, second).values()) == [loop]
