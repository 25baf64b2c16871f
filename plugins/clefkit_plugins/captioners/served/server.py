"""Sends requests through the openai client, and waits out rate limits and passing faults.

The client's own retries are off. They would repeat a request whose quota is used up, give up on a
Retry-After of over two minutes, pause only one thread, and sleep through Ctrl-C.
"""

import json
import os
import random
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import httpx2
import openai
from pydantic import BaseModel, Field

from clefkit.api import ClefkitError, Reporter, UsageError
from clefkit_plugins.captioners.served.replies import RejectedError, Reply, Request, StoppedError

if TYPE_CHECKING:
    from clefkit_plugins.captioners.served.plugin import Served

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 60.0
_CONNECT_SECONDS = 10.0
_SECONDS_BETWEEN_NOTES = 60
_LONGEST_QUOTE = 300
_HEADERS = {"host", "accept", "accept-encoding", "content-length", "content-type", "user-agent"}
_HIDDEN = "[key]"
_SHORTEST_SECRET = 8
_FILTERED = re.compile(r"content_filter|content_policy|data_inspection_failed|was flagged", re.I)
# Not "quota" or "billing" alone: some providers use both words for a limit per minute.
_NO_CREDIT = re.compile(r"insufficient[_ ](quota|credit|balance|funds)|credit balance", re.I)
_NO_MODEL = re.compile(r"model.{0,120}(not.found|not exist)|(unknown|invalid) model|pinned", re.I)
_TOO_LONG = re.compile(r"context.(length|size|window)|too (long|large)", re.I)
_NO_VISION = re.compile(r"image|vision|multi-?modal|must be a string", re.I)
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
"""How vLLM and DeepSeek end a reply that the server could not finish."""
_WHOLE = re.compile(r"stop|eos|end|complete|finish|normal|null|none", re.I)
"""The start of the finish reason of a whole reply, in any server's words."""
_WITHHELD = re.compile(r"filter|safety|prohibit|block|recitation|refus|sensitive|spii", re.I)
_TOKENS = ("prompt_tokens", "completion_tokens")


@dataclass(frozen=True)
class Failure:
    """A request that brought no reply."""

    status: int | None
    """None if no answer came."""
    body: str
    retry_after: float | None = None

    @property
    def message(self) -> str:
        """The server's own words, without the JSON around them."""
        return str(_error_in(self.body).get("message") or self.body)

    @property
    def is_out_of_credit(self) -> bool:
        return self.status == 402 or bool(_NO_CREDIT.search(self.body))

    @property
    def is_rejection(self) -> bool:
        """Whether the server may be rejecting only this image or its prompt."""
        return self.status in (400, 413, 415, 422) and not self.is_out_of_credit

    @property
    def is_garbled(self) -> bool:
        """Whether it is a success with broken JSON. A wrong url gives a page, or other JSON."""
        if self.status != 200 or not self.body.lstrip().startswith(("{", "[")):
            return False
        with suppress(ValueError, RecursionError):
            json.loads(self.body)
            return False
        return True

    @property
    def may_pass(self) -> bool:
        """Whether the same request may succeed later."""
        if self.is_out_of_credit or _lacks_vision(self):
            return False
        return self.status is None or self.status in (408, 409, 429) or self.status >= 500


class Server:
    """One server, for any number of threads."""

    def __init__(self, options: "Served", reporter: Reporter) -> None:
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
        """Send a request, repeating it while that may help, and return the reply."""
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
            if result.is_rejection or result.is_garbled:
                message = self._message(result, request)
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
                raise ClefkitError(self._message(result, request))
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
        """Add the key, and drop what the client would send to any url, such as OPENAI_ORG_ID."""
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

    def _message(self, failure: Failure, request: Request) -> str:
        cause = remedy(failure, self._options.model, self._key)
        if self._options.extra_body and failure.is_rejection:
            cause += f" The request had extra_body={self._options.extra_body}."
        return (
            f"For {request.image.id}, {self._describe(failure)}. {cause} The replies so far are "
            "stored, and are not requested again."
        )

    def _describe(self, failure: Failure) -> str:
        quote = " ".join(self._key.hidden_in_error(failure.message).split())[:_LONGEST_QUOTE]
        what = f"answered {failure.status}" if failure.status else "gave no answer"
        return f"{self._options.url} {what} ({quote.rstrip('.') or 'with no text'})"


class ApiKey:
    """A server's key. Its variable is named after the host, so no url gets another host's key."""

    def __init__(self, url: str) -> None:
        # As in Terraform's TF_TOKEN_*, a hyphen is doubled, so that a-b.com cannot pass as a.b.com.
        host = (urlsplit(url).hostname or "").upper().replace("-", "__")
        self.variable = f"CLEFKIT_KEY_{re.sub('[.:]', '_', host)}"
        self.value = os.environ.get(self.variable, "").strip()
        if not re.fullmatch("[!-~]*", self.value):  # The HTTP library's error would print it.
            raise UsageError(f"{self.variable} holds a space or a character that no key has.")

    def hidden_in_error(self, text: str) -> str:
        """Hide the key, and also its start and end, which servers quote around a row of stars."""
        if not self.value:
            return text
        if len(self.value) < _SHORTEST_SECRET:  # It may be part of other words, which must stay.
            return re.sub(rf"(?<!\w){re.escape(self.value)}(?!\w)", _HIDDEN, text)
        start, end = re.escape(self.value[:_SHORTEST_SECRET]), re.escape(self.value[-4:])
        return re.sub(rf"{start}\S*|(?<=[*.…]){end}", _HIDDEN, text)

    def hidden_in_reply(self, text: str) -> str:
        """Hide the key, unless it is a placeholder such as `none`, which a caption may hold."""
        return text.replace(self.value, _HIDDEN) if len(self.value) >= _SHORTEST_SECRET else text


class _Message(BaseModel):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    finish_reason: str | None = None


class _Completion(BaseModel):
    """A chat completion. The client's own classes check nothing, and would take any JSON."""

    choices: list[_Choice] = Field(min_length=1)
    usage: dict[str, Any] | None = None


def read_response(response: httpx2.Response, image_id: str) -> Reply | Failure:
    status, body = response.status_code, response.text
    if response.is_redirect:
        return Failure(status, response.headers.get("location", "").partition("?")[0])
    if response.is_success:
        try:
            completion = _Completion.model_validate(json.loads(body))
        except (ValueError, RecursionError):
            status = _status_inside(body) or status
        else:
            if completion.choices[0].finish_reason not in _BROKEN_OFF:
                return _reply(completion, image_id)
            status = 502
    if status in (400, 403) and _FILTERED.search(body):
        return Reply(image=image_id, text="", refused=True)
    return Failure(status, body, _retry_after(response.headers))


def remedy(failure: Failure, model: str, key: ApiKey) -> str:
    """Name the likely cause of a failure that stops the job, and what to do."""
    status, message = failure.status, failure.message
    if failure.is_out_of_credit:
        return "The account's quota or credit is used up."
    if status in (401, 403) or (status == 400 and re.search("api.key", message, re.I)):
        if key.value:
            return f"It does not accept the key in {key.variable}, or not for this model."
        return f"It needs a key. Put that in the environment variable {key.variable}."
    if status is None:
        return "Check url, and that the server runs. For a slow one, raise timeout."
    if status == 429:
        return "Its rate limit lasts longer than max_wait. Try later, or raise max_wait."
    if status < 300:
        return "That is not a chat completion. Check url, which usually ends in /v1."
    if status < 400:
        return "That is a redirect, and images go only to url. If you trust it, give it as url."
    if _NO_MODEL.search(message):
        return f"It has no model '{model}'. Give its own name for the model as model=NAME."
    if _lacks_vision(failure):
        return f"It seems that '{model}' cannot read images."
    if status in (404, 405):
        return f"Check url, which usually ends in /v1, and that the server has '{model}'."
    if status == 413 or _TOO_LONG.search(message):
        return "The request is too long. Lower max_side, neighbours or max_tokens."
    if named := re.search("temperature|top_p", message):
        return f"To leave that parameter to the server, give {named[0]}=none."
    if status >= 500:
        return "See the server's log, or raise retries."
    return "It does not accept this request."


def _lacks_vision(failure: Failure) -> bool:
    # Some servers give this status 500. A gateway's HTML page can hold these words by chance.
    if failure.status not in (400, 404, 422, 500) or failure.message.lstrip().startswith("<"):
        return False
    denied = re.search(r"support|not a multi|only allowed|must be a|missing", failure.message, re.I)
    return bool(denied and _NO_VISION.search(failure.message))


def _reply(completion: _Completion, image_id: str) -> Reply:
    choice, usage = completion.choices[0], completion.usage or {}
    message = choice.message or _Message()
    text = message.content or message.refusal or ""
    if isinstance(text, list):
        text = "".join(str(part.get("text", "")) for part in text if part.get("type") == "text")
    reason = choice.finish_reason or "stop"
    refused = bool(message.refusal or _WITHHELD.search(reason))
    return Reply(
        image=image_id,
        text=text.encode(errors="ignore").decode(),  # A cut can leave half of a surrogate pair.
        refused=refused,
        cut_off=not (refused or _WHOLE.match(reason)),
        tokens={name: usage[name] for name in _TOKENS if isinstance(usage.get(name), int)},
    )


def _status_inside(body: str) -> int | None:
    """Return the provider's status, which a gateway that has answered 200 puts in the body."""
    with suppress(ValueError, LookupError, TypeError):
        return int(_error_in(body)["code"])
    return None


def _error_in(body: str) -> dict[str, Any]:
    """Return the error that a body states. Gemini puts it in a list, and some give only text."""
    with suppress(ValueError, RecursionError):
        stated = json.loads(body)
        match stated[0] if isinstance(stated, list) and stated else stated:
            case {"error": dict(error)}:
                return error
            case {"error": str(text)} | {"detail": str(text)} | {"message": str(text)}:
                return {"message": text}
    return {}


def _retry_after(headers: httpx2.Headers) -> float | None:
    """Return the seconds to wait, from a header that holds seconds or a date."""
    stated = headers.get("retry-after", "")
    with suppress(ValueError):
        return float(stated)
    with suppress(ValueError):
        return parsedate_to_datetime(stated).timestamp() - time.time()
    return None
