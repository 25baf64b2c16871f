"""The report's next steps: each is checked, and its command does what it says."""

import shlex
import shutil

import pytest

import clefkit
from support import build, rows, write
from support.reports import cells, report, section, text

CURVE = """
from clefkit.api import hookimpl
from support.toy_plugins import Nearest

class Curve(Nearest):
    name = "curve"
    epochs: int = 3
    scores: tuple[float, ...] = ()

    def fit(self, data, folder, context):
        super().fit(data, folder, context)
        history = [{"epoch": at, "tune_score": one} for at, one in enumerate(self.scores, 1)]
        context.record(history=history, best_epoch=1 + self.scores.index(max(self.scores)))

class Picky(Nearest):
    name = "picky"

    def tune(self, scores, gold):
        assert len(gold) == 48, "too few"
        return super().tune(scores, gold)

@hookimpl
def clefkit_plugins():
    return [Curve, Picky]
"""


def commands(result):
    return [line.partition(" Try: clefkit ")[2] for line in result.findings if " Try: " in line]


def test_a_better_rule_is_named_and_its_command_gains_on_tune(data, cli):
    run = build(data, "frequent:threshold=0.95", name="strict")
    [command] = commands(report("strict"))
    as_built, best, *_ = cells("next-steps")[1:]
    assert "threshold=auto" in [row[0] for row in cells("next-steps")]
    assert as_built[:2] == ["as built", f"{run.tune_scores['f1']:.4f}"]
    assert cli(*shlex.split(command), "--name", "better").code == 0
    assert clefkit.open_run("better").tune_scores["f1"] == pytest.approx(float(best[1]), abs=0.03)
    assert commands(report("better")) == []
    assert "No clear gain" in text(section("next-steps"))


def test_the_advice_does_not_depend_on_valid(data):
    build(data, "frequent:threshold=0.95", name="strict")
    before = commands(report("strict")), cells("next-steps")
    gold = data / "valid_concepts.csv"
    write(gold, "ID,CUIs\n" + "".join(f"{key},C0000001\n" for key in rows(gold)))
    assert (commands(report("strict")), cells("next-steps")) == before


def test_a_vote_is_compared_with_the_mean_and_with_each_member(data, cli):
    build(data, "frequent:threshold=0.01", "frequent", ensemble="union", name="wide")
    result = report("wide")
    changes = {row[0] for row in cells("next-steps")[2:]}
    assert changes == {"the members' mean score", "frequent #1 alone", "frequent #2 alone"}
    assert sum("On tune, wide gains" in line for line in result.findings) == 1


@pytest.mark.parametrize(
    ("scores", "is_advised"),
    [("0.1,0.2,0.3", True), ("0.1,0.3,0.2", False), ("0.1,0.3,0.3001", False), ("0.1,0.2", False)],
)
def test_more_epochs_are_advised_only_if_the_last_still_gained(data, install, scores, is_advised):
    install("curve", "curve_plugin", CURVE)
    build(data, f"curve:scores={scores}", name="short")
    advice = "run build --recipe runs/short --set curve.epochs=6"
    assert (advice in commands(report("short"))) == is_advised


def test_a_report_predicts_nothing_and_says_how_to(data, cli):
    run = build(data, "frequent:threshold=0.95", name="strict")
    shutil.rmtree(run.root / ".cache" / "score")
    reason = report("strict").left_out["Next steps"]
    assert not (run.root / ".cache" / "score").exists()
    assert cli(*shlex.split(reason.partition(": clefkit ")[2])).code == 0
    assert len(commands(report("strict"))) == 1


def test_a_final_fit_is_judged_by_the_fit_that_did_not_see_tune(data):
    run = build(data, "frequent:threshold=0.2", name="final", split={"final": True})
    report("final")
    assert cells("next-steps")[1][:2] == ["as built", f"{run.tune_scores['f1']:.4f}"]
    shutil.rmtree(run.root / ".cache" / "fit" / run.manifest.first_fit[0].fit_key)
    assert "trained on tune" in report("final").left_out["Next steps"]


def test_more_epochs_for_one_member_cut_no_other(data, install):
    install("curve", "curve_plugin", CURVE)
    members = "curve:scores=0.1,0.2,0.3", "curve:scores=0.2,0.1,epochs=9"
    build(data, *members, ensemble="union", name="two")
    assert "run build --recipe runs/two --set curve.epochs=9" in commands(report("two"))


def test_a_rule_that_fails_on_a_part_of_tune_costs_only_its_check(data, install):
    install("curve", "curve_plugin", CURVE)
    build(data, "picky", name="picky")
    assert "AssertionError: too few" in report("picky").left_out["Next steps"]


def test_other_training_images_get_no_advice_that_cannot_help(data):
    build(data, "frequent", name="a")
    lines = (train := data / "train_concepts.csv").read_text().splitlines(keepends=True)
    write(train, "".join(lines[:-100]))
    assert "have changed since its build" in report("a").left_out["Next steps"]
