"""`clefkit compare` with sweeps."""

import csv
import io
import json
import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest
from markdown_it import MarkdownIt
from scipy import stats

import clefkit
from clefkit.analysis.comparison.significance import p_value_over_seeds
from clefkit.loader import registry
from support import write
from support.small_sample import small_sample

QUICK = ("--resamples", 99, "--metric", "f1")


@pytest.fixture(scope="module")
def sample(sample, tmp_path_factory):
    return small_sample(sample, tmp_path_factory.mktemp("small"))


@pytest.fixture
def sweep(sample, toys, monkeypatch):
    recipe = clefkit.Recipe(data=sample, taggers=["nearest:share=0.6"])
    built = clefkit.build_sweep(recipe, name="s", grid={"k": [200, 3]}, seeds=3)
    find = registry.find

    def find_no_tagger(kind, name):
        assert kind != "tagger"
        return find(kind, name)

    monkeypatch.setattr(registry, "find", find_no_tagger)
    return built


def test_each_point_is_a_mean_and_deviation_in_every_format(sweep, cli):
    scores = [[run.scores.scores["f1"] for run in point.finished] for point in sweep.points]
    mean, sd = fmean(scores[1]), stdev(scores[1])
    theirs = shutil.copy("runs/s-k_3-seed0/run.csv", "theirs.csv")

    def table(form):
        return cli("compare", "s", theirs, *QUICK, "--format", form).out

    first, second, file = cli("compare", "runs/s", theirs, *QUICK, "--json").json["systems"]
    assert [one["name"] for one in (first, second, file)] == ["s k=200", "s k=3", "theirs.csv"]
    assert (second["point"]["runs"][2], file["point"]) == ("s-k_3-seed2", None)
    estimate = second["estimates"]["f1"]
    assert (estimate["score"], estimate["sd"]) == (mean, sd)
    assert estimate["difference"] == pytest.approx(mean - fmean(scores[0]))
    assert f"s k=3 3 {mean:.4f} ± {sd:.4f} +" in " ".join(table("table").split())
    assert f"| **s k=3** | 3 | **{mean:.4f} ± {sd:.4f}** |" in table("markdown")
    assert f"| theirs.csv | 1 | {scores[1][0]:.4f} |" in table("markdown")
    latex = table("latex")
    assert rf"\textbf{{s k=3}} & 3 & $\mathbf{{{mean:.4f}\pm{sd:.4f}}}$ &" in latex
    assert (latex.isascii(), "U+" in latex, "{@{}lrrrl@{}}" in latex) == (True, False, True)
    assert {line.count("&") for line in latex.splitlines() if "&" in line} == {4}
    rows = list(csv.DictReader(io.StringIO(table("csv"))))
    assert [(row["sd"], row["seeds"], row["best_on_tune"]) for row in rows[1:]] == [
        (str(sd), "3", "true"),
        ("", "1", "false"),
    ]

    # A point against one of its own seeds: the seeds' spread decides, not the images'.
    systems = clefkit.compare([theirs, "s"], resamples=99, metrics=["f1"]).systems
    over_seeds = stats.ttest_1samp(scores[1], scores[1][0]).pvalue
    assert systems[2].estimates["f1"].p_value >= over_seeds - 1e-9
    (alone,) = cli("compare", "s-k_3-seed0", *QUICK, "--json").json["systems"]
    assert alone["estimates"]["f1"]["sd"] is None
    assert cli("run", "list").code == 0


def test_a_gap_within_the_seeds_spread_is_not_significant(sweep, sample):
    right, wrong = sample / "valid_concepts.csv", "runs/s-k_200-seed0/run.csv"
    for name, source in {"200-seed1": wrong, "200-seed2": wrong, "3-seed0": wrong}.items():
        shutil.copy(source, f"runs/s-k_{name}/run.csv")
    for seed in (1, 2):
        shutil.copy(right, f"runs/s-k_3-seed{seed}/run.csv")
    estimate = clefkit.compare(["s"], resamples=99, metrics=["f1"]).systems[1].estimates["f1"]
    assert estimate.difference_interval[0] > 0
    assert estimate.p_value == pytest.approx(stats.ttest_1samp([0, 1, 1], 0).pvalue)
    assert not estimate.significant


def test_values_stay_text(sweep):
    path, odd = sweep.folder / "sweep.json", "**a|b** $_ ± & \\\n"
    record = json.loads(path.read_text())
    record["points"][1]["options"] = {"@k": odd}
    write(path, json.dumps(record))
    result = clefkit.compare(["s"], resamples=99, metrics=["f1"])
    html = MarkdownIt().enable("table").render(result.render("markdown"))
    assert r"<strong>@k=**a|b** $_ ± &amp; \\n</strong>" in html
    assert r"\textbf{@k={*}{*}a\textbar{}b{*}{*} \$\_ " in result.render("latex")
    assert "f1,'@k=" in result.render("csv")


def test_the_test_over_seeds_is_welchs():
    ours, theirs = [0.5, 0.53, 0.51, 0.56], [0.49, 0.5, 0.47]
    welch = stats.ttest_ind(ours, theirs, equal_var=False).pvalue
    assert p_value_over_seeds(ours, theirs) == pytest.approx(welch)
    assert p_value_over_seeds([0.5], ours) == pytest.approx(stats.ttest_1samp(ours, 0.5).pvalue)
    assert p_value_over_seeds([0.1] * 3, [0.2]) == 0


def test_a_sweep_names_a_winner_only_if_tune_separates_it(whole_sample, cli):
    line = ["run", "sweep", "--data", whole_sample, "--tagger", "frequent", "--grid"]
    assert (
        "Best on tune: clear-threshold_0.2" in cli(*line, "threshold=0.2,1", "--name", "clear").out
    )
    close = [*line, "threshold=0.2,0.2001,1", "--name", "close"]
    printed = cli(*close).out
    assert "cannot separate: threshold=0.2; threshold=0.2001\n" in printed
    assert "Best on tune" not in printed
    assert len(cli(*close, "--json").json["leaders"]) == 2
    table = cli("compare", "close", "--format", "markdown").out
    assert [row.count("**") for row in table.splitlines()[2:5]] == [4, 4, 0]
    assert "cannot separate" in table
    Path("runs/close-threshold_0.2-seed0/run_tune.csv").unlink()
    assert "The margin was not tested" in cli(*close).out
    assert "untested margin" in cli("compare", "close").out
