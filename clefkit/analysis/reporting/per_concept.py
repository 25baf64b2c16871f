"""Each concept's count, precision and recall: a table for the page, and the same as CSV."""

from collections.abc import Iterator

from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Section, Table
from clefkit.api import f1_from_counts
from clefkit.escaping import for_csv

CSV_HEADER = ("system", "cui", "name", "gold", "predicted", "correct", "precision", "recall", "f1")


def by_concept(data: ReportData) -> Section:
    headings = ["concept", "CUI", "in gold"]
    for system in data.predictions:
        headings += [f"{system}: {column}" for column in ("predicted", "precision", "recall")]
    rows = []
    for cui, systems in data.concept_counts.items():
        row = [data.name_of(cui), cui, f"{next(iter(systems.values())).gold:,}"]
        for one in systems.values():
            shares = (
                "" if share is None else f"{share:.3f}" for share in (one.precision, one.recall)
            )
            row += [f"{one.predicted:,}", *shares]
        rows.append(row)
    return Section(
        text="Each concept that is in the gold labels or was predicted, the commonest first. "
        "Counts are of images. A concept that a system never predicts has no precision.",
        tables=[Table(headings=headings, rows=rows, is_long=True)],
    )


def csv_rows(data: ReportData) -> Iterator[list[object]]:
    for cui, systems in data.concept_counts.items():
        for system, one in systems.items():
            texts = map(for_csv, (system, cui, data.names.get(cui, "")))
            f1 = f1_from_counts(one.correct, one.predicted, one.gold)
            is_defined = one.gold or one.predicted
            yield [*texts, *one, one.precision, one.recall, float(f1) if is_defined else None]
