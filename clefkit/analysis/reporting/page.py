"""Lays the sections out as one HTML page."""

import base64
from collections.abc import Mapping

from clefkit.analysis.comparison.results import Comparison, table_notes, table_rows
from clefkit.analysis.comparison.tables import HEADINGS
from clefkit.analysis.pages import render
from clefkit.analysis.reporting.sections import Section
from clefkit.tasks import TASKS


def render_page(
    title: str,
    comparison: Comparison,
    sections: Mapping[str, Section],
    drawings: Mapping[str, bytes],
    left_out: Mapping[str, str],
    warnings: list[str],
    *,
    synthetic: bool,
) -> str:
    """`drawings` are the charts as SVG, by name."""
    return render(
        "report.html.jinja",
        page_title=title,
        label_is_text=TASKS[comparison.task].label_is_text,
        comparison=comparison,
        headings=HEADINGS,
        rows=table_rows(comparison),
        notes=table_notes(comparison),
        sections=sections,
        drawings={name: base64.b64encode(svg).decode() for name, svg in drawings.items()},
        left_out=left_out,
        warnings=warnings,
        synthetic=synthetic,
    )
