"""The training images and the runs' fitted models, for the sections that need more than labels."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from clefkit.api import Reporter
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.splits import SplitOptions
from clefkit.errors import ClefkitError, UnavailableError
from clefkit.output import SilentReporter
from clefkit.pipeline.loading import LoadedData, load_data
from clefkit.pipeline.recipe.recipe import Recipe
from clefkit.pipeline.stored_run import StoredRun
from clefkit.pipeline.trial import TrialCache
from clefkit.store.runs import Run, cache_of
from clefkit.store.steps import StepCache


@dataclass(frozen=True)
class RunModels:
    folder: DataFolder
    _loaded: dict[object, LoadedData | str] = field(default_factory=dict)

    def data(self, run: Run | None) -> LoadedData:
        """Return the data as it is now, with the run's track and split."""
        split = Recipe.load(run.folder).split if run else SplitOptions()
        track = run.manifest.data.track if run else self.folder.track
        if (
            key := (track, split.model_copy(update={"folds": 1, "final": False}))
        ) not in self._loaded:
            listing = copy.copy(self.folder.listing)
            listing.cache = self.cache(None)
            folder = replace(self.folder, listing=listing, track=track)
            try:
                self._loaded[key] = load_data(folder, [], split, skip_bad_images=True)
            except ClefkitError as error:
                self._loaded[key] = str(error)  # Finding the fault again may take minutes.
        if isinstance(loaded := self._loaded[key], str):
            raise UnavailableError(loaded)
        return loaded

    def cache(self, run: Run | None) -> StepCache:
        """Return the run's cache. It repeats none of the build's notes and warnings."""
        own = self.folder.cache
        return StepCache(cache_of(run) if run else own.root, _ProgressOnly(own.reporter))

    def stored(self, run: Run, *, may_compute: bool = False) -> StoredRun:
        """Return the run's models. Unless they may compute it, a step raises `NotCachedError`."""
        cache = real = self.cache(run)
        if not may_compute:
            cache = TrialCache(real, None)
            cache.splits = real.splits
        return StoredRun(run.folder, cache)


class _ProgressOnly(SilentReporter):
    def __init__(self, shown: Reporter) -> None:
        self._shown = shown

    def progress(
        self, description: str, total: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        return self._shown.progress(description, total)
