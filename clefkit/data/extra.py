"""`--extra-train`: labelled images from another data set, added to the train split only."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from clefkit.api import Example, ImageFile
from clefkit.data.cases import CaseClue, read_clues
from clefkit.data.dataset import Inspection, labelled_split
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.sources import as_lines, sources_of
from clefkit.data.duplicates import Sketchbook, find_copies
from clefkit.data.tables.findings import bullets
from clefkit.store.manifest import ExtraRecord
from clefkit.tasks import TASKS


def load_extra(
    folder: DataFolder,
    number: int,
    known: Sequence[Sequence[ImageFile]],
    concepts: Collection[str],
    skip_bad_images: bool,
    book: Sketchbook,
) -> tuple[list[Example], list[CaseClue], ExtraRecord]:
    """Return the folder's train and valid examples and their clues, less copies of `known`."""
    cache = folder.cache
    inspection = Inspection(cache.root, cache.reporter, book.add)
    splits = {name: labelled_split(folder, name, inspection) for name in ("train", "valid")}
    inspection.raise_faults(skip_bad_images, f"The extra data {folder.root}")
    examples = [
        replace(example, id=extra_id(number, name, example.id))
        for name, split in splits.items()
        for example in split.examples()
    ]
    is_copy = find_copies(examples, known, cache, book)
    new = [examples[at] for at in np.flatnonzero(~is_copy)]
    kept = new if TASKS[folder.task].label_is_text else _with_concepts(new, set(concepts))
    record = ExtraRecord(
        path=str(folder.root),
        added=len(kept),
        copies=len(examples) - len(new),
        without_concepts=len(new) - len(kept),
        unreadable=sum(len(split.unreadable) for split in splits.values()),
    )
    labelled = [source for source in sources_of(folder, ()) if source.split in ("train", "valid")]
    cache.reporter.note(f"Extra training data: {record}{bullets(as_lines(labelled))}")
    if not kept:
        cache.reporter.warn(f"The extra data {folder.root} adds no image to training.")
    digests = {example.digest for example in kept}
    clues = read_clues(folder, {name: split.readable for name, split in splits.items()})
    own = [clue._replace(split=f"extra{number}") for clue in clues if clue.digest in digests]
    return kept, own, record


def extra_id(number: int, split: str, image_id: str) -> str:
    """Return an extra image's new ID. Its own may recur in the main set or in its other split."""
    return f"extra{number}_{split}_{image_id}"


def _with_concepts(examples: Sequence[Example], concepts: set[str]) -> list[Example]:
    """Keep only these concepts. Drop images left with none: they would teach empty predictions."""
    narrowed = (
        replace(example, concepts=tuple(cui for cui in example.concepts if cui in concepts))
        for example in examples
    )
    return [example for example in narrowed if example.concepts]
