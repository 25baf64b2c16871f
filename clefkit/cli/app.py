"""The `clefkit` command."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from clefkit.cli import (
    analysis,
    auto,
    build,
    data,
    doctor,
    explain,
    paper,
    plugins,
    run_actions,
    runs,
    scoring,
    uploads,
)
from clefkit.cli.options import with_flag_groups
from clefkit.cli.terminal import guarding_stdout


def _group(help_text: str, **commands: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(
        help=help_text, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    for name, command in commands.items():
        group.command(name)(with_flag_groups(command))
    return group


app = _group(
    "From the ImageCLEFmedical Caption data folder to a scored, validated upload.",
    score=scoring.score,
    validate=scoring.validate,
    compare=analysis.compare,
    report=analysis.report,
    explain=explain.explain,
    paper=paper.paper,
    doctor=doctor.doctor,
)
run_group = _group(
    "Build runs, predict with them and inspect them.",
    auto=auto.auto,
    build=build.build,
    sweep=build.sweep,
    predict=run_actions.predict,
    list=runs.list_runs,
    show=runs.show,
    record=uploads.record,
    uploads=uploads.uploads,
    trust=run_actions.trust,
    clean=run_actions.clean,
    export=run_actions.export_run,
    **{"import": run_actions.import_run},
)
data_group = _group(
    "Check, download, merge and split data sets.",
    check=data.check,
    fetch=data.fetch,
    merge=data.merge,
    sample=data.sample,
    split=data.split,
)
plugins_group = _group(
    "See what is installed, and start a plugin of your own.",
    list=plugins.list_plugins,
    show=plugins.show,
    new=plugins.new,
)
app.add_typer(run_group, name="run")
app.add_typer(data_group, name="data")
app.add_typer(plugins_group, name="plugins")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"clefkit {version('clefkit')}")
        raise typer.Exit


@app.callback()
def _root(
    show_version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    with guarding_stdout():
        app(prog_name="clefkit")
