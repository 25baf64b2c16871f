"""An OpenAI-compatible server on loopback, whose answers a test chooses."""

import hashlib
import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Call:
    number: int
    """Counts from 0, in the order of arrival."""
    path: str
    headers: dict
    body: dict

    @property
    def image(self):
        return self.body["messages"][0]["content"][0]["image_url"]["url"]

    @property
    def prompt(self):
        return self.body["messages"][0]["content"][1]["text"]

    @property
    def caption(self):
        """A caption that only this image, prompt and seed get."""
        asked = f"{self.image} {self.prompt} {self.body.get('seed')}"
        return f"Scan {hashlib.sha256(asked.encode()).hexdigest()[:8]} of the chest."


def completion(text, finish_reason="stop", **message):
    choice = {"message": {"content": text, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 7}}, {}


def error(status, message, code=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return status, {"error": {"message": message, "code": code}}, headers


class MockServer(ThreadingHTTPServer):
    """`answer(call)` returns a status, a body and headers, or None for the call's own caption."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.calls = []
        self.answer = lambda call: None
        self.lock = threading.Lock()
        self.closed = threading.Event()
        """An answer that waits for this never comes."""
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # It keeps connections open, as real servers do.
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # The client has timed out, or was killed.
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        with self.server.lock:
            self.server.calls.append(call := Call(len(self.server.calls), self.path, headers, body))
        status, content, headers = self.server.answer(call) or completion(call.caption)
        content = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in {**headers, "content-length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
