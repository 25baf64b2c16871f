"""What the systems most often leave out, and what they add."""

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
_SHORTEST_WORD = 5


def commonest_misses(material: ReportData) -> Section:
    return _of_concepts(material) if material.task == "concepts" else _of_captions(material)


def _of_concepts(material: ReportData) -> Section:
    gold = {key: set(cuis) for key, cuis in material.gold.items()}
    missed, added = {}, {}
    for system, labels in material.predictions.items():
        missed[system] = Counter(cui for key in gold for cui in gold[key].difference(labels[key]))
        added[system] = Counter(cui for key in gold for cui in set(labels[key]) - gold[key])
    return Section(
        text="The number of images on which each system went wrong with a concept.",
        tables=[
            _table("Missed", "concept", gold, missed, material.name_of),
            _table("Wrongly added", "concept", gold, added, material.name_of),
        ],
        gap="" if material.names else f"Concepts are shown by CUI. {_why_no_names(material)}",
    )


def _of_captions(material: ReportData) -> Section:
    def vocabulary(labels: Labels) -> Sets:
        return {key: set(words(caption)) for key, caption in labels.items()}

    gold = vocabulary(material.gold)
    said = {system: vocabulary(labels) for system, labels in material.predictions.items()}
    long = {key: {word for word in gold[key] if len(word) >= _SHORTEST_WORD} for key in gold}
    missed = {
        system: Counter(word for key in gold for word in long[key] - theirs[key])
        for system, theirs in said.items()
    }
    tables = [_table(f"Words of {_SHORTEST_WORD} letters or more", "word", long, missed, str)]
    gap = ""
    try:
        tables.insert(0, _unnamed_concepts(material, gold, said))
    except UnavailableError as reason:
        gap = f"The table of concepts is left out. {reason}"
    text = (
        "The number of images whose gold caption has a word, or all the words of a gold concept's "
        "name, where the system's caption does not."
    )
    return Section(text=text, tables=tables, gap=gap)


def _unnamed_concepts(material: ReportData, gold: Sets, said: Mapping[str, Sets]) -> Table:
    if not material.names:
        raise UnavailableError(_why_no_names(material))

    def named(captions: Sets) -> Sets:
        return {
            key: {cui for cui in cuis if captions[key] >= set(words(material.name_of(cui)))}
            for key, cuis in material.concepts.items()
        }

    wanted = named(gold)
    missed = {
        system: Counter(cui for key, cuis in named(captions).items() for cui in wanted[key] - cuis)
        for system, captions in said.items()
    }
    return _table("Concepts", "concept", wanted, missed, material.name_of)


def _table(
    title: str,
    heading: str,
    gold: Sets,
    faults: Mapping[str, Counter[str]],
    name_of: Callable[[str], str],
) -> Table:
    in_gold = Counter(item for items in gold.values() for item in items)
    total = sum(faults.values(), Counter[str]())
    commonest = sorted(total, key=lambda item: (-total[item], item))[:_ROWS]
    return Table(
        title=title,
        headings=[heading, "in gold", *faults],
        rows=[
            [name_of(item), *(f"{counts[item]:,}" for counts in (in_gold, *faults.values()))]
            for item in commonest
        ],
    )


def _why_no_names(material: ReportData) -> str:
    return "The data has no table of concept names." if material.folder else material.why_no_data
