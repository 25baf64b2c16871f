"""Estimates the time to the first upload, without yet decoding more than a few images."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from clefkit.api import Reporter
from clefkit.data.discovery.directory import Directory, ZipDirectory
from clefkit.data.discovery.images import SplitImages
from clefkit.data.discovery.sources import require_training_files
from clefkit.data.duplicates import Sketchbook, seconds_to_compare
from clefkit.data.ids import is_image_name
from clefkit.data.scan import seconds_to_scan
from clefkit.loader.running import running_plugins
from clefkit.pipeline.job import (
    data_of,
    extra_folders_of,
    open_with_edition,
    stated_data_of,
    stated_files,
)
from clefkit.pipeline.loading import open_extra
from clefkit.pipeline.recipe.recipe import unpacked
from clefkit.pipeline.trial import NotCachedError, TrialCache
from clefkit.store.files import explaining_failed_writes
from clefkit.store.runs import CACHE
from clefkit.store.steps import StepCache

_SAMPLE = 96
_PASSES = 18
"""The first upload reads, scores and writes the rows in about so many times their listing."""
_SECONDS_TO_FIT = 4
"""The part that does not grow with the data: importing torch, and fitting the baseline."""


@running_plugins()
def seconds_to_first_upload(recipe: Mapping[str, Any], runs: str, reporter: Reporter) -> float:
    stated, cache = unpacked(recipe), StepCache(Path(runs) / CACHE, reporter)
    with explaining_failed_writes(Path(runs)):
        root, start = data_of(stated, cache), time.perf_counter()
        _, named = stated_files(stated, stated_data_of(stated))
        main, _ = open_with_edition(stated, root, named, cache)
        splits = []
        for folder in (main, *open_extra(extra_folders_of(stated), main)):
            require_training_files(folder)
            splits += [folder.images(split) for split in ("train", "valid") if folder.rows(split)]
        labelled = sum(len(split.ids) for split in splits)
        splits.append(main.images("test"))
        listing = time.perf_counter() - start
        checking = [_seconds_to_check(split, cache) for split in splits]
    comparing = seconds_to_compare(labelled**2 / 2) if any(checking[:-1]) else 0
    return _SECONDS_TO_FIT + _PASSES * listing + sum(checking) + comparing


def _seconds_to_check(split: SplitImages, cache: StepCache) -> float:
    """Estimate the time to unpack and decode those of a split's images that are not cached."""
    ids = [image_id for image_id in split.ids if image_id in split.folders]
    sample, start = ids[:: max(1, len(ids) // _SAMPLE)], time.perf_counter()
    packed = {folder for folder in split.folders.values() if _is_in_a_zip(folder, cache)}
    paths: list[Path] = []
    for folder in packed:
        names = [name for name in folder.names if is_image_name(name)][:_SAMPLE]
        paths += map(folder.unpack(names).joinpath, names)
    unpacking = time.perf_counter() - start
    if not packed:
        paths = [files[0] for files in split.paths(sample).values()]
    seconds = unpacking * bool(packed) + seconds_to_scan(paths, cache.root, Sketchbook().add)
    return seconds * len(ids) / max(1, len(paths))


def _is_in_a_zip(folder: Directory, cache: StepCache) -> bool:
    if not isinstance(folder, ZipDirectory):
        return False
    try:
        return not replace(folder, cache=TrialCache(cache, None)).image_folder
    except NotCachedError:
        return True
