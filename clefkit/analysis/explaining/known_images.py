"""Finds the images of a run's data, with their splits and gold labels, by ID or by pixels."""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property, partial
from typing import get_args

from clefkit.analysis.explaining.run_data import RunData
from clefkit.api import ImageFile, Label
from clefkit.data.dataset import Inspection
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.names import TRACKS, Track, TrackChoice, tracks_chosen
from clefkit.data.ids import SplitName, without_ending
from clefkit.errors import ClefkitError, UnavailableError, UsageError
from clefkit.store.seen_images import short_digest
from clefkit.tasks import TASKS

_SPLITS: tuple[SplitName, ...] = ("train", "valid", "test")
_COMPARED = 50  # Comparing a mistyped ID with each of 100,000 would take many seconds.


@dataclass(frozen=True)
class KnownImage:
    """An image to explain, and what the run's data says of it."""

    image: ImageFile
    split: SplitName | None = None
    gold: Label | None = None


@dataclass(frozen=True)
class _Entry:
    id: str
    split: SplitName
    track: Track
    gold: Label | None
    file: ImageFile | Callable[[], ImageFile]
    """A function if the image is not loaded with the run's data, and may still be in a zip."""


class KnownImages:
    """Looks among the images that the run was built on, and then in the rest of its data folder.

    The rest is the other track, or everything if the data has changed since the build.
    """

    def __init__(self, data: RunData, track: TrackChoice | None, skip_bad_images: bool) -> None:
        self._data, self._track, self._skip = data, track, skip_bad_images

    def by_id(self, text: str) -> KnownImage:
        """Return the image with an ID, which may have a file's ending, or `SPLIT:` before it."""
        tracks = tracks_chosen(self._track or "both")
        for key, split in _readings(text):
            entries = (
                entry
                for entry in self._entries(key)
                if entry.track in tracks and split in (None, entry.split)
            )
            if first := next(entries, None):
                if not split:
                    self._refuse_shared(first)
                return self._known(first)
        raise ClefkitError(self._unknown(text))

    def of_file(self, image: ImageFile) -> KnownImage:
        """Recognise a file by its pixels. Of exact copies, the one with its name is meant."""
        for entry in self._entries(image.id):
            with suppress(ClefkitError):  # The data's namesake cannot be read.
                if (known := self._known(entry)).image.digest == image.digest:
                    return replace(known, image=image)
        if copy := self._by_digest.get(image.digest):
            return KnownImage(image, copy.split, copy.gold)
        return KnownImage(image)

    def _entries(self, key: str) -> Iterator[_Entry]:
        yield from self._loaded.get(key, ())
        yield from self._rest.get(key, ())

    def _known(self, entry: _Entry) -> KnownImage:
        if isinstance(entry.file, ImageFile):
            return KnownImage(entry.file, entry.split, entry.gold)
        image = entry.file()
        is_tune = entry.split == "train" and short_digest(image) in self._data.seen_images.tuned
        return KnownImage(image, "tune" if is_tune else entry.split, entry.gold)

    def _refuse_shared(self, first: _Entry) -> None:
        same = (entry for entry in self._entries(first.id) if entry.track == first.track)
        if len(splits := dict.fromkeys(entry.split for entry in same)) > 1:
            choices = " or ".join(f"{split}:{first.id}" for split in splits)
            raise UsageError(f"Several splits have the ID {first.id}. Write {choices}.")

    def _unknown(self, text: str) -> str:
        if self._data.folder is None:
            return f"{text} does not exist, and cannot be looked up as an ID. {self._data.absence}"
        start = f"{text} does not exist, and is not the ID of an image in the run's data."
        key = _readings(text)[-1][0]
        if entry := next(self._entries(key), None):
            return f"{start} {key} is in {entry.split}, on the {entry.track} track."
        ids = [*self._loaded, *self._rest]
        if close := _closest(key, ids):
            return f"{start} Did you mean {close}?"
        return f"{start} Its IDs are like {ids[0]}." if ids else start

    @cached_property
    def _loaded(self) -> dict[str, list[_Entry]]:
        try:
            loaded = self._data.loaded
        except UnavailableError:
            return {}
        training, entries = loaded.fit_data.training, []
        tune = {example.id for example in training.tune}
        for split in _SPLITS:
            part = getattr(loaded.dataset, split)
            for image in part.images:
                name = "tune" if split == "train" and image.id in tune else split
                track, gold = part.tracks[image.id], part.labels.get(image.id)
                entries.append(_Entry(image.id, name, track, gold, image))
        is_text = TASKS[self._data.run.manifest.task].label_is_text
        for extra in training.train:
            if extra.id not in loaded.dataset.train.labels:
                image = ImageFile(id=extra.id, path=extra.path, digest=extra.digest)
                gold = extra.caption if is_text else extra.concepts
                entries.append(_Entry(extra.id, "train", "original", gold, image))
        return _by_id(entries)

    @cached_property
    def _by_digest(self) -> dict[str, _Entry]:
        entries = [entry for same in self._loaded.values() for entry in same]
        return {e.file.digest: e for e in reversed(entries) if isinstance(e.file, ImageFile)}

    @cached_property
    def _rest(self) -> dict[str, list[_Entry]]:
        if (folder := self._data.folder) is None:
            return {}
        entries: list[_Entry] = []
        for track in TRACKS:
            of_track = replace(folder, track=track, tests_on_both=False)
            for split in _SPLITS:
                with suppress(ClefkitError):  # A faulty part must not hide the others.
                    entries += self._listed(of_track, split)
        loaded = {(entry.id, entry.track) for same in self._loaded.values() for entry in same}
        return _by_id(entry for entry in entries if (entry.id, entry.track) not in loaded)

    def _listed(self, folder: DataFolder, split: SplitName) -> list[_Entry]:
        found, cache = folder.images(split), self._data.predictor.cache
        labels = {} if split == "test" else folder.labels(split)

        def read(key: str) -> ImageFile:
            inspection = Inspection(cache.root, cache.reporter)
            [image] = inspection.images([key], found.paths([key]), folder.root)
            inspection.raise_faults(self._skip)
            return image

        return [
            _Entry(key, split, track, labels.get(key), partial(read, key))
            for key, track in found.ids.items()
        ]


def _by_id(entries: Iterable[_Entry]) -> dict[str, list[_Entry]]:
    found = defaultdict(list)
    for entry in entries:
        found[entry.id].append(entry)
    return dict(found)


def _readings(text: str) -> list[tuple[str, str | None]]:
    """Return each ID that the text may mean, with the split that it names."""
    split, _, rest = text.partition(":")
    named = [(rest, split)] if rest and split in get_args(SplitName) else []
    return [
        (key, of) for whole, of in [(text, None), *named] for key in (whole, without_ending(whole))
    ]


def _closest(key: str, ids: list[str]) -> str | None:
    """Return the likeliest ID: one that ends in the same number, or else one spelled alike."""
    if number := re.search(r"0*(\d+)$", key):
        ending = re.compile(rf"(?<!\d)0*{number[1]}$")
        if same := [other for other in ids if other.endswith(number[1]) and ending.search(other)]:
            return get_close_matches(key, same[:_COMPARED], n=1, cutoff=0)[0]
    at = bisect(ids := sorted(ids), key)
    return next(iter(get_close_matches(key, ids[max(0, at - _COMPARED) : at + _COMPARED])), None)
