"""Sends requests through the openai client, and waits out rate limits and passing faults.

The client's own retries are off. They would repeat a request whose quota is used up, give up on a
Retry-After of over two minutes, pause only one thread, and sleep through Ctrl-C.
"""

import random
import re
import threading
import time
from typing import Any

import httpx2
import openai

from clefkit.api import ClefkitError, Reporter
from clefkit_plugins.captioners.served.api_key import ApiKey
from clefkit_plugins.captioners.served.completions import Failure, read_response, remedy
from clefkit_plugins.captioners.served.options import ServedOptions
from clefkit_plugins.captioners.served.replies import Reply
from clefkit_plugins.captioners.served.request import Request

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 60.0
_CONNECT_SECONDS = 10.0
_SECONDS_BETWEEN_NOTES = 60
_LONGEST_QUOTE = 300
_HEADERS = {"host", "accept", "accept-encoding", "content-length", "content-type", "user-agent"}


class StoppedError(Exception):
    """The request was not sent, as the job is stopping."""


class RejectedError(ClefkitError):
    """The server does not accept one request. It may still accept the others."""

    def __init__(self, message: str, answer: str) -> None:
        super().__init__(message)
        self.answer = answer


class Server:
    """One server, for any number of threads."""

    def __init__(self, options: ServedOptions, reporter: Reporter) -> None:
        self._options = options
        self._reporter = reporter
        self._key = ApiKey(options.url)
        try:
            http_client = openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=not options.is_local,  # A proxy would take the images off this machine.
                event_hooks={"request": [self._set_headers]},
            )
        except (ImportError, ValueError, httpx2.InvalidURL):  # Its text may hold a password.
            raise ClefkitError(
                "The proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY cannot be used. Check its "
                "address. A SOCKS proxy needs: pip install socksio"
            ) from None
        self._client = openai.OpenAI(
            base_url=options.base_url,
            api_key="unused",  # Or it would read OPENAI_API_KEY.
            max_retries=0,
            timeout=httpx2.Timeout(options.timeout, connect=min(options.timeout, _CONNECT_SECONDS)),
            http_client=http_client,
        )
        self._stopped = threading.Event()
        self._first_request = threading.Lock()
        self._pausing = threading.Lock()
        self._replied_at: float | None = None
        self._paused_until = self._next_note = time.monotonic()
        self._max_tokens_name = "max_tokens"  # Some servers ignore the newer name in silence.
        self._takes_seed = True

    def ask(self, request: Request) -> Reply:
        # Until it has replied once, one request goes at a time: a wrong url gets only one image.
        with self._first_request:
            if self._replied_at is None:
                return self._ask(request)
        return self._ask(request)

    def stop(self) -> None:
        """Send no more. The requests that are open still get their replies."""
        self._stopped.set()

    def close(self) -> None:
        self._client.close()

    def _ask(self, request: Request) -> Reply:
        messages, started = request.messages(), time.monotonic()
        faults, backoff = 0, _FIRST_DELAY
        while True:
            self._wait_for_rate_limit()
            parameters = self._accepted(request.parameters)
            result = self._send(messages, parameters, request.image.id)
            if isinstance(result, Reply):
                self._replied_at = time.monotonic()
                return result.model_copy(update={"text": self._key.hidden_in_reply(result.text)})
            if self._adapt(result, parameters):
                continue
            if result.is_rejection:
                message = self._message(result, request.image.id)
                raise RejectedError(message, self._describe(result))
            faults += result.status != 429
            # Jitter keeps the threads from coming back together.
            delay, backoff = backoff * random.uniform(0.75, 1), min(2 * backoff, _LONGEST_DELAY)
            if result.retry_after and result.retry_after > 0:
                delay = result.retry_after
            waited = time.monotonic() - max(started, self._replied_at or started)
            is_limited = result.status == 429 or bool(result.retry_after)
            too_long = is_limited and waited + delay > self._options.max_wait
            if not result.may_pass or faults > self._options.retries or too_long:
                self.stop()
                raise ClefkitError(self._message(result, request.image.id))
            self._back_off(result, delay)

    def _send(
        self, messages: list[Any], parameters: dict[str, Any], image_id: str
    ) -> Reply | Failure:
        # Failures are returned, so that no traceback holds a library's error with the key in it.
        body = {"messages": messages, **parameters}
        try:
            response = self._client.post("/chat/completions", cast_to=httpx2.Response, body=body)
            return read_response(response, image_id)
        except openai.APIStatusError as error:
            return read_response(error.response, image_id)
        except openai.APITimeoutError:
            return Failure(None, "it timed out")
        except openai.APIConnectionError as error:
            return Failure(None, str(error.__cause__ or "") or "the connection failed")

    def _set_headers(self, request: httpx2.Request) -> None:
        """The client adds OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS to any url."""
        for name in set(request.headers) - _HEADERS:
            del request.headers[name]
        if self._key.value:
            request.headers["authorization"] = f"Bearer {self._key.value}"

    def _accepted(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return {
            self._max_tokens_name if name == "max_tokens" else name: value
            for name, value in parameters.items()
            if name != "seed" or self._takes_seed
        }

    def _adapt(self, failure: Failure, sent: dict[str, Any]) -> bool:
        """Rename or drop a parameter on which servers differ. Say whether to try again."""
        if failure.status not in (400, 422):
            return False
        if "max_tokens" in sent and "max_completion_tokens" in failure.body:
            self._max_tokens_name = "max_completion_tokens"
            return True
        if "seed" in sent and re.search(r"\bseed\b", failure.body):
            self._reporter.note(f"{self._options.url} may take no seed, so none is sent.")
            self._takes_seed = False
            return True
        return False

    def _back_off(self, failure: Failure, seconds: float) -> None:
        with self._pausing:
            now = time.monotonic()
            if now >= self._next_note or seconds > _LONGEST_DELAY:
                self._next_note = now + _SECONDS_BETWEEN_NOTES
                self._reporter.note(f"{self._describe(failure)}. Trying again in {seconds:,.1f} s.")
            if failure.status == 429:  # The limit is the account's, so every thread waits.
                self._paused_until = max(self._paused_until, now + seconds)
        self._stopped.wait(seconds)

    def _wait_for_rate_limit(self) -> None:
        while not self._stopped.wait(max(0, self._paused_until - time.monotonic())):
            if time.monotonic() >= self._paused_until:
                return
        raise StoppedError

    def _message(self, failure: Failure, image_id: str) -> str:
        cause = remedy(failure, self._options.model, self._key.variable, bool(self._key.value))
        return (
            f"For {image_id}, {self._describe(failure)}. {cause} The replies so far are stored, "
            "and are not requested again."
        )

    def _describe(self, failure: Failure) -> str:
        quote = " ".join(self._key.hidden_in_error(failure.message).split())[:_LONGEST_QUOTE]
        what = f"answered {failure.status}" if failure.status else "gave no answer"
        return f"{self._options.url} {what} ({quote.rstrip('.') or 'with no text'})"
