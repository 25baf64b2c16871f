"""`clefkit compare`."""

import csv
import io
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import clefkit
from clefkit.api import ClefkitError
from clefkit.output import for_latex, for_markdown, one_line
from support import build, write

ODD_NAMES = [
    "[a]_b & 50% #1 $x^2$ {c} ~",
    '*\\bad <b>|"q" -- `t`',
    "=SUM(1) Sjögren 影像 🙂",
    "two\nlines\x1b[31m",
]
odd_file_names = pytest.mark.skipif(os.name == "nt", reason="Windows refuses these file names")


def table(name, labels, header="CUIs"):
    lines = [f"im_{number},{label}\n" for number, label in enumerate(labels)]
    return write(name, f"ID,{header}\n" + "".join(lines))


def right_on(count):
    return ["C0000001"] * count + ["C0000002"] * (40 - count)


@pytest.fixture
def files():
    table("gold.csv", right_on(40))
    for name, count in {"base": 10, "better": 30, "alike": 11}.items():
        table(f"{name}.csv", right_on(count))
    return ["base.csv", "better.csv", "alike.csv", "--gold", "gold.csv", "--resamples", 999]


@pytest.fixture
def odd_files():
    table("gold.csv", right_on(40))
    names = [table(f"{name}.csv", right_on(9 * at)) for at, name in enumerate(ODD_NAMES)]
    return [*names, "--gold", "gold.csv", "--resamples", 99]


def test_files_are_tested_against_the_first(files, cli):
    result = cli("compare", *files, "--json").json
    assert (result["task"], result["images"]) == ("concepts", 40)
    assert list(result["unavailable"]) == ["f1_manual"]
    base, better, alike = (system["estimates"]["f1"] for system in result["systems"])
    assert (base["score"], base["difference"], base["p_holm"]) == (0.25, None, None)
    assert base["interval"] == pytest.approx([0.125, 0.375], abs=0.026)
    assert (better["difference"], better["p_value"], better["p_holm"]) == (0.5, 0.001, 0.002)
    # Paired: as the two differ on one image, this is far tighter than either's own interval.
    assert alike["difference_interval"] == pytest.approx([0, 0.075], abs=0.026)
    assert alike["p_holm"] == 1
    marked = [line.split()[0] for line in cli("compare", *files).out.splitlines() if "0 *" in line]
    assert marked == ["better.csv"]


def test_results_follow_the_seed_and_not_the_order_of_rows(files, cli):
    def estimates(*options):
        result = cli("compare", *files, *options, "--resamples", 99, "--json").json
        return [system["estimates"] for system in result["systems"]]

    first = estimates()
    assert first != estimates("--seed", 1)
    for name in ("gold.csv", "better.csv"):
        header, *lines = Path(name).read_text().splitlines(keepends=True)
        write(name, header + "".join(reversed(lines)))
    assert first == estimates()


def test_images_that_a_metric_leaves_out_are_not_counted():
    table("gold.csv", ["C0000001"] * 3 + [""] * 5)
    paths = [table("a.csv", [""] * 8), table("b.csv", ["C0000001"] * 8)]
    result = clefkit.compare(paths, gold="gold.csv", metrics=["f1:skip_empty_gold=true"])
    estimate = result.systems[1].estimates["f1"]
    assert (estimate.difference, estimate.interval) == (1, (1, 1))
    assert estimate.p_value == pytest.approx(2 / 2**3, abs=0.02)
    assert "organisers' settings: f1" in result.render("markdown").replace("\\", "")


def test_one_image_has_a_score_and_no_interval():
    paths = [table("a.csv", ["C0000001"]), table("b.csv", ["C0000002"])]
    result = clefkit.compare(paths, gold="a.csv")
    assert [
        (one.estimates["f1"].score, one.estimates["f1"].interval) for one in result.systems
    ] == [
        (1, None),
        (0, None),
    ]


def test_captions_get_the_cheap_metrics_unless_others_are_named(cli):
    table("gold.csv", ["chest x ray"] * 4, "Caption")
    paths = [table(f"{name}/run.csv", [name] * 4, "Caption") for name in ("knee", "chest")]
    result = clefkit.compare(paths, gold="gold.csv")
    assert (list(result.signatures), result.unavailable) == (["rouge1"], {})
    assert [system.name for system in result.systems] == ["knee/run.csv", "chest/run.csv"]
    assert result.systems[1].estimates["rouge1"].difference == 0.5
    named = cli("compare", *paths, "--gold", "gold.csv", "--metric", "bleu1", "--json")
    assert list(named.json["signatures"]) == ["bleu1"]


def test_a_file_takes_the_gold_and_edition_of_the_run_beside_it(sample):
    run = build(sample, "frequent", name="old", edition="2024")
    perfect = shutil.copy(sample / "valid_concepts.csv", "theirs.csv")
    result = clefkit.compare([perfect, "old"], resamples=99)
    theirs, ours = result.systems
    assert (result.edition, result.signatures) == ("2024", run.scores.signatures)
    assert theirs.estimates["f1"].score == 1
    assert {name: one.score for name, one in ours.estimates.items()} == run.scores.scores
    assert ours.fitted_on == []


def test_differing_signatures_are_refused(sample, cli):
    build(sample, "frequent", name="old", edition="2024")
    build(sample, "frequent", name="new")
    refused = cli("compare", "old", "new")
    assert (refused.code, refused.out) == (1, "")
    assert all(part in refused.err for part in ("oct:false", "oct:true", "--edition"))
    assert cli("compare", "old", "new", "--edition", 2026, "--resamples", 99).code == 0


def test_differing_gold_labels_are_refused(sample, data, cli):
    gold = data / "valid_concepts.csv"
    gold.write_text(gold.read_text().replace("C0040405", "C0040406"))
    build(sample, "frequent", name="a")
    build(data, "frequent", name="b")
    with pytest.raises(ClefkitError, match="different gold labels"):
        clefkit.compare(["a", "b"])
    stated = cli("compare", "a", "b", "--gold", gold, "--resamples", 99)
    assert stated.code == 0
    assert f"a: {gold} differs from the labels that the build scored against" in stated.err


@pytest.mark.parametrize(
    ("extra", "code", "cause"),
    [
        (["short.csv"], 1, "missing IDs"),
        (["captions.csv"], 1, "one task at a time"),
        (["./base.csv"], 2, "given twice"),
        (["--resamples", 5], 2, "99"),
        (["--seed", -1], 2, "--seed"),
        (["--metric", "f1_manual"], 1, "--manual-gold"),
        (["--format", "csv", "--json"], 2, "not both"),
    ],
)
def test_mistakes_name_their_cause(files, cli, extra, code, cause):
    table("short.csv", right_on(40)[:-1])
    table("captions.csv", ["a knee"] * 40, "Caption")
    result = cli("compare", *files, *extra)
    assert result.code == code
    assert cause in result.err


@odd_file_names
def test_names_stay_text_in_the_terminal_and_in_csv(odd_files, cli):
    shown = cli("compare", *odd_files).out
    assert all(one_line(name) in shown for name in ODD_NAMES)
    assert "\x1b" not in shown
    listed = list(csv.DictReader(io.StringIO(cli("compare", *odd_files, "--format", "csv").out)))
    assert listed[2]["system"] == f"'{ODD_NAMES[2]}.csv"
    assert [float(row["score"]) for row in listed] == [0, 9 / 40, 18 / 40, 27 / 40]


@given(st.text("ab_*`[]()<>|&;~$#!\\:/ \né", min_size=1).map(lambda text: text.strip() or "a"))
def test_markdown_cells_show_their_text(text):
    source = f"| a | b |\n|--|--|\n| {for_markdown(text)} | c |"
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(source)
    cell = [token for token in tokens if token.type == "inline"][2]
    assert [(one.type, one.content) for one in cell.children] == [("text", one_line(text))]


def test_latex_spells_out_what_it_would_run_or_lacks():
    assert for_latex("a_b 5% \\x ö 影--") == r"a\_b 5\% \textbackslash{}x \"{o} (U+5F71)-{}-"


@odd_file_names
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(odd_files, cli):
    write("table.tex", cli("compare", *odd_files, "--format", "latex").out)
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}"
    write("paper.tex", paper + r"\end{document}")
    command = ["pdflatex", "-no-shell-escape", "-interaction=batchmode", "-halt-on-error", "paper"]
    code = subprocess.run(command, capture_output=True).returncode
    log = Path("paper.log").read_text(errors="replace")
    assert code == 0, log
    assert "Missing character" not in log
