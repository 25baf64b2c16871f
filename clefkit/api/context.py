"""How library and plugin code speaks to the user, and what the core lends to a step."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from clefkit.api.records import ImageFile

if TYPE_CHECKING:
    from clefkit.api.metric import Metric

_log = logging.getLogger("clefkit")


class Reporter:
    """Receives notes, warnings and progress. This one logs to the `clefkit` logger."""

    def note(self, message: str) -> None:
        """Say what is happening."""
        _log.info(message)

    def warn(self, message: str) -> None:
        """Say that the result may not be what the user expects."""
        _log.warning(message)

    def progress(
        self, description: str, total: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        """Show a bar for a `with` block. Call its value with the number of items just finished."""
        return nullcontext(lambda count: None)


class Context(Reporter, ABC):
    """Handed to a plugin for one step. Its warnings are kept, and repeated on every reuse."""

    @property
    @abstractmethod
    def scratch(self) -> Path:
        """A folder for checkpoints. It outlives a crash, and goes when the step finishes."""

    @property
    @abstractmethod
    def rehearsal(self) -> Mapping[str, Any]:
        """In a final fit on all labelled data, what the first fit recorded; else empty.

        The tune split is then part of `train`, so repeat the choices that were made on it.
        """

    @abstractmethod
    def metric(self, spec: str) -> "Metric":
        """Return the metric that a SPEC names, such as `bertscore:model=roberta-base`."""

    @abstractmethod
    def whole_splits(self, images: Sequence[ImageFile]) -> Sequence[Sequence[ImageFile]]:
        """Return the data set's splits that hold these images, and a list of any that none holds.

        Work that is shared for whole splits also serves every fold and every other seed.
        """

    @abstractmethod
    def record(self, **facts: Any) -> None:
        """Keep JSON values with the step. Those of `fit` appear in the run's manifest."""

    def record_model(
        self,
        name: str,
        weights: Literal["pretrained", "local", "random", "fallback"],
        *,
        repository: str | None = None,
    ) -> None:
        """Say which weights a model got. `clefkit.nn.pretrained_or_none` does so for you.

        `fallback` is random weights for want of the hub, which the next build tries again.
        `repository` is the hub's `OWNER/NAME` that was read: a new revision redoes the step.
        """

    @abstractmethod
    def shared(
        self, kind: str, key: Mapping[str, Any], work: "Callable[[Path, Context], None]"
    ) -> Path:
        """Return a folder that `work` fills once for every caller with this `kind` and `key`.

        The key holds JSON values, and all that the result depends on. A `Path` in it stands for
        the content of that file or folder. Treat the returned folder as read-only.
        """

    @abstractmethod
    def has_shared(self, kind: str, key: Mapping[str, Any]) -> bool:
        """Say whether `shared` would find its folder ready."""
