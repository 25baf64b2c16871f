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
TAGGER = "cnn:backbone=test_resnet,weights=none,image_size=32,epochs=3,batch_size=50,patience=3"
# The build waits after its second epoch, so that the kill does not depend on the machine's speed.
PAUSE = """
import pathlib, sys, time
def write(text, write=sys.stderr.write):
    if "epoch 2/3: train" in text:
        pathlib.Path("paused").touch()
        write(text)
        sys.stderr.flush()
        time.sleep(600)
    return write(text)
sys.stderr.write = write
"""
# Each ladder is cut down to its baseline, as the other rungs download models.
SHORT_LADDERS = """
import sys
if "auto" in sys.orig_argv:
    from clefkit.auto import ladder
    whole = ladder.installed_ladder
    ladder.installed_ladder = lambda *given: ladder.Ladder(whole(*given).rungs[:1], None)
"""
# Ends the session as a host does: the build and the kernel die with no time to save.
CUT_OFF = """
import psutil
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


def new_session(notebook, disk, site):
    """Run all cells in a new kernel, on an empty local disk. pip resolves, and installs nothing."""
    write(disk / "site/sitecustomize.py", site)
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(disk / "site"), os.environ.get("PYTHONPATH", "")]),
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


def test_it_is_stored_without_outputs():
    notebook, _ = notebook_with()
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_a_session_that_is_killed_in_training_resumes_to_the_same_upload(sample, tmp_path):
    settings = {"SOURCE": str(REPOSITORY), "DATA": str(sample)}
    settings |= {"HOURS": {"concepts": 4}, "FLAGS": {"concepts": f"--tagger {TAGGER}"}}
    inputs = tmp_path / "input"
    first, second = inputs / "notebooks/owner/title", tmp_path / "working"

    notebook, cells = notebook_with(**settings, KEEP=str(first), BACKUP_MINUTES=0)
    # To save time, only the second session runs pip and the checks.
    cells["install"].source = "run, real_run = lambda *_: True, run\n" + cells["install"].source
    cells["check"].source = "run = real_run" + CUT_OFF
    with pytest.raises(DeadKernelError):
        new_session(notebook, tmp_path / "disk-1", SHORT_LADDERS + PAUSE)
    baseline = (first / "runs/auto-concepts/submission.zip").read_bytes()

    notebook, _ = notebook_with(**settings, KEEP=str(second), INPUTS=str(inputs))
    shown = new_session(notebook, tmp_path / "disk-2", SHORT_LADDERS)
    assert "can be built on" in shown
    assert "frequent, from before" in shown
    assert re.findall(r"epoch (\d/\d): train", shown)[0] == "3/3"
    upload = second / "runs/auto-concepts/submission.zip"
    assert shown.endswith(f"Upload {upload}\n")

    recipe = clefkit.Recipe(data=sample, taggers=[TAGGER])
    alone = clefkit.build_run(recipe, overrides={"split.final": True}, trial=False).upload
    assert upload.read_bytes() == alone.read_bytes() != baseline


def commands_of(monkeypatch, cells, takes=lambda command: 0, fails="", **settings):
    """Run cells on a fake clock. Return the commands that they give, and their variables."""
    commands, now = [], [0.0]

    def run(*command, after_line=None):
        commands.append(" ".join(map(str, command)))
        now[0] += takes(commands[-1])
        return fails not in command

    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    write("source/examples/backup.py", (REPOSITORY / "examples/backup.py").read_text())
    settings |= {"SOURCE": "source", "DATA": ".", "KEEP": "keep", "INPUTS": "absent"}
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: now[0])
        scope = run_cells(["commands"], **settings) | {"run": run}
        return commands, run_cells(["install", "restore", *cells], scope, **settings)


@pytest.mark.parametrize(
    ("hours", "expected"),
    [
        ({"concepts": 4, "captions": 7}, [("concepts", 4 * 3600), ("captions", 10 * 3600 - 600)]),
        ({"concepts": 4, "captions": 0}, [("concepts", 4 * 3600 - 600)]),
        ({"concepts": 0, "captions": 7}, [("captions", 7 * 3600 - 600)]),
    ],
)
def test_the_last_task_gets_the_time_that_is_left(monkeypatch, hours, expected):
    commands, _ = commands_of(
        monkeypatch, ["build"], lambda command: 600 if "pip" in command else 3600, HOURS=hours
    )
    given = re.findall(r"--task (\w+) --time (\d+)s", "\n".join(commands))
    assert [(task, int(seconds)) for task, seconds in given] == expected


def test_flags_reach_their_own_task_and_the_check_of_its_data(monkeypatch):
    flags = {"concepts": "--recipe mine.toml --track both", "captions": "--set epochs=2"}
    commands, _ = commands_of(monkeypatch, ["check", "build"], FLAGS=flags)
    checks = sorted(one.split("clefkit-runs")[-1] for one in commands if "data check" in one)
    assert checks == ["", " --track=both"]
    assert [one.split("--devices")[1].split(maxsplit=1)[1] for one in commands[-2:]] == [
        *flags.values()
    ]


def test_a_task_that_fails_is_named_and_is_an_error_only_without_any_upload(monkeypatch, capsys):
    with pytest.raises(RuntimeError, match="There is no upload"):
        commands_of(monkeypatch, ["build", "upload"], fails="concepts")
    write("clefkit-runs/auto-captions/submission.csv", "")
    write("clefkit-runs/auto-captions/submission.zip", "")
    capsys.readouterr()
    commands, _ = commands_of(monkeypatch, ["build", "upload"], fails="concepts")
    assert "--task captions" in commands[-1]
    assert capsys.readouterr().out.splitlines() == [
        "Upload keep/runs/auto-captions/submission.zip",
        "FAILED: `run auto` for concepts. Its output is above.",
    ]


def test_a_failed_install_stops_the_notebook(monkeypatch):
    with pytest.raises(RuntimeError, match="could not be installed"):
        commands_of(monkeypatch, [], fails="pip")


def test_a_command_that_fails_shows_why(capsys):
    assert not run_cells(["commands"])["run"]("json.tool", "absent.json")
    assert "absent.json" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("hours", "message"),
    [({"concepts": 5, "captions": 7}, "add up to 11"), ({"concept": 1}, "names {'concept'}")],
)
def test_hours_that_cannot_work_are_refused(monkeypatch, hours, message):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    with pytest.raises(ValueError, match=message):
        run_cells(["commands", "install"], HOURS=hours)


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
    yield {"tasks": ["concepts"], "flags": {"concepts": []}, "runs": "runs", "backup": backup}
    signal.signal(signal.SIGINT, before)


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


def publish(text):
    for name in ("manifest.json", "submission.csv", "submission.zip"):
        write(f"runs/auto/{name}", text)


def test_a_run_that_is_replaced_during_a_backup_is_kept_whole(monkeypatch):
    publish("old")
    add = zipfile.ZipFile.write
    monkeypatch.setattr(zipfile.ZipFile, "write", lambda *given: (add(*given), publish("new")))
    Backup(Path("runs"), Path("keep")).save()
    assert [file.read_text() for file in Path("keep/auto").iterdir()] == ["new"] * 3


def test_a_copy_that_is_cut_off_leaves_the_upload_before(monkeypatch):
    backup = Backup(Path("runs"), Path("keep"))
    publish("old")
    backup.save()
    write("runs/auto/submission.zip", "new")

    def write_half(path, content, write_bytes=Path.write_bytes):
        write_bytes(path, content[:1])
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(KeyboardInterrupt):
        backup.save()
    assert Path("keep/auto/submission.zip").read_text() == "old"


def test_a_kept_upload_is_gone_on_from_or_else_not_replaced():
    publish("good")
    Backup(Path("runs"), Path("keep")).save()
    Backup(Path("second"), Path("keep")).restore()
    assert Path("second/auto/submission.zip").read_text() == "good"
    Path("keep/backup-a.zip").unlink()
    for _ in range(2):  # Running the cells again is no way round it.
        with pytest.raises(RuntimeError, match="a baseline would replace it"):
            Backup(Path("third"), Path("keep")).restore()


def test_a_lora_fit_is_backed_up_without_its_pretrained_model(sample, tmp_path):
    model = write_vlm("smolvlm", tmp_path / "model")
    options = "finetune=lora,epochs=1,batch_size=64,max_tokens=2,beams=1"
    recipe = clefkit.Recipe(data=sample, captioners=[f"vlm:weights={model},{options}"])
    first = clefkit.build_run(recipe, name="run", runs="first")
    Backup(Path("first"), Path("keep")).save()
    names = {Path(name).name for name in zipfile.ZipFile("keep/backup-a.zip").namelist()}
    assert {name for name in names if name.endswith(".safetensors")} == {
        "adapter_model.safetensors"
    }

    # A session that never downloads the model still passes the fit on.
    (between := Backup(Path("between"), Path("keep"))).restore()
    between.save()
    Backup(Path("second"), Path("keep")).restore()
    shutil.rmtree("second/.cache/predict")  # So that the restored model has to write them again.
    reporter = Recorder()
    second = clefkit.build_run(recipe, name="run", runs="second", reporter=reporter)
    assert not any("epoch" in note for note in reporter.notes)
    assert (second.folder / "run.csv").read_bytes() == (first.folder / "run.csv").read_bytes()
