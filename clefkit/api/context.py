"""What the core gives a plugin for one cached step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from clefkit.api.metric import Metric
from clefkit.api.records import ImageFile
from clefkit.api.reporter import Reporter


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
    def metric(self, spec: str) -> Metric:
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
