"""The `served` captioner. The openai client is loaded only when it runs."""

import json
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias

from pydantic import Field, JsonValue, TypeAdapter, field_validator, model_validator

from clefkit.api import (
    Affects,
    Citation,
    ClefkitError,
    Context,
    ImageFile,
    PrecisionOptions,
    PretrainedModel,
    Reading,
    RemoteCaptioner,
    TrainingData,
    UnavailableError,
    Weights,
    model_citations,
)
from clefkit.nn import PromptOptions
from clefkit_plugins.captioners.served.replies import (
    RejectedError,
    Reply,
    Request,
    StoppedError,
    is_stored,
    json_hash,
    stored_or_new,
)

Slot: TypeAlias = tuple[int, int]
"""One request's place: the image's position, and the number of the candidate."""

_REPLIES = "replies"
_TRIAL_IMAGES = 20
_MOST_UNANSWERED = 0.1
"""The share of requests that may be rejected or get a blank reply."""
_MOST_WITHOUT_CAPTION = 0.5
"""The share of images that may get no caption for any cause. Asking again mends no refusal."""
_FEW = 2
"""This many failures are allowed, whatever their share."""
_LONGEST_ID_LIST = 900
_OWN_FIELDS = {"messages", "model", "max_tokens", "temperature", "top_p", "seed", "n", "stream"}
_NO_THINKING = """{"reasoning_effort":"none"}"""
_IF_IT_THINKS = (
    "A reasoning model needs a far higher max_tokens, or its thinking turned off, as with "
    f"extra_body={_NO_THINKING} on Ollama"
)
_FAULTS = {
    "refused": "were refusals, and are left out",
    "empty": "were empty, and are left out",
    "unclear": "had no part that is clearly the caption, and are left out",
    "cut_off": "were cut off at max_tokens, and are kept up to any last whole sentence",
}


class Served(PrecisionOptions, PromptOptions, RemoteCaptioner):
    """A model behind an OpenAI-compatible server, such as vLLM, Ollama or a hosted one.

    The images and their prompts are sent to `url`. Put any key in `CLEFKIT_KEY_` followed by the
    host in capitals, with `_` for a dot or colon and `__` for a hyphen. Replies are stored in the
    runs folder, so a repeated command sends only the requests that have none.

    The caption is taken from a reply by `clefkit.api.read_reply`. A reply that was cut off keeps
    its whole sentences, and ranks last. The build stops if the first 20 images get no caption. It
    also stops if, in a part of up to 512 images, over half get none, or over a tenth of the
    requests are rejected or get a blank reply.
    """

    name = "served"

    backbone_weights: Weights = "required"
    """The backbone's weights: `required`, `optional` (else random), `none`, or a path."""

    model: Annotated[str, Affects.PREDICTION] = Field(min_length=1)
    """The server's name for a model that reads images."""
    temperature: Annotated[float | None, Affects.PREDICTION] = Field(default=0.0, ge=0)
    """0 is greedy, and more samples. `none` leaves it to the server, as some models demand."""
    top_p: Annotated[float | None, Affects.PREDICTION] = Field(default=None, gt=0, le=1)
    """Sample from the likeliest tokens that add up to this probability."""
    max_tokens: Annotated[int, Affects.PREDICTION] = Field(default=256, ge=1, le=1_000_000)
    """The most tokens in a reply. A reasoning model needs thousands, as its thinking counts."""
    candidates: Annotated[int, Affects.PREDICTION] = Field(default=1, ge=1, le=1_000)
    """Offer this many samples to an ensembler. Each takes a request.
    More than one needs a temperature above 0."""
    extra_body: Annotated[str | None, Affects.PREDICTION] = None
    """More fields for each request, as a JSON object such as `{"reasoning_effort":"none"}`.
    It is stored with the run, so put no key in it. In a recipe it can be a table. With a
    `response_format`, ask for an object with the key `caption`."""
    max_cut_off: Annotated[float, Affects.PREDICTION] = Field(default=0.75, ge=0, le=1)
    """Stop if a larger share of the replies is cut off at `max_tokens`, as thinking would be."""

    concurrency: Annotated[int, Affects.NOTHING] = Field(default=8, ge=1, le=1000)
    """The most requests that each process has open at once."""
    timeout: Annotated[float, Affects.NOTHING] = Field(default=300.0, gt=0, le=1_000_000)
    """Seconds to wait for a reply."""
    retries: Annotated[int, Affects.NOTHING] = Field(default=5, ge=0, le=1_000)
    """How often a request is repeated after a time-out, a lost connection or a server's fault."""
    max_wait: Annotated[float, Affects.NOTHING] = Field(default=3600.0, ge=0, le=1_000_000_000)
    """Stop if a rate limit lets no request through for this many seconds."""

    @field_validator("extra_body", mode="before")
    @classmethod
    def _as_json(cls, stated: Any) -> str | None:
        """Accept JSON text, a recipe's table or a dict, and spell each the same way."""
        if stated is None:
            return None
        adapter = TypeAdapter(dict[str, JsonValue])
        read = adapter.validate_json if isinstance(stated, str) else adapter.validate_python
        try:
            fields = read(stated)
            text = json.dumps(fields, sort_keys=True, separators=(",", ":"), allow_nan=False)
        except ValueError:
            raise ValueError(
                f"it must be a JSON object. In a shell, quote it: extra_body='{_NO_THINKING}'"
            ) from None
        if own := sorted(_OWN_FIELDS & fields.keys()):
            raise ValueError(f"it cannot hold {', '.join(own)}, which served's own options decide")
        return text

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.temperature == 0 and (self.candidates > 1 or self.top_p is not None):
            raise ValueError("candidates and top_p need sampling, as with temperature=0.7")
        return self

    def idle_options(self) -> dict[str, str]:
        keys = [] if self.neighbours else ["precision"]
        return super().idle_options() | dict.fromkeys(keys, "matters only with neighbours=N")

    @property
    def base_url(self) -> str:
        """`url` without the endpoint's last part, which providers' pages often include."""
        return self.url.removesuffix("/chat/completions")

    def models(self) -> list[PretrainedModel]:
        return self.hint_models()

    def citations(self) -> list[Citation]:
        return super().citations() + model_citations(self.model)

    def stores_captions(self) -> bool:
        return self.neighbours > 0

    def requests_per_image(self) -> int:
        return self.candidates

    def prepare(self, context: Context) -> None:
        _require_client()
        self.prepare_hints(context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        self.store_hints(data.train, folder, context)

    def has_replies(self, images: Sequence[ImageFile], folder: Path, context: Context) -> bool:
        prompts, store = self.prompts(images, folder, context), context.durable_folder(_REPLIES)
        return all(
            is_stored(store, self.request(image, prompt, candidate).key)
            for image, prompt in zip(images, prompts, strict=True)
            for candidate in range(self.candidates)
        )

    def caption(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> list[list[str]]:
        """Return each image's candidates. For an image with none, the run takes the baseline's."""
        _require_client()
        from clefkit_plugins.captioners.served.server import Server

        prompts, store = self.prompts(images, folder, context), context.durable_folder(_REPLIES)
        slots = list(product(range(len(images)), range(self.candidates)))
        tally = _Tally(self, images, context)

        def fetch(slot: Slot) -> tuple[Slot, str, Reply | RejectedError] | None:
            at, candidate = slot
            request = self.request(images[at], prompts[at], candidate)
            key = request.key
            try:
                return slot, key, stored_or_new(store, key, lambda: server.ask(request))
            except RejectedError as error:
                return slot, key, error
            except StoppedError:
                return None  # The thread that stopped the job raises the cause.

        with (
            closing(Server(self, context)) as server,
            _threads(min(self.concurrency, len(slots)), server.stop, context) as pool,
            context.progress(f"  replies from {self.model}", len(slots)) as advance,
        ):
            for slot, key, reply in filter(None, pool.imap_unordered(fetch, slots)):
                advance(1)
                tally.add(slot, key, reply)
        return tally.captions()

    def request(self, image: ImageFile, prompt: str, candidate: int) -> Request:
        """Return the request for one candidate, as many servers refuse or ignore their `n`."""
        # A seed of 31 bits, which every server can hold. Greedy decoding does not depend on it.
        seed = int(json_hash([self.seed, image.original_digest, candidate])[:8], 16) >> 1
        stated = {
            "model": self.model,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "seed": None if self.temperature == 0 else seed,
        }
        parameters = {name: value for name, value in stated.items() if value is not None}
        parameters |= json.loads(self.extra_body or "{}")
        return Request(self.base_url, image, self.picture(image), prompt, parameters)


class _Tally:
    """Accounts for the replies to some images, and stops the job if too many hold no caption."""

    def __init__(self, options: Served, images: Sequence[ImageFile], context: Context) -> None:
        self._options, self._images, self._context = options, images, context
        self._service = f"{options.model} at {options.base_url}"
        self._requests = len(images) * options.candidates
        self._readings: dict[Slot, Reading] = {}
        self._rejected: dict[Slot, RejectedError] = {}
        self._unanswered = 0

    def add(self, slot: Slot, key: str, reply: Reply | RejectedError) -> None:
        if isinstance(reply, RejectedError):
            self._rejected[slot] = reply
            self._count_unanswered()
            return
        if reply.is_blank:
            self._count_unanswered()
        self._readings[slot] = reply.read()
        fault = self._readings[slot].fault
        counts = reply.tokens or {"without_token_counts": 1}
        self._context.record_usage(self._service, key, counts | ({fault: 1} if fault else {}))
        readings = self._readings.values()
        if len(readings) == _TRIAL_IMAGES * self._options.candidates:
            if not any(reading.caption for reading in readings):
                summary = f"None of {len(readings)} replies from {self._service} holds a caption"
                raise _no_captions(summary, readings)
            self._refuse_mostly_cut_off()

    def captions(self) -> list[list[str]]:
        """Return each image's captions, and warn of the requests that brought none."""
        per_image: list[list[Reading]] = [[] for _ in self._images]
        thinks = any(reply.thinks for reply in self._readings.values())
        for (at, _), reply in sorted(self._readings.items()):
            # If the chat template opens the thinking, one that is cut off has no mark at all.
            may_be_thinking = thinks and reply.fault == "cut_off" and not reply.thinks
            per_image[at].append(replace(reply, caption="") if may_be_thinking else reply)
        failed = [replies for replies in per_image if not any(reply.caption for reply in replies)]
        if len(failed) > max(_FEW, _MOST_WITHOUT_CAPTION * len(per_image)):
            summary = f"{len(failed):,} of {len(per_image):,} images got no caption from"
            faulty = (reply for replies in failed for reply in replies)
            raise _no_captions(f"{summary} {self._service}", faulty)
        self._refuse_mostly_cut_off()
        self._warn()
        # The sort is stable, and puts whole replies before those that were cut off.
        ranked = (sorted(replies, key=lambda reply: bool(reply.fault)) for replies in per_image)
        return [[reply.caption for reply in replies if reply.caption] for replies in ranked]

    def _refuse_mostly_cut_off(self) -> None:
        total = len(self._readings)
        count = sum(reading.fault == "cut_off" for reading in self._readings.values())
        if count > max(_FEW, self._options.max_cut_off * total):
            raise ClefkitError(
                f"{count:,} of {total:,} replies from {self._service} were cut off, so they may be "
                f"thinking, and no more are requested. {_IF_IT_THINKS}. If they are only long "
                "captions, give max_cut_off=1."
            )

    def _count_unanswered(self) -> None:
        self._unanswered += 1
        total, rejected = self._requests, [*self._rejected.values()]
        if self._unanswered <= min(max(_FEW, _MOST_UNANSWERED * total), total - 1):
            return
        if 2 * len(rejected) >= self._unanswered:
            raise rejected[-1]
        raise ClefkitError(
            f"{self._unanswered - len(rejected):,} replies from {self._service} were empty, of "
            f"{total:,} requests, so no more are sent. Check the server, or try another prompt or "
            f"model. {_IF_IT_THINKS}. Repeating the command asks only for the replies that are not "
            "stored."
        )

    def _warn(self) -> None:
        context, readings = self._context, self._readings
        if count := self._unanswered:
            context.mark_provisional()
            context.note(f"Repeat the command to send the {count:,} unanswered requests again.")
        if rejected := self._rejected:
            context.warn(
                f"{len(rejected):,} of {self._requests:,} requests were rejected: "
                f"{self._ids(rejected)}. For the first, {rejected[min(rejected)].answer}."
            )
        for fault, what in _FAULTS.items():
            if faulty := [slot for slot, reply in readings.items() if reply.fault == fault]:
                context.warn(
                    f"{len(faulty):,} of {len(readings):,} replies from {self._options.model} "
                    f"{what}: {self._ids(faulty)}."
                )

    def _ids(self, slots: Iterable[Slot]) -> str:
        ids = ", ".join(self._images[at].id for at in sorted({at for at, _ in slots}))
        return textwrap.shorten(
            ids, _LONGEST_ID_LIST, placeholder=" and more", break_on_hyphens=False
        )


@contextmanager
def _threads(count: int, stop: Callable[[], None], context: Context) -> Iterator[ThreadPool]:
    """Yield a pool that, unlike an executor, does not hold up the exit after a second Ctrl-C."""
    pool = ThreadPool(count)
    try:
        yield pool
    except KeyboardInterrupt:
        stop()
        context.note("Waiting to store the replies that are on their way. Ctrl-C drops them.")
        raise
    finally:
        stop()
        pool.terminate()  # Drops the queued work. A thread finishes the request that it has.
        pool.join()


def _no_captions(summary: str, replies: Iterable[Reading]) -> ClefkitError:
    faults = [str(reply.fault) for reply in replies]
    remedies = {
        "cut_off": f"were cut off. {_IF_IT_THINKS}",
        "refused": "were refusals. Try another prompt or model",
        "empty": f"were empty. Try another prompt or model. {_IF_IT_THINKS}",
        "unclear": "had no clear caption. Try a prompt that asks for the caption alone",
    }
    commonest = max(_FAULTS, key=faults.count)
    return ClefkitError(
        f"{summary}, so no more are requested. {faults.count(commonest)} {remedies[commonest]}."
    )


def _require_client() -> None:
    if find_spec("openai") is None:
        raise UnavailableError("served needs openai, clefkit's extra `served`: pip install openai")
