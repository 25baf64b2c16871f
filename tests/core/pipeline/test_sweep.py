"""`clefkit run sweep`."""

import json
import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest
from typer.main import get_command

import clefkit
from clefkit.api import ClefkitError
from clefkit.cli.app import app
from clefkit.store.runs import check_name, ids_fitted_on
from support import build, toy_plugins, write
from support.local_plugins import TAGGER
from support.small_sample import small_sample


@pytest.fixture(scope="module")
def sample(sample, tmp_path_factory):
    return small_sample(sample, tmp_path_factory.mktemp("small"))


@pytest.fixture
def sweep(cli, sample, toys):
    def run(flags, tagger="nearest"):
        return cli(
            "run", "sweep", "--data", sample, "--tagger", tagger, "--name", "s", *flags.split()
        )

    return run


def fits(calls):
    return [call for call in calls if call.startswith("fit")]


def seeds_of(run):
    return [stage.options["seed"] for stage in run.manifest.stages if "seed" in stage.options]


def test_it_takes_every_flag_of_build_but_that_of_the_estimate():
    commands = get_command(app).commands["run"].commands
    build_flags, sweep_flags = (
        {flag for one in commands[name].params for flag in one.opts} for name in ("build", "sweep")
    )
    assert sweep_flags == build_flags - {"--download"} | {"--grid", "--seeds"}


def test_a_grid_is_ranked_shares_work_and_can_be_widened(sweep, toys, cli):
    result = sweep("--grid k=200,5 --seeds 2 --json", "nearest:k=1")
    assert (result.code, fits(toys)) == (0, ["fit 0", "fit 1"])  # k does not affect the fit.
    best, worst = result.json["points"]
    assert (result.json["best"], best["rank"], worst["options"]) == ({"k": "5"}, 1, {"k": "200"})
    runs = [clefkit.open_run(f"s-k_5-seed{seed}") for seed in (0, 1)]
    assert [run.manifest.stages[0].options["k"] for run in runs] == [5, 5]
    scores = [run.scores.stages[-1].tune["f1"] for run in runs]
    assert best["tune"] == {"mean": fmean(scores), "sd": stdev(scores)}
    assert len({ids_fitted_on(clefkit.open_run(run.folder)) for run in runs}) == 1

    wider = sweep("--grid k=5,200 --seeds 3", "nearest:k=1")
    assert fits(toys) == ["fit 0", "fit 1", "fit 2"]
    assert [clefkit.open_run(run.name).manifest for run in runs] == [run.manifest for run in runs]
    assert str(clefkit.open_sweep("s").best.tune) in wider.out

    narrower = sweep("--grid k=5", "nearest:k=1")
    assert "no longer includes s-k_5-seed1" in narrower.err
    assert "±" not in narrower.out
    assert len(cli("run", "list", "--json").json["runs"]) == 6
    assert clefkit.clean_runs(unfinished=True).steps == 0
    assert "'s' is a sweep" in cli("run", "show", "s").err


@pytest.mark.parametrize(
    ("taggers", "members", "expected"),
    [
        (["nearest:seed=10"], 2, [[10, 11], [12, 13]]),
        (["nearest", "nearest:seed=2"], None, [[0, 2], [3, 5]]),
    ],
)
def test_repeats_of_an_ensemble_share_no_member(sample, toys, taggers, members, expected):
    recipe = clefkit.Recipe(data=sample, taggers=taggers, members=members, ensemble="union")
    (point,) = clefkit.build_sweep(recipe, name="s", seeds=2).points
    assert list(map(seeds_of, point.finished)) == expected
    assert [run.name for run in point.finished] == [f"s-seed{seeds[0]}" for seeds in expected]
    again = clefkit.build_run(clefkit.Recipe.load(point.finished[1].folder), name="again")
    assert again.manifest.identity == point.finished[1].manifest.identity


def test_it_goes_on_past_a_failure_and_tries_it_again(sweep, monkeypatch, cli):
    fit = toy_plugins.Nearest.fit

    def failing(self, *arguments):
        if (self.share, self.seed) == (0.2, 0):
            raise RuntimeError("out of memory")
        fit(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(toy_plugins.Nearest, "fit", failing)
        result = sweep("--grid share=0.2 --seeds 2")
    assert result.code == 1
    for part in ("1 of 2 ", "s-share_0.2-seed0:\n  RuntimeError in test_sweep.py", "out of memory"):
        assert part in result.out
    compared = cli("compare", "s", "--resamples", 99)
    assert (compared.code, "lacks s-share_0.2-seed0. RuntimeError" in compared.err) == (0, True)
    assert sweep("--grid share=0.2 --seeds 2").code == 0
    assert clefkit.open_sweep("s").failures == {}


def test_ctrl_c_stops_it_and_a_refit_resumes(sweep, toys, monkeypatch):
    def interrupted(flags):
        toys.clear()
        with monkeypatch.context() as patch:
            patch.setattr(toy_plugins, "INTERRUPTED_SEEDS", {1})
            assert sweep(flags).code == 130
        assert [bool(one.run) for one in clefkit.open_sweep("s").runs] == [True, False, False]
        assert sweep(flags).code == 0
        return fits(toys)

    assert interrupted("--seeds 3") == ["fit 0", "fit 1", "fit 1", "fit 2"]
    assert interrupted("--seeds 3 --refit") == ["fit 0", "fit 1", "fit 1", "fit 2"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid shar=0.1,0.2", "Did you mean 'share'"),
        ("--grid share=0.1,much", "cannot take share=much"),
        ("--grid share=0.1,1e-1", "are the same run"),
        ("--grid share=0.1,0.2 --grid nearest.share=0.3", "are the same run"),
        ("--grid share=0.1 --grid share=0.2", "given twice"),
        ("--grid share=0.1,", "empty value"),
        ("--grid share=[0.1,0.2", "unmatched bracket"),
        ("--grid share", "key=value"),
        ("--grid seed=1,2 --seeds 2", "could share models"),
        ("--set shar=1", "Did you mean 'share'"),
        ("--set seed=2147483647 --seeds 2", "smaller ones"),
        ("--name ../s", "cannot name"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(sweep, flags, message):
    result = sweep(flags)
    assert (result.code, message in result.err, Path("runs").exists()) == (2, True, False)


@pytest.mark.parametrize("values", ["0.1,0.2", 0.1, []])
def test_python_needs_a_list_of_values(values):
    with pytest.raises(ClefkitError, match="list of one or more values"):
        clefkit.build_sweep(clefkit.Recipe(taggers=["frequent"]), name="s", grid={"seed": values})


def test_bad_data_stops_it_with_one_message(cli, toys, tmp_path):
    flags = "--tagger nearest --grid k=1,2 --name s"
    result = cli("run", "sweep", "--data", tmp_path / "site", *flags.split())
    assert (result.code, result.out, result.err.count("Error: ")) == (1, "", 1)
    assert not Path("runs/s").exists()


def test_a_dry_run_takes_lists_and_gives_odd_values_safe_names(sweep):
    long = "x" * 120
    grid = f"--grid hidden=[1024,512],256 --grid backbone=../a/b,.._a_b,.._A_b,{long}1,{long}2"
    points = sweep(f"{grid} --dry-run --json", "cnn").json["points"]
    assert {point["options"]["hidden"] for point in points} == {"1024,512", "256"}
    names = {run["name"].lower() for point in points for run in point["runs"]}
    assert len(names) == 10
    for name in names:
        check_name(name)
    assert [path.name for path in Path("runs").glob("[!.]*")] == []


def test_values_that_do_not_go_together_fail_only_their_point(sweep):
    grid = "--grid split.scheme=official,merged --grid split.tune=0.1,0.9"
    result = sweep(f"{grid} --dry-run")
    assert result.code == 1
    for part in ("3 of 4 runs would be built", "1 of 4 runs would fail", "take every image"):
        assert part in result.out


def test_different_tune_splits_are_ranked_apart(sweep):
    result = sweep("--grid split.seed=0,1 --json").json
    assert (result["best"], [point["rank"] for point in result["points"]]) == (None, [1, 1])
    printed = sweep("--grid split.seed=0,1").out
    assert ("not comparable" in printed, "Best on tune" in printed) == (True, False)


def test_valid_has_no_say_in_the_ranking(sample, toys):
    recipe = clefkit.Recipe(data=sample, taggers=["nearest"])
    worse, better = clefkit.build_sweep(recipe, name="s", grid={"k": [200, 5]}).points
    path = worse.finished[0].folder / "scores.json"
    write(path, json.dumps(json.loads(path.read_text()) | {"scores": {"f1": 1.0}}))
    assert clefkit.open_sweep("s").best.options == better.options == {"k": 5}


def test_another_recipe_needs_force_and_names_are_not_taken_over(sweep, sample, toys, cli):
    sweep("")
    record = Path("runs/s/sweep.json").read_bytes()
    refused = sweep("--seeds 2", "nearest:share=0.3")
    assert (refused.code, "--force" in refused.err, fits(toys)) == (1, True, ["fit 0"])
    assert Path("runs/s/sweep.json").read_bytes() == record
    assert sweep("--force", "nearest:share=0.3").code == 0
    assert clefkit.open_run("s-seed0").manifest.stages[0].options["share"] == 0.3
    assert "is not a sweep" in sweep("--name s-seed0 --force").err
    with pytest.raises(ClefkitError, match="is not a run"):
        build(sample, "frequent", name="s", force=True)


def test_replaced_and_deleted_runs_and_models_are_noticed(sweep, sample, toys):
    sweep("--seeds 3")
    build(sample, "frequent", name="s-seed0", force=True)
    shutil.rmtree("runs/s-seed1")
    replaced, deleted = clefkit.open_sweep("s").failures.values()
    assert ("replaced" in replaced, "deleted" in deleted) == (True, True)
    shutil.rmtree("runs/.cache/fit")
    assert sweep("--seeds 3 --force").code == 0
    assert fits(toys) == 2 * ["fit 0", "fit 1", "fit 2"]


def test_a_damaged_or_newer_record_is_named(sweep, cli, toys):
    sweep("")
    path = Path("runs/s/sweep.json")
    stored = path.read_text()
    assert json.loads(stored)["format"] == 2
    for content, message in [
        (stored.replace('"format": 2', '"format": 3'), "Upgrade clefkit"),
        (stored.replace("s-seed0", "../s-seed0"), "cannot be read"),
        (stored[:40], "cannot be read"),
    ]:
        write(path, content)
        assert message in cli("compare", "s").err
        assert message in sweep("").err
        assert cli("run", "list").code == 0
    assert (sweep("--force").code, path.read_text(), fits(toys)) == (0, stored, ["fit 0"])


def test_torchrun_is_refused(sweep, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert "--devices" in sweep("").err


def test_an_edit_during_the_sweep_fails_the_later_runs(sample):
    edit = "        Path('mine.py').write_text(Path('mine.py').read_text() + '#')\n        np.save("
    write("mine.py", TAGGER.replace("        np.save(", edit))
    recipe = clefkit.Recipe(data=sample, taggers=["./mine.py:Mine"])
    first, second = clefkit.build_sweep(recipe, name="s", seeds=2).runs
    assert first.run
    assert "changed during the sweep" in second.error
