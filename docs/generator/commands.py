"""The page of commands, from their own help."""

from collections.abc import Iterator
from typing import Any

from typer.main import get_command

from clefkit.cli.app import app
from generator.markup import blocks, fenced, link, prose, summary, table

_OPENING = """\
# Commands

Every command takes `--help`. With `--json` it prints one JSON object, and its progress goes to
standard error. The exit code is 0 on success, 1 for a fault in your files or models, and 2 for
wrong usage.

`clefkit --version` prints the version. `clefkit --install-completion` sets up your shell, and
`clefkit --show-completion` prints the script that it would install."""


def page() -> str:
    commands = dict(_commands(get_command(app), "clefkit"))
    index = [(link(call), summary(command.help)) for call, command in commands.items()]
    sections = [_section(call, command) for call, command in commands.items()]
    return blocks(_OPENING, table(("Command", "What it does"), index), *sections)


# The classes of commands and parameters are click's or typer's own, by typer's version: so `Any`.
def _commands(command: Any, call: str) -> Iterator[tuple[str, Any]]:
    if hasattr(command, "commands"):
        for name, inner in command.commands.items():
            yield from _commands(inner, f"{call} {name}")
    elif not command.hidden:
        yield call, command


def _section(call: str, command: Any) -> str:
    listed = [param for param in command.params if not getattr(param, "hidden", False)]
    needed = [_spelling(param) for param in listed if param.required or not _is_option(param)]
    rows = [(f"`{_spelling(param)}`", _meaning(param)) for param in listed]
    usage = fenced("text", " ".join([call, *needed, "[OPTIONS]"]))
    return blocks(f"## {call}", prose(command.help), usage, table(("Argument", "Meaning"), rows))


def _is_option(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "option")


def _spelling(parameter: Any) -> str:
    value: str = parameter.metavar or parameter.name.upper()
    if not _is_option(parameter):
        return value
    flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {value}"


def _meaning(parameter: Any) -> str:
    default = parameter.default
    shown = default is not None and not isinstance(default, bool | list | tuple)
    limit = f" From {parameter.min:,} to {parameter.max:,}." if parameter.max else ""
    return prose(parameter.help) + (f" Default: `{default}`." if shown else "") + limit
