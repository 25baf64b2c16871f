"""`systems.tex`, `models.tex` and `options.tex`: how each run was made, from its manifest."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from clefkit.analysis.paper.systems import System
from clefkit.analysis.paper.writing import TASK_TITLES, Bibliography, code, counted, lines, listed
from clefkit.api import Citation
from clefkit.api.citations import model_citations
from clefkit.loader.spec import format_value
from clefkit.output import for_latex
from clefkit.store.citations import citations_of_stage
from clefkit.store.leaderboard import column_of
from clefkit.store.manifest import StageRecord
from clefkit.store.provenance import defaults_of
from clefkit.tasks import TASKS

_Group = Sequence[StageRecord]
"""Stages that differ only in their seed or fold."""

_SEED = "seed"
_LONGEST_IN_PROSE = 40


def descriptions(systems: Sequence[System], works: Bibliography) -> str:
    """Return a paragraph on each run."""
    return "\n".join(lines([_heading(system), *_sentences(system, works)]) for system in systems)


def outside_models(systems: Sequence[System], works: Bibliography) -> str:
    """Return the list of the models, files and data that came from outside the task."""
    users: dict[str, dict[str, None]] = {}
    for system in systems:
        for item in _outside(system, works):
            users.setdefault(item, {})[code(system.name)] = None
    items = [rf"\item {item}, in {listed(names)}." for item, names in users.items()]
    text = ["The runs record no outside model, file or data."]
    if items:
        text = ["The runs record these outside models, files and data."]
        text += [r"\begin{itemize}", *items, r"\end{itemize}"]
    if own := [code(system.name) for system in systems if system.run.manifest.sources]:
        text.append(f"For the added code of {listed(own)}, this covers what that code states.")
    if lost := dict.fromkeys(code(name) for system in systems for name in system.lost_parts):
        text.append(f"The records of {listed(lost)} are no longer available, and may add to this.")
    return lines(text)


def options(systems: Sequence[System]) -> str:
    """Return every option that had an effect, by run and stage."""
    parts = ["Each run had these options. Those that had no effect are left out.\n"]
    software = {_software(system) for system in systems}
    if len(software) == 1:
        parts[0] += f"The software was {software.pop()}.\n"
    for system in systems:
        items = [rf"\item Split: {_assignments(system.split)}."] if system.split else []
        for group in _groups(system.run.manifest.stages):
            stage = group[0]
            values = {key: _values([own.options[key] for own in group]) for key in stage.options}
            title = f"{for_latex(stage.kind.capitalize())} {code(stage.plugin)}"
            title = "Member" if stage.kind in ("run", "file") else title
            items.append(rf"\item {title}: {_assignments(values) or 'no options'}.")
        if software:
            items.append(rf"\item Software: {_software(system)}.")
        opening = [_heading(system) + r"\leavevmode", r"\begin{itemize}\raggedright\small"]
        parts.append(lines([*opening, *items, r"\end{itemize}"]))
    return "\n".join(parts)


def _software(system: System) -> str:
    versions = system.run.manifest.libraries.items()
    return for_latex(listed(f"{name} {own}" for name, own in versions if own[:1].isdigit()))


def _heading(system: System) -> str:
    return rf"\paragraph*{{{for_latex(system.name, breakable=True)}}}"


def _sentences(system: System, works: Bibliography) -> Iterator[str]:
    manifest, stages = system.run.manifest, system.scored_stages
    kinds = (TASKS[manifest.task].member_kind, "run", "file")
    members = [stage for stage in stages if stage.kind in kinds]
    role = "" if system.is_named else ", a part of another,"
    this_run = f"This {TASK_TITLES[manifest.task]} run{role}"
    if len(members) > 1:
        yield f"{this_run} has {len(members):,} members."
    for at, group in enumerate(groups := _groups(stages)):
        stage, subject = group[0], _subject(system, group, works)
        if stage.kind == "ensembler":
            yield f"The members are combined by {subject}."
        elif stage.kind == "post-processor":
            yield f"The predictions then pass through {subject}."
        elif len(members) == 1:
            yield f"{this_run} uses {subject}."
        elif len(group) == len(members):
            yield f"They are {subject}."
        elif len(group) > 1:
            yield f"Of these, {len(group)} are {subject}."
        else:
            yield f"{'Another' if at and len(groups[at - 1]) == 1 else 'One'} is {subject}."
        yield from _fitting(group)
        yield from _weights(stage, members)
    last = stages[-1]
    if rule := last.tuned.get("decide"):
        yield f"Tuning chose the decision rule {code(rule)}."
    elif (rule := last.options.get("decide")) and "decide" not in _chosen_options(last):
        yield f"The decision rule is {code(rule)}."
    # A stage's citations do not say which of its options each one is for.
    if methods := works.cite(work for stage in stages for work in _methods(system, stage)):
        yield f"For the methods used, see{methods}."
    yield from _out_of_fold(system)
    yield from _circumstances(system)


def _groups(stages: Sequence[StageRecord]) -> list[list[StageRecord]]:
    groups: list[list[StageRecord]] = []
    for stage in stages:
        is_member = stage.kind in ("tagger", "captioner")
        if groups and is_member and _design(groups[-1][0]) == _design(stage):
            groups[-1].append(stage)
        else:
            groups.append([stage])
    return groups


def _design(stage: StageRecord) -> object:
    return stage.kind, stage.plugin, stage.source, stage.options | {_SEED: _SEED in stage.options}


def _subject(system: System, group: _Group, works: Bibliography) -> str:
    stage = group[0]
    if stage.kind == "run":
        return f"the run {listed(code(system.name_of_part(stage, key)) for key in stage.upstream)}"
    if stage.kind == "file":
        return f"a set of predictions from outside, read from {_files(stage)}"
    cited = citations_of_stage(system.run, stage)
    subject = f"the {for_latex(stage.kind)} {code(stage.plugin)}"
    if len(group) > 1:
        subject = f"instances of {subject}"
    uses = [
        f"the run {code(system.name_of_part(stage, key))} as its {code(key)}"
        for key in stage.upstream
    ]
    uses = [*_models(stage, cited, works), *uses]
    return f"{subject}, with {listed(uses)}" if uses else subject


def _methods(system: System, stage: StageRecord) -> list[Citation]:
    """Return a stage's citations, less those that stand beside its models or its member run."""
    cited = [] if stage.kind == "run" else citations_of_stage(system.run, stage)
    of_models = [work for value in _stated(stage).values() for work in _works_of(value, cited)]
    return [work for work in cited if work not in of_models]


def _files(stage: StageRecord) -> str:
    return listed(code(Path(file).name) for file in stage.options.get("files", ()))


def _stated(stage: StageRecord) -> dict[str, str]:
    """Return the stage's models, and one behind a server, which its record does not list."""
    is_served = {"url", "model"} <= stage.options.keys()
    return ({"model": format_value(stage.options["model"])} if is_served else {}) | stage.models


def _models(stage: StageRecord, cited: Sequence[Citation], works: Bibliography) -> Iterator[str]:
    """Yield the stage's outside models and the origin of their weights, as phrases."""
    for key, value in _stated(stage).items():
        if key in stage.upstream:
            continue
        if key == "weights" and value in ("pretrained", "random"):
            yield f"{value} weights"
        else:
            yield f"the {for_latex(key)} {code(value)}{works.cite(_works_of(value, cited))}"


def _works_of(names: str, cited: Sequence[Citation]) -> list[Citation]:
    """Return those of a stage's citations that are of these models."""
    keys = {work.key for name in names.split("+") for work in model_citations(name)}
    return [work for work in cited if work.key in keys]


def _fitting(group: _Group) -> Iterator[str]:
    stage, is_one = group[0], len(group) == 1
    if chosen := _chosen_options(stage):
        yield f"{'Its' if is_one else 'Their'} options include {_assignments(chosen)}."
    if len(seeds := {format_value(own.options.get(_SEED)) for own in group}) > 1:
        yield f"They have {len(seeds)} different seeds."
    if counts := sorted({own.training_images for own in group if own.training_images}):
        span = " to ".join(f"{count:,}" for count in dict.fromkeys([counts[0], counts[-1]]))
        # A prompted model or a search for neighbours gets the images, but is not trained.
        got = "trained on {}" if "best_epoch" in stage.facts else "given {} training"
        yield f"{'It' if is_one else 'Each'} was {got.format(span)} images."
    if stage.fold:
        why = " for early stopping" if "best_epoch" in stage.facts else ""
        yield (
            f"The training images were divided into {stage.fold[1]} folds, and each member held "
            f"one out{why}."
        )
    epochs = [own.facts.get("best_epoch") for own in group]
    if all(type(epoch) is int for epoch in epochs):
        if len(set(epochs)) == 1:
            yield f"{'It' if is_one else 'Each'} keeps its weights of epoch {epochs[0]}."
        else:
            yield f"They keep their weights of epochs {listed(map(str, epochs))}."
    for key in stage.tuned:
        values = [own.tuned.get(key) for own in group]
        is_given = stage.options.get(key) == values[0]
        if not is_given and all(type(value) in (int, float) for value in values):
            yield f"Tuning set {code(key)} to {listed(f'{value:.4g}' for value in values)}."


def _weights(ensembler: StageRecord, members: _Group) -> Iterator[str]:
    weights = ensembler.facts.get("member_weights")
    if not isinstance(weights, list) or len(weights) != len(members):
        return
    if all(type(weight) in (int, float) for weight in weights) and len(set(weights)) > 1:
        figures = listed(f"{weight:.2g}" for weight in weights)
        yield f"In the order above, the members' weights are {figures}."
        if unused := weights.count(0):
            yield f"So the predictions use {len(members) - unused} of the {len(members)} members."


def _chosen_options(stage: StageRecord) -> dict[str, Any]:
    """Return the short options that differ from the installed plugin's defaults."""
    defaults = defaults_of(stage) or {}
    return {
        key: value
        for key, value in stage.options.items()
        if value != defaults.get(key, value)
        if key not in (_SEED, *_stated(stage), *stage.upstream)
        if len(format_value(value)) <= _LONGEST_IN_PROSE
    }


def _out_of_fold(system: System) -> Iterator[str]:
    for label, scores in system.run.scores.out_of_fold.items():
        figures = (
            f"{value:.4f} in {for_latex(column_of(name).title)}" for name, value in scores.items()
        )
        yield f"Out of fold, on the training images, {code(label)} scores {listed(figures)}."


def _circumstances(system: System) -> Iterator[str]:
    manifest = system.run.manifest
    fits = (fit for stage in manifest.stages for fit in stage.for_prediction())
    if random := dict.fromkeys(name for fit in fits for name in fit.random_weights):
        yield f"The weights of {listed(map(code, random))} started at random, not pretrained."
    for extra in manifest.data.extra:
        added = counted(extra.added, "image")
        yield f"The training data includes {added} from {code(Path(extra.path).name)}."
    if manifest.data.sample:
        yield "The run was built on clefkit's synthetic sample, not on real images."
    if system.split.get("final"):
        number = f" {manifest.data.labelled:,}" if manifest.data.labelled else ""
        which = "" if manifest.final_fit_reaches_runs else " that are not runs"
        yield (
            f"For the test predictions, the trained members{which} were fitted again on all"
            f"{number} labelled images. The scores on tune and valid are those of the first fit."
        )
    elif manifest.first_fit:
        yield (
            "The test predictions use the final fit of a run that it is built from. The scores on "
            "tune and valid do not."
        )
    if system.provenance.upload_edited:
        yield "Its submission file was changed after the build."


def _outside(system: System, works: Bibliography) -> Iterator[str]:
    for fit in (fit for stage in system.run.manifest.stages for fit in stage.for_prediction()):
        if fit.kind == "file":
            yield f"Predictions from {_files(fit)}"
        elif phrases := list(_models(fit, citations_of_stage(system.run, fit), works)):
            first, *others = phrases
            text = f"{first}, with {listed(others)}" if others else first
            yield text[0].upper() + text[1:]
    for extra in system.run.manifest.data.extra:
        yield f"Training images and labels from {code(Path(extra.path).name)}"


def _values(values: Sequence[Any]) -> str:
    return " | ".join(dict.fromkeys(map(format_value, values)))


def _assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(code(f"{key}={format_value(value)}") for key, value in values.items())
