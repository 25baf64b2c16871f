"""Writes the command reference from the commands' own help: `python docs/commands.py`."""

import inspect
from pathlib import Path

from typer.main import get_command

from clefkit.cli.app import app

PAGE = Path(__file__).with_suffix(".md")

_OPENING = """\
<!-- Written by `python docs/commands.py`. Edit the commands' help, not this page. -->

# Commands

Every command takes `--help`. With `--json` it prints one JSON object, and its progress goes to
standard error. The exit code is 0 on success, 1 for a fault in your files or models, and 2 for
wrong usage.
"""


def commands(group=None, words="clefkit"):
    """Return each command by the words that call it."""
    found = {}
    for name, command in (group or get_command(app)).commands.items():
        if not command.hidden:
            call = f"{words} {name}"
            found |= commands(command, call) if hasattr(command, "commands") else {call: command}
    return found


def reference():
    index = [
        (f"[`{call}`](#{call.replace(' ', '-')})", command.help.partition("\n\n")[0])
        for call, command in commands().items()
    ]
    sections = [_section(call, command) for call, command in commands().items()]
    return "\n".join([_OPENING, _table(("Command", "What it does"), index), *sections])


def _section(call, command):
    listed = [one for one in command.params if not getattr(one, "hidden", False)]
    needed = [_spelling(one) for one in listed if one.required or not _is_option(one)]
    usage = " ".join([call, *needed, "[OPTIONS]"])
    rows = [(f"`{_spelling(one)}`", _meaning(one)) for one in listed]
    text = f"## {call}\n\n{inspect.cleandoc(command.help)}\n\n```text\n{usage}\n```\n\n"
    return text + _table(("Argument", "Meaning"), rows)


def _is_option(parameter):
    return parameter.param_type_name == "option"


def _spelling(parameter):
    value = parameter.metavar or parameter.name.upper()
    if not _is_option(parameter):
        return value
    flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {value}"


def _meaning(parameter):
    default = parameter.default
    shown = default is not None and not isinstance(default, bool | list | tuple)
    limit = f" From {parameter.min:,} to {parameter.max:,}." if parameter.max else ""
    return (parameter.help or "") + (f" Default: `{default}`." if shown else "") + limit


def _table(headings, rows):
    def line(cells):
        return "| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells) + " |\n"

    return line(headings) + "|---|---|\n" + "".join(map(line, rows))


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8", newline="\n")
