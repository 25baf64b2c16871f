"""The report's table of caption length and diversity."""

from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Section, Table
from clefkit.scoring.style import STYLE_HEADINGS, measure_style, style_cells


def caption_style(data: ReportData) -> Section:
    systems = list(data.predictions.items())
    if data.labels:
        systems.append(("(gold captions)", data.labels))
    rows = [[name, *style_cells(measure_style(labels.values()))] for name, labels in systems]
    text = (
        "A system can score well by saying the same thing of every image, or by repeating itself. "
        "A word counts as repeated if it occurs earlier in the same caption."
    )
    return Section(text=text, tables=[Table(headings=["system", *STYLE_HEADINGS], rows=rows)])
