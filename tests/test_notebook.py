"""The notebook in `examples/` gets from the data to an upload, however it is cut off."""

import os
import re
import runpy
import shutil
import signal
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError

import clefkit
from support import REPOSITORY, Recorder, write
from support.tiny_vlms import write_vlm

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Kaggle and Colab run Linux.")

NOTEBOOK = REPOSITORY / "examples/kaggle_or_colab.ipynb"
Backup = runpy.run_path(str(REPOSITORY / "examples/backup.py"))["Backup"]
CHECKPOINT = ".cache/fit/key.scratch/checkpoint"
RECIPE = """
format = 1
ensemble = "union"
taggers = ["cnn:freeze=true,epochs=1", "cnn:epochs=4,batch_size=50"]
[settings]
backbone = "test_resnet"
weights = "none"
image_size = 32
"""
# The build waits after its second epoch, so that the kill does not depend on the machine's speed.
PAUSE = """
import pathlib, sys, time
def write(text, write=sys.stderr.write):
    if "epoch 2/4: train" in text:
        pathlib.Path("paused").touch()
        write(text)
        sys.stderr.flush()
        time.sleep(600)
    return write(text)
sys.stderr.write = write
"""
# Ends the session as a host does: the build and the kernel die with no time to save.
CUT_OFF = """
import psutil
os.environ["PYTHONPATH"] = os.pathsep.join([os.path.abspath("site"), *sys.path])
def save_then_die(minutes, save_every=backup.save_every):
    paused = Path("paused").exists()
    save_every(minutes)
    if paused:
        for child in psutil.Process().children(recursive=True):
            child.kill()
        os.kill(os.getpid(), signal.SIGKILL)
backup.save_every = save_then_die
"""


def notebook_with(**settings):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    assert all(f"\n{name} = " in f"\n{cells['settings'].source}" for name in settings)
    cells["settings"].source += "".join(f"\n{name} = {one!r}" for name, one in settings.items())
    return notebook, cells


def run_cells(names, scope=None, **settings):
    """Run some cells in this process, and return their variables."""
    scope = {} if scope is None else scope
    cells = notebook_with(**settings)[1]
    for name in ("settings", *names):
        exec(cells[name].source, scope)
    return scope


def new_session(notebook, disk):
    """Run all cells in a new kernel, on an empty local disk. pip resolves, and installs nothing."""
    disk.mkdir()
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "TMPDIR": str(disk),
        "IPYTHONDIR": str(disk / "ipython"),
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "PIP_DRY_RUN": "1",
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as "build isolation: no".
    }
    NotebookClient(notebook, timeout=600).execute(env=environment)
    return "".join(
        one.get("text", "") for cell in notebook.cells for one in cell.get("outputs", ())
    )


def test_it_is_stored_without_outputs_and_names_real_recipes():
    notebook, cells = notebook_with()
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    for recipe in ("t4-concepts", "t4-captions"):
        assert f'"{recipe}"' in cells["settings"].source
        assert clefkit.Recipe.load(recipe)


def test_a_session_that_is_killed_in_training_resumes_to_the_same_upload(sample, tmp_path):
    recipe = write(tmp_path / "tiny.toml", RECIPE)
    settings = {"SOURCE": str(REPOSITORY), "DATA": str(sample), "RECIPE": str(recipe)}
    inputs = tmp_path / "input"
    first, second = inputs / "notebooks/owner/title", tmp_path / "working"

    notebook, cells = notebook_with(**settings, KEEP=str(first), BACKUP_MINUTES=0)
    cells["restore"].source += CUT_OFF
    write("site/sitecustomize.py", PAUSE)
    with pytest.raises(DeadKernelError):
        new_session(notebook, tmp_path / "disk-1")
    assert {path.name for path in (first / "tiny").iterdir()} == {"backup-a.zip", "backup-b.zip"}

    notebook, _ = notebook_with(**settings, KEEP=str(second), INPUTS=str(inputs))
    shown = new_session(notebook, tmp_path / "disk-2")
    assert re.findall(r"epoch (\d/\d): train", shown) == ["3/4", "4/4"]
    assert f"Upload {second / 'tiny/submission.zip'}" in shown

    planned = clefkit.Recipe.load(recipe).model_copy(update={"data": sample})
    alone = clefkit.build_run(planned, name="alone").folder
    for file in ("submission.zip", "run.csv"):
        assert (second / "tiny" / file).read_bytes() == (alone / file).read_bytes()


def test_a_command_that_fails_stops_the_notebook(capsys):
    with pytest.raises(RuntimeError, match=r"clefkit validate absent\.csv failed"):
        run_cells(["commands"])["run"]("clefkit", "validate", "absent.csv")
    assert "absent.csv" in capsys.readouterr().out


@pytest.fixture
def endless_build(tmp_path):
    """The notebook's variables before a build that saves a checkpoint only when interrupted."""
    write("clefkit/__init__.py", "")
    write(
        "clefkit/__main__.py",
        "import pathlib, time\n"
        "try:\n"
        "    print('training', flush=True)\n"
        "    time.sleep(600)\n"
        "except KeyboardInterrupt:\n"
        f"    pathlib.Path('runs/{CHECKPOINT}').write_text('interrupted')\n"
        "    raise SystemExit(130)\n",
    )
    write(f"runs/{CHECKPOINT}", "earlier")
    backup = Backup(tmp_path / "runs", tmp_path / "keep")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Children inherit SIG_IGN.
    yield {"shared": [], "name": "run", "uses_drive": False, "backup": backup}
    signal.signal(signal.SIGINT, before)


def test_at_the_time_limit_it_backs_up_and_ends_without_an_error(
    endless_build, monkeypatch, capsys
):
    def timer(seconds, ring, arguments):
        # It rings at the first line of output. A clock might ring before Python has started.
        assert seconds <= 0
        endless_build["backup"].save_every = lambda _: ring(*arguments)
        return Mock()

    monkeypatch.setattr("threading.Timer", timer)
    run_cells(["commands", "build", "upload"], endless_build, HOURS=0)
    assert "NOT FINISHED" in capsys.readouterr().out
    assert restored_checkpoint("next") == "interrupted"


def test_the_stop_button_saves_a_checkpoint_and_a_backup(endless_build):
    endless_build["backup"].save_every = Mock(side_effect=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        run_cells(["commands", "build"], endless_build)
    assert restored_checkpoint("next") == "interrupted"


@pytest.mark.parametrize(
    ("on_kaggle", "keep"), [(True, "/kaggle/working"), (False, "/content/drive/MyDrive")]
)
def test_each_host_keeps_the_backup_where_it_lasts(monkeypatch, on_kaggle, keep):
    monkeypatch.setitem(sys.modules, "google.colab", colab := Mock())
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    if not on_kaggle:
        monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE")
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    source, scope = write("other/README.md", "").parent, {}
    with pytest.raises(FileNotFoundError, match="holds no clone of clefkit"):
        run_cells(["commands", "install"], scope, SOURCE=str(source), DATA=".")
    assert scope["keep"].is_relative_to(keep)
    assert colab.drive.mount.called != on_kaggle


@pytest.mark.parametrize("setting", ["SOURCE", "DATA"])
def test_a_wrong_path_is_named(setting):
    settings = {"SOURCE": ".", "DATA": ".", "KEEP": "keep", setting: "absent"}
    with pytest.raises(FileNotFoundError, match=f"{setting} is 'absent'"):
        run_cells(["commands", "install"], **settings)


def save_checkpoint(backup, text):
    write(f"runs/{CHECKPOINT}", text)
    backup.save()


def restored_checkpoint(runs):
    Backup(Path(runs), Path("keep")).restore()
    return Path(runs, CHECKPOINT).read_text()


def test_a_backup_that_was_cut_off_gives_way_to_the_one_before():
    backup = Backup(Path("runs"), Path("keep"))
    for text in ("first", "second", "third"):
        save_checkpoint(backup, text)
    assert restored_checkpoint("whole") == "third"
    os.truncate("keep/backup-a.zip", 100)
    assert restored_checkpoint("cut") == "second"
    save_checkpoint(backup, "fourth")
    os.truncate("keep/backup-a.zip", 100)
    assert restored_checkpoint("cut-again") == "second"


def test_running_the_cells_again_in_one_session_keeps_newer_work():
    save_checkpoint(Backup(Path("runs"), Path("keep")), "old")
    assert restored_checkpoint("session") == "old"
    write(f"session/{CHECKPOINT}", "new")
    assert restored_checkpoint("session") == "new"


def test_a_fit_that_ends_during_a_backup_is_in_it(monkeypatch):
    write("runs/.cache/fit/key.partial/files/weights", "trained")
    scratch = write(f"runs/{CHECKPOINT}", "").parent
    add = zipfile.ZipFile.write

    def commit_then_add(archive, path, name):
        add(archive, path, name)
        if scratch.exists():
            scratch.with_suffix(".partial").rename(scratch.with_suffix(""))
            shutil.rmtree(scratch)

    monkeypatch.setattr(zipfile.ZipFile, "write", commit_then_add)
    Backup(Path("runs"), Path("keep")).save()
    Backup(Path("next"), Path("keep")).restore()
    assert Path("next/.cache/fit/key/files/weights").read_text() == "trained"


def test_a_lora_fit_is_backed_up_without_its_pretrained_model(sample, tmp_path, capsys):
    model = write_vlm("smolvlm", tmp_path / "model")
    options = "finetune=lora,epochs=1,batch_size=64,max_tokens=2,beams=1"
    recipe = clefkit.Recipe(data=sample, captioners=[f"vlm:weights={model},{options}"])
    first = clefkit.build_run(recipe, name="run", runs="first")
    Backup(Path("first"), Path("keep")).save()
    names = {Path(name).name for name in zipfile.ZipFile("keep/backup-a.zip").namelist()}
    assert {name for name in names if name.endswith(".safetensors")} == {
        "adapter_model.safetensors"
    }

    clefkit.diagnose(recipe, download=True, runs="second")
    Backup(Path("second"), Path("keep")).restore()
    shutil.rmtree("second/.cache/predict")  # So that the restored model has to write them again.
    reporter = Recorder()
    second = clefkit.build_run(recipe, name="run", runs="second", reporter=reporter)
    assert not any("epoch" in note for note in reporter.notes)
    assert (second.folder / "run.csv").read_bytes() == (first.folder / "run.csv").read_bytes()

    Backup(Path("without-model"), Path("keep")).restore()
    assert "A fit was left out" in capsys.readouterr().out
    assert not any(Path("without-model").rglob("adapter_model.safetensors"))
