"""Systems: the four kinds of plugin that make predictions.

Each has a `fit` that writes what it learned into a folder, and a prediction method that only
reads that folder and yields one result for each image, in order.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Never, final

from pydantic import Field

from clefkit.api.backbones import BackboneOptions, each_backbone
from clefkit.api.context import Context
from clefkit.api.decisions import DecisionRule
from clefkit.api.idle import replaces
from clefkit.api.models import Precision, PretrainedModel
from clefkit.api.plugin import Plugin
from clefkit.api.records import (
    Concepts,
    ConceptScores,
    ImageFile,
    Label,
    Predictions,
    Task,
    TrainingData,
)
from clefkit.api.training import PrecisionOptions, TrainingOptions

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class System(Plugin):
    """The base of taggers, captioners, ensemblers and post-processors.

    `fit` writes all that it learns into `folder`, as arrays, JSON or safetensors and never as
    pickles. Prediction only reads that folder, and needs no network except in a `RemoteCaptioner`.
    An image's result must not depend on the other images, as a large split is predicted in several
    calls.

    A build first calls `fit` and prediction on a few images, with `context.is_trial` set. On
    several devices every process runs `fit`, and only the main process's folder is kept.
    """

    tasks: ClassVar[tuple[Task, ...]]
    """The tasks that the plugin serves: `("concepts",)`, `("captions",)` or both."""

    def idle_options(self) -> dict[str, str]:
        own_rule = isinstance(self, DecisionRule) and replaces(self, "tune")
        keys = DecisionRule.model_fields if own_rule and replaces(self, "assign") else ()
        why = "has no effect, as the plugin's `tune` and `assign` replace the decision rule"
        return super().idle_options() | dict.fromkeys(keys, why)

    def models(self) -> Sequence[PretrainedModel | str]:
        """Return the pretrained models that `prepare` fetches and `fit` loads.

        `doctor` and `run show` list them, and the manifest records where their weights came from. A
        plain name is only listed. With `BackboneOptions`, the default is the backbone, so add to
        `super().models()`. Options of type `Path` or `FinishedRun`, and models that go through
        `clefkit.nn.pretrained_or_none`, are reported anyway.
        """
        return self.stated_backbone() if isinstance(self, BackboneOptions) else ()

    def stores_captions(self) -> bool | None:
        """Say whether `fit` writes training captions into its folder, which an export would share.

        The default, None, means that it may.
        """
        return None

    def metrics(self) -> Sequence[str]:
        """Return the SPECs passed to `context.metric`. If such a metric changes, `fit` reruns."""
        return ()

    def prepare(self, context: Context) -> None:
        """Fetch or check what `fit` needs. A run prepares all its plugins before it trains any."""


def stated_precision(plugin: Plugin) -> Precision | None:
    """Return the plugin's option `precision`, if it inherits that from clefkit."""
    if isinstance(plugin, PrecisionOptions | TrainingOptions | BackboneOptions):
        return plugin.precision
    return None


def stated_models(plugin: System) -> list[PretrainedModel]:
    """Return the plugin's `PretrainedModel`s. If it gives only names, return the default's."""
    stated = [model for model in plugin.models() if isinstance(model, PretrainedModel)]
    return stated or (plugin.stated_backbone() if isinstance(plugin, BackboneOptions) else [])


def fetched_names(plugin: System) -> list[str]:
    """Return the names of the plugin's models that come from the hub."""
    fetched = (
        model
        for model in stated_models(plugin)
        # Even with random weights, a transformers model needs its config.
        if model.weights in ("required", "optional")
        or (model.auto_class and model.weights == "none")
    )
    names = [part.name for model in fetched for part in each_backbone(model) if part.name]
    return list(dict.fromkeys(names + [name for name in plugin.models() if isinstance(name, str)]))


class Member(System):
    """A tagger or captioner: a system that predicts from images alone.

    Take all randomness from `seed`. To sample while predicting, also seed each image by its
    `original_digest`, so that its result does not depend on the other images.
    """

    seed: int = Field(default=0, ge=0, lt=2**31)
    """The random seed. Copies of one member, and its folds, count up from it."""

    @abstractmethod
    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        """Learn from `data`, and write all that prediction needs into `folder`."""


class Tagger(DecisionRule, Member):
    """Scores each concept for each image. Define `fit` and `score`.

    The inherited `DecisionRule` turns the scores into labels, so a new rule trains nothing. For a
    rule of your own, replace `tune` and `assign`. Later stages find the scores in
    `Predictions.scores`.
    """

    kind = "tagger"
    tasks = ("concepts",)

    min_count: int = Field(default=1, ge=1, le=1_000_000)
    """Learn only the concepts that occur in at least this many training images."""

    @abstractmethod
    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable["ArrayLike"]:
        """Yield a row for each image: a score from 0 to 1 for each of `TrainingData.concepts`."""


class Captioner(Member):
    """Writes a caption for each image. Define `fit` and `caption`.

    Later stages find all of an image's candidates in `Predictions.candidates`. A captioner that
    sends the images to a server must inherit `RemoteCaptioner`.
    """

    kind = "captioner"
    tasks = ("captions",)

    @abstractmethod
    def caption(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable[str | Sequence[str]]:
        """Yield for each image a caption, or several candidates with the best first."""


class Ensembler(System):
    """Merges the predictions of a run's members. Set `tasks`, and define `combine`.

    `members` has one `Predictions` for each member, in the run's order. To merge taggers' scores
    and keep the decision rules, subclass `ScoreEnsembler` instead.
    """

    kind = "ensembler"

    def check_members(self, count: int) -> None:
        """Raise `UsageError` if the options do not suit `count` members. Runs before training."""

    def needs_tune(self) -> bool:
        """Say whether `fit` needs the members' predictions for the tune split.

        A member given as a file may lack them. If one does and this is False, `fit` gets no rows.
        """
        return True

    def fit(
        self,
        data: TrainingData,
        members: Sequence[Predictions[Any]],
        folder: Path,
        context: Context,
    ) -> None:
        """Learn from the members' predictions for `data.tune`. A fixed rule needs no `fit`.

        Each member's rows are in the order of `data.tune`, whose examples have the gold labels.
        Write what prediction needs into `folder`. With `DraftOptions`, the rows of `data.train`
        come first.
        """

    @abstractmethod
    def combine(
        self, members: Sequence[Predictions[Any]], folder: Path, context: Context
    ) -> Iterable[Label]:
        """Yield one label for each image. Every member has the same images in the same order.

        A label is a caption, or a collection of CUIs with the most confident first.
        """


class ScoreEnsembler(DecisionRule, Ensembler):
    """Merges the members' scores. Define `merge`, and `fit` if there is something to learn.

    The inherited `DecisionRule` is tuned on the merged scores of the tune split, and turns them
    into labels.
    """

    tasks = ("concepts",)

    @abstractmethod
    def merge(
        self, members: Sequence[Predictions[Concepts]], folder: Path, context: Context
    ) -> ConceptScores:
        """Return scores from 0 to 1 for the members' images, with the same columns every time.

        Members may score different concepts, so align their columns by CUI, for example on the
        `data.concepts` that `fit` has saved. A member with only labels has None as its `scores`.
        """

    @final
    def combine(self, members: Sequence[Predictions[Any]], folder: Path, context: Context) -> Never:
        """Raise `TypeError`. Define `merge` instead."""
        raise TypeError("A ScoreEnsembler's labels come from `merge`, `tune` and `assign`.")


class DraftOptions(Plugin):
    """The options of a `PostProcessor` or `Ensembler` that learns from drafts of `data.train`.

    Drafts are the earlier stages' predictions. `fit` then gets them for both train and tune, and
    can separate the two with `Predictions.of`.
    """

    drafts: Literal["cross-fitted", "in-sample"] = "cross-fitted"
    """`cross-fitted` drafts come from models that never saw the image; `in-sample` is cheaper."""
    draft_folds: int = Field(default=2, ge=2, le=100)
    """The number of folds for cross-fitted drafts. Each fold fits the earlier stages once more."""

    def idle_options(self) -> dict[str, str]:
        keys = ["draft_folds"] if self.drafts == "in-sample" else []
        return super().idle_options() | dict.fromkeys(keys, "matters only with drafts=cross-fitted")


class PostProcessor(System):
    """Revises drafts: the predictions of the stage before it. Set `tasks`, and define `revise`."""

    kind = "post-processor"

    def fit(
        self, data: TrainingData, drafts: Predictions[Any], folder: Path, context: Context
    ) -> None:
        """Learn from the drafts for `data.tune`. A fixed rule needs no `fit`.

        The drafts are in the order of `data.tune`, whose examples have the gold labels. Write what
        prediction needs into `folder`. With `DraftOptions`, the drafts of `data.train` come first.
        """

    @abstractmethod
    def revise(self, drafts: Predictions[Any], folder: Path, context: Context) -> Iterable[Label]:
        """Yield one label for each image: a caption, or CUIs with the most confident first."""
