"""How captions read, apart from their scores."""

from collections.abc import Iterable

from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Section, Table
from clefkit.scoring.style import STYLE_HEADINGS, measure_style, style_cells


def caption_style(material: ReportData) -> Section:
    rows = [[name, *_style(labels.values())] for name, labels in material.predictions.items()]
    if material.labels:
        rows.append(["(gold captions)", *_style(material.labels.values())])
    text = (
        "A system can score well by saying the same thing of every image, or by repeating itself. "
        "A word counts as repeated when its caption has had it before."
    )
    headings = ["system", *STYLE_HEADINGS]
    return Section(text=text, tables=[Table(headings=headings, rows=rows)])


def _style(captions: Iterable[object]) -> list[str]:
    return style_cells(measure_style(captions))
