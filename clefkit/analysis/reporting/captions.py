"""The report's table of caption length, diversity and grammar."""

from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Section, Table
from clefkit.api import Grammar
from clefkit.scoring.style import measure_style, style_cells, style_headings


def caption_style(data: ReportData) -> Section:
    systems = list(data.predictions.items())
    if data.labels:
        systems.append(("(gold captions)", data.labels))
    grammar = Grammar(training) if (training := data.training_captions) else None
    styles = [(name, measure_style(labels.values(), grammar)) for name, labels in systems]
    rows = [[name, *style_cells(style)] for name, style in styles]
    text = (
        "A system can score well by saying the same thing of every image, or by repeating itself. "
        "A word counts as repeated if it occurs earlier in the same caption."
    )
    if grammar:
        text += (
            " A caption is ill-formed if it has a dangling last word, an open bracket, or a "
            "sequence of function words that no training caption has."
        )
    headings = ["system", *style_headings(styles[0][1])]
    return Section(text=text, tables=[Table(headings=headings, rows=rows)])
