"""The report's sections on where systems fail: by modality, frequency, concept, word and style."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import cache
from statistics import fmean
from typing import TypeAlias

from clefkit.analysis.comparison.entries import Entry
from clefkit.analysis.reporting.modalities import GROUPS, NO_MODALITY, group_of, modalities_in
from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Chart, Section, Series, Table
from clefkit.api import Grammar, f1_from_counts
from clefkit.errors import UnavailableError
from clefkit.output import for_csv
from clefkit.scoring.findings import Findings
from clefkit.scoring.measure import Labels
from clefkit.scoring.style import GOLD_ROW, measure_style, style_cells, style_headings, words
from clefkit.store.keys import digest, file_digest
from clefkit.store.manifest import RunScores
from clefkit.store.migrations import RUN_FORMAT
from clefkit.store.runs import VALID_PREDICTIONS

_NO_CONCEPT = "no concept"
_BANDS = {"1,000 or more": 1000, "100 to 999": 100, "10 to 99": 10, "1 to 9": 1, "never": 0}

CONCEPT_HEADER = "system,cui,name,gold,predicted,correct,precision,recall,f1"

Sets: TypeAlias = Mapping[str, Set[str]]
"""Concepts or words, by image."""

_COMMONEST_ERRORS = 12
_MIN_WORD_LENGTH = 5


def by_modality(data: ReportData) -> Section:
    groups = {image_id: group_of(modalities_in(cuis)) for image_id, cuis in data.concepts.items()}
    if set(groups.values()) == {NO_MODALITY}:
        raise UnavailableError("No image has a modality among its gold concepts.")
    return _group_means(
        data,
        "modality",
        groups,
        GROUPS,
        f"Mean {data.metric} of the images whose gold concepts name each modality.",
    )


def by_rarest_concept(data: ReportData) -> Section:
    concepts, counts = data.concepts, data.training_counts
    groups = {
        image_id: band_of(min(counts[cui] for cui in cuis)) if cuis else _NO_CONCEPT
        for image_id, cuis in concepts.items()
    }
    return _group_means(
        data,
        "training images",
        groups,
        [*_BANDS, _NO_CONCEPT],
        f"Mean {data.metric} of the images, grouped by how many training images have their "
        "rarest gold concept.",
    )


def _group_means(
    data: ReportData, heading: str, groups: Mapping[str, str], order: Sequence[str], text: str
) -> Section:
    sizes = Counter(groups[image_id] for image_id in set().union(*data.values.values()))
    means = {}
    for system, values in data.values.items():
        grouped: dict[str, list[float]] = {}
        for image_id, value in values.items():
            grouped.setdefault(groups[image_id], []).append(value)
        means[system] = {group: fmean(members) for group, members in grouped.items()}
    shown = {group: sizes[group] for group in order if sizes[group]}
    return _by_group(text, (heading, "images"), data.metric, shown, means)


def by_concept_frequency(data: ReportData) -> Section:
    gold, counts = data.concepts, data.training_counts
    in_gold = Counter(band_of(counts[cui]) for cuis in gold.values() for cui in cuis)
    pooled = {}
    for system, labels in data.predictions.items():
        given = [(band_of(counts[cui]), cui in gold[key]) for key in gold for cui in labels[key]]
        predicted = Counter(band for band, _ in given)
        hits = Counter(band for band, correct in given if correct)
        pooled[system] = {
            band: float(f1_from_counts(hits[band], predicted[band], size))
            for band, size in in_gold.items()
        }
    text = (
        "Concepts are grouped by how many training images have them. F1 is pooled over each "
        "group's labels, so it does not average to the score, which is a mean over images."
    )
    shown = {band: in_gold[band] for band in _BANDS if in_gold[band]}
    if not shown:
        raise UnavailableError("No image has a gold concept.")
    return _by_group(text, ("training images", "gold labels"), "pooled F1", shown, pooled)


def _by_group(
    text: str,
    headings: tuple[str, str],
    measure: str,
    sizes: Mapping[str, int],
    results: Mapping[str, Mapping[str, float]],
) -> Section:
    table = Table(
        headings=[*headings, *results],
        rows=[
            [group, f"{size:,}"]
            + [f"{values[group]:.4f}" if group in values else "" for values in results.values()]
            for group, size in sizes.items()
        ],
    )
    series = [
        Series(system, [(at, values[key]) for at, key in enumerate(sizes) if key in values], colour)
        for colour, (system, values) in enumerate(results.items())
    ]
    chart = Chart(
        name="modality" if headings[0] == "modality" else "frequency",
        title="",
        x_label=measure,
        y_label=headings[0],
        series=series,
        groups=list(sizes),
    )
    return Section(text=text, charts=[chart], tables=[table])


def band_of(count: int) -> str:
    return next(band for band, minimum in _BANDS.items() if count >= minimum)


def by_concept(data: ReportData) -> Section:
    headings = ["concept", "CUI", "in gold"]
    for system in data.predictions:
        headings += [f"{system}: {column}" for column in ("predicted", "precision", "recall")]
    rows = []
    for cui, systems in data.concept_counts.items():
        row = [data.name_of(cui), cui, f"{next(iter(systems.values())).gold:,}"]
        for counts in systems.values():
            shares = (
                "" if share is None else f"{share:.3f}"
                for share in (counts.precision, counts.recall)
            )
            row += [f"{counts.predicted:,}", *shares]
        rows.append(row)
    return Section(
        text="Each concept that is in the gold labels or was predicted, the commonest first. "
        "Counts are of images. A concept that a system never predicts has no precision.",
        tables=[Table(headings=headings, rows=rows, is_long=True)],
    )


def concept_rows(data: ReportData) -> Iterator[list[object]]:
    for cui, systems in data.concept_counts.items():
        for system, counts in systems.items():
            texts = map(for_csv, (system, cui, data.names.get(cui, "")))
            f1 = f1_from_counts(counts.correct, counts.predicted, counts.gold)
            is_defined = counts.gold or counts.predicted
            yield [
                *texts,
                *counts,
                counts.precision,
                counts.recall,
                float(f1) if is_defined else None,
            ]


def concept_misses(data: ReportData) -> Section:
    gold = {key: set(cuis) for key, cuis in data.gold.items()}
    missed, added = {}, {}
    for system in data.predictions:
        counts = [(cui, systems[system]) for cui, systems in data.concept_counts.items()]
        missed[system] = Counter({cui: count.gold - count.correct for cui, count in counts})
        added[system] = Counter({cui: count.predicted - count.correct for cui, count in counts})
    return Section(
        text="The number of images for which each system missed a concept, or wrongly added it.",
        tables=[
            _errors_table("Missed", "concept", gold, missed, data.name_of),
            _errors_table("Wrongly added", "concept", gold, added, data.name_of),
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
    tables = [
        _errors_table(f"Words of {_MIN_WORD_LENGTH} letters or more", "word", long, missed, str)
    ]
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
    return _errors_table("Concepts", "concept", wanted, missed, data.name_of)


def _errors_table(
    title: str,
    heading: str,
    gold: Sets,
    errors: Mapping[str, Counter[str]],
    name_of: Callable[[str], str],
) -> Table:
    in_gold = Counter(item for items in gold.values() for item in items)
    total = sum(errors.values(), Counter[str]())
    commonest = sorted(total, key=lambda item: (-total[item], item))[:_COMMONEST_ERRORS]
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


def caption_style(data: ReportData) -> Section:
    grammar = cache(lambda: Grammar(data.training_captions))
    findings = Findings(data.labels or {}, data.training_captions)
    styles, overnaming, gold_style = [], {}, {}
    for entry, labels in zip(data.entries, data.predictions.values(), strict=True):
        if built := _scores_of_build(entry, data.labels):
            style, overnaming[entry.name] = built.stages[-1].style, built.stages[-1].overnamed
            gold_style = built.reference_style
        else:
            style, overnaming[entry.name] = (
                measure_style(labels.values(), grammar()),
                findings.overnamed(labels),
            )
        styles.append((entry.name, style))
    if data.labels:
        styles.append((GOLD_ROW, gold_style or measure_style(data.labels.values(), grammar())))
    rows = [[name, *style_cells(style)] for name, style in styles]
    text = (
        "A system can score well by saying the same thing of every image, or by repeating itself. "
        "A word counts as repeated if it occurs earlier in the same caption. A caption is "
        "ill-formed if it ends too early, lacks a noun, has words in an impossible order, or "
        "repeats or contradicts itself."
    )
    tables = [Table(headings=["system", *style_headings(styles[0][1])], rows=rows)]
    if overnamed := [
        [name, finding.word, f"{finding.captions:.0%}", f"{finding.references:.0%}"]
        for name, own in overnaming.items()
        for finding in own
    ]:
        headings = ["system", "finding", "of its captions", "of the references"]
        tables.append(Table(title="Findings named too often", headings=headings, rows=overnamed))
    return Section(text=text, tables=tables)


def _scores_of_build(entry: Entry, gold: Labels | None) -> RunScores | None:
    """Return a run's stored scores if they are of these captions, as style is slow to measure."""
    if not (run := entry.run) or run.manifest.format != RUN_FORMAT.number:
        return None
    is_unedited = file_digest(entry.file.table.path) == run.manifest.files.get(VALID_PREDICTIONS)
    return run.scores if is_unedited and digest(gold) == run.manifest.data.valid_labels else None
