"""Reads what a chat-completions endpoint answers: a reply, or the cause of a failure."""

import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
from pydantic import BaseModel, Field

from clefkit_plugins.captioners.served.replies import Reply

_FILTERED = re.compile(r"content_filter|content_policy|data_inspection_failed|was flagged", re.I)
# Not "quota" or "billing" alone: some providers use both words for a limit per minute.
_NO_CREDIT = re.compile(r"insufficient[_ ](quota|credit|balance|funds)|credit balance", re.I)
_NO_MODEL = re.compile(r"model.{0,120}(not.found|not exist)|(unknown|invalid) model|pinned", re.I)
_TOO_LONG = re.compile(r"context.(length|size|window)|too (long|large)", re.I)
_NO_VISION = re.compile(r"image|vision|multi-?modal|must be a string", re.I)
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
"""How vLLM and DeepSeek end a reply that the server could not finish."""
_TOKENS = ("prompt_tokens", "completion_tokens")


class _Message(BaseModel):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    finish_reason: str | None = None


class _Completion(BaseModel):
    """The client's own classes check nothing, and would take any JSON for a completion."""

    choices: list[_Choice] = Field(min_length=1)
    usage: dict[str, Any] | None = None


@dataclass(frozen=True)
class Failure:
    status: int | None
    """None if no answer came."""
    body: str
    retry_after: float | None = None

    @property
    def message(self) -> str:
        """The server's own words, without the JSON around them."""
        with suppress(ValueError, LookupError, TypeError):
            return str(json.loads(self.body)["error"]["message"])
        return self.body

    @property
    def is_out_of_credit(self) -> bool:
        return self.status == 402 or bool(_NO_CREDIT.search(self.body))

    @property
    def is_rejection(self) -> bool:
        """Whether the server may be rejecting only this image or its prompt."""
        return self.status in (400, 413, 415, 422) and not self.is_out_of_credit

    @property
    def may_pass(self) -> bool:
        """Whether the same request may succeed later."""
        if self.is_out_of_credit or _lacks_vision(self):
            return False
        return self.status is None or self.status in (408, 409, 429) or self.status >= 500


def read_response(response: httpx2.Response, image_id: str) -> Reply | Failure:
    status, body = response.status_code, response.text
    if response.is_redirect:
        return Failure(status, response.headers.get("location", "").partition("?")[0])
    if response.is_success:
        try:
            completion = _Completion.model_validate(json.loads(body))
        except ValueError:
            status = _status_inside(body) or status
        else:
            if completion.choices[0].finish_reason not in _BROKEN_OFF:
                return _reply(completion, image_id)
            status = 502
    if status in (400, 403) and _FILTERED.search(body):
        return Reply(image=image_id, text="", refused=True)
    return Failure(status, body, _retry_after(response.headers))


def remedy(failure: Failure, model: str, key_variable: str, has_key: bool) -> str:
    """Name the likely cause of a failure that stops the job, and what to do."""
    status, message = failure.status, failure.message
    if failure.is_out_of_credit:
        return "The account's quota or credit is used up."
    if status in (401, 403) or (status == 400 and re.search("api.key", message, re.I)):
        if has_key:
            return f"It does not accept the key in {key_variable}, or not for this model."
        return f"It needs a key. Put that in the environment variable {key_variable}."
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
    return Reply(
        image=image_id,
        text=text.encode(errors="ignore").decode(),  # A cut can leave half of a surrogate pair.
        refused=bool(message.refusal) or choice.finish_reason == "content_filter",
        cut_off=choice.finish_reason == "length",
        tokens={name: usage[name] for name in _TOKENS if isinstance(usage.get(name), int)},
    )


def _status_inside(body: str) -> int | None:
    """A gateway that has already answered 200 puts its provider's status in the body."""
    with suppress(ValueError, LookupError, TypeError):
        return int(json.loads(body)["error"]["code"])
    return None


def _retry_after(headers: httpx2.Headers) -> float | None:
    """The header holds seconds or a date. The client reads it only for its own retries."""
    stated = headers.get("retry-after", "")
    with suppress(ValueError):
        return float(stated)
    with suppress(ValueError):
        return parsedate_to_datetime(stated).timestamp() - time.time()
    return None
