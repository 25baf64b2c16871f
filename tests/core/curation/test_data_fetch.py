"""`data fetch`, against a local server that answers as Zenodo's API does."""

import hashlib
import io
import json
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

import clefkit
from clefkit.api import ClefkitError
from clefkit.curation import fetch as fetching
from support import build, write

RECORD = "/api/records/10821435"
ZIP = "train_images.zip"


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, wanted = self.server, self.headers["Range"]
        name = self.path.removeprefix(RECORD).removeprefix("/files/").removesuffix("/content")
        server.requests.append((name, wanted))
        server.agent = self.headers["User-Agent"]
        failure = server.failures[name].pop(0) if server.failures.get(name) else None
        if isinstance(failure, int):
            self.send_error(failure)
            return
        body = server.files[name] if name else json.dumps(self.record()).encode()
        start = int(wanted[len("bytes=") : -1]) if wanted and failure != "no ranges" else 0
        body = failure if isinstance(failure, bytes) else body[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:100] if failure == "cut" else body)

    def record(self):
        files = [
            {
                "key": name,
                "size": len(content),
                "checksum": f"md5:{hashlib.md5(content).hexdigest()}",
                "links": {"self": f"{fetching.SERVER}{RECORD}/files/{name}/content"},
            }
            for name, content in self.server.files.items()
        ]
        metadata = {"title": "ROCOv2", "license": {"id": "cc-by-nc-4.0"}}
        return {"doi": "10.5281/zenodo.10821435", "metadata": metadata, "files": files}

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        images = {f"train/{number}.jpg": bytes([number]) * 500 for number in range(3)}
        server.files = {"train_concepts.csv": b"ID,CUIs\n", ZIP: zipped(images)}
        server.requests, server.failures = [], {}
        monkeypatch.setattr(fetching, "SERVER", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(fetching, "_PAUSES", (0, 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetch(reporter=None):
    return clefkit.fetch_data("rocov2", "roco", reporter=reporter)


def ranges(server):
    return [wanted for name, wanted in server.requests if name == ZIP]


def test_a_fetched_folder_builds_and_shows_its_licence(server, sample, cli):
    server.files = {path.name: path.read_bytes() for path in sample.glob("*.csv")}
    server.files["license_information.csv"] = b"ID,PMCID,Attribution,Link\n"
    for split in ("train", "valid", "test"):
        images = {f"{split}/{path.name}": path.read_bytes() for path in (sample / split).iterdir()}
        server.files[f"{split}_images.zip"] = zipped(images)
    result = cli("data", "fetch", "rocov2", "roco", "--json")
    assert (result.code, result.json["licence"]) == (0, "cc-by-nc-4.0")
    assert result.err.index("cc-by-nc-4.0") < result.err.index("Downloading")
    for name, content in server.files.items():
        write(f"by-hand/{name}", content)
    for path in Path("roco").glob("*.zip"):
        path.unlink()
    assert (
        build("roco", "frequent").upload.read_bytes()
        == build(sample, "frequent", name="original").upload.read_bytes()
        == build("by-hand", "frequent", name="by-hand").upload.read_bytes()
    )


def test_a_repeat_downloads_nothing_restores_what_is_lost_and_keeps_edits(server, reporter):
    fetch()
    Path("roco/train/0.jpg").unlink()
    edited = write("roco/train/1.jpg", "mended")
    assert fetch(reporter).downloaded == []
    assert ranges(server) == [None]
    assert Path("roco/train/0.jpg").read_bytes() == bytes(500)
    assert edited.read_text() == "mended"
    assert "1.jpg" in reporter.warnings[0]


def test_cut_connections_resume_for_as_long_as_they_get_further(server):
    server.failures = {ZIP: ["cut"] * 4}
    fetch()
    assert ranges(server) == [None, "bytes=100-", "bytes=200-", "bytes=300-", "bytes=400-"]
    assert Path("roco", ZIP).read_bytes() == server.files[ZIP]


def test_a_failed_command_resumes_when_repeated(server, cli):
    server.failures = {ZIP: ["cut", 503, 503]}
    failed = cli("data", "fetch", "rocov2", "roco")
    assert (failed.code, "answered 503" in failed.err) == (1, True)
    assert not Path("roco", ZIP).exists()
    assert cli("data", "fetch", "rocov2", "roco").code == 0
    assert ranges(server)[-1] == "bytes=100-"


@pytest.mark.parametrize("failures", [{ZIP: ["cut", "no ranges"]}, {"": [429], ZIP: [429, 502]}])
def test_transient_errors_are_retried(server, failures):
    server.failures = failures
    fetch()
    assert Path("roco", ZIP).read_bytes() == server.files[ZIP]


@pytest.mark.parametrize("extra", [0, 10_000])
def test_wrong_bytes_are_discarded(server, extra):
    server.failures = {ZIP: [bytes(len(server.files[ZIP]) + extra)]}
    with pytest.raises(ClefkitError, match="checksum"):
        fetch()
    assert [path.name for path in Path("roco").iterdir()] == ["train_concepts.csv"]
    assert fetch().downloaded == [ZIP]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (404, "answered 404"),
        (b"<html>Maintenance</html>", "by hand"),
        (b'{"files": []}', "by hand"),
    ],
)
def test_an_unusable_record_is_named_and_not_asked_again(server, answer, message):
    server.failures = {"": [answer]}
    with pytest.raises(ClefkitError, match=message):
        fetch()
    assert (len(server.requests), Path("roco").exists()) == (1, False)


@pytest.mark.parametrize("refused", ["", ZIP], ids=["record", "file"])
def test_a_refusal_names_the_manual_download_and_not_a_repeat(server, refused):
    server.failures = {refused: [403]}
    with pytest.raises(ClefkitError, match="answered 403") as error:
        fetch()
    page, folder = f"{fetching.SERVER}/records/10821435", Path("roco").resolve()
    assert f"by hand from {page} into {folder}" in str(error.value)
    assert "repeat" not in str(error.value)
    assert server.agent.startswith(f"clefkit/{version('clefkit')} ")


def test_a_file_of_the_user_is_not_overwritten(server):
    own = write("roco/train_concepts.csv", "ID,Mine\n")
    with pytest.raises(ClefkitError, match="will not overwrite"):
        fetch()
    assert (own.read_text(), ranges(server)) == ("ID,Mine\n", [])


@pytest.mark.parametrize("name", ["../out.jpg", "train/../../out.jpg", "..\\out.jpg", "{}/out.jpg"])
def test_no_zip_writes_outside_the_folder(server, tmp_path, name):
    server.files[ZIP] = zipped({"train/0.jpg": b"fine", name.format(tmp_path): b"stray"})
    with pytest.raises(ClefkitError, match="outside"):
        fetch()
    assert not list(tmp_path.rglob("*.jpg"))


def test_no_record_writes_outside_the_folder(server):
    server.files["../out.csv"] = b"stray"
    with pytest.raises(ClefkitError, match=r"files\.2\.key"):
        fetch()


def test_a_full_disk_stops_it_before_the_download(server, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2000))
    with pytest.raises(ClefkitError, match="Make room"):
        fetch()
    assert ranges(server) == []


def test_a_proxy_that_cannot_be_used_is_named(server, monkeypatch):
    for variable in ("ALL_PROXY", "all_proxy"):
        monkeypatch.setenv(variable, "gopher://127.0.0.1")
    with pytest.raises(ClefkitError, match=r"ALL_PROXY.*gopher"):
        fetch()


def test_a_mistyped_name_asks_no_server(server, cli):
    result = cli("data", "fetch", "rocov3", "roco")
    assert (result.code, "Did you mean 'rocov2'" in result.err, server.requests) == (2, True, [])
