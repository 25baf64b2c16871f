"""Lays the sections out as one HTML page that loads nothing from elsewhere."""

import base64
import re
from collections.abc import Mapping
from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from clefkit.analysis.comparison.results import Comparison, table_notes, table_rows
from clefkit.analysis.comparison.tables import HEADINGS
from clefkit.analysis.reporting.sections import Section
from clefkit.escaping import one_line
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
    environment = Environment(
        loader=PackageLoader("clefkit.analysis.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else _flatten(str(value)),
    )
    return environment.get_template("page.html.jinja").render(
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
        version=version("clefkit"),
    )


def _flatten(text: str) -> str:
    return one_line(re.sub(r"[\t\r\n]+ *", " ", text))
