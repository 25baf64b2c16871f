"""`clefkit paper`: what it states, what it leaves alone, and that LaTeX compiles it."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from statistics import fmean

import pytest

import clefkit
from clefkit.analysis.paper.writing import Bibliography
from clefkit.api import Citation
from support import REPOSITORY, build, python, rows, write

MARKS = r"50% & a_b #1 $x$ {y \input{z} ^ ~ [ é 影"
MARKS_IN_LATEX = (
    r"50\% \& a\_b \#1 \$x\$ \{y \textbackslash{}input\{z\} \textasciicircum{} "
    r"\textasciitilde{} {[} \'{e} (U+5F71)"
)
PLUGIN = f"""
from pathlib import Path

from clefkit.api import Citation
from clefkit_plugins.taggers.frequent import Frequent

Path("imported").touch()


class Mine(Frequent):
    name = "mine"
    remark: str = {MARKS!r}

    def citations(self):
        fields = {{"title": {MARKS!r}, "url": "https://example.org/a_b%20c#d", "year": "2024"}}
        return [Citation(key="mine", authors=("Yılmaz & Co, Ş. {{",), fields=fields)]
"""  # noqa: RUF001

FAULTS = r"Overfull.*|There were (?:undefined|multiply).*|Float too large.*"

needs_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("bibtex")), reason="needs pdflatex and BibTeX"
)


@pytest.fixture
def run(sample):
    return build(sample, "frequent", name="mine")


def part(name):
    return Path("paper", name).read_text().replace(r"\allowbreak{}", "")


def compile_paper():
    """Compile as the user would, and return LaTeX's last log."""
    latex = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "main"]
    for command in (latex, ["bibtex", "main"], latex, latex):
        result = subprocess.run(command, cwd="paper", capture_output=True, errors="replace")
        assert result.returncode == 0, result.stdout[-2000:]
    return Path("paper/main.log").read_text(errors="replace")


def test_the_table_has_the_runs_scores_and_only_its_own_test_scores(sample, cli):
    build(sample, "frequent:threshold=0.05", name="mine")
    clefkit.record_submission("mine", submission_id="1", scores={"f1": 0.1111})
    run = build(sample, "frequent", name="mine", force=True)
    tune, valid = run.tune_scores["f1"], run.scores.scores
    scores = f"{tune:.4f} & {valid['f1']:.4f} & {valid['f1_manual']:.4f}"
    left_out = cli("paper", "mine", "--out", "paper", "--json").json["left_out"]
    assert list(left_out) == ["Earlier uploads of mine (1)", "Test scores of mine"]
    assert f"mine & -- & {scores} & -- " in part("results.tex")

    clefkit.record_submission("mine", submission_id="2", scores={"f1": 0.2222})
    clefkit.paper("mine", out="paper")
    assert f"mine & 2 & {scores} & 0.2222 " in part("results.tex")
    assert "0.1111" not in part("results.tex")


def test_runs_with_other_validation_images_get_their_own_table(run, sample):
    build(sample, "frequent", split={"scheme": "merged"}, name="merged")
    build(sample, "frequent", split={"seed": 1}, name="redrawn")
    clefkit.paper(["mine", "merged", "redrawn", "runs/mine"], out="paper")
    first, second = part("results.tex").split(r"\begin{table}")[1:]
    assert re.findall(r"^(\w+) & --", first, re.M) == ["mine", "redrawn"]
    assert re.findall(r"^(\w+) & --", second, re.M) == ["merged"]
    assert ("same tune images" in first, "same tune images" in second) == (True, False)


def test_the_statistics_are_those_of_the_labels(run, sample):
    clefkit.paper("mine", out="paper")
    labels = [rows(sample / f"{split}_concepts.csv").values() for split in ("train", "valid")]
    train, valid = ([cuis.split(";") for cuis in split] for split in labels)
    text = part("data.tex")
    assert f"Images & {len(train)} & {len(valid)} " in text
    assert f"mean & {fmean(map(len, train)):.2f} & {fmean(map(len, valid)):.2f} " in text
    cui, count = re.search(r"^(C\d+) & .* & (\d+) & ", text, re.M).groups()
    assert int(count) == sum(cui in cuis for cuis in train)


@pytest.mark.parametrize("cause", ["no longer at", "have changed"])
def test_without_its_data_the_rest_is_made(data, cause):
    run = build(data, "frequent", name="mine")
    if cause == "have changed":
        write(table := data / "valid_concepts.csv", table.read_text().replace("C004", "C005"))
    else:
        shutil.rmtree(data)
    assert cause in clefkit.paper("mine", out="paper").left_out["Label statistics of mine"]
    assert f"{run.manifest.data.sizes['tune']} tune" in part("data.tex")
    assert r"\ref" not in part("data.tex")


def test_a_paragraph_states_members_folds_and_the_final_fit(sample, toys):
    folded = build(sample, "nearest:k=4", ensemble="mean", split={"folds": 2}, name="folded")
    files = [shutil.copy(folded.folder / name, ".") for name in ("run.csv", "submission.csv")]
    members = ["@folded", f"@{','.join(files)}"]
    final = build(sample, *members, ensemble="union", split={"final": True}, name="final")
    clefkit.paper("final", out="paper")
    of_final, of_folded = part("systems.tex").split("\n\n")
    assert r"One is the run \texttt{folded}." in of_final
    assert r"read from \texttt{run.csv} and \texttt{submission.csv}." in of_final
    assert f"again on all {final.manifest.data.labelled} labelled images" in of_final
    assert "divided into 2 folds" in of_folded
    assert r"\texttt{k=4}" in of_folded
    [out_of_fold] = folded.scores.out_of_fold.values()
    assert f"scores {out_of_fold['f1']:.4f} in F1" in of_folded
    assert r"Predictions from \texttt{run.csv}" in part("models.tex")
    assert "folded" not in part("results.tex")

    shutil.rmtree(folded.folder)
    assert "The run folded, which final uses" in clefkit.paper("final", out="paper").left_out
    assert r"records of \texttt{folded} are no longer available" in part("models.tex")


def test_extra_data_is_declared(sample, data):
    for table in data.glob("train_*.csv"):  # So that the main set lacks some of its images.
        write(table, "".join(table.read_text().splitlines(keepends=True)[:200]))
    run = build(data, "frequent", extra_train=[sample], name="mine")
    clefkit.paper("mine", out="paper")
    [extra] = run.manifest.data.extra
    assert rf"includes {extra.added} images from \texttt{{{sample.name}}}" in part("systems.tex")
    assert "Training images and labels from" in part("models.tex")


def test_random_weights_and_the_sample_are_disclosed():
    spec = "cnn:backbone=test_resnet,weights=none,freeze=true,epochs=2,image_size=32"
    build(None, spec, name="mine")
    result = clefkit.paper("mine", out="paper")
    assert r"\texttt{test\_resnet} started at random" in part("systems.tex")
    assert r"\texttt{test\_resnet}, with random weights, in \texttt{mine}." in part("models.tex")
    assert all("synthetic sample" in part(f"{name}.tex") for name in ("systems", "results", "data"))
    assert (r"\texttt{epochs=2}" in part("options.tex"), "focal" in part("options.tex")) == (1, 0)
    assert Path("paper/figures/learning-mine-loss.pdf") in result.files


def test_edited_files_are_kept_and_the_others_are_renewed(run, cli):
    write("paper/main.tex", "my paper")
    cli("paper", "mine", "--out", "paper")
    for name in ("systems.tex", "results.tex"):
        write(f"paper/{name}", "my words")
    clefkit.record_submission("mine", scores={"f1": 0.25})
    assert cli("paper", "mine", "--out", "paper", "--json").json["kept"] == {
        "paper/main.tex": "paper/main.tex.new",
        "paper/systems.tex": None,
        "paper/results.tex": "paper/results.tex.new",
    }
    assert [part(f"{name}.tex") for name in ("main", "systems")] == ["my paper", "my words"]
    assert (part("results.tex"), "0.2500" in part("results.tex.new")) == ("my words", True)

    write("paper/main.tex.new", "my draft")
    Path("paper/results.tex").unlink()
    clefkit.record_submission("mine", scores={"f1": 0.75})
    clefkit.paper("mine", out="paper")
    assert ("0.7500" in part("results.tex"), part("main.tex.new")) == (True, "my draft")
    assert not Path("paper/results.tex.new").exists()


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("runs/mine/paper", "in the run 'mine'"),
        ("link/paper", "in the run 'mine'"),
        ("runs/.cache", "cache"),
        ("data/paper", "data folder"),
        ("file/paper", "is a file"),
    ],
)
def test_nothing_is_written_into_a_run_or_the_data(data, cli, out, cause):
    Path("link").symlink_to(build(data, "frequent", name="mine").folder)
    write("file", "")
    result = cli("paper", "mine", "--out", out)
    assert (result.code, cause in result.err) == (2, True)
    assert not Path(out, "main.tex").exists()


def test_no_code_that_came_with_a_run_is_executed(sample):
    run = build(sample, f"{write('mine.py', PLUGIN)}:Mine", name="mine")
    Path("imported").unlink()
    manifest = json.loads((run.folder / "manifest.json").read_text())
    manifest["edition_source"] = manifest["stages"][0]["source"]
    write(run.folder / "manifest.json", json.dumps(manifest))

    assert python("-m", "clefkit", "paper", "mine", "--out", "paper").returncode == 0
    assert not Path("imported").exists()
    assert r"\cite{mine}" in part("systems.tex")


def test_two_works_with_one_key_are_both_cited():
    works = [Citation(key=key, fields={"title": title}) for key, title in ("aA", "AB", "cA")]
    assert Bibliography().cite(works) == r"~\cite{a,A-2}"


@needs_latex
def test_a_paper_full_of_special_characters_compiles_and_fits_the_page(data, cli):
    names = "".join(f"{cui},{MARKS * 3}\n" for cui in rows(data / "cui_mapping.csv"))
    write(data / "cui_mapping.csv", f"CUI,Name\n{names}")
    data = data.rename("d&t% {#1 $_^~")
    long_name = "é_影" + "w" * 80
    build(data, f"{write('mine.py', PLUGIN)}:Mine", name=long_name)
    build(data, captioners=["constant"], name="words")
    clefkit.record_submission(long_name, submission_id=MARKS, note=MARKS, scores={"f1": 0.5})
    metrics = ("overall", "relevance", "bertscore", "rouge1", "bleurt", "similarity", "alignscore")
    for number in range(20):
        scores = dict.fromkeys(metrics, 0.25) | {"bleurt": -0.5}
        clefkit.record_submission("words", submission_id=f"[{number}", note=MARKS, scores=scores)
    clefkit.paper([long_name, "words"], out="paper")
    assert all(MARKS_IN_LATEX in part(f"{name}.tex") for name in ("data", "results", "options"))
    write("paper/figures.tex", part("figures.tex") + cli("run", "uploads", "--format", "latex").out)
    assert not re.findall(FAULTS, compile_paper())
    assert "example.org" in part("main.bbl")


@needs_latex
def test_a_paper_on_the_runs_of_an_earlier_release_compiles():
    shutil.copytree(REPOSITORY / "tests/stored/release-77f6d07/runs", "runs")
    names = ["own-tagger", "cnn-init", "nested-final", "scores", "vlm-init", "served-samples"]
    clefkit.paper(names, out="paper")
    assert r"The model \texttt{some/model}, in \texttt{served-samples}." in part("models.tex")
    assert r"\texttt{nested-final} include images seen in training" in part("results.tex")
    assert not re.findall(FAULTS, compile_paper())


def test_only_what_tuning_chose_is_said_to_be_tuned(sample, toys):
    build(sample, "frequent:threshold=0.05", name="fixed")
    clefkit.paper("fixed", out="paper")
    assert "Tuning" not in part("systems.tex")
    run = build(sample, "frequent", "nearest", ensemble="select", name="chosen")
    build(sample, "frequent", "nearest", ensemble="mean:weighting=0,1", name="one")
    clefkit.paper(["chosen", "one"], out="paper")
    rule = run.manifest.stages[-1].tuned["decide"]
    assert rf"Tuning chose the decision rule \texttt{{{rule}}}." in part("systems.tex")
    assert "weights are 0 and 1.\nSo the predictions use 1 of the 2" in part("systems.tex")


def test_statistics_are_kept_when_the_data_has_moved_and_made_from_its_new_place(data):
    build(data, "frequent", name="mine")
    clefkit.paper("mine", out="paper")
    before, moved = part("data.tex"), data.rename("moved")
    assert "--data" in clefkit.paper("mine", out="paper").left_out["Label statistics of mine"]
    assert part("data.tex") == before
    Path("paper/data.tex").unlink()
    assert clefkit.paper("mine", out="paper", data=moved).kept == {}
    assert (part("data.tex"), Path("paper/data.tex.new").exists()) == (before, False)
