"""Plugins named as ./mine.py:Mine."""

import shutil
import sys
from importlib import import_module, reload
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError, UsageError
from clefkit.loader.spec import Spec, parse_spec
from support import build, rows, write
from support.local_plugins import TAGGER, as_in_a_new_process, build_and_count, tags

OTHERS = """
from clefkit.api import Captioner, Ensembler, Metric, PostProcessor
from clefkit_plugins.editions.years import Edition2025


class Says(Captioner):
    words: str = "a scan"

    def fit(self, data, folder, context): ...

    def caption(self, images, folder, context):
        return [self.words] * len(images)


class Last(Ensembler):
    tasks = ("captions",)

    def combine(self, members, folder, context):
        return members[-1].labels


class Shout(PostProcessor):
    tasks = ("captions",)

    def revise(self, drafts, folder, context):
        return [caption.upper() for caption in drafts.labels]


class Ours(Edition2025):
    pass
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("./mine.py:Mine", Spec("./mine.py:Mine")),
        ("a=1/mine.py:Mine:lr=1,w=a:b", Spec("a=1/mine.py:Mine", {"lr": "1", "w": "a:b"})),
        (r"C:\my code\mine.py:Mine:lr=1", Spec(r"C:\my code\mine.py:Mine", {"lr": "1"})),
        ("mine.py:lr=1", Spec("mine.py", {"lr": "1"})),
        ("consensus:metric=./m.py:M", Spec("consensus", {"metric": "./m.py:M"})),
    ],
)
def test_a_spec_may_name_a_file(text, expected):
    assert parse_spec(text) == expected


def test_an_edit_trains_again_and_undoing_it_does_not(sample):
    write("mine.py", TAGGER)
    first, fitted, warnings = build_and_count(sample, "./mine.py:Mine")
    assert fitted
    assert not build_and_count(sample, "./mine.py")[1]

    write("mine.py", TAGGER.replace('"row.npy"), 0)', '"row.npy"), 1)'))
    edited, fitted, new_warnings = build_and_count(sample, "./mine.py:Mine")
    assert fitted
    assert tags(edited) != tags(first)
    assert not any("changed" in one for one in warnings + new_warnings)

    write("elsewhere/mine.py", TAGGER)
    again, fitted, _ = build_and_count(sample, "elsewhere/mine.py:Mine")
    assert (again.name, fitted) == (first.name, False)


def test_each_run_keeps_its_own_version_of_an_imported_module(sample):
    source = TAGGER.replace("        return [np", "        import parts.net\n        return [np")
    write("mine.py", source.replace('"row.npy"), 0)', '"row.npy"), parts.net.SHIFT)'))
    for shift in (1, 2):
        write("parts/net.py", "from .size import SHIFT")
        write("parts/size.py", f"SHIFT = {shift}")
        build(sample, "./mine.py:Mine", name=f"shift{shift}")
    expected = {tags(clefkit.open_run(name)) for name in ("shift1", "shift2")}
    shutil.rmtree("parts")
    shutil.rmtree("runs/.cache/score")
    as_in_a_new_process()

    both = build(sample, "@shift1", "@shift2", ensemble="union")

    assert len(expected) == 2
    assert set(tags(both).split(";")) == expected
    assert "parts" not in sys.modules


def test_shared_work_is_redone_after_an_edit(sample):
    source = TAGGER.replace(
        "        np.save(",
        "        def work(into, _): (into / 'n').write_text('1')\n"
        "        assert context.has_shared('n', {}) == (self.seed > 0)\n"
        "        context.record(n=(context.shared('n', {}, work) / 'n').read_text())\n"
        "        np.save(",
    )
    for number in "12":
        write("mine.py", source.replace("'1'", repr(number)))
        run = build(sample, "./mine.py", ensemble="union", members=2)
        assert [stage.facts["n"] for stage in run.manifest.stages[:2]] == [number] * 2


def test_every_kind_can_come_from_a_file(sample, cli):
    write("mine.py", OTHERS)
    built = cli(
        *("run", "build", "--data", sample, "--name", "all", "--edition", "./mine.py:Ours"),
        *("--captioner", "constant", "--captioner", "./mine.py:Says:words=an x-ray"),
        *("--ensemble", "./mine.py:Last", "--post", "./mine.py"),
    )
    assert built.code == 0, built.err
    assert set(rows("runs/all/run.csv").values()) == {"AN X-RAY"}

    Path("mine.py").rename("ours.py")
    as_in_a_new_process()
    assert cli("run", "predict", "all", sample / "valid", "--out", "again.csv").code == 0
    assert rows("again.csv") == rows("runs/all/run.csv")
    assert "--edition" in cli("score", "all", "--metric", "rouge1").err
    assert cli("score", "all", "--metric", "rouge1", "--edition", "ours.py:Ours").code == 0


def test_a_local_metric_is_signed_by_its_source_and_is_never_official(sample, cli):
    build(sample, "frequent", name="run")
    source = "from clefkit_plugins.metrics.f1 import F1\nclass Same(F1):\n    name = 'f1'\n"
    official = clefkit.score("run", metrics=["f1"])
    signatures = set()
    for edit in ("", "# edited"):
        write("same.py", source + edit)
        scored = clefkit.score("run", metrics=["./same.py:Same"])
        assert scored.scores == official.scores
        signatures.add(scored.signatures["f1"])
    assert len(signatures) == 2
    assert all(one.endswith("|unofficial") for one in signatures)


def test_a_recipe_names_files_from_its_own_folder_and_a_run_names_its_copy(sample):
    write("project/mine.py", TAGGER)
    write("project/r.toml", f"format = 1\ndata = '{sample}'\ntaggers = ['mine.py:Mine:column=2']")
    run = clefkit.build_run(clefkit.Recipe.load("project/r.toml"), name="first")
    shutil.rmtree("project")
    as_in_a_new_process()

    again = clefkit.build_run(clefkit.Recipe.load(run.folder), name="second")

    assert again.manifest.identity == run.manifest.identity


def test_replacing_a_run_drops_its_old_code_and_keeps_the_users_files(sample):
    write("mine.py", TAGGER)
    build(sample, "./mine.py", name="run")
    write("runs/run/code/notes.txt", "mine")
    write("mine.py", TAGGER + "# edited")

    run = build(sample, "./mine.py", name="run", force=True)

    kept = {path.name for path in (run.folder / "code").iterdir()}
    assert kept == {"notes.txt", Path(run.manifest.stages[0].source).parent.name}


@pytest.mark.parametrize(
    ("source", "spec", "error", "message"),
    [
        (TAGGER, "./gone.py:Mine", UsageError, "does not exist"),
        (TAGGER, "./mine.py:Mien", UsageError, "Did you mean 'Mine'"),
        (TAGGER, "./mine.py:Mine:colum=1", UsageError, "Did you mean 'column'"),
        (TAGGER + "class Other(Mine): ...", "./mine.py", UsageError, "needs :CLASS"),
        (TAGGER.replace("def score", "def scores"), "./mine.py", UsageError, "not define score"),
        (OTHERS, "./mine.py:Says", UsageError, "its kind is captioner"),
        ("import missing_library", "./mine.py:Mine", ClefkitError, r"missing_library.*line 1\)"),
        ("class Mine(", "./mine.py:Mine", ClefkitError, "SyntaxError.*line 1"),
    ],
)
def test_a_file_that_cannot_be_used_gets_a_plain_message(sample, source, spec, error, message):
    write("mine.py", source)
    with pytest.raises(error, match=message):
        build(sample, spec)


def test_plugins_show_lists_a_files_options(cli):
    write("mine.py", TAGGER)
    (shown,) = cli("plugins", "show", "./mine.py:Mine", "--json").json["plugins"]
    assert shown["options"]["column"]["description"] == "The concept that every image gets."


def test_an_instance_from_a_module_that_was_edited_but_not_reloaded_is_refused(sample, monkeypatch):
    write("edited.py", TAGGER)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    module = import_module("edited")
    first, _, _ = build_and_count(sample, module.Mine())
    assert not build_and_count(sample, "./edited.py:Mine")[1]

    write("edited.py", TAGGER.replace('"row.npy"), 0)', '"row.npy"), 1 + 1)'))
    with pytest.raises(ClefkitError, match="has changed since Python imported it"):
        build(sample, module.Mine())
    assert tags(build(sample, reload(module).Mine())) != tags(first)


@pytest.mark.parametrize("constant", ["SHIFT = {}", "class CFG:\n    SHIFT: int = {}"])
def test_a_constant_that_differs_from_its_file_is_refused(sample, monkeypatch, constant):
    set_twice = "\nLOG = []\nLOG.append(1)\nMODE = 'a'\nMODE = 'b'\n"
    write("constants.py", TAGGER + set_twice + constant.format(1))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "constants", raising=False)
    recipe = clefkit.Recipe(data=sample, taggers=[import_module("constants").Mine()])
    clefkit.preview_run(recipe)

    module = sys.modules["constants"]
    getattr(module, "CFG", module).SHIFT = 20
    with pytest.raises(ClefkitError, match="says SHIFT = 1, but in Python it is 20"):
        clefkit.preview_run(recipe)


def test_a_module_in_a_folder_that_the_file_adds_to_the_path_is_in_the_key(sample, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "added", raising=False)
    start = "import sys\nsys.path.insert(0, 'src')\nimport added\n"
    write("mine.py", start + TAGGER.replace('"row.npy"), 0)', '"row.npy"), added.SHIFT)'))
    runs = []
    for shift in (1, 2):
        write("src/added.py", f"SHIFT = {shift}")
        runs.append(build(sample, "./mine.py"))
    assert tags(runs[0]) != tags(runs[1])
    assert any(name.endswith("added.py") for name in runs[0].manifest.files)
