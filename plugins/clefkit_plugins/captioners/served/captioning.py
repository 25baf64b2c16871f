"""Gets the replies for some images concurrently, and accounts for them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import product
from multiprocessing.pool import ThreadPool
from pathlib import Path

from clefkit.api import ClefkitError, Context, ImageFile
from clefkit_plugins.captioners.served.cleaning import Cleaned, Fault, clean
from clefkit_plugins.captioners.served.options import ServedOptions
from clefkit_plugins.captioners.served.replies import Reply, is_stored, stored_or_new
from clefkit_plugins.captioners.served.request import make_request
from clefkit_plugins.captioners.served.server import RejectedError, Server, StoppedError
from clefkit_plugins.captioners.vlm.prompts import build_prompts

_REPLIES = "replies"
_TRIAL_IMAGES = 20
_MOST_UNANSWERED = 0.1
"""The share of requests that may be rejected or get a blank reply."""
_MOST_WITHOUT_CAPTION = 0.5
"""The share of images that may get no caption for any cause. Asking again mends no refusal."""
_FEW = 2
"""This many failures are allowed, whatever their share."""
_IDS_SHOWN = 20
_FAULTS: dict[Fault, str] = {
    "refused": "were refusals, and are left out",
    "empty": "were empty, and are left out",
    "cut_off": "were cut off at max_tokens, and are kept up to any last whole sentence",
}


def has_replies(
    options: ServedOptions, images: Sequence[ImageFile], folder: Path, context: Context
) -> bool:
    """Say whether every reply that `caption` needs is stored."""
    prompts = build_prompts(options, images, folder, context, is_chat=True)
    store = context.durable_folder(_REPLIES)
    return all(
        is_stored(store, make_request(options, image, prompt, candidate).key)
        for image, prompt in zip(images, prompts, strict=True)
        for candidate in range(options.candidates)
    )


def caption(
    options: ServedOptions, images: Sequence[ImageFile], folder: Path, context: Context
) -> list[list[str]]:
    """Return each image's candidates. For an image with none, the run takes the baseline's."""
    prompts = build_prompts(options, images, folder, context, is_chat=True)
    store, service = context.durable_folder(_REPLIES), f"{options.model} at {options.base_url}"
    slots = list(product(range(len(images)), range(options.candidates)))
    cleaned: dict[tuple[int, int], Cleaned] = {}
    rejected: dict[tuple[int, int], RejectedError] = {}
    has_caption, unanswered = False, 0
    most_unanswered = min(max(_FEW, _MOST_UNANSWERED * len(slots)), len(slots) - 1)

    def fetch(slot: tuple[int, int]) -> tuple[tuple[int, int], str, Reply | RejectedError] | None:
        at, candidate = slot
        request = make_request(options, images[at], prompts[at], candidate)
        try:
            return slot, request.key, stored_or_new(store, request.key, lambda: server.ask(request))
        except RejectedError as error:
            return slot, request.key, error
        except StoppedError:
            return None  # The thread that stopped the job raises the cause.

    with (
        closing(Server(options, context)) as server,
        _threads(min(options.concurrency, len(slots)), server.stop, context) as pool,
        context.progress(f"  replies from {options.model}", len(slots)) as advance,
    ):
        for slot, key, reply in filter(None, pool.imap_unordered(fetch, slots)):
            advance(1)
            if isinstance(reply, RejectedError) or reply.is_blank:
                unanswered += 1
            if isinstance(reply, RejectedError):
                rejected[slot] = reply
            if unanswered > most_unanswered:
                raise _too_many_unanswered(service, unanswered, len(slots), [*rejected.values()])
            if isinstance(reply, RejectedError):
                continue
            one = cleaned[slot] = clean(reply)
            counts = reply.tokens or {"without_token_counts": 1}
            context.record_usage(service, key, counts | ({one.fault: 1} if one.fault else {}))
            has_caption |= bool(one.caption)
            if not has_caption and len(cleaned) == _TRIAL_IMAGES * options.candidates:
                summary = f"None of {len(cleaned)} replies from {service} holds a caption"
                raise _no_captions(summary, [*cleaned.values()])

    per_image: list[list[Cleaned]] = [[] for _ in images]
    for (at, _), one in sorted(cleaned.items()):
        per_image[at].append(one)
    failed = [replies for replies in per_image if not any(one.caption for one in replies)]
    if len(failed) > max(_FEW, _MOST_WITHOUT_CAPTION * len(images)):
        summary = f"{len(failed):,} of {len(images):,} images got no caption from {service}"
        raise _no_captions(summary, [one for replies in failed for one in replies])
    if unanswered:
        context.mark_provisional()
        context.note(f"Repeat the command to send the {unanswered:,} unanswered requests again.")
    if rejected:
        context.warn(
            f"{len(rejected):,} of {len(slots):,} requests were rejected: "
            f"{_listed([images[at].id for at, _ in sorted(rejected)])}. "
            f"For the first, {rejected[min(rejected)].answer}."
        )
    _warn_of_faults(images, per_image, options, context)
    # The sort is stable, and puts whole replies before those that were cut off.
    ranked = (sorted(replies, key=lambda one: bool(one.fault)) for replies in per_image)
    return [[one.caption for one in replies if one.caption] for replies in ranked]


@contextmanager
def _threads(count: int, stop: Callable[[], None], context: Context) -> Iterator[ThreadPool]:
    """Unlike an executor's threads, these do not hold up the exit after a second Ctrl-C."""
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


def _too_many_unanswered(
    service: str, count: int, total: int, rejected: Sequence[RejectedError]
) -> ClefkitError:
    if 2 * len(rejected) >= count:
        return rejected[-1]
    return ClefkitError(
        f"{count - len(rejected):,} replies from {service} were empty, of {total:,} requests, so "
        "no more are sent. Check the server, or try another prompt or model. Repeating the "
        "command asks only for the replies that are not stored."
    )


def _no_captions(summary: str, replies: Sequence[Cleaned]) -> ClefkitError:
    faults = [one.fault for one in replies]
    remedies = {
        "cut_off": "were cut off. A reasoning model needs a far higher max_tokens",
        "refused": "were refusals. Try another prompt or model",
        "empty": "were empty. Try another prompt or model",
    }
    commonest = max(_FAULTS, key=faults.count)
    return ClefkitError(
        f"{summary}, so no more are requested. {faults.count(commonest)} {remedies[commonest]}."
    )


def _warn_of_faults(
    images: Sequence[ImageFile],
    per_image: Sequence[Sequence[Cleaned]],
    options: ServedOptions,
    context: Context,
) -> None:
    pairs = [(image, one) for image, found in zip(images, per_image, strict=True) for one in found]
    for fault, what in _FAULTS.items():
        if faulty := [image.id for image, one in pairs if one.fault == fault]:
            context.warn(
                f"{len(faulty):,} of {len(pairs):,} replies from {options.model} {what}: "
                f"{_listed(faulty)}."
            )


def _listed(ids: Sequence[str]) -> str:
    ids = list(dict.fromkeys(ids))
    more = f" and {len(ids) - _IDS_SHOWN:,} more" if len(ids) > _IDS_SHOWN else ""
    return ", ".join(ids[:_IDS_SHOWN]) + more
