"""Starts a plugin: writes an installable package with a working example and its test."""

import re
from importlib.util import find_spec
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from clefkit.errors import UsageError, did_you_mean
from clefkit.loader import registry
from clefkit.store.files import empty_folder, explaining_failed_writes
from clefkit.store.runs import PathLike

_EXAMPLES = {
    "tagger": "run build --tagger {name}",
    "captioner": "run build --captioner {name}",
    "ensembler": "run build --tagger frequent --ensemble {name}",
    "post-processor": "run build --captioner constant --post {name}",
    "metric": "score runs/baseline --metric {name}",
    "edition": "run build --tagger frequent --edition {name}",
}
_NAME = re.compile(r"[a-z0-9]+([-_][a-z0-9]+)*")


def new_plugin(name: str, kind: str, *, out: PathLike | None = None, torch: bool = False) -> Path:
    """Write a package with a working plugin into `out`, by default `./clefkit-NAME`.

    With `torch`, a tagger or captioner is a torch module that clefkit trains.
    """
    if kind not in _EXAMPLES:
        raise UsageError(f"No kind of plugin is called '{kind}'. {did_you_mean(kind, _EXAMPLES)}")
    if torch and kind not in ("tagger", "captioner"):
        raise UsageError(f"--torch is for a tagger or a captioner, not for the kind '{kind}'.")
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"'{name}' cannot name a plugin. Use lower-case letters and digits, as in my-tagger."
        )
    module = f"clefkit_{name.replace('-', '_')}"
    for plugin in registry.installed(kind):
        if plugin.cls.name == name:
            raise UsageError(f"'{plugin.package}' already has the {kind} '{name}'. Choose another.")
    if find_spec(module):
        raise UsageError(f"A module called {module} is already installed. Choose another name.")
    package = module.replace("_", "-")
    target = empty_folder(out or package)

    values = {
        "name": name,
        "kind": kind,
        "package": package,
        "module": module,
        "cls": _class_name(name, kind),
        "group": registry.GROUP_OF_KIND[kind],
        "commands": example_commands(name, kind),
    }
    files = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"{module}.py": f"torch-{kind}.py" if torch else f"{kind}.py",
        f"tests/test_{module}.py": "test.py",
    }
    templates = Environment(
        loader=PackageLoader("clefkit.scaffold"),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
    )
    with explaining_failed_writes(target):
        (target / "tests").mkdir(parents=True)
        for path, template in files.items():
            text = templates.get_template(f"{template}.jinja").render(values)
            (target / path).write_text(text, encoding="utf-8")
    return target


def example_commands(name: str, kind: str) -> list[str]:
    """Return command lines that use the plugin on the built-in sample."""
    before = ["run build --captioner constant --name baseline"] if kind == "metric" else []
    return [f"clefkit {command}" for command in (*before, _EXAMPLES[kind].format(name=name))]


def _class_name(name: str, kind: str) -> str:
    """Return a class name that includes the kind, so it is no keyword or name in `clefkit.api`."""
    name, kind = (re.sub(r"[-_]", "", words.title()) for words in (name, kind))
    return kind + name if name[0].isdigit() else name + kind
