"""The report's sections on where the score is lost, and on what mending each cause would gain."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from statistics import fmean

from clefkit.analysis.reporting.breakdowns import band_of
from clefkit.analysis.reporting.modalities import GROUPS, MODALITY_OF, group_of, modalities_in
from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Section, Table
from clefkit.api import f1_from_sets
from clefkit.api.grammar import FUNCTION_WORDS
from clefkit.errors import ClefkitError, UnavailableError
from clefkit.scoring.style import words

_SINGLES = 8
# Two modalities go together, as PET and CT do, if this share of the rarer one's images have both.
_TOGETHER = 0.05


@dataclass
class _Loss:
    missed: int = 0
    added: int = 0
    gain: float = 0


def gains(data: ReportData) -> Section:
    """Rank groups of concepts or words, and single ones, by the F1 that mending them would add."""
    unit, measure = ("word", "word F1") if data.is_text else ("concept", "F1")
    group = cache(_word_groups(data) if data.is_text else _concept_groups(data))
    name_of = str if data.is_text else data.name_of
    tables, findings = [], []
    for system in data.values:
        groups, singles = _losses(data, system, group)
        named = [(name_of(item), loss) for item, loss in singles[:_SINGLES]]
        tables += [
            Table(
                title=data.titled(system, title),
                headings=[heading, "missed", "wrongly added", f"{measure} to gain"],
                rows=[
                    [name, f"{loss.missed:,}", f"{loss.added:,}", f"{loss.gain:+.4f}"]
                    for name, loss in losses
                ],
            )
            for title, heading, losses in (
                ("Groups", "group", groups),
                (f"Single {unit}s", unit, named),
            )
        ]
        findings += [
            f"{system} loses most on {name}: {loss.missed:,} missed and {loss.added:,} wrongly "
            f"added, worth {loss.gain:.4f} of {measure}."
            for name, loss in groups[:1]
        ]
    text = (
        f"How far {measure} would rise if these {unit}s were right on every image, and the others "
        "stayed as they are. It is a ceiling, as not all can be seen. The gains do not add up."
    )
    if data.is_text:
        text += " Word F1 is ROUGE-1 without an edition's cleaning of the text."
    return Section(text=text, tables=tables, findings=findings)


def _concept_groups(data: ReportData) -> Callable[[str], str]:
    counts = None
    with suppress(ClefkitError):  # The section by frequency says why they are missing.
        counts = data.training_counts
    return lambda cui: "modalities" if cui in MODALITY_OF else _by_count("concepts", cui, counts)


def _word_groups(data: ReportData) -> Callable[[str], str]:
    counts: Counter[str] = Counter()
    with suppress(ClefkitError):
        counts.update(word for caption in data.training_captions for word in set(words(caption)))
    return lambda word: (
        "function words" if word in FUNCTION_WORDS else _by_count("words", word, counts)
    )


def _by_count(kind: str, item: str, counts: Counter[str] | None) -> str:
    if not counts:
        return f"the other {kind}"
    if not counts[item]:
        return f"{kind} that no training image has"
    return f"{kind} that {band_of(counts[item])} training images have"


def _losses(
    data: ReportData, system: str, group: Callable[[str], str]
) -> list[list[tuple[str, _Loss]]]:
    """Return the losses by group and by concept or word, each with the largest first."""
    by_group: dict[str, _Loss] = defaultdict(_Loss)
    by_item: dict[str, _Loss] = defaultdict(_Loss)
    for image_id in (scored := data.values[system]):
        labels = data.gold[image_id], data.predictions[system][image_id]
        gold, predicted = (Counter(words(one) if data.is_text else set(one)) for one in labels)
        missed, added = gold - predicted, predicted - gold
        hits, total = gold.total() - missed.total(), gold.total() + predicted.total()
        singles = [(item, n, 0) for item, n in missed.items()] + [
            (item, 0, n) for item, n in added.items()
        ]
        groups: dict[str, tuple[int, int]] = {}
        for item, misses, extras in singles:
            so_far = groups.get(name := group(item), (0, 0))
            groups[name] = so_far[0] + misses, so_far[1] + extras
        for losses, errors in (
            (by_item, singles),
            (by_group, [(name, *n) for name, n in groups.items()]),
        ):
            for key, misses, extras in errors:
                loss, size = losses[key], total + misses - extras
                after = 2 * (hits + misses) / size if size else 1
                loss.gain += (after - 2 * hits / total) / len(scored)
                loss.missed += misses
                loss.added += extras
    return [
        sorted(losses.items(), key=lambda pair: (-round(pair[1].gain, 12), pair[0]))
        for losses in (by_group, by_item)
    ]


def faulty_predictions(data: ReportData) -> Section:
    """Count the predictions that are empty, or whose modality is wrong, missing or impossible."""
    tables = []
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
    text = (
        "The shortfall is what the score would gain if these images scored as the sound ones do. "
        "They may also be harder."
        if data.is_text
        else "The gain is that of giving these images their gold modalities."
    )
    text += " Modalities contradict each other if the gold labels seldom name them together."
    return Section(text=text, tables=tables)


def _cost(data: ReportData, system: str, ids: Sequence[str], sound: Sequence[float]) -> float:
    values = data.values[system]
    if data.is_text:
        own = [values[key] for key in ids]
        return (fmean(sound or own) - fmean(own)) * len(ids) / len(values)
    gain = 0.0
    for key in ids:
        gold, predicted = set(data.gold[key]), set(data.predictions[system][key])
        mended = (predicted - MODALITY_OF.keys()) | (gold & MODALITY_OF.keys())
        gain += f1_from_sets(mended, gold) - f1_from_sets(predicted, gold)
    return gain / len(values)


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
