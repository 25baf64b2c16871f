"""What `report` and `explain` share: writing an HTML page, and saving figures in one style.

A page is one file, and loads nothing. Its policy lets no script run but its own.
"""

import base64
import hashlib
import io
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure

from clefkit.api import Reporter
from clefkit.data.tables.writer import check_file_name
from clefkit.errors import UsageError
from clefkit.output import one_line
from clefkit.store.runs import PathLike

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


def destinations(out: PathLike, figures: PathLike | None) -> tuple[Path, Path | None]:
    """Check and return the page's file, and the folder of its figures."""
    page, folder = Path(out).expanduser(), Path(figures).expanduser() if figures else None
    if page.is_dir() or page.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{page} cannot be the page. Name a file that ends in .html.")
    if folder and (folder.is_file() or folder.resolve() == page.resolve()):
        raise UsageError(f"{folder} is a file. Name a folder for the figures.")
    check_file_name(page)
    return page, folder


def render(template: str, script: str | None = None, **values: object) -> str:
    """Fill in a template. `script` names a file of JavaScript among the templates."""
    loader = PackageLoader("clefkit.analysis")
    environment = Environment(
        loader=loader,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else flatten(str(value)),
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    code = loader.get_source(environment, script)[0] if script else ""
    return environment.get_template(template).render(
        values,
        version=version("clefkit"),
        script=Markup(code),
        script_hash=base64.b64encode(hashlib.sha256(code.encode()).digest()).decode(),
    )


def flatten(text: str) -> str:
    """Return text as a page shows it: on one line, with invisible characters as escapes."""
    return one_line(re.sub(r"[\t\r\n]+ *", " ", text))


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
    if {*formats} != {"svg"} and any("missing from" in str(warning.message) for warning in caught):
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
