"""The manual says what the product does."""

import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

import clefkit
from clefkit.api.plugin import option_description
from clefkit.cli.app import app
from clefkit.loader.registry import recipes
from support import REPOSITORY, announce, python, write

DOCS = REPOSITORY / "docs"
PAGES = {
    path.relative_to(REPOSITORY).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md")])
}
MOST_WORDS = 22_000
MARK = "<!-- tested -->"
MARKED = re.compile(rf"^{MARK}\n+```(sh|python)\n(.*?)^```", re.M | re.S)
INTERPRETERS = {"sh": ["bash", "-e", "-o", "pipefail", "-c"], "python": [sys.executable, "-c"]}
STRANGERS_PLUGIN = """
from clefkit.api import hookimpl
from clefkit_plugins.taggers.frequent import Frequent

class Stranger(Frequent):
    name = "stranger"

@hookimpl
def clefkit_plugins():
    return [Stranger]
"""


@cache
def commands(group=None, words="clefkit"):
    """Return each command by the words that call it."""
    found = {}
    for name, command in (group or get_command(app)).commands.items():
        if not command.hidden:
            call = f"{words} {name}"
            found |= commands(command, call) if hasattr(command, "commands") else {call: command}
    return found


def sections(page, marks):
    """Return the text under each heading of one level in a page of the reference."""
    _, *parts = re.split(rf"^{marks} (.*)\n", PAGES[f"docs/reference/{page}"], flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@cache
def parsed(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


@cache
def anchors(path):
    """Return a page's anchors as a code host makes them. A repeated heading gets a number."""
    tokens = parsed(path)
    headings = [tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(part.content for part in heading.children) for heading in headings]
    counts = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts)
    return {f"{slug}-{n}" if n else slug for slug, count in counts.items() for n in range(count)}


def in_one_line(markdown):
    return " ".join(markdown.replace("\\", "").replace("&lt;", "<").split())


def test_the_reference_is_current_and_needs_neither_torch_nor_other_plugins(tmp_path):
    announce(tmp_path, "stranger", "strangers_plugin", "clefkit.systems")
    write(tmp_path / "strangers_plugin.py", STRANGERS_PLUGIN)
    path, out = os.pathsep.join([str(DOCS), str(tmp_path)]), tmp_path / "reference"
    result = python("-X", "importtime", "-m", "generator", out, PYTHONPATH=path)
    assert result.returncode == 0, result.stderr[-3000:]
    assert not re.search(r"\| +torch$", result.stderr, re.M)

    def pages(folder):
        files = folder.rglob("*.md")
        return {str(file.relative_to(folder)): file.read_text(encoding="utf-8") for file in files}

    stale = {name for name, _ in pages(out).items() ^ pages(DOCS / "reference").items()}
    assert not stale, "Run: make reference"


def test_the_reference_has_every_command_and_flag():
    described = sections("commands.md", "##")
    described["clefkit"] = PAGES["docs/reference/commands.md"].partition("\n## ")[0]
    for call, command in (commands() | {"clefkit": get_command(app)}).items():
        shown = [param for param in command.params if not getattr(param, "hidden", False)]
        flags = {flag for param in shown for flag in (*param.opts, *param.secondary_opts)}
        listed = set(re.findall(r"--[\w-]+", described[call]))
        assert {flag for flag in flags if flag.startswith("--")} <= listed, call


def test_the_reference_has_every_plugin_option_and_recipe():
    described = {name.lower(): text for name, text in sections("plugins.md", "###").items()}

    def with_linked(name):
        text = described[name].partition("\n## ")[0]
        linked = re.findall(r"^(?:- |It takes the options of )\[.*?\]\(#(.*?)\)", text, re.M)
        return "".join([text, *map(with_linked, linked)])

    bundled = [found.cls for found in clefkit.list_plugins().plugins if found.package == "clefkit"]
    assert bundled
    for cls in bundled:
        assert in_one_line(cls.__doc__) in in_one_line(described[cls.name]), cls.name
        rows = re.findall(r"^\| `(\w+)` (.*)", with_linked(cls.name), re.M)
        for key in cls.model_fields:
            meaning = in_one_line(option_description(cls, key))
            assert meaning, f"The option {key} of {cls.name} has no docstring."
            assert any(meaning in in_one_line(row) for name, row in rows if name == key), key
    for name, files in recipes().items():
        if any(file.is_relative_to(REPOSITORY / "plugins") for file in files):
            assert name in described


@pytest.mark.parametrize("module", ["clefkit", "clefkit.api", "clefkit.nn", "clefkit.testing"])
def test_the_reference_has_every_public_name(module):
    names = sorted(import_module(module).__all__)
    index = re.findall(r"^\| \[`(\w+)`\]", sections("python.md", "##")[module], re.M)
    described = sections(f"python/{module.rpartition('.')[2]}.md", "##")
    assert sorted(index) == names
    assert sorted(heading.removeprefix("class ") for heading in described) == names


def test_the_written_pages_stay_short():
    written = [path for path in DOCS.glob("*.md") if path.name != "architecture.md"]
    words = {path.name: len(path.read_text(encoding="utf-8").split()) for path in written}
    assert sum(words.values()) <= MOST_WORDS, words


@pytest.mark.parametrize("page", [page for page in PAGES if f"\n{MARK}\n" in PAGES[page]])
def test_the_marked_examples_run(page):
    blocks = MARKED.findall(PAGES[page])
    assert len(blocks) == PAGES[page].count(f"\n{MARK}\n"), "A mark has no sh or python block."
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, code in blocks:
        result = subprocess.run(
            [*INTERPRETERS[language], code],
            env=os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{code}\n{result.stdout}\n{result.stderr}"


@pytest.mark.parametrize("page", PAGES)
def test_every_example_uses_real_commands_and_flags(page):
    scripts = "".join(re.findall(r"^```sh\n(.*?)^```", PAGES[page], re.M | re.S))
    for line in re.findall(r"^clefkit [^-].*", scripts.replace("\\\n", " "), re.M):
        words = shlex.split(re.split(r" (?:\||&&|>) ", line)[0], comments=True)
        command = commands().get(" ".join(words[:2])) or commands().get(" ".join(words[:3]))
        assert command, line
        known = {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}
        used = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert used <= {*known, "--help"}, line


@pytest.mark.parametrize("page", PAGES)
def test_every_link_within_the_repository_leads_somewhere(page):
    path, broken = REPOSITORY / page, []
    for part in (part for token in parsed(path) for part in token.children or ()):
        url = part.attrGet("href") or part.attrGet("src")
        if url and not re.match("https?:", url):
            file, _, anchor = url.partition("#")
            target = (path.parent / file).resolve() if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(url)
    assert not broken
