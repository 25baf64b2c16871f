"""Whatever fetches a model says how to get at a gated one."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import timm
from huggingface_hub import constants

import clefkit
from clefkit.api import UnavailableError
from clefkit.nn.user_network import _build
from clefkit_plugins.metrics.hub import fetch_model
from support import Recorder

LOG_IN = "then run `hf auth login` or set HF_TOKEN"
CLIP = b'{"model_cfg": {"embed_dim": 8, "vision_cfg": {"layers": 1, "width": 64}}}'


class Hub(BaseHTTPRequestHandler):
    """As on the hub, a gated model's list of files is public."""

    def do_GET(self):
        if self.path.startswith("/api/models/") and self.server.code == "GatedRepo":
            siblings = '[{"rfilename": "model.safetensors"}]'
            self.answer(200, f'{{"id": "a/b", "siblings": {siblings}}}'.encode())
        elif self.path.endswith("open_clip_config.json"):
            self.answer(200, CLIP, **{"ETag": "1", "X-Repo-Commit": 40 * "a"})
        else:
            self.answer(self.server.status, b"", **{"X-Error-Code": self.server.code})

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.status, server.code = 401, "GatedRepo"
        server.url = f"http://127.0.0.1:{server.server_port}"
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def download(data, flag, spec):
    found = clefkit.diagnose(clefkit.Recipe(data=data, **{flag: [spec]}), download=True)
    return found.needs[0].problem


@pytest.mark.parametrize(
    ("flag", "spec", "repository"),
    [
        ("taggers", "cnn:backbone=some/vit", "some/vit"),
        ("taggers", "cnn:backbone=hf-hub:some/timm", "some/timm"),
        ("taggers", "cnn:backbone=test_resnet", "timm/test_resnet.r160_in1k"),
        ("taggers", "cnn:backbone=test_resnet,weights=optional", "timm/test_resnet.r160_in1k"),
        ("taggers", "cnn:backbone=open-clip:some/clip", "some/clip"),
        ("taggers", "contrastive:backbone=test_resnet,weights=none,text_model=a/bert", "a/bert"),
        ("captioners", "vlm:model=some/gemma", "some/gemma"),
    ],
)
def test_a_gated_model_names_its_licence_and_the_login(hub, tmp_path, flag, spec, repository):
    problem = download(tmp_path, flag, spec)
    assert f"It is gated: accept its licence at {hub.url}/{repository}, {LOG_IN}" in problem
    assert "network" not in problem


def test_a_token_without_the_licence_gets_the_same_advice(hub, tmp_path):
    hub.status = 403
    problem = download(tmp_path, "captioners", "vlm:model=some/gemma")
    assert f"accept its licence at {hub.url}/some/gemma, {LOG_IN}" in problem


def test_a_metrics_model_and_a_users_network_get_it_too(hub):
    with pytest.raises(UnavailableError, match=f"licence at {hub.url}/some/bert, {LOG_IN}"):
        fetch_model("some/bert", Recorder())
    with pytest.raises(UnavailableError, match=LOG_IN):
        _build(
            SimpleNamespace(name="mine"),
            lambda pretrained: timm.create_model("test_resnet", pretrained),
            True,
        )


def test_the_hub_also_answers_401_for_a_mistyped_name(hub, tmp_path):
    hub.code = "RepoNotFound"
    problem = download(tmp_path, "captioners", "vlm:model=some/gema")
    assert "Check its name. If it is gated or private" in problem
    hub.status = 404
    assert LOG_IN not in download(tmp_path, "captioners", "vlm:model=some/gema")
