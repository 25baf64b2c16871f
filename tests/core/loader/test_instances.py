"""Instances in a recipe, from a notebook, a script or a package."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError, Tagger, UsageError
from clefkit.loader.extraction import extract_source
from clefkit.pipeline.recipe.recipe import to_toml, without_instances
from clefkit.testing import check_plugin
from clefkit_plugins.ensemblers.votes import Union
from clefkit_plugins.metrics.f1 import F1
from clefkit_plugins.taggers.frequent import Frequent
from support import build, rows, write
from support.local_plugins import TAGGER, as_in_a_new_process, build_and_count, notebook, tags
from support.torch_taggers import Small

SHIFTED = TAGGER.replace('"row.npy"), 0)', '"row.npy"), shift())')


@pytest.fixture
def cell():
    with notebook() as run_cell:
        yield run_cell


def module_of(cell, name="Mine"):
    source = extract_source(cell("")[name])
    return source.files[source.file].decode(), source.warnings


def test_an_instance_of_an_installed_plugin_is_the_same_as_its_spec(sample):
    typed = build(sample, "frequent:seed=4", ensemble="union", members=2)
    made = build(sample, Frequent(seed=4), ensemble=Union(), members=2)
    assert made.folder == typed.folder
    assert not (made.folder / "code").exists()
    assert clefkit.score(made.folder, metrics=[F1()]).signatures["f1"].endswith("|official")


def test_settings_fill_what_an_instance_does_not_state_and_overrides_win(sample, cell):
    made = cell(TAGGER)["Mine"](column=1)
    recipe = clefkit.Recipe(data=sample, taggers=[made], settings={"column": 2, "mine.seed": 5})

    def options(**overrides):
        (entry,) = clefkit.preview_run(recipe, overrides=overrides).recipe.taggers
        return entry["column"], entry["seed"]

    assert options() == (1, 5)
    assert options(column=3) == (3, 5)


def test_a_notebooks_class_trains_again_only_when_what_it_uses_changes(sample, cell):
    cell("STEP = 1\ndef shift():\n    return STEP")
    made = cell(SHIFTED)["Mine"]()
    first, fitted, _ = build_and_count(sample, made)
    assert fitted
    assert not build_and_count(sample, cell("images = 5\n" + SHIFTED + "# tidy")["Mine"]())[1]

    found = {tags(first)}
    for edit in ("STEP += 1", "def shift():\n    return STEP + 1"):
        cell(edit)
        run, fitted, _ = build_and_count(sample, made)
        assert fitted
        found.add(tags(run))
    assert len(found) == 3

    shutil.rmtree("runs/.cache/score")
    clefkit.predict(first.folder, sample / "valid", out="first.csv")
    assert rows("first.csv") == rows(first.folder / "run.csv")


def test_a_copy_imports_from_clefkits_public_modules_only(cell):
    cell("from clefkit import TorchTagger\nfrom clefkit.api import ClefkitError")
    cell("class Mine(TorchTagger):\n    def make_network(self, *_):\n        raise ClefkitError")
    imports = {line for line in module_of(cell)[0].splitlines() if "import" in line}
    assert imports == {"from clefkit import TorchTagger", "from clefkit.api import ClefkitError"}


def test_a_notebooks_class_is_swept_and_trains_again_after_an_edit(sample, cell):
    def swept(source, **flags):
        recipe = clefkit.Recipe(data=sample, taggers=[cell(source)["Mine"](column=5)])
        sweep = clefkit.build_sweep(recipe, name="s", grid={"column": [0, 1]}, **flags)
        return [tags(point.finished[0]) for point in sweep.points]

    first, second = swept(TAGGER)
    assert first != second
    edited = TAGGER.replace('"row.npy"), 0)', '"row.npy"), 1)')
    with pytest.raises(ClefkitError, match="--force"):
        swept(edited)
    assert swept(edited, force=True)[0] == second


def test_a_scripts_class_predicts_elsewhere_without_running_the_script(sample):
    ending = f"import clefkit\nclefkit.build_run(clefkit.Recipe(data='{sample}', taggers=[Mine()]))"
    runpy.run_path(str(write("script.py", TAGGER + ending)), run_name="__main__")
    (run,) = clefkit.list_runs()
    Path("script.py").unlink()
    shutil.rmtree("runs/.cache/score")
    as_in_a_new_process()

    clefkit.predict(run.folder, sample / "valid", out="new.csv")

    assert rows("new.csv") == rows(run.folder / "run.csv")
    assert not Path("imported").exists()


def test_the_module_has_what_the_class_needs_in_an_order_that_runs(cell):
    cell("from __future__ import annotations\nimport os.path, xml.dom, xml.sax\nimport json as js")
    cell("from clefkit.api import *\nfrom dataclasses import dataclass\nfrom pathlib import Path")
    cell("SIZES = {'a': (1,), 'b': {2, 3}, 'c': float('inf')}\nHOME = Path('x')\nUNUSED = 1")
    cell("@dataclass\nclass Size:\n    width: int = 4\ntwice = lambda x: 2 * x")
    cell(
        "def doubled(f):\n    return lambda x: twice(f(x))\n@doubled\ndef double(x):\n    return x"
    )
    cell(
        "class Base(Tagger):\n"
        "    def fit(self, data, folder, context):\n"
        "        return Mine, js, xml.dom.Node, SIZES, HOME, double(Size().width)\n"
        "class Mine(Base):\n"
        "    weights: Weights = 'none'"
    )
    cell("class Base: ...")
    text, warnings = module_of(cell)

    again = runpy.run_path(str(write("again.py", text)))

    used = again["Base"].fit(None, None, None, None)
    assert used[3:] == ({"a": (1,), "b": {2, 3}, "c": float("inf")}, Path("x"), 8)
    assert "from clefkit.api import Tagger" in text
    assert "import xml.dom" in text
    assert not any(word in text for word in ("UNUSED", "xml.sax", "os.path"))
    assert not warnings


def test_a_secret_and_a_log_are_kept_as_written_and_get_a_warning_as_a_large_array_does(
    cell, monkeypatch
):
    monkeypatch.setenv("HUB", "hunter2")
    cell("import os\nHF_TOKEN = os.environ['HUB']\nlosses = []")
    cell(
        TAGGER.replace(
            "        np.save(", "        losses.append([HF_TOKEN, table])\n        np.save("
        )
    )
    cell("table = np.ones(100_000)")
    before, warnings = module_of(cell)
    cell("losses += [1]")

    assert module_of(cell)[0] == before
    assert "hunter2" not in before
    assert ["uses losses, HF_TOKEN, table from outside" in one for one in warnings] == [True]


@pytest.mark.parametrize(
    ("setup", "expression", "edit"),
    [
        ("class CFG:\n    width = 1", "CFG.width", "CFG.width = 2"),
        ("class CFG: ...\nCFG.width = 1", "CFG.width", "setattr(CFG, 'width', 2)"),
        ("W = 1\nclass CFG:\n    width = W\nW = 2", "CFG.width", "class CFG:\n    width = W"),
        ("cfg = {'w': 1, 'on': 1}", "cfg['w'] if cfg['on'] == 1 else 0", "cfg['w'] = 2"),
        ("tokenizer = 'a'", "len(tokenizer)", "for tokenizer in ['bb']: pass"),
        ("for p in np.arange(2): pass", "p", "for p in np.linspace(1, 2, 2): pass"),
        ("table = np.ones(2)", "table[0]", "table *= 2"),
        ("import argparse\nargs = argparse.Namespace(w=1)", "args.w", "args.w = 2"),
        ("class Cfg:\n    def __init__(self): self.w = 1\ncfg = Cfg()", "cfg.w", "cfg.w = 2"),
        ("class CFG: ...\nCFG.table = np.ones(2)", "CFG.table[0]", "CFG.table[0] = 2"),
        ("D = 1\ndef f(d=D): return d\nD = 2", "f()", "def f(d=D): return d"),
        ("D = 1\ndef f(*, d=D): return d\nD = 2", "f()", "def f(*, d=D): return d"),
    ],
)
def test_the_copy_has_the_values_that_the_notebook_has(cell, setup, expression, edit):
    cell(f"import numpy as np\nfrom clefkit.api import Tagger\n{setup}")
    cell(f"class Mine(Tagger):\n    def fit(self):\n        return {expression}")
    for step, expected in (("", 1), (edit, 2)):
        live = cell(step)["Mine"].fit(None)
        text, warnings = module_of(cell)
        copied = runpy.run_path(str(write("again.py", text)))["Mine"].fit(None)
        assert (live, copied, warnings) == (expected, expected, [])


@pytest.mark.parametrize(
    ("body", "edit", "name", "trains_again"),
    [
        ("CFG.calls += 1", "CFG.calls = 7", "CFG.calls", False),
        ("return CFG.calls", "CFG.table = np.ones(100_000)", "CFG.table", True),
        ("return log", "logging.getLogger('another')", "log", False),
        ("return table", "table[5] = 2", "table", True),
    ],
)
def test_a_value_that_the_copy_lacks_gets_a_warning(cell, body, edit, name, trains_again):
    cell("import logging, numpy as np\ntable = np.ones(100_000)\nlog = logging.getLogger('a')")
    cell("import numpy as np\nfrom clefkit.api import Tagger\nclass CFG:\n    calls = 0")
    cell(f"class Mine(Tagger):\n    def fit(self):\n        {body}")
    before, _ = module_of(cell)
    cell(edit)
    after, (warning,) = module_of(cell)
    assert (after != before) == trains_again
    assert f"uses {name} from outside" in warning


def test_a_loop_over_objects_changes_the_key(cell):
    cell("from clefkit.api import Tagger\nclass Mine(Tagger):\n    def fit(self): return sizes")
    cell("for sizes in [range(1)]: pass")
    before, _ = module_of(cell)
    cell("for sizes in [range(2)]: pass")
    assert module_of(cell)[0] != before


def test_a_function_imported_before_its_reload_is_refused(sample, cell, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "shifts", raising=False)
    write("shifts.py", "def shift(): return 0")
    made = cell("import importlib, shifts\nfrom shifts import shift\n" + SHIFTED)["Mine"]()
    first = build(sample, made)
    write("shifts.py", "def shift(): return 0 + 1")
    cell("importlib.reload(shifts)")
    with pytest.raises(ClefkitError, match="repeat each import from it"):
        build(sample, made)
    cell("from shifts import shift")
    assert tags(build(sample, made)) != tags(first)


def test_an_instance_names_a_run_and_keeps_a_stated_default(sample):
    build(sample, Small(epochs=1), name="base")
    write("clefkit.toml", "[settings]\nema = 0.9")
    recipe = clefkit.Recipe(data=sample, taggers=[Small(init="@base", ema=0)], ensemble="mean")
    resolved = clefkit.preview_run(recipe).recipe
    stored = clefkit.Recipe.load(write("recipe.toml", to_toml(resolved)))
    for one in (stored, without_instances(recipe)):
        (entry,) = clefkit.preview_run(one).recipe.taggers
        assert (entry["init"], entry["ema"]) == ("@base", 0)


def test_a_class_made_in_a_function_has_its_variables_in_its_key(sample):
    def make(column):
        class Mine(Tagger):
            threshold: float = 0.5

            def fit(self, data, folder, context):
                (folder / "size").write_text(str(len(data.concepts)))

            def score(self, images, folder, context):
                row = [at == column for at in range(int((folder / "size").read_text()))]
                return [row] * len(images)

        return Mine()

    assert tags(build(sample, make(0))) != tags(build(sample, make(1)))


def test_a_class_without_source_works_in_its_process_and_says_so(sample):
    def made(source):
        exec(source, namespace := {"__name__": "typed"})
        return namespace["Mine"]()

    kept = made(TAGGER)
    run, _, warnings = build_and_count(sample, kept)
    assert any("predicts only in this Python process" in one for one in warnings)
    assert tags(build(sample, made(TAGGER.replace('npy"), 0)', 'npy"), 1)')))) != tags(run)
    clefkit.predict(run.folder, sample / "valid", out="here.csv")
    as_in_a_new_process()
    with pytest.raises(ClefkitError, match="source of Mine was not available"):
        clefkit.predict(run.folder, sample / "valid", out="there.csv")


def test_the_recipe_for_other_processes_builds_the_same_run(sample, cell, tmp_path):
    recipe = clefkit.Recipe(data=sample, taggers=[cell(TAGGER)["Mine"](column=2)])
    sent = without_instances(recipe, tmp_path / "copies").model_dump(mode="json")
    received = clefkit.Recipe.model_validate(sent)
    assert clefkit.preview_run(received).folder == clefkit.preview_run(recipe).folder
    with pytest.raises(UsageError, match="has no file of its own"):
        to_toml(recipe)


def test_a_class_in_place_of_an_instance_is_refused():
    with pytest.raises(UsageError, match=r"as in Frequent\(\)"):
        clefkit.Recipe(taggers=[Frequent])


def test_a_class_with_no_name_can_be_checked(cell):
    made = cell(TAGGER.replace("class Mine", "class MyFirstTagger"))["MyFirstTagger"]()
    check_plugin(made)
    assert made.name == "my-first-tagger"


def test_layers_from_a_cell_start_afresh_in_each_fit(sample, cell):
    made = cell(
        "import clefkit, functools\nfrom torch import nn\n"
        "body = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))\n"
        "class Mine(clefkit.TorchTagger):\n"
        "    def make_network(self, concepts, pretrained):\n"
        "        return nn.Sequential(body, head(len(concepts)))\n"
        "def head(size): return nn.Linear(4, size)"
    )["Mine"](image_size=8, epochs=1)
    first, second = (
        clefkit.build_run(clefkit.Recipe(data=sample, taggers=[made]), runs=folder)
        for folder in "ab"
    )
    scores = [clefkit.predict_scores(run, split="valid").scores for run in (first, second)]
    assert (scores[0] == scores[1]).all()

    cell(
        "class Mine(clefkit.TorchTagger):\n"
        "    def make_network(self, concepts, _):\n        return last(len(concepts))"
    )
    cell(
        "@functools.cache\ndef last(size): return nn.Sequential(nn.Flatten(), nn.Linear(192, size))"
    )
    with pytest.raises(ClefkitError, match="layers that it has returned before"):
        build(sample, cell("")["Mine"](image_size=8, epochs=1))


def test_a_bare_module_or_file_is_refused_with_the_remedy(sample):
    with pytest.raises(UsageError, match="Return it from make_network"):
        clefkit.Recipe(taggers=[Small().make_network(["C1"], False)])
    with pytest.raises(UsageError, match=r"write @theirs\.npz"):
        build(sample, "theirs.npz")
