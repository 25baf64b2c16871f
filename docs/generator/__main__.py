"""`python -m generator FOLDER` writes the reference there, and removes its stale pages."""

import sys
from pathlib import Path

import griffe

import clefkit
from generator import commands, limits, plugins, python

NOTICE = "<!-- Written by `make reference`. Edit the code's docstrings and help, not this page. -->"


def write_reference(folder: Path) -> None:
    package = griffe.load("clefkit", search_paths=[Path(clefkit.__file__).parents[1]])
    assert isinstance(package, griffe.Module)
    pages = {
        "commands.md": commands.page(),
        "plugins.md": plugins.page(),
        "limits.md": limits.page(package),
        **python.pages(package),
    }
    for file in list(folder.rglob("*.md")):
        if file.read_text(encoding="utf-8").startswith(NOTICE):
            file.unlink()
    for name, text in pages.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{NOTICE}\n\n{text}\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    write_reference(Path(sys.argv[1]))
