"""Lays the sections out as one HTML page that loads nothing from elsewhere."""

import base64
import re
from collections.abc import Mapping
from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from clefkit.analysis.comparison import tables
from clefkit.analysis.comparison.results import Comparison
from clefkit.analysis.reporting.sections import Section
from clefkit.escaping import one_line


def render_page(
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
        finalize=lambda value: value if isinstance(value, Markup) else _running_text(str(value)),
    )
    return environment.get_template("page.html.jinja").render(
        comparison=comparison,
        headings=tables.HEADINGS,
        rows={metric: tables.rows(comparison, metric) for metric in comparison.signatures},
        notes=tables.notes(comparison),
        sections=sections,
        drawings={name: base64.b64encode(svg).decode() for name, svg in drawings.items()},
        left_out=left_out,
        warnings=warnings,
        synthetic=synthetic,
        version=version("clefkit"),
    )


def _running_text(text: str) -> str:
    return one_line(re.sub(r"[\t\r\n]+ *", " ", text))
