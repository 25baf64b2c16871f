"""Gets the replies for some images concurrently, and accounts for them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import product
from multiprocessing.pool import ThreadPool
from pathlib import Path

from clefkit.api import ClefkitError, Context, ImageFile
from clefkit_plugins.captioners.served.cleaning import Cleaned, Fault, clean
from clefkit_plugins.captioners.served.options import ServedOptions
from clefkit_plugins.captioners.served.replies import Reply, stored_or_new
from clefkit_plugins.captioners.served.request import make_request
from clefkit_plugins.captioners.served.server import RejectedError, Server, StoppedError
from clefkit_plugins.captioners.vlm.prompts import build_prompts

_TRIAL_IMAGES = 20
_MOST_REJECTED_IN_A_ROW = 20
_IDS_SHOWN = 20
_FAULTS: dict[Fault, str] = {
    "refused": "were refusals, and are left out",
    "empty": "were empty, and are left out",
    "cut_off": "were cut off at max_tokens, and are kept up to any last whole sentence",
}


def caption(
    options: ServedOptions, images: Sequence[ImageFile], folder: Path, context: Context
) -> list[list[str]]:
    """Return each image's candidates. For an image with none, the run takes the baseline's."""
    prompts = build_prompts(options, images, folder, context, is_chat=True)
    store, service = context.durable_folder("replies"), f"{options.model} at {options.base_url}"
    slots = list(product(range(len(images)), range(options.candidates)))
    cleaned: dict[tuple[int, int], Cleaned] = {}
    rejected: dict[tuple[int, int], RejectedError] = {}
    has_caption, rejected_in_a_row = False, 0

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
            if isinstance(reply, RejectedError):
                rejected[slot], rejected_in_a_row = reply, rejected_in_a_row + 1
                if rejected_in_a_row == min(_MOST_REJECTED_IN_A_ROW, len(slots)):
                    raise reply
                continue
            rejected_in_a_row = 0
            one = cleaned[slot] = clean(reply)
            counts = reply.tokens or {"without_token_counts": 1}
            context.record_usage(service, key, counts | ({one.fault: 1} if one.fault else {}))
            has_caption |= bool(one.caption)
            if not has_caption and len(cleaned) == _TRIAL_IMAGES * options.candidates:
                raise _no_captions(service, [*cleaned.values()])

    per_image: list[list[Cleaned]] = [[] for _ in images]
    for (at, _), one in sorted(cleaned.items()):
        per_image[at].append(one)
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


def _no_captions(service: str, replies: Sequence[Cleaned]) -> ClefkitError:
    faults = [one.fault for one in replies]
    remedies = {
        "cut_off": "were cut off. A reasoning model needs a far higher max_tokens",
        "refused": "were refusals. Try another prompt or model",
        "empty": "were empty. Try another prompt or model",
    }
    commonest = max(_FAULTS, key=faults.count)
    return ClefkitError(
        f"None of {len(replies)} replies from {service} holds a caption, so no more are requested. "
        f"{faults.count(commonest)} {remedies[commonest]}."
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
