"""The changes to a run that can be checked without training: on tune, or on its curves.

No label of valid is read here, so following this advice leaves valid's scores honest.
"""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from clefkit.analysis.comparison.results import SIGNIFICANCE, with_interval
from clefkit.analysis.comparison.significance import holm
from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Section, Table
from clefkit.api import Concepts, ConceptScores, DecisionRule, ImageFile, f1_from_sets
from clefkit.api.decisions import Rule, rule_options
from clefkit.errors import ClefkitError, UnavailableError, brief_cause
from clefkit.loader.running import running_plugins
from clefkit.loader.spec import format_value
from clefkit.output import short_path
from clefkit.pipeline.results import run_scores, scored_concepts
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.fit_data import unlabelled
from clefkit.pipeline.stages.kinds import DecidingStage, is_fixed
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.pipeline.stored_run import StoredRun, predict_within
from clefkit.pipeline.trial import NotCachedError
from clefkit.store.manifest import StageRecord
from clefkit.store.runs import Run, runs_folder
from clefkit.store.seen_images import short_digests

_FOLDS = 5
_STILL_IMPROVING = 0.01
"""The least relative improvement over the last third of the epochs."""


class _Change(NamedTuple):
    name: str
    labels: Sequence[Concepts]
    flags: str = ""
    """For `run build`, on top of the run's recipe."""


def next_steps(data: ReportData) -> Section:
    runs = [(entry.name, entry.run) for entry in data.entries if entry.run]
    if not runs:
        raise UnavailableError("Only a run has the scores and curves to check a change on.")
    findings: list[str] = []
    tables, reasons = [], []
    for name, run in runs:
        findings += _more_epochs(name, run)
        try:
            rows, found = ([], []) if data.is_text else _check_on_tune(name, run, data)
        except ClefkitError as reason:
            reasons.append(f"No change to {name} was checked on tune. {reason}")
            continue
        headings = ["change", "F1 on tune", "gain [95% CI]", "p (Holm)"]
        tables += [Table(title=data.titled(name), headings=headings, rows=rows)] if rows else []
        findings += found
    checks = []
    if any("history" in stage.facts for _, run in runs for stage in run.manifest.stages):
        checks.append("The learning curves were checked for a model that was still improving.")
    if tables:
        checks.append(
            "These changes were tried on tune, each rule on a fifth at a time after it was tuned "
            "on the rest."
        )
    verdict = (
        "The findings, at the top, say what to try." if findings else "No clear gain was found."
    )
    text = (
        " ".join([*checks, verdict]) if checks else "No change could be checked without training."
    )
    return Section(text=text, tables=tables, findings=findings, left_out=" ".join(reasons))


def _check_on_tune(name: str, run: Run, data: ReportData) -> tuple[list[list[str]], list[str]]:
    """Return a table's rows, the best change first, and the advice if that is clearly better."""
    tune = data.models.data(run).fit_data.training.tune
    gold = [example.concepts for example in tune]
    with running_plugins():
        chain = _first_fit(data.models.stored(run), tune)
        try:
            outputs = predict_within(chain, unlabelled(tune))
            as_built, *changes = _changes(chain, outputs, gold)
        except NotCachedError:
            raise UnavailableError(
                "Its predictions for tune are not in the cache. To make them, run: clefkit run "
                f"predict {_quoted(run.folder)} --split tune --out {shlex.quote(run.name)}-tune.csv"
            ) from None
        except ClefkitError:
            raise
        except Exception as error:  # A plugin's own rule may fail on a part of tune.
            raise UnavailableError(f"{type(error).__name__}: {brief_cause(error)}.") from error
    before, *after = (
        np.array([f1_from_sets({*ours}, {*true}) for ours, true in zip(labels, gold, strict=True)])
        for _, labels, _ in (as_built, *changes)
    )
    gains = [values - before for values in after]
    p_values = holm([data.resampling.p_value(gain) for gain in gains])
    findings: list[str] = []
    rows = []
    for at in sorted(range(len(changes)), key=lambda at: -gains[at].mean()):
        change, gain, is_clear = changes[at], gains[at].mean(), p_values[at] <= SIGNIFICANCE
        interval = with_interval(gain, data.resampling.interval(gains[at]), "+z.4f")
        p_value = f"{p_values[at]:.4f}" + " *" * is_clear
        rows.append([change.name, f"{after[at].mean():.4f}", interval, p_value])
        if is_clear and gain > 0 and not findings:
            command = f" {_command(run, change.flags)}" if change.flags else ""
            findings.append(f"On tune, {name} gains {interval} of F1 with {change.name}.{command}")
    return [[as_built.name, f"{before.mean():.4f}", "", ""], *rows] if rows else [], findings


def _first_fit(stored: StoredRun, tune: Sequence[ImageFile]) -> Chain:
    """Return the stages that were tuned on these images, and not trained on them."""
    seen, digests = stored.seen_images, short_digests(tune)
    if len(tune) < _FOLDS:
        raise UnavailableError("Tune has too few images.")
    if len(tune) != stored.run.manifest.data.sizes["tune"] or not digests <= seen.tuned:
        raise UnavailableError("The training images have changed since its build.")
    first = stored.first_fit() if stored.has_final_fit else stored
    if first is None or (
        not stored.run.manifest.checked_for_leaks and digests & first.seen_images.trained
    ):
        raise UnavailableError("The models that it has were trained on tune.")
    return first.chain


def _changes(
    chain: Chain, outputs: Sequence[Output], gold: Sequence[Concepts]
) -> Iterator[_Change]:
    """Yield the run as it was built, and then each change to it."""
    last, scores = chain.stages[-1], outputs[-1].predictions.scores
    yield _Change("as built", _decided(last, outputs[-1], gold))
    if isinstance(last, DecidingStage) and scores:
        own = f"--set {last.plugin.name}."
        for name in get_args(Rule):
            if name != last.rule.decide or is_fixed(last.rule):
                rule = DecisionRule(decide=name)
                # The run's own options of a rule would stay in effect, so each is stated.
                options = [
                    f"{key}={format_value(value)}"
                    for key, value in rule_options(rule).items()
                    if value != getattr(last.rule, key)
                ]
                flags = " ".join(own + option for option in options)
                yield _Change(" ".join(options), _cross_fitted(rule, scores, gold), flags)
    members = outputs[: len(chain.members)]
    if members[1:] and not any(output.predictions.scores for output in outputs[len(members) :]):
        concepts = scored_concepts(members)
        mean = ConceptScores(concepts=concepts, values=run_scores(chain, members, concepts))
        if len(outputs) == len(members) + 1:  # A post-processor would change the result.
            labels = _cross_fitted(DecisionRule(), mean, gold)
            yield _Change("the members' mean score", labels, "--ensemble mean:weighting=equal")
    for stage, output in zip(chain.stages, outputs[:-1], strict=False):
        is_member = any(stage is member for member in chain.members)
        yield _Change(
            f"{stage.label} alone" if is_member else f"no stage after {stage.label}",
            _decided(stage, output, gold),
        )


def _decided(stage: Stage[Any], output: Output, gold: Sequence[Concepts]) -> Sequence[Concepts]:
    if isinstance(stage, DecidingStage) and output.predictions.scores:
        return _cross_fitted(stage.rule, output.predictions.scores, gold)
    return output.predictions.labels


def _cross_fitted(
    rule: DecisionRule, scores: ConceptScores, gold: Sequence[Concepts]
) -> list[Concepts]:
    """Decide each image by the rule as tuned on other images, lest the most flexible rule win."""
    labels: list[Concepts] = [()] * len(gold)
    for fold in range(_FOLDS):
        rest = [at for at in range(len(gold)) if at % _FOLDS != fold]
        tuned = rule.tune(replace(scores, values=scores.values[rest]), [gold[at] for at in rest])
        held = replace(scores, values=scores.values[fold::_FOLDS])
        labels[fold::_FOLDS] = [tuple(cuis) for cuis in rule.assign(held, tuned)]
    return labels


def _more_epochs(name: str, run: Run) -> Iterator[str]:
    """Yield advice for each plugin whose epochs ran out while it was improving on tune."""
    advised, stages = set(), run.manifest.first_fit or run.manifest.stages
    for stage in stages:
        if stage.plugin not in advised and (trend := _last_trend(stage)):
            advised.add(stage.plugin)
            # The setting reaches the plugin's other members and presets too, and must cut none.
            others = (other.options.get("epochs") for other in stages if other.kind == stage.kind)
            epochs = max(2 * stage.options["epochs"], *(n for n in others if isinstance(n, int)))
            command = _command(run, f"--set {stage.plugin}.epochs={epochs}")
            yield f"In {name}, {stage.label} was still improving at its end: {trend}. {command}"


def _last_trend(stage: StageRecord) -> str | None:
    history, epochs = stage.facts.get("history"), stage.options.get("epochs")
    if not isinstance(history, list) or not isinstance(epochs, int):
        return None
    by_epoch: dict[Any, Mapping[str, Any]] = {
        point["epoch"]: point
        for point in history
        if isinstance(point, Mapping) and isinstance(point.get("epoch"), int)
    }
    start = epochs - max(1, epochs // 3)
    if stage.facts.get("best_epoch") != epochs or start < 1:
        return None
    for key, title, sign in (("tune_score", "score", 1), ("tune_loss", "loss", -1)):
        first, last = (by_epoch.get(epoch, {}).get(key) for epoch in (start, epochs))
        if isinstance(first, float) and isinstance(last, float):
            if not sign * (last - first) > _STILL_IMPROVING * abs(first):
                return None
            where = "its held-out fold" if stage.fold else "tune"
            return (
                f"its {title} on {where} went from {first:.4f} to {last:.4f} between epochs "
                f"{start} and {epochs}"
            )
    return None


def _command(run: Run, flags: str) -> str:
    # In another runs folder, the build would train every model again.
    runs = "" if run.root == runs_folder() else f" --runs {_quoted(run.root)}"
    return f"Try: clefkit run build --recipe {_quoted(run.folder)} {flags}{runs}"


def _quoted(path: Path) -> str:
    return shlex.quote(str(short_path(path)))
