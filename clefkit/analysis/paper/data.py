"""`data.tex`: the sizes of the splits, from the manifests, and the statistics of their labels."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from clefkit.analysis.paper.systems import System
from clefkit.analysis.paper.writing import TASK_TITLES, code, counted, lines, listed
from clefkit.analysis.score_table import latex_cell, latex_float, latex_row, latex_tabular
from clefkit.api import Label, Reporter, Task
from clefkit.errors import ClefkitError
from clefkit.output import for_latex
from clefkit.scoring.editions import choose_edition, open_data_at
from clefkit.store.keys import digest
from clefkit.store.runs import Run, cache_of, data_folder_of
from clefkit.store.steps import StepCache
from clefkit.store.submissions import installed_edition
from clefkit.tasks import TASKS

_COMMONEST = 10
_NAME_WIDTH = 50
_OFFICIAL = {"train": "Training set", "valid": "Validation set"}


@dataclass(frozen=True)
class _Labels:
    by_split: Mapping[str, Mapping[str, Label]]
    names: Mapping[str, str]


def data_part(
    systems: Sequence[System], moved: Path | None, reporter: Reporter, left_out: dict[str, str]
) -> str:
    """Return the text and tables on each data set. Add to `left_out` what cannot be made.

    `moved` stands in for a run's data folder that has gone.
    """
    by_data: dict[tuple[Task, str, str], list[System]] = {}
    for system in systems:
        manifest = system.run.manifest
        key = (manifest.task, _title(system.run), repr(_counts(system.run)))
        by_data.setdefault(key, []).append(system)
    parts = [
        "The labelled images are divided into train, for fitting; tune, for early stopping and "
        "decision rules; and valid, for scoring.\n"
    ]
    numbers: Counter[str] = Counter()
    for (task, title, _), users in by_data.items():
        numbers[task] += 1
        label = f"tab:data-{task}" + (f"-{numbers[task]}" if numbers[task] > 1 else "")
        only = len(users) == sum(system.run.manifest.task == task for system in systems)
        whose = "" if only else f" of {listed(code(system.name) for system in users)}"
        text = [f"For {TASK_TITLES[task]}, the data{whose} is {title}.", *_splits(users)]
        try:
            labels = _first_labels(users, moved, reporter)
        except ClefkitError as error:
            left_out[f"Label statistics of {users[0].name}"] = str(error)
            parts.append(lines(text))
            continue
        text.append(rf"Table~\ref{{{label}}} describes the labels.")
        tables = [_statistics(task, labels, title, label)]
        if not TASKS[task].label_is_text:
            text.append(rf"Table~\ref{{{label}-commonest}} lists the commonest concepts.")
            tables.append(_commonest(labels, title, f"{label}-commonest"))
        parts += [lines(text), *tables]
    return "\n".join(parts)


def _title(run: Run) -> str:
    data = run.manifest.data
    name = "clefkit's synthetic sample" if data.sample else code(data_folder_of(run).name)
    tracks = "both tracks" if data.track == "both" else f"{data.track} track"
    return f"{name} ({tracks})" if data.track else name


def _counts(run: Run) -> dict[str, int]:
    """Return the number of labels that the build found in each official split."""
    counts: Counter[str] = Counter()
    for source in run.manifest.data.sources:
        if source.content == run.manifest.task and source.split and source.count:
            counts[source.split] += source.count
    return dict(counts)


def _splits(systems: Sequence[System]) -> Iterator[str]:
    """Yield a sentence on each way in which these runs divide their data."""
    users: dict[str, list[str]] = {}
    for system in systems:
        data = system.run.manifest.data
        sizes = listed(f"{size:,} {for_latex(split)}" for split, size in data.sizes.items())
        text = f"{sizes} images; "
        if system.split.get("scheme") == "merged":
            text += "train, tune and valid were drawn from the pooled training and validation sets"
        else:
            text += "tune was drawn from the training set"
        if added := sum(extra.added for extra in data.extra):
            text += f", and train includes {counted(added, 'image')} from outside"
        text += "."
        if data.left_out:
            copies = counted(len(data.left_out), "training image")
            text += f"\nCopies of validation images were left out: {copies}."
        users.setdefault(text, []).append(code(system.name))
    for text, names in users.items():
        yield f"{'There' if len(users) == 1 else f'For {listed(names)}, there'} are {text}"


def _first_labels(systems: Sequence[System], moved: Path | None, reporter: Reporter) -> _Labels:
    """Read the labels through the first of these runs whose data is still there."""
    for system in systems[1:]:
        with suppress(ClefkitError):
            return _labels(system, moved, reporter)
    return _labels(systems[0], moved, reporter)


def _labels(system: System, moved: Path | None, reporter: Reporter) -> _Labels:
    run, edition = system.run, None
    if not (root := data_folder_of(run)).is_dir():
        if moved is None:
            raise ClefkitError(f"The data is no longer at {root}. Pass --data DIR.")
        root = moved
    if name := installed_edition(run):
        with suppress(ClefkitError):  # Without its layout, the files are found by a search.
            edition = choose_edition(name, ())
    folder = open_data_at(root, run, StepCache(cache_of(run), reporter), edition)
    found = {split: labels for split in _OFFICIAL if (labels := folder.labels(split))}
    is_same = _counts(run) in ({}, {split: len(labels) for split, labels in found.items()})
    if system.split.get("scheme") != "merged":
        is_same &= digest(found.get("valid", {})) == run.manifest.data.valid_labels
    if not (is_same and "train" in found):
        raise ClefkitError(f"The labels in {root} have changed since the build.")
    return _Labels(found, folder.concept_names())


def _statistics(task: Task, labels: _Labels, title: str, label: str) -> str:
    unit, whole = ("word", "caption") if TASKS[task].label_is_text else ("concept", "image")
    columns = []
    for of_split in labels.by_split.values():
        items = [
            re.findall(r"\w+", own.lower()) if isinstance(own, str) else own
            for own in of_split.values()
        ]
        lengths = list(map(len, items))
        counts = Counter(item for own in items for item in own)
        columns.append(
            {
                "Images": f"{len(items):,}",
                f"Distinct {unit}s": f"{len(counts):,}",
                f"{unit.capitalize()}s that occur once": f"{[*counts.values()].count(1):,}",
                f"{unit.capitalize()}s per {whole}, mean": f"{fmean(lengths):.2f}",
                f"{unit.capitalize()}s per {whole}, median": f"{median(lengths):g}",
                f"{unit.capitalize()}s per {whole}, range": f"{min(lengths)}--{max(lengths):,}",
            }
        )
    body = [[name, *(column[name] for column in columns)] for name in columns[0]]
    head = latex_row(["", *(_OFFICIAL[split] for split in labels.by_split)])
    caption = f"The {task} of {title}, in its own splits."
    if TASKS[task].label_is_text:
        caption += " A word is a run of letters and digits, in lower case."
    return latex_float(caption, label, latex_tabular("l" + "r" * len(columns), [head], body))


def _commonest(labels: _Labels, title: str, label: str) -> str:
    train = labels.by_split["train"]
    counts = Counter(cui for cuis in train.values() for cui in set(cuis))
    body = [
        [
            latex_cell(cui),
            latex_cell(labels.names.get(cui) or "-", _NAME_WIDTH),
            f"{counts[cui]:,}",
            rf"{100 * counts[cui] / len(train):.1f}\%",
        ]
        for cui in sorted(counts, key=lambda cui: (-counts[cui], cui))[:_COMMONEST]
    ]
    head = latex_row(["CUI", "Name", "Images", "Share"])
    caption = f"The commonest concepts in the training set of {title}."
    return latex_float(caption, label, latex_tabular("llrr", [head], body))
