"""The concepts and words that the systems most often miss, and the concepts they wrongly add."""

from collections import Counter
from collections.abc import Callable, Mapping, Set
from typing import TypeAlias

from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Section, Table
from clefkit.errors import UnavailableError
from clefkit.scoring.measure import Labels
from clefkit.scoring.style import words

Sets: TypeAlias = Mapping[str, Set[str]]
"""Concepts or words, by image."""

_ROWS = 12
_MIN_WORD_LENGTH = 5


def concept_misses(data: ReportData) -> Section:
    gold = {key: set(cuis) for key, cuis in data.gold.items()}
    missed, added = {}, {}
    for system in data.predictions:
        counts = [(cui, systems[system]) for cui, systems in data.concept_counts.items()]
        missed[system] = Counter({cui: one.gold - one.correct for cui, one in counts})
        added[system] = Counter({cui: one.predicted - one.correct for cui, one in counts})
    return Section(
        text="The number of images for which each system missed a concept, or wrongly added it.",
        tables=[
            _table("Missed", "concept", gold, missed, data.name_of),
            _table("Wrongly added", "concept", gold, added, data.name_of),
        ],
        left_out="" if data.names else f"Concepts are shown by CUI. {_why_no_names(data)}",
    )


def caption_misses(data: ReportData) -> Section:
    def vocabulary(labels: Labels) -> Sets:
        return {key: set(words(caption)) for key, caption in labels.items()}

    gold = vocabulary(data.gold)
    predicted = {system: vocabulary(labels) for system, labels in data.predictions.items()}
    long = {key: {word for word in gold[key] if len(word) >= _MIN_WORD_LENGTH} for key in gold}
    missed = {
        system: Counter(word for key in gold for word in long[key] - captions[key])
        for system, captions in predicted.items()
    }
    tables = [_table(f"Words of {_MIN_WORD_LENGTH} letters or more", "word", long, missed, str)]
    left_out = ""
    try:
        tables.insert(0, _unmentioned_concepts(data, gold, predicted))
    except UnavailableError as reason:
        left_out = f"The table of concepts is left out. {reason}"
    text = (
        "The number of images whose gold caption has a word, or all the words of a gold concept's "
        "name, where the system's caption does not."
    )
    return Section(text=text, tables=tables, left_out=left_out)


def _unmentioned_concepts(data: ReportData, gold: Sets, predicted: Mapping[str, Sets]) -> Table:
    if not data.names:
        raise UnavailableError(_why_no_names(data))

    def mentioned(captions: Sets) -> Sets:
        return {
            key: {cui for cui in cuis if captions[key] >= set(words(data.name_of(cui)))}
            for key, cuis in data.concepts.items()
        }

    wanted = mentioned(gold)
    missed = {
        system: Counter(
            cui for key, cuis in mentioned(captions).items() for cui in wanted[key] - cuis
        )
        for system, captions in predicted.items()
    }
    return _table("Concepts", "concept", wanted, missed, data.name_of)


def _table(
    title: str,
    heading: str,
    gold: Sets,
    errors: Mapping[str, Counter[str]],
    name_of: Callable[[str], str],
) -> Table:
    in_gold = Counter(item for items in gold.values() for item in items)
    total = sum(errors.values(), Counter[str]())
    commonest = sorted(total, key=lambda item: (-total[item], item))[:_ROWS]
    return Table(
        title=title,
        headings=[heading, "in gold", *errors],
        rows=[
            [name_of(item), *(f"{counts[item]:,}" for counts in (in_gold, *errors.values()))]
            for item in commonest
        ],
    )


def _why_no_names(data: ReportData) -> str:
    return "The data has no table of concept names." if data.folder else data.why_no_data
