"""What the HTML pages share. A page is one file with no script, and loads nothing."""

import base64
import io
import re
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from clefkit.data.tables.writer import check_file_name
from clefkit.errors import UsageError
from clefkit.escaping import one_line
from clefkit.store.runs import PathLike

if TYPE_CHECKING:
    from PIL.Image import Image


def destinations(out: PathLike, figures: PathLike | None) -> tuple[Path, Path | None]:
    """Check and return the page's file, and the folder of its figures."""
    page, folder = Path(out).expanduser(), Path(figures).expanduser() if figures else None
    if page.is_dir() or page.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{page} cannot be the page. Name a file that ends in .html.")
    if folder and (folder.is_file() or folder.resolve() == page.resolve()):
        raise UsageError(f"{folder} is a file. Name a folder for the figures.")
    check_file_name(page)
    return page, folder


def render(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("clefkit.analysis"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else _flatten(str(value)),
    )
    return environment.get_template(template).render(values, version=version("clefkit"))


def data_uri(picture: "Image", side: int) -> str:
    """Return the picture as a JPEG of at most `side` pixels a side, with no metadata."""
    small, buffer = picture.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.save(buffer, "JPEG", quality=80, comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _flatten(text: str) -> str:
    return one_line(re.sub(r"[\t\r\n]+ *", " ", text))
