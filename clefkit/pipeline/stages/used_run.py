"""What the stages of a run need of the finished runs that they use."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

from clefkit.api import FinishedRun, ImageFile
from clefkit.pipeline.stages.fit_data import FitData
from clefkit.store.manifest import StageRecord
from clefkit.store.seen_images import SeenImages

Fold: TypeAlias = tuple[int, int]
"""The number of the fold that a k-fold member holds out, and k."""


class UsedRun(FinishedRun):
    """A finished run, with the methods that only the core calls."""

    @property
    @abstractmethod
    def seen_images(self) -> SeenImages: ...

    @property
    @abstractmethod
    def as_stored(self) -> FinishedRun: ...

    @property
    @abstractmethod
    def records(self) -> list[StageRecord]: ...

    @abstractmethod
    def covers(self, images: Sequence[ImageFile]) -> bool: ...

    @abstractmethod
    def unseen(self, data: FitData, fold: Fold | None, fit: bool) -> "UsedRun | None":
        """Return a fit of the run that has seen none of the images that `data` holds out.

        That is the stored one, its first fit, or else a new one, which is None unless `fit` is
        set. With `fold`, a new one has only the run's members of that fold, if it has such.
        """
