"""The flags that several commands share."""

from dataclasses import fields

import typer
from typer.testing import CliRunner

import clefkit
from clefkit.cli.options import BuildRecipeFlags, JobFlags, with_flag_groups


def test_a_group_of_flags_reaches_its_command_as_one_object():
    app, calls = typer.Typer(), []

    @app.command()
    @with_flag_groups
    def command(word: str, job: JobFlags, force: bool = False):
        calls.append((word, job, force))

    arguments = ["hello", "--devices", "2", "--log-to", "a", "--log-to", "b", "--force"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert calls == [("hello", JobFlags(devices=2, log_to=["a", "b"]), True)]


def test_each_recipe_flag_names_a_field_of_the_recipe():
    flags = {field.name for field in fields(BuildRecipeFlags)}
    assert flags - clefkit.Recipe.model_fields.keys() == {"recipe"}
