"""`clefkit plugins`."""

import inspect
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic_core import to_jsonable_python
from typer import Argument, Option

import clefkit
from clefkit.api.limits import read_toml_file
from clefkit.api.plugin import first_affected, option_description
from clefkit.cli import options
from clefkit.cli.bounds import describe_bounds
from clefkit.cli.terminal import handling_errors, print_json, print_table, say
from clefkit.errors import UsageError, did_you_mean
from clefkit.loader import registry
from clefkit.loader.classes import from_file
from clefkit.loader.spec import format_value, split_file_name
from clefkit.output import short_path


def list_plugins(as_json: options.AsJson = False) -> None:
    """List the installed plugins and recipes, and any broken plugins."""
    with handling_errors(as_json):
        catalogue = clefkit.list_plugins()
        recipes = [_recipe(file) for files in registry.recipes().values() for file in files]
        plugins = [_summary(plugin) for plugin in catalogue.plugins]
    if as_json:
        failed = [vars(broken) for broken in catalogue.broken]
        print_json({"plugins": plugins, "recipes": recipes, "broken": failed})
        return
    _print_plugins(plugins)
    if recipes:
        say()
        rows = (
            [recipe["name"], str(recipe["memory_gib"] or ""), recipe["summary"]]
            for recipe in recipes
        )
        print_table(["recipe", "GiB", "summary"], rows)
        say("GiB: the least that weights and optimiser state take. Activations are extra.")
    for broken in catalogue.broken:
        say(f"\nBroken: {broken.name}, of the package {broken.package}: {broken.error}", "red")


def _print_plugins(plugins: list[dict[str, Any]]) -> None:
    """Print the table of plugins, with each preset under its plugin."""
    kinds = list(registry.GROUP_OF_KIND)

    def place(plugin: dict[str, Any]) -> tuple[int, str, bool]:
        base = plugin["preset_of"]
        return kinds.index(plugin["kind"]), base or plugin["name"], bool(base)

    rows = []
    for plugin in sorted(plugins, key=place):
        kind, name = plugin["kind"], plugin["name"]
        first = ["  preset", f"  {name}"] if plugin["preset_of"] else [kind, name]
        rows.append([*first, plugin["package"], plugin["summary"]])
    print_table(["kind", "name", "package", "summary"], rows)


def show(
    name: Annotated[str, Argument(metavar="NAME", help="A plugin's name, or FILE.py:CLASS.")],
    as_json: options.AsJson = False,
) -> None:
    """Show a plugin's options, with their defaults and limits."""
    with handling_errors(as_json):
        installed = clefkit.list_plugins().plugins
        if file := split_file_name(name)[0]:
            matches = [registry.InstalledPlugin(from_file(name), file, "(local)")]
        elif not (matches := [plugin for plugin in installed if plugin.cls.name == name]):
            hint = did_you_mean(name, (plugin.cls.name for plugin in installed))
            raise UsageError(f"No plugin is called '{name}'. {hint}")
    described = [_summary(plugin) | {"options": _options(plugin)} for plugin in matches]
    if as_json:
        print_json({"plugins": described})
        return
    for plugin in described:
        say("{name}: {kind} from {package} {version}".format(**plugin), "bold")
        say(f"{plugin['summary']}\n")
        rows = [
            [
                key,
                format_value(option.get("default", "(required)")),
                option["limits"],
                option["description"],
            ]
            for key, option in plugin["options"].items()
        ]
        if rows:
            print_table(["option", "default", "limits", "meaning"], rows)


def new(
    name: Annotated[str, Argument(metavar="NAME", help="The plugin's name, such as my-tagger.")],
    kind: Annotated[
        str,
        Option(
            "--kind",
            metavar="KIND",
            help="tagger, captioner, ensembler, post-processor, metric or edition.",
        ),
    ],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new or empty folder. Default: ./clefkit-NAME.")
    ] = None,
    torch: Annotated[
        bool,
        Option("--torch", help="For a tagger or captioner: a torch module that clefkit trains."),
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Write an installable package with a working plugin and its test."""
    from clefkit.scaffold import example_commands  # Only this command needs Jinja.

    with handling_errors(as_json):
        folder = clefkit.new_plugin(name, kind, out=out, torch=torch)
    commands = [
        f"cd {shlex.quote(str(short_path(folder)))}",
        'pip install -e ".[test]"',
        "pytest",
        *example_commands(name, kind),
    ]
    if as_json:
        print_json({"folder": folder, "commands": commands})
    else:
        say("\n  ".join([f"Wrote the {kind} '{name}'. Install, test and try it:\n", *commands]))


def _recipe(file: Path) -> dict[str, Any]:
    text, memory = file.read_text(encoding="utf-8-sig", errors="replace"), None
    with suppress(ValueError):  # A broken recipe is explained when it is used.
        memory = read_toml_file(file).get("memory_gib")
    first = text.partition("\n")[0]
    summary = first.strip("# ") if first.startswith("#") else ""
    return {"name": file.stem, "file": file, "summary": summary, "memory_gib": memory}


def _summary(plugin: registry.InstalledPlugin) -> dict[str, Any]:
    return {
        "kind": plugin.cls.kind,
        "name": plugin.cls.name,
        "preset_of": plugin.preset_of,
        "package": plugin.package,
        "version": plugin.version,
        "summary": inspect.cleandoc(plugin.cls.__doc__ or "").partition("\n")[0],
    }


def _options(plugin: registry.InstalledPlugin) -> dict[str, dict[str, Any]]:
    described = {}
    for key, field in plugin.cls.model_fields.items():
        option: dict[str, Any] = {
            "description": option_description(plugin.cls, key),
            "limits": describe_bounds(field),
            "affects": first_affected(field.metadata).name.lower(),
        }
        if not field.is_required():
            option["default"] = to_jsonable_python(field.get_default(call_default_factory=True))
        described[key] = option
    return described
