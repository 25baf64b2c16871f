"""A finished run as the value of an option, as in `encoder=@RUN`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import CoreSchema, core_schema

from clefkit.api.plugin import Plugin
from clefkit.api.records import ImageFile, Predictions, Task, TrainingData


@dataclass(frozen=True, kw_only=True)
class FittedModel:
    """A plugin with its options, and the folder that its `fit` wrote. The folder is read-only."""

    plugin: Plugin
    folder: Path


class FinishedRun(ABC):
    """The type of an option that takes `@RUN`. clefkit opens the run that the user names.

    Cache keys depend on the run's fitted models, not its name. In `fit`, copy what prediction
    needs into your own folder, as the run may be deleted later.
    """

    @property
    @abstractmethod
    def task(self) -> Task: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes whenever the run's predictions could."""

    @property
    @abstractmethod
    def members(self) -> Sequence[FittedModel]:
        """The run's taggers or captioners, in order."""

    @property
    def stages(self) -> Sequence[FittedModel]:
        """Every fitted plugin of the run: its members, its ensembler and its post-processors."""
        return self.members

    @property
    @abstractmethod
    def data(self) -> TrainingData:
        """The run's training data, read again from its data folder. Save what you need of it."""

    @abstractmethod
    def predict_unseen(self, images: Sequence[ImageFile]) -> Predictions[Any]:
        """Like `predict`, but an image of the run's train split gets a cross-fitted prediction.

        It comes from a refit without that image, so a model that learns from these predictions
        sees the errors that it will meet on new images.
        """

    @abstractmethod
    def predict(self, images: Sequence[ImageFile]) -> Predictions[Any]:
        """Return the predictions of the run's last stage."""

    @abstractmethod
    def __str__(self) -> str:
        """Return `@RUN`, as a user would type it."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        def check(value: object) -> FinishedRun | str:
            # An instance in a recipe holds the text, and the build opens the run.
            if isinstance(value, FinishedRun) or (isinstance(value, str) and value.startswith("@")):
                return value
            raise ValueError("should name a finished run, as @RUN")

        as_text = core_schema.to_string_ser_schema(when_used="json-unless-none")
        return core_schema.no_info_plain_validator_function(check, serialization=as_text)
