"""MkDocs hooks that make the site from Markdown that is written for a code host."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import get_plugin_logger
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from pymdownx.slugs import slugify

REPOSITORY = Path(__file__).resolve().parents[1]
ROOT_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")

_CODE_OR_LINK = re.compile(
    r"^ *```(?s:.*?)^ *```|`[^`]+`"
    r"|(?P<mark>!?)\[(?P<text>(?:`[^`]*`|[^\[\]`])*)\]\((?P<file>[^():#\s]+)(?P<anchor>#[^)\s]*)?\)",
    re.M,
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages at the repository's root."""
    for name in ROOT_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(REPOSITORY / name)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    config.mdx_configs["toc"]["slugify"] = _code_host_anchors()
    markdown = re.sub(r"^\|.*", _unescape_pipes_in_code, markdown, flags=re.M)
    return _CODE_OR_LINK.sub(partial(_link_on_site, page.file.src_uri, files), markdown)


def _code_host_anchors() -> Callable[[str, str], str]:
    """Return one page's slug function. A repeated heading gets `-1`, where MkDocs gives `_1`."""
    seen: Counter[str] = Counter()

    def anchor(heading: str, separator: str) -> str:
        slug: str = slugify(case="lower")(heading, separator)
        seen[slug] += 1
        return slug if seen[slug] == 1 else f"{slug}-{seen[slug] - 1}"

    return anchor


def _unescape_pipes_in_code(row: re.Match[str]) -> str:
    """In a table's code, a code host needs a backslash before `|`, which MkDocs would show."""
    return re.sub(r"`[^`]+`", lambda code: code[0].replace(r"\|", "|"), row[0])


def _link_on_site(page: str, files: Files, link: re.Match[str]) -> str:
    """Point a link at its page on the site. A link to source code becomes text with the path."""
    if not link["file"]:
        return link[0]
    folder = "" if page in ROOT_PAGES else posixpath.dirname(f"docs/{page}")
    path = posixpath.normpath(posixpath.join(folder, link["file"]))
    if not (REPOSITORY / path).exists():
        get_plugin_logger("links").warning("%s links to %s, which does not exist.", page, path)
    target = files.get_file_from_path(path.removeprefix("docs/"))
    if target is None or target.inclusion.is_excluded():
        is_named = posixpath.basename(path) in link["text"]
        return link["text"] if is_named else f"{link['text']} (`{path}`)"
    url = posixpath.relpath(f"/{target.src_uri}", posixpath.dirname(f"/{page}"))
    return f"{link['mark']}[{link['text']}]({url}{link['anchor'] or ''})"
