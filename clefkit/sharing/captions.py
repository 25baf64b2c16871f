"""Looks for training captions in the files of fitted models, whichever plugin wrote them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from clefkit.data.tables.text import ZIP_ERRORS
from clefkit.errors import ClefkitError
from clefkit.local.source import CODE
from clefkit.pipeline.loading import open_extra
from clefkit.pipeline.stored_run import edition_of
from clefkit.scoring.editions import open_data_of
from clefkit.sharing.gathering import GatheredRun
from clefkit.sharing.index import files_in
from clefkit.store.runs import Run
from clefkit.store.steps import StepCache

_FIRST_WORDS = 20
"""A caption is known by this many words, as a plugin may store it cut short."""
_PHRASE = 4
"""A caption of fewer words counts only where it is a whole string: any text might contain it."""
_FEWEST_SENTENCES = 5
"""A model's settings may have a prompt or two, and seldom this many."""
_MAX_TEXT_BYTES = 2**29
_ARRAYS = (".npy", ".npz", ".safetensors")
Words = tuple[str, ...]


def find_captions(
    runs: Sequence[GatheredRun], cache: StepCache
) -> tuple[dict[str, int], list[str]]:
    """Return how many training captions each model holds, and why some may have been missed."""
    counts, unchecked = {}, []
    # Taggers, and the stages after them, are never given a caption.
    for one in (one for one in runs if one.run.manifest.task == "captions"):
        known = _KnownCaptions(_captions_of(one.run, cache))
        if not known.by_start:
            unchecked.append(
                f"the captions of '{one.name}' are not at {one.run.data_folder} to compare with, "
                "so any list of sentences was counted"
            )
        records = {f"fit/{record.fit_key}": record for record in one.run.manifest.records}
        for name, step in one.steps.items():
            record = records.get(name)
            model = f"{record.label if record else step.kind} of '{one.name}'"
            is_bundled = record is None or record.package == "clefkit"
            count, doubt = known.search(
                step.folder / "model" if record else step.folder, is_bundled
            )
            if count:
                counts[model] = count
            if doubt:
                unchecked.append(f"{model} {doubt}")
        # The copy of a plugin's code has the small data files that it read.
        copied = (one.run.folder / name for name in one.run.manifest.files if name.startswith(CODE))
        if found := known.among(file for file in copied if file.is_file()):
            counts[f"the code of '{one.name}'"] = len(found)
    return counts, unchecked


class _KnownCaptions:
    def __init__(self, captions: Iterable[str]) -> None:
        self.by_start: dict[Words, set[Words]] = defaultdict(set)
        for words in map(_words, captions):
            if len(words) > 1:  # Any vocabulary has a caption of one word.
                self.by_start[words[:_PHRASE]].add(words[:_FIRST_WORDS])

    def search(self, folder: Path, is_bundled: bool) -> tuple[int, str | None]:
        """Return the number of captions in a folder's files, and why that may be too low."""
        found: set[Words] = set()
        sentences: set[str] = set()
        doubt = None
        for name in files_in(folder):
            if (strings := _strings_in(folder / name)) is None:
                doubt = f"has a file of an unknown format, {name}"
                continue
            if not strings and not is_bundled and name.endswith(_ARRAYS):
                doubt = doubt or f"could have stored them as numbers, in {name}"
            found.update(caption for text in strings for caption in self._within(text))
            if not name.endswith((".md", ".jinja")):  # Model cards and chat templates.
                sentences.update(text for text in strings if len(text.split()) >= _PHRASE)
        if len(sentences) < _FEWEST_SENTENCES:
            return len(found), doubt
        if self.by_start and not found:
            return 0, f"holds {len(sentences):,} sentences that the data does not have now"
        # A plugin may have cleaned the captions, so that only some are as in the data.
        return max(len(found), len(sentences)), doubt

    def among(self, files: Iterable[Path]) -> set[Words]:
        texts = (text for file in files if file.suffix != ".py" for text in _strings_in(file) or ())
        return {caption for text in texts for caption in self._within(text)}

    def _within(self, text: str) -> Iterator[Words]:
        words = _words(text)
        for at in range(max(1, len(words) - _PHRASE + 1)):
            for caption in self.by_start.get(words[at : at + _PHRASE], ()):
                if words[at : at + len(caption)] == caption:
                    yield caption


def _captions_of(run: Run, cache: StepCache) -> list[str]:
    """Valid is included, as a final fit or a merged split trains on it."""
    captions: list[str] = []
    with suppress(ClefkitError, OSError):
        if run.data_folder.exists():
            # An edition that came with the run is code, which an export does not execute.
            is_local = run.manifest.edition_source
            edition = None if is_local else edition_of(run)
            main = open_data_of(run, "captions", cache, edition)
            extra = [path for one in run.manifest.data.extra if (path := Path(one.path)).is_dir()]
            for folder in (main, *open_extra(extra, main)):
                for split in ("train", "valid"):
                    captions += map(str, folder.labels(split).values())
    return captions


def _words(text: str) -> Words:
    return tuple(re.findall(r"\w+", text.lower()))


def _strings_in(file: Path) -> list[str] | None:
    """Return None for a file that is not text, tensors or arrays. No pickle is opened."""
    if file.suffix == ".safetensors":
        return []
    try:
        if file.suffix == ".npy":
            return _strings_of_array(np.load(file, mmap_mode="r", allow_pickle=False))
        if file.suffix == ".npz":
            with np.load(file, allow_pickle=False) as arrays:
                return [text for name in arrays for text in _strings_of_array(arrays[name])]
        if file.stat().st_size > _MAX_TEXT_BYTES:
            return None
        text = file.read_text(encoding="utf-8-sig")
    except (*ZIP_ERRORS, TypeError):  # Among them is the ValueError for bytes that are not UTF-8.
        return None
    if "\0" in text:
        return None
    try:
        return list(_strings_of_json(json.loads(text)))
    except (ValueError, RecursionError):
        return text.splitlines()


def _strings_of_array(array: Any) -> list[str]:
    if not isinstance(array, np.ndarray) or array.dtype.kind == "V":
        raise TypeError("Not a plain array.")
    values = array.ravel().tolist() if array.dtype.kind in "SU" else []
    return [one.decode(errors="replace") if isinstance(one, bytes) else one for one in values]


def _strings_of_json(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings_of_json(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in ("id2label", "label2id") and not _is_concept_name(key, item):
                yield key
                yield from _strings_of_json(item)


def _is_concept_name(key: str, value: Any) -> bool:
    """Like the names of a backbone's classes, these read as short captions."""
    return isinstance(value, str) and bool(re.fullmatch(r"C[0-9]+", key))
