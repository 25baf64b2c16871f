"""The report's sections on where the score is lost, and on what mending each cause would gain."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from clefkit.analysis.reporting.breakdowns import band_of
from clefkit.analysis.reporting.modalities import GROUPS, MODALITY_OF, group_of, modalities_in
from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Section, Table
from clefkit.api import f1_from_sets
from clefkit.errors import ClefkitError, UnavailableError

_SINGLE_CONCEPTS = 8
# Two modalities go together, as PET and CT do, if this share of the rarer one's images have both.
_TOGETHER = 0.05


@dataclass
class _Loss:
    missed: int = 0
    added: int = 0
    gain: float = 0


def concept_gains(data: ReportData) -> Section:
    """Rank the groups of concepts, and single ones, by the F1 that getting them right would add."""
    group, tables, findings = _grouping(data), [], []
    for system in data.values:
        groups, concepts = _losses(data, system, group), _losses(data, system, str)
        singles = {data.name_of(cui): concepts[cui] for cui in list(concepts)[:_SINGLE_CONCEPTS]}
        tables += [
            Table(
                title=data.titled(system, title),
                headings=[heading, "missed", "wrongly added", "F1 to gain"],
                rows=[
                    [name, f"{loss.missed:,}", f"{loss.added:,}", f"{loss.gain:+.4f}"]
                    for name, loss in losses.items()
                ],
            )
            for title, heading, losses in (
                ("Groups", "group", groups),
                ("Single concepts", "concept", singles),
            )
        ]
        findings += [
            f"{system} loses most on {name}: {loss.missed:,} missed and {loss.added:,} wrongly "
            f"added, worth {loss.gain:.4f} of F1."
            for name, loss in list(groups.items())[:1]
        ]
    text = (
        "How far F1 would rise if these concepts were right on every image, and the others stayed "
        "as they are. It is a ceiling, as some concepts cannot be seen. The gains do not add up."
    )
    return Section(text=text, tables=tables, findings=findings)


def _grouping(data: ReportData) -> Callable[[str], str]:
    counts = None
    with suppress(ClefkitError):  # The section by frequency says why they are missing.
        counts = data.training_counts

    def group(cui: str) -> str:
        if cui in MODALITY_OF:
            return "modalities"
        if counts is None:
            return "concepts other than modalities"
        images = f"{band_of(counts[cui])} training images" if counts[cui] else "no training image"
        return f"concepts in {images}"

    return group


def _losses(data: ReportData, system: str, group: Callable[[str], str]) -> dict[str, _Loss]:
    """Return the loss of each group that has an error, the largest first."""
    losses: dict[str, _Loss] = defaultdict(_Loss)
    for image_id in (scored := data.values[system]):
        gold, predicted = set(data.gold[image_id]), set(data.predictions[system][image_id])
        errors = defaultdict(set)
        for cui in gold ^ predicted:
            errors[group(cui)].add(cui)
        for name, cuis in errors.items():
            losses[name].gain += _gain(gold, predicted, cuis) / len(scored)
            losses[name].missed += len(cuis & gold)
            losses[name].added += len(cuis - gold)
    return dict(sorted(losses.items(), key=lambda item: (-round(item[1].gain, 12), item[0])))


def faulty_predictions(data: ReportData) -> Section:
    """Count the predictions that are empty, or whose modality is wrong, missing or impossible."""
    tables, findings = [], []
    for system, values in data.values.items():
        faulty = _faults(data, system)
        sound = [values[key] for key in values.keys() - set().union(*faulty.values())]
        costs = {fault: _cost(data, system, ids, sound) for fault, ids in faulty.items() if ids}
        shown = {fault: f"{cost:+z.4f}" for fault, cost in costs.items()}
        rows = [
            [fault, f"{len(ids):,}", _mean(values[key] for key in ids), shown.get(fault, "")]
            for fault, ids in faulty.items()
        ]
        rows.append(["none of these", f"{len(sound):,}", _mean(sound), ""])
        headings = [
            "prediction",
            "images",
            data.metric,
            "shortfall" if data.is_text else "F1 to gain",
        ]
        tables.append(Table(title=data.titled(system), headings=headings, rows=rows))
        worst = max(costs, key=costs.__getitem__, default=None)
        if data.is_text and worst and costs[worst] > 0:
            findings.append(
                f"The costliest counted fault of {system} is '{worst}': {len(faulty[worst]):,} "
                f"images. If they scored as the rest do, {data.metric} would gain {costs[worst]:.4f}."
            )
    text = (
        "The shortfall is what the score would gain if these images scored as the sound ones do. "
        "They may also be harder."
        if data.is_text
        else "The gain is that of giving these images their gold modalities."
    )
    text += " Modalities contradict each other if the gold labels seldom name them together."
    return Section(text=text, tables=tables, findings=findings)


def _cost(data: ReportData, system: str, ids: Sequence[str], sound: Sequence[float]) -> float:
    values = data.values[system]
    if data.is_text:
        own = [values[key] for key in ids]
        return (fmean(sound or own) - fmean(own)) * len(ids) / len(values)
    pairs = ((set(data.gold[key]), set(data.predictions[system][key])) for key in ids)
    return sum(_gain(gold, ours, (gold ^ ours) & MODALITY_OF.keys()) for gold, ours in pairs) / len(
        values
    )


def _gain(gold: Set[str], predicted: Set[str], errors: Set[str]) -> float:
    """Return what an image's F1 would gain without these errors."""
    return f1_from_sets(predicted ^ errors, gold) - f1_from_sets(predicted, gold)


def _mean(values: Iterable[float]) -> str:
    return f"{fmean(own):.4f}" if (own := list(values)) else ""


def _faults(data: ReportData, system: str) -> dict[str, list[str]]:
    """Return the images with each fault. An image counts under its first."""
    together = set(_pairs_that_go_together(data.gold_modalities))
    kinds = ("empty", "contradictory modalities", "wrong modality", "no modality")
    faults: dict[str, list[str]] = {kind: [] for kind in kinds}
    for image_id in data.values[system]:
        label, gold = data.predictions[system][image_id], data.gold_modalities[image_id]
        named = modalities_in(label)
        has_fault = (
            not label and data.gold[image_id],
            named != gold and not together.issuperset(combinations(sorted(named), 2)),
            gold and named and gold.isdisjoint(named),
            gold and not named,
        )
        if kind := next((kind for kind, has in zip(kinds, has_fault, strict=True) if has), None):
            faults[kind].append(image_id)
    return faults


def _pairs_that_go_together(gold: Mapping[str, frozenset[str]]) -> Iterator[tuple[str, str]]:
    each = Counter(name for named in gold.values() for name in named)
    both = Counter(pair for named in gold.values() for pair in combinations(sorted(named), 2))
    return (pair for pair in both if both[pair] >= _TOGETHER * min(each[name] for name in pair))


def modality_confusions(data: ReportData) -> Section:
    gold = {image_id: group_of(named) for image_id, named in data.gold_modalities.items()}
    if not any(data.gold_modalities.values()):
        raise UnavailableError("No gold label names a modality.")
    tables = []
    for system, labels in data.predictions.items():
        pairs = Counter(
            (gold[key], group_of(modalities_in(label))) for key, label in labels.items()
        )
        rows, columns = (
            [name for name in GROUPS if name in side] for side in zip(*pairs, strict=True)
        )
        cells = [[row, *(f"{pairs[row, column] or ''}" for column in columns)] for row in rows]
        tables.append(Table(title=data.titled(system), headings=["gold", *columns], rows=cells))
    source = "English words, such as 'CT' and 'radiograph'" if data.is_text else "concepts"
    text = f"Images by the modality in their gold and predicted {source}. Columns are predictions."
    return Section(text=text, tables=tables)
