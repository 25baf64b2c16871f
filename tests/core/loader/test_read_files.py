"""A result belongs to the files that its plugin read."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import clefkit
from clefkit.api import ClefkitError
from support import announce, python, rows, write
from support.cache import fit_ids
from support.edited_plugins import (
    BESIDE,
    HERE,
    built,
    in_a_project,
    live,
    mine,
    predicted,
    previewed,
    restart,
    said,
)


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    yield from in_a_project(monkeypatch)


@pytest.mark.parametrize(
    ("spec", "source", "helper"),
    [
        ("./mine.py", mine(f"WORD = {BESIDE}", caption="WORD"), ""),
        (
            "mine",
            mine("from words import WORD", caption="WORD"),
            f"import json\nfrom pathlib import Path\nWORD = {HERE}",
        ),
        ("mine", mine(fit=BESIDE, caption=BESIDE), ""),
    ],
    ids=["at import", "installed, by a helper, by a relative name", "installed, in its steps"],
)
def test_an_edited_data_file_trains_again_and_the_earlier_run_keeps_its_own(source, helper, spec):
    announce(Path.cwd(), "mine", "mine", "clefkit.systems")
    write("mine.py", source)
    write("words.py", helper)
    for word in ("old", "new"):
        write("word.json", json.dumps(word))
        if spec == "mine":
            restart()
        assert said(spec, word) == word
    restart()
    assert (predicted("old"), predicted("new")) == ("old", "new")
    write("word.json", '"old"')
    restart()
    assert fit_ids(built(spec, "again")) == fit_ids(clefkit.open_run("old"))


def test_a_data_file_that_was_edited_after_the_import_is_refused():
    write("mine.py", mine(f"WORD = {HERE}"))
    write("word.json", '"old"')
    run = built(made := live())
    write("word.json", '"newer"')
    with pytest.raises(ClefkitError, match=r"word\.json has changed since .*mine\.py read it"):
        built(made)
    assert clefkit.preview_run(clefkit.Recipe.load(run.folder)).fitted == {"mine": True}


def test_what_was_read_before_clefkit_was_imported_counts_too():
    write("words.py", f"import json\nfrom pathlib import Path\nWORD = {HERE}")
    write("mine.py", "from words import WORD" + mine("from clefkit import Recipe  # A lazy name."))
    write("word.json", '"old"')
    script = """
from mine import Mine
import clefkit, pathlib
recipe = clefkit.Recipe(data="data", captioners=[Mine()])
print(clefkit.preview_run(recipe).folder.name)
pathlib.Path("word.json").write_text('"new"')
clefkit.preview_run(recipe)
"""
    expected = previewed("./mine.py")
    result = python("-c", script)
    assert result.stdout.strip() == expected
    assert "word.json has changed since" in result.stderr


@pytest.mark.parametrize(
    ("top", "fit", "file", "text"),
    [
        ("def word():\n    import words\n    return words.WORD", "word()", "word.json", '"{}"'),
        ("", "importlib.import_module('wor' + 'ds').WORD", "words.py", "WORD = '{}'"),
    ],
    ids=["by a module that fit imports", "a module with a computed name"],
)
def test_a_file_that_two_fits_read_trains_both_again(top, fit, file, text):
    write("mine.py", mine(top, fit))
    write("words.py", f"import json\nfrom pathlib import Path\nWORD = {HERE}")
    for word in ("old", "newer"):
        write(file, text.format(word))
        restart()
        assert [said(f"./mine.py:Mine:seed={seed}") for seed in (0, 1)] == [word] * 2


def test_weights_that_a_library_reads_in_c_train_again():
    fit = "str(load_file('start.safetensors')['n'][0])"
    write("mine.py", mine("from safetensors.numpy import load_file", fit))
    for number in (1, 2):
        save_file({"n": np.array([number])}, "start.safetensors")
        assert said("./mine.py") == str(number)


@pytest.mark.parametrize("trial", [False, pytest.param(True, marks=pytest.mark.trial)])
def test_a_file_that_the_plugin_keeps_in_memory_is_refused_once_it_has_changed(trial):
    write("mine.py", mine(f"@functools.cache\ndef word(): return {HERE}", "word()"))
    write("word.json", '"old"')
    assert said(live()) == "old"
    write("word.json", '"newer"')
    with pytest.raises(ClefkitError, match="has not read it again"):
        built(live())


def test_a_run_refuses_a_changed_file_only_if_prediction_reads_it():
    write("word.json", '"old"')
    write("mine.py", mine(fit=HERE))
    built("./mine.py", "fit")
    write("mine.py", mine(fit="''", caption=HERE))
    built("./mine.py", "caption")
    write("word.json", '"new"')
    assert predicted("fit") == "old"
    with pytest.raises(ClefkitError, match=r"word\.json has changed since mine was built"):
        predicted("caption")
    assert said("./mine.py", "caption") == "new"


def test_a_sweep_builds_a_finished_run_again_if_a_file_for_prediction_has_changed():
    write("mine.py", mine(fit="''", caption=HERE))
    for word in ("old", "new"):
        write("word.json", json.dumps(word))
        recipe = clefkit.Recipe(data="data", captioners=["./mine.py"])
        (one,) = clefkit.build_sweep(recipe, name="s", grid={"seed": [1]}).runs
        assert set(rows(one.run.folder / "submission.csv").values()) == {word}


def test_a_file_that_the_step_saves_in_c_and_loads_again_does_not_count():
    top = """
import time, uuid, torch
def word():
    time.sleep(0.02)  # The file system's clock is coarse.
    torch.save(uuid.uuid4().hex, "best.pt")
    return "old" if torch.load("best.pt") else ""
"""
    write("mine.py", mine(top, "word()", "word()"))
    first = built("./mine.py", "a")
    built("./mine.py:Mine:seed=1")
    restart()
    assert fit_ids(built("./mine.py")) == fit_ids(first)
    assert predicted("a") == "old"


@pytest.mark.parametrize(
    ("folder", "fit"),
    [
        (".work/src", BESIDE),
        (".", "json.loads(ThreadPoolExecutor().submit(Path('word.json').read_text).result())"),
    ],
    ids=["under a hidden folder", "in a thread"],
)
def test_a_file_counts_wherever_it_is_read(folder, fit):
    write(f"{folder}/mine.py", mine("from concurrent.futures import ThreadPoolExecutor", fit))
    for word in ("old", "new"):
        write(f"{folder}/word.json", json.dumps(word))
        assert said(f"./{folder}/mine.py") == word


def test_prediction_does_not_go_on_without_a_file_that_it_had():
    write("word.json", '"old"')
    write("mine.py", mine(fit="''", caption=f"{HERE} if Path('word.json').exists() else 'none'"))
    built("./mine.py", "a")
    Path("word.json").unlink()
    with pytest.raises(ClefkitError, match=r"word\.json has changed"):
        predicted("a")


@pytest.mark.parametrize("at_import", [True, False])
def test_a_file_that_is_too_large_to_copy_is_read_where_it_was(at_import, monkeypatch):
    monkeypatch.setattr("clefkit.loader.source._MOST_COPIED_BYTES", 1)
    source = mine(f"WORD = {BESIDE}", caption="WORD") if at_import else mine("", "''", BESIDE)
    write("mine.py", source)
    write("word.json", '"old"')
    assert not list(built("./mine.py", "a").folder.glob("code/*/word.json"))
    write("mine.py", "edited")
    restart()
    assert predicted("a") == "old"
    write("word.json", '"new"')
    restart()
    with pytest.raises(ClefkitError, match=r"word\.json"):
        predicted("a")


def test_a_checkpoint_from_before_a_files_edit_is_not_resumed():
    top = f"""
def word(context):
    if not (checkpoint := context.scratch / "word").exists():
        checkpoint.write_text({HERE})
    if Path("interrupt").exists():
        Path("interrupt").unlink()
        raise KeyboardInterrupt
    return checkpoint.read_text()
"""
    write("mine.py", mine(top, "word(context)"))
    for before, after in (("a", "b"), ("c", "c")):
        write("word.json", json.dumps(before))
        write("interrupt", "")
        with pytest.raises(KeyboardInterrupt):
            built("./mine.py")
        write("word.json", json.dumps(after))
        assert said("./mine.py") == after
    write("word.json", '"d"')
    assert said("./mine.py") == "d"


def test_a_log_and_a_secret_train_nothing_and_stay_out_of_the_run():
    top = """
Path(__file__).with_name(".env").read_text()
Path(__file__).with_name("hf_token.txt").read_text()
def word():
    log = Path("log.txt")
    log.write_text(log.read_text() + ".")
    return "old"
"""
    write("mine.py", mine(top, "word()"))
    for file in ("log.txt", ".env", "hf_token.txt"):
        write(file, "hunter2")
    first = built("./mine.py")
    write(".env", "another")
    restart()
    assert fit_ids(built("./mine.py")) == fit_ids(first)
    assert not any("hunter2" in file.read_text() for file in first.folder.glob("code/*/*"))


def test_an_export_warns_of_training_captions_that_the_code_has_read():
    write("mine.py", mine("Path('data/train_captions.csv').read_text()", "'old'"))
    exported = clefkit.export_run(built("./mine.py", "a"), "a.zip")
    assert "the code of 'a' has data files" in exported.contents.unchecked[-1]


def test_a_copy_whose_data_file_was_edited_is_not_run():
    write("mine.py", mine(f"WORD = {BESIDE}"))
    write("word.json", '"old"')
    run = built("./mine.py")
    next(run.folder.glob("code/*/word.json")).write_text('"new"')
    restart()
    with pytest.raises(ClefkitError, match="not as it was when the run was built"):
        predicted(run)
