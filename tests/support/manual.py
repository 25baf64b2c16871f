"""The examples of the manual's page on plugins."""

import re
import shlex

from support import REPOSITORY

PAGE = (REPOSITORY / "docs/extending.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"^```python\n# (\w+\.py)\n(.*?)^```", PAGE, re.M | re.S))
"""The code of each block whose first line names its file."""


def blocks(heading, language):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    found = re.findall(rf"^```{language}\n(.*?)^```", section, re.M | re.S)
    assert found, heading
    return found


def commands(heading):
    """Return the arguments of each command in a section."""
    lines = "".join(blocks(heading, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line)[1:] for line in lines]
