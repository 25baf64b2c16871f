"""The `clefkit` command."""

from importlib.metadata import version
from typing import Annotated

import typer

from clefkit.cli import (
    build,
    clean,
    compare,
    data,
    doctor,
    plugins,
    predict,
    report,
    runs,
    score,
    validate,
)
from clefkit.cli.terminal import printing


def _group(help_text: str) -> typer.Typer:
    return typer.Typer(
        help=help_text, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )


app = _group("From the ImageCLEFmedical Caption data folder to a scored, validated upload.")
app.command("score")(score.score)
app.command("validate")(validate.validate)
app.command("compare")(compare.compare)
app.command("report")(report.report)
app.command("doctor")(doctor.doctor)

run_group = _group("Build runs, predict with them and look at them.")
run_group.command("build")(build.build)
run_group.command("predict")(predict.predict)
run_group.command("list")(runs.list_runs)
run_group.command("show")(runs.show)
run_group.command("record")(runs.record)
run_group.command("clean")(clean.clean)
app.add_typer(run_group, name="run")

data_group = _group("Work with data sets.")
for name, command in data.COMMANDS.items():
    data_group.command(name)(command)
app.add_typer(data_group, name="data")

plugins_group = _group("See what is installed, and start a plugin of your own.")
for name, command in plugins.COMMANDS.items():
    plugins_group.command(name)(command)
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
    with printing():
        app(prog_name="clefkit")
