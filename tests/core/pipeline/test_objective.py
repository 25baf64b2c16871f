"""One setting names the objective, and a build spells it out for its edition."""

import pytest

import clefkit
from clefkit.api import UsageError, parse_mix
from clefkit.api.mixes import format_mix
from clefkit.loader import registry
from clefkit.pipeline.recipe.plan import plain_system
from clefkit_plugins.ensemblers.consensus import Consensus
from support import build


def spelled_out(spec, edition="2026", kind="ensembler"):
    plugin = plain_system(registry.create(kind, spec), registry.create("edition", edition))
    return {key: parse_mix(text) for key, text in plugin.metric_sums().items()}


def by_name(mix):
    return {spec.partition(":")[0]: weight for spec, weight in mix.items()}


@pytest.mark.parametrize(
    ("edition", "objective", "goal", "proxy"),
    [
        (
            "2026",
            "ranking",
            dict.fromkeys(["bertscore", "rouge1", "clipscore"], 1 / 6)
            | dict.fromkeys(["entailment", "concept_f1"], 1 / 4),
            {"rouge1": 1 / 2, "support": 1 / 4, "concept_f1": 1 / 4},
        ),
        (
            "2026",
            "overall",
            dict.fromkeys(["bertscore", "rouge1", "bleurt", "similarity"], 1 / 8)
            | dict.fromkeys(["alignscore", "medcat"], 1 / 4),
            {"rouge1": 1 / 2, "support": 1 / 4, "concept_f1": 1 / 4},
        ),
        ("2023", "ranking", {"bertscore": 1}, {"rouge1": 1}),
        ("2021", "ranking+rouge1", {"bleu": 1, "rouge1": 1}, {"bleu": 1, "rouge1": 1}),
        ("2026", "bertscore:weight=2+rouge1", {"bertscore": 2, "rouge1": 1}, {"rouge1": 3}),
    ],
)
def test_the_objective_and_its_proxy_follow_the_edition(edition, objective, goal, proxy):
    sums = spelled_out(f"consensus:utility=proxy,tune_for=objective,objective={objective}", edition)
    assert by_name(sums["tune_for"]) == pytest.approx(goal, abs=1e-6)
    assert by_name(sums["utility"]) == pytest.approx(proxy, abs=1e-6)


def test_rewards_and_the_best_epoch_take_it_too():
    trained = "cnn-rnn:sft_epochs=1,stop_on=objective,objective=rouge1+bleu"
    sums = spelled_out(f"{trained},loss=grpo,reward=objective:weight=2+bleu", kind="captioner")
    assert sums == {"stop_on": {"rouge1": 1, "bleu": 1}, "reward": {"rouge1": 2, "bleu": 3}}
    with pytest.raises(UsageError, match="for a sum, use loss=grpo"):
        spelled_out(f"{trained},loss=scst,reward=objective", kind="captioner")


@pytest.mark.parametrize(
    ("objective", "advice"),
    [
        ("overall", "use `ranking`"),
        ("objective", "cannot name itself"),
        ("proxy", "utility=proxy"),
        ("ranking:model=x", "no option but weight"),
    ],
)
def test_a_name_that_cannot_be_spelled_out_is_refused_with_the_remedy(objective, advice):
    with pytest.raises(UsageError, match=advice):
        spelled_out(f"consensus:tune_for=objective,objective={objective}", "2023")


@pytest.mark.parametrize("tune_for", ["rouge1", "ranking"])
def test_a_subclass_keeps_its_own_field_of_that_name(tune_for):
    class Own(Consensus):
        objective: str = "likelihood"

    plugin = Own(objective="proxy", tune_for=tune_for)
    assert "objective" not in plugin.idle_options()
    assert plain_system(plugin, registry.create("edition", "2021")).objective == "proxy"


def test_a_sum_survives_being_written_out():
    mix = {"bertscore:model=a+b,layer=2": 0.25, "mine:weight=3": 2, "clipscore:prefix=": 1}
    assert parse_mix(format_mix(mix)) == mix


@pytest.mark.parametrize("name", ["cpu-captions", "t4-captions", "gpu-captions"])
def test_one_setting_changes_all_that_one_of_our_recipes_aims_at(name, sample):
    recipe = clefkit.Recipe.load(name).model_copy(update={"data": sample})
    stated = clefkit.preview_run(recipe, overrides={"objective": "bleu"}).recipe
    edition, named = registry.create("edition", "2026"), set()
    for kind, entries in (("captioner", stated.captioners), ("ensembler", [stated.ensemble])):
        for options in map(dict, entries):
            plugin = registry.configure(registry.find(kind, options.pop("plugin")).cls, options)
            named.update(plain_system(plugin, edition).metrics())
    assert named - {"well_formed"} == {"bleu"}


def test_a_run_stores_plain_sums_and_its_recipe_takes_another_objective(sample, toys):
    ensemble = "consensus:utility=proxy,tune_for=objective"
    run = build(sample, captioners=["parrot"], ensemble=ensemble, edition="2021")
    assert run.manifest.stages[-1].options["tune_for"] == "bleu"
    other = clefkit.build_run(clefkit.Recipe.load(run.folder), overrides={"objective": "rouge1"})
    assert other.folder != run.folder
    assert other.manifest.stages[-1].options["utility"] == "rouge1"


def test_a_sweep_tries_objectives_and_finds_its_finished_runs(sample, toys):
    ensemble = "consensus:utility=proxy,tune_for=objective"
    recipe = clefkit.Recipe(data=sample, captioners=["parrot"], ensemble=ensemble, edition="2021")
    sweep = {"name": "aims", "grid": {"objective": ["ranking", "rouge1"]}}
    for found in (clefkit.build_sweep(recipe, **sweep), clefkit.preview_sweep(recipe, **sweep)):
        aims = [entry.run.manifest.stages[-1].options["tune_for"] for entry in found.runs]
        assert aims == ["bleu", "rouge1"]


def test_an_objective_that_nothing_aims_at_is_refused(sample, toys):
    with pytest.raises(UsageError, match="tune_for=objective"):
        build(sample, captioners=["parrot"], ensemble="consensus:objective=bleu")
