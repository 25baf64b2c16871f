"""A zip that is damaged, oversized or leads outside is refused, and leaves nothing behind."""

import errno
import os
import shutil
import stat
import zipfile
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pytest

import clefkit
from clefkit.api import ClefkitError
from clefkit.sharing import importing, reading
from support import write
from support.exports import INDEX, copy_stored, edit_json, entries_of, put, snapshot, write_zip


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("export")):
        copy_stored("format-1")
        return clefkit.export_run("nested", "run.zip").file.resolve()


@pytest.fixture
def entries(export):
    return entries_of(export)


def assert_refused(file, reason):
    before = snapshot()
    with pytest.raises(ClefkitError, match=reason):
        clefkit.import_run(file, runs="new/runs")
    assert snapshot() == before


def test_a_file_that_is_no_export(cli):
    assert_refused("absent.zip", "cannot be read")
    assert_refused(write("page.zip", "<html>Sign in</html>"), "not a zip")
    assert_refused(write_zip("upload.zip", {"submission.csv": "ID,CUIs"}), "did not write it")
    result = cli("run", "import", "upload.zip", "--json")
    assert (result.code, list(result.json)) == (1, ["error"])


def test_a_zip_that_is_cut_off_or_has_a_wrong_byte(export):
    content = export.read_bytes()
    for size in (2, len(content) // 2, len(content) - 1):
        assert_refused(write("cut.zip", content[:size]), "damaged or cut off")
    assert_refused(write("bit.zip", content.replace(b"ID,CUIs", b"ID,CUIz", 1)), "Bad CRC")


def test_a_file_that_is_changed_missing_or_added(entries):
    name = "runs/mean/run.csv"
    assert_refused(write_zip("a.zip", entries | {name: entries[name].lower()}), "has changed")
    assert_refused(write_zip("a.zip", entries | {name: entries[name] + b"\n"}), "changed size")
    assert_refused(write_zip("a.zip", entries | {"runs/mean/x.py": b""}), "not one of the files")
    del entries[name]
    assert_refused(write_zip("a.zip", entries), "run.csv is missing")


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *("../out", "/out", "runs/mean/../../../out", "runs/mean/.. /out", "runs//mean/out"),
        *("runs\\..\\..\\out", "C:/out", "runs/mean/C:out", "runs/mean/\x1b[2J", "x" * 300),
        *("runs/mean/RUN.csv", "runs/MEAN/new", "runs/mean/run.csv.", "runs/mean/run.csv/out"),
    ],
    ids=lambda name: ascii(name[:30]),
)
def test_a_path_that_leads_outside_or_onto_another(entries, name, listed):
    if listed:
        put(entries, name, b"x")
    assert_refused(write_zip("a.zip", entries | {name: b"x"}), "outside|twice|name of a file")


@pytest.mark.parametrize("name", ["runs/other/manifest.json", "runs/mean/extra", "steps/mean/x"])
def test_a_listed_file_that_no_run_has(entries, name):
    put(entries, name, b"x")
    assert_refused(write_zip("a.zip", entries), "belongs to no run|does not list")


def test_a_link_or_a_repeated_name(entries):
    link = zipfile.ZipInfo("runs/mean/link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert_refused(write_zip("a.zip", entries | {link: b"../.."}), "is a link")
    with pytest.warns(UserWarning, match="Duplicate name"):
        write_zip("a.zip", entries | {zipfile.ZipInfo("runs/mean/run.csv"): b"other"})
    assert_refused("a.zip", "twice")


EDITS = {
    "newer export": (INDEX, lambda it: it.update(format=99), "Upgrade clefkit"),
    "newer run": ("manifest.json", lambda it: it.update(format=99), "Upgrade clefkit"),
    "newer step": ("step.json", lambda it: it.update(format=99), "Upgrade clefkit"),
    "no runs": (INDEX, lambda it: it.update(runs=[]), "not valid"),
    "run's name": (INDEX, lambda it: it["runs"][1].update(name="../out"), "not valid"),
    "run twice": (INDEX, lambda it: it["runs"].append(it["runs"][0]), "twice"),
    "step's name": (INDEX, lambda it: it["runs"][1]["steps"].append("../../x"), "not valid"),
    "no step": (INDEX, lambda it: it["runs"][1]["steps"].pop(), "not in the zip"),
    "upstream": (INDEX, lambda it: it["runs"][1].update(upstream={"@mean": "/x"}), "not valid"),
    "folder": (INDEX, lambda it: it["empty_folders"].append("../out/"), "outside"),
    "fit key": ("manifest.json", lambda it: it["stages"][1].update(fit_key=".."), "not in the zip"),
    "member": (
        "manifest.json",
        lambda it: it["stages"][0]["options"].update(run="@../../x"),
        "not one of the zip's runs",
    ),
    "steps": ("manifest.json", lambda it: it["steps"].append("../x"), "name of a step"),
    "files": ("manifest.json", lambda it: it["files"].update({"../x": ""}), "outside"),
    "time": ("manifest.json", lambda it: it.update(created="2026-01-01T00:00:00"), "time zone"),
    "surrogate": ("manifest.json", lambda it: it.update(later="\ud800"), "not valid"),
    "scores": ("scores.json", lambda it: it.update(stages=[]), "no stages"),
    "sizes": ("step.json", lambda it: it["sizes"].update({"../../x": 1}), "not in the zip"),
    "uses": ("step.json", lambda it: it["step"].update(uses=["/x"]), "name of a step"),
    "field": ("step.json", lambda it: it["step"].update(facts=3), "not valid"),
    "checksum": ("step.json", lambda it: it["crc32"].update({"concepts.json": 1}), "was fitted"),
}


@pytest.mark.parametrize("case", EDITS)
def test_a_record_that_leads_outside_or_cannot_be_read(entries, case):
    ending, edit, reason = EDITS[case]
    edit_json(entries, ending, edit)
    assert_refused(write_zip("a.zip", entries), reason)


def test_a_zip_that_is_too_large(export, entries, monkeypatch):
    assert_refused(write_zip("a.zip", entries, zipfile.ZIP_BZIP2), "another method")
    put(entries, "runs/mean/run.csv", bytes(2**24))
    assert_refused(write_zip("a.zip", entries, zipfile.ZIP_DEFLATED), "too much for its size")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert_refused(export, "MB free")
    monkeypatch.setattr(reading, "MAX_FILES", 10)
    assert_refused(export, "the limit is 10")


def fail_at_commit(monkeypatch, name, fail):
    commit = importing.commit_folder
    monkeypatch.setattr(
        importing,
        "commit_folder",
        lambda staged, final: fail() if final.name == name else commit(staged, final),
    )


def test_a_disk_that_fills_at_the_last_moment(export, monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    fail_at_commit(monkeypatch, "nested", fail)
    assert_refused(export, "No space is left")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs a process to end abruptly.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("remedy", ["clean", "repeat"])
def test_a_killed_import_leaves_no_run_and_nothing_that_stays(export, monkeypatch, remedy):
    if not (child := os.fork()):
        try:
            fail_at_commit(monkeypatch, "mean", lambda: os._exit(9))
            clefkit.import_run(export)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert clefkit.list_runs() == []
    if remedy == "clean":
        clefkit.clean_runs()
        assert not any(snapshot("runs").values())
    else:
        assert clefkit.import_run(export).added == ["mean", "nested"]
        assert not Path("runs/.cache/import").exists()
        assert clefkit.clean_runs().steps == 0
