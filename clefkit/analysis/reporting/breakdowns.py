"""Scores by modality, and by how often the training set has a concept."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Chart, Section, Series, Table
from clefkit.api import Concepts, f1_from_counts
from clefkit.errors import UnavailableError

_MODALITIES = {
    "C0040405": "CT",
    "C1306645": "X-ray",
    "C0024485": "MRI",
    "C0041618": "ultrasound",
    "C0002978": "angiogram",
    "C0032743": "PET",
    "C0920367": "OCT",
}
_SEVERAL, _NO_MODALITY, _NO_CONCEPT = "several", "none given", "no concept"
_BANDS = {"1,000 or more": 1000, "100 to 999": 100, "10 to 99": 10, "1 to 9": 1, "never": 0}


def by_modality(data: ReportData) -> Section:
    groups = {image_id: _modality(cuis) for image_id, cuis in data.concepts.items()}
    if set(groups.values()) == {_NO_MODALITY}:
        raise UnavailableError("No image has a modality among its gold concepts.")
    return _group_means(
        data,
        "modality",
        groups,
        [*_MODALITIES.values(), _SEVERAL, _NO_MODALITY],
        f"Mean {data.metric} of the images whose gold concepts name each modality.",
    )


def by_rarest_concept(data: ReportData) -> Section:
    concepts, counts = data.concepts, data.training_counts
    groups = {
        image_id: _band(min(counts[cui] for cui in cuis)) if cuis else _NO_CONCEPT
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
    return _section(text, (heading, "images"), data.metric, shown, means)


def by_concept_frequency(data: ReportData) -> Section:
    gold, counts = data.concepts, data.training_counts
    in_gold = Counter(_band(counts[cui]) for cuis in gold.values() for cui in cuis)
    pooled = {}
    for system, labels in data.predictions.items():
        given = [(_band(counts[cui]), cui in gold[key]) for key in gold for cui in labels[key]]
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
    return _section(text, ("training images", "gold labels"), "pooled F1", shown, pooled)


def _section(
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


def _modality(cuis: Concepts) -> str:
    found = [_MODALITIES[cui] for cui in cuis if cui in _MODALITIES]
    return _SEVERAL if len(found) > 1 else found[0] if found else _NO_MODALITY


def _band(count: int) -> str:
    return next(band for band, minimum in _BANDS.items() if count >= minimum)
