"""The manual says what the product does."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support import REPOSITORY, python, write

REFERENCE = runpy.run_path(str(REPOSITORY / "docs/commands.py"))
PAGES = {
    path.relative_to(REPOSITORY).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])
}
MARK = "<!-- tested -->"
MARKED = re.compile(rf"^{MARK}\n+```(sh|python)\n(.*?)^```", re.M | re.S)
INTERPRETERS = {"sh": ["bash", "-e", "-o", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def test_the_command_reference_is_current():
    assert PAGES["docs/commands.md"] == REFERENCE["reference"](), "Run: python docs/commands.py"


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


def test_the_tutorials_plugin_passes_the_tutorials_test():
    plugin, test, *_ = re.findall(r"^```python\n(.*?)^```", PAGES["docs/plugins.md"], re.M | re.S)
    write("clefkit_brightness.py", plugin)
    result = python("-m", "pytest", write("test_brightness.py", test))
    assert "1 passed" in result.stdout, result.stdout


@pytest.mark.parametrize("page", PAGES)
def test_every_example_uses_real_commands_and_flags(page):
    commands = REFERENCE["commands"]()
    scripts = "".join(re.findall(r"^```sh\n(.*?)^```", PAGES[page], re.M | re.S))
    for line in re.findall(r"^clefkit [^-].*", scripts.replace("\\\n", " "), re.M):
        words = shlex.split(re.split(r" (?:\||&&|>) ", line)[0], comments=True)
        command = commands.get(" ".join(words[:2])) or commands.get(" ".join(words[:3]))
        assert command, line
        known = {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}
        used = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert used <= {*known, "--help"}, line


@pytest.mark.parametrize("page", PAGES)
def test_every_link_within_the_repository_leads_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", PAGES[page], flags=re.M | re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = (REPOSITORY / page).parent / file if file else REPOSITORY / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            anchors = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
            assert anchor in anchors, f"{file}#{anchor}"
