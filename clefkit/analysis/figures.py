"""Saves matplotlib figures in one style, leaving the caller's own settings and figures alone."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure

from clefkit.api import Reporter

_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # Dollar signs in a name must not start a formula.
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "clefkit",
    "savefig.dpi": 300,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def draw(
    make: Callable[[], Figure], formats: Sequence[str], reporter: Reporter
) -> dict[str, bytes]:
    """Return the figure in each format: `svg`, `pdf` or `png`."""
    files = {}
    with style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure = make()
        for form in formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=form, metadata=_UNDATED.get(form))
            files[form] = buffer.getvalue()
    # A browser draws an SVG with its own fonts.
    if {*formats} != {"svg"} and any("missing from" in str(one.message) for one in caught):
        reporter.warn("The figures' font lacks some letters of the names, and shows boxes.")
    return files


def file_stems(names: Iterable[str]) -> list[str]:
    """Return file names that LaTeX can include and that differ on any file system."""
    stems: list[str] = []
    for name in names:
        stem = "-".join(re.findall("[a-z0-9]+", name.lower()))[:150] or "figure"
        while stem in stems:
            stem += f"-{len(stems)}"
        stems.append(stem)
    return stems
