"""Every count, size and depth that a user can give has a limit, and is refused beyond it."""

import inspect
import json
import shutil
import tomllib
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic.json_schema import GenerateJsonSchema
from tomli_w import dumps
from typer.main import get_command

import clefkit
from clefkit.api import ClefkitError, UsageError, limits
from clefkit.cli.app import app
from clefkit.data.splits import SplitOptions
from clefkit.loader import registry
from clefkit.pipeline import stored_run
from support import build, write
from support.small_sample import small_sample

TOO_MANY = 10**30


@pytest.fixture(scope="module")
def sample(whole_sample, tmp_path_factory):
    return small_sample(whole_sample, tmp_path_factory.mktemp("small"))


def unbounded(schema, path):
    """Yield the paths of the whole numbers in a JSON schema that have no upper limit."""
    if isinstance(schema, dict):
        if schema.get("type") == "integer" and not {"maximum", "exclusiveMaximum"} & set(schema):
            yield path
        for key, inner in schema.items():
            yield from unbounded(inner, f"{path}.{key}")
    for inner in schema if isinstance(schema, list) else ():
        yield from unbounded(inner, path)


def test_every_whole_number_among_the_options_has_a_limit():
    class Lenient(GenerateJsonSchema):
        def handle_invalid_for_json_schema(self, schema, error_info):
            return {}

    classes = [plugin.cls for plugin in clefkit.list_plugins().plugins]
    classes += [clefkit.TorchTagger, clefkit.TorchCaptioner, clefkit.Recipe, SplitOptions]
    schemas = {cls.__name__: cls.model_json_schema(schema_generator=Lenient) for cls in classes}
    assert schemas["Cnn"]["properties"]["epochs"]["type"] == "integer"
    assert list(unbounded(schemas, "")) == []


def numeric_flags(group, words=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from numeric_flags(command, (*words, name))
        for flag in command.params:
            kinds = inspect.signature(command.callback).parameters[flag.name].annotation.__origin__
            if {int, float} & {kinds, *getattr(kinds, "__args__", ())}:
                yield " ".join([*words, name, flag.opts[0]]), flag


def test_every_numeric_flag_has_a_limit():
    flags = dict(numeric_flags(get_command(app)))
    assert {"run sweep --seeds", "doctor --members", "explain --neighbours"} <= set(flags)
    assert [name for name, flag in flags.items() if flag.min is None or flag.max is None] == []


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("run sweep --name s --tagger frequent --seeds 1001", "1000"),
        ("run build --tagger frequent --ensemble mean --members 1001", "1000"),
        ("run build --tagger frequent --tagger knn --ensemble mean --members 501", "1 to 1,000"),
        ("run build --tagger frequent --ensemble mean --set split.folds=1001", "equal to 1000"),
        ("run build --tagger cnn:image_size=9000", "equal to 8192"),
        ("run build --tagger cnn:hidden=" + "8," * 400 + "8", "at most 100 items"),
        ("run build --tagger cnn:lr=nan", "finite"),
        ("run build --tagger knn:backbone=" + "+".join(map(str, range(101))), "1 to 100"),
        (
            "run build --captioner constant --ensemble consensus:utility=" + "bleu+" * 100 + "bleu",
            "1 to 100",
        ),
        ("run build --captioner constant" + " --post dedupe" * 101, "0 to 100"),
        ("run build --tagger frequent:" + ",".join(f"k{n}=1" for n in range(1001)), "0 to 1,000"),
        (
            "run sweep --name s --tagger cnn --seeds 1000 --grid epochs=1,2,3,4,5,6,7,8,9,10,11",
            "10,000",
        ),
    ],
    ids=lambda value: value[:60],
)
def test_a_refusal_states_the_limit(cli, sample, words, limit):
    result = cli(*words.split(), "--data", sample, "--dry-run")
    assert (result.code, limit in result.err, len(result.err) < 600) == (2, True, True), result.err


@pytest.mark.parametrize("value", [TOO_MANY, -1, 2.5, float("nan"), "3"])
def test_python_calls_have_the_limits_of_their_flags(sample, value):
    recipe = clefkit.Recipe(data=sample, taggers=["frequent"])
    run = clefkit.build_run(recipe).folder
    calls = [
        lambda: clefkit.preview_sweep(recipe, name="s", seeds=value),
        lambda: clefkit.build_run(recipe, devices=value),
        lambda: clefkit.compare([run], resamples=value),
        lambda: clefkit.report([run], out="r.html", seed=value),
        lambda: clefkit.explain(run, [sample / "valid"], out="e.html", neighbours=value),
    ]
    for call in calls:
        with pytest.raises(UsageError, match=r"must be a whole number from \d+ to"):
            call()


def test_an_endless_grid_is_refused(sample):
    recipe = clefkit.Recipe(data=sample, taggers=["cnn"])
    with pytest.raises(UsageError, match="from 1 to 10,000"):
        clefkit.preview_sweep(recipe, name="s", grid={"epochs": count(1)})


def test_plugins_show_gives_the_limits(cli):
    options = cli("plugins", "show", "cnn", "--json").json["plugins"][0]["options"]
    assert options["hidden"]["limits"] == "from 1 up to 32,768; a length of up to 100"
    assert options["image_size"]["limits"] == "from 16 up to 8,192"
    assert "from 0 to below 1" in cli("plugins", "show", "cnn").out


@pytest.mark.parametrize("name", ["recipe.toml", "clefkit.toml"])
@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a = " + "[" * 2000 + "]" * 2000, "200 levels"),
        ("a = " + "[" * 2000, "200 levels"),
        ("a = " + "[" * 250 + "]" * 250, "200 levels"),
        ("a = " + "{a = " * 2000, "200 levels"),
        ("a." * 2000 + "a = 1", "200 levels"),
        ("[" + '"a".' * 2000 + "a]", "200 levels"),
        ("#" * 5_000_000, "4 MiB"),
    ],
    ids=["lists", "open lists", "parsable", "tables", "dotted key", "heading", "size"],
)
def test_a_toml_file_that_is_too_deep_or_large_is_refused(cli, name, text, limit):
    write(name, text)
    result = cli("run", "build", *(["--recipe", name] if "recipe" in name else ["--tagger", "knn"]))
    assert (result.code, name in result.err, f"limit of {limit}" in result.err) == (1, True, True)


@given(st.lists(st.text("\"'\\#\n=,a")), st.booleans())
def test_dots_in_text_and_comments_are_no_depth(tmp_path, texts, multiline):
    content = {"prompts": [f"{text}{'.' * 300}{text}" for text in texts]}
    dots = "." * 300
    text = f"# it's {dots}\nb = '''it's\n{dots}''''\nc = '{dots}'\n"
    text += dumps(content, multiline_strings=multiline)
    assert limits.read_toml_file(write(tmp_path / "r.toml", text)) == tomllib.loads(text)


def test_a_value_that_is_too_deep_or_long_is_refused():
    endless = []
    endless += [endless, endless]
    cnn = registry.find("tagger", "cnn").cls
    with pytest.raises(UsageError, match="hidden is nested deeper than the limit of 20"):
        registry.configure(cnn, {"hidden": endless})
    with pytest.raises(UsageError, match="backbone is longer than the limit of 1,000,000"):
        registry.configure(cnn, {"backbone": "a" * 1_000_001})


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("a/manifest.json", "run show a"),
        ("a/scores.json", "run show a"),
        ("a/submissions.json", "run record a --submission-id 1"),
        ("s/sweep.json", "compare s"),
    ],
)
def test_a_record_that_is_too_deep_is_refused(cli, data, whole_sample, file, words):
    shutil.copytree(whole_sample / "test", data / "test")
    build(data, "frequent", name="a")
    write(f"runs/{file}", "[" * 100_000)
    result = cli(*words.split())
    assert (result.code, "limit of 200 levels" in result.err) == (1, True), result.err


def test_json_at_the_limit_is_read():
    assert limits.parse_json(text := "[" * 200 + "]" * 200) == json.loads(text)


def test_a_chain_of_runs_has_a_limit(sample, monkeypatch):
    monkeypatch.setattr(stored_run, "RUN_DEPTH", 2)
    build(sample, "frequent", name="a")
    build(sample, "@a", name="b")
    build(sample, "@b", name="c")
    with pytest.raises(ClefkitError, match="deeper than the limit of 2"):
        build(sample, "@c")


def test_a_stored_run_beyond_a_limit_predicts_unless_it_was_imported(sample):
    run = build(sample, "frequent", name="a")
    expected = clefkit.predict("a", sample / "valid")
    manifest = json.loads((run.folder / "manifest.json").read_text())
    manifest["stages"][0]["options"]["min_count"] = TOO_MANY
    write(run.folder / "manifest.json", json.dumps(manifest))
    assert clefkit.predict("a", sample / "valid") == expected
    clefkit.import_run(clefkit.export_run("a", "a.zip").file, runs="other")
    with pytest.raises(UsageError, match="less than or equal to 1000000"):
        clefkit.predict("other/a", sample / "valid")
