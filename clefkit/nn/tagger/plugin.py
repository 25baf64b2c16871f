"""`TorchTagger` and `BackboneTagger`: the base classes of the taggers that train a torch module.

Only their methods import torch, so that listing plugins stays quick.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Never, Self, final

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from clefkit.api import (
    BackboneOptions,
    Citation,
    ConceptGradients,
    Concepts,
    Context,
    ImageFile,
    Plugin,
    PoolingKind,
    PretrainedModel,
    Tagger,
    TaggerOptions,
    TrainingData,
    UsageError,
    backbone_names,
    cite,
    fitted_options,
    init_member,
    require_peft,
)
from clefkit.api.backbones import CHOOSE_THE_BACKBONE, DEFAULT_GEM_POWER, GEM
from clefkit.api.citations import lacks_own_embedding
from clefkit.api.idle import in_effect, replaces
from clefkit.api.plugin import inherited_options
from clefkit.api.returns import returned
from clefkit.api.runs import authors_options
from clefkit.api.tagging import LOSS_OPTIONS, FinetuneOptions, lora_rank_of
from clefkit.api.training import IMAGENET, InputSize, PixelMean, PixelStd
from clefkit.loader.spec import format_value

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor, nn

    from clefkit.nn.tagger.init_model import InitModel
    from clefkit.nn.tagger.network import TaggerNetwork

_NEED_PIXELS = ("rotate", "crop", "brightness", "contrast", "learn_gem_power")


class TorchTagger(FinetuneOptions, TaggerOptions, ConceptGradients, Tagger):
    """A tagger that trains, stores and runs the module of its `make_network`.

    It has the training options of the bundled taggers. Replace `make_loss` or `make_optimizer` to
    change more. An inherited option that your replacement leaves unused is refused.

    - `backbone_lr`, `finetune=none` and `finetune=lora` apply to the submodule called `backbone`.
      If there is none, `finetune` takes any timm or transformers model in the module, less its
      classifier. No features are cached, so every epoch runs the whole module. If your class
      declares and reads a field called `finetune` or `lora_rank`, clefkit ignores that field.
    - To freeze a part yourself, call its `requires_grad_(False)`. Its BatchNorm statistics then
      stay fixed too.
    - `pixel_mean` and `pixel_std` default to those of a whole timm model in the module, or else
      ImageNet's. State them if you keep only some of its layers. They are stored with the fit.
    - `init=@RUN` carries over that run's `image_size`, its pixel statistics and your own fields.
    - A module that was made outside the class, as in another cell, is copied for each fit.
    """

    image_size: InputSize = 224
    pixel_mean: PixelMean = "auto"
    pixel_std: PixelStd = "auto"

    @abstractmethod
    def make_network(self, concepts: Concepts, pretrained: bool) -> "nn.Module":
        """Return a module that maps images to logits, with a column for each CUI of `concepts`.

        Its input is float32, images x 3 x `image_size` x `image_size`: RGB, stretched to a square
        and scaled from 0 to 1, minus `pixel_mean`, divided by `pixel_std`. `forward` runs on the
        module's device, under autocast. clefkit applies the sigmoid.

        This is called before training, and again before prediction. Fetch pretrained weights only
        if `pretrained` is true. It is false when stored weights will replace them: in prediction,
        and with `init`.

        Before training, clefkit tries the module on two random images. It refuses another shape,
        probabilities, and trainable weights that get no gradient, as behind `detach()`.
        """

    def make_loss(self, data: TrainingData) -> "Callable[[Tensor, Tensor], Tensor]":
        """Return a function or module from logits and targets to the batch's mean loss.

        Both are float32, images x concepts. The default is the loss that the option `loss` names.

        A module moves to the device with the network.
        """
        from clefkit.nn.tagger.losses import concept_loss

        return partial(concept_loss, self)

    def idle_options(self) -> dict[str, str]:
        own_loss = replaces(self, "make_loss", "concept_loss")
        keys = chain(["loss"], *LOSS_OPTIONS.values()) if own_loss else ()
        why = "has no effect, as the class's make_loss replaces the loss"
        return super().idle_options() | dict.fromkeys(keys, why)

    def carried_options(self) -> dict[str, Any]:
        """Return the options of `init`'s tagger that shaped its network.

        The image options stay as they are if this class has defaults of its own for them.
        """
        if (start := init_member(self, self._can_start_from)) is None:
            return {}
        own = type(self).model_fields
        others = (TorchTagger.model_fields, type(start.plugin).model_fields)
        is_same = start.plugin.name == self.name
        return (authors_options(start.plugin, TorchTagger) if is_same else {}) | {
            key: getattr(start.plugin, key)
            for key in ("image_size", *IMAGENET)
            if own[key].default in [fields[key].default for fields in others]
        }

    def find_init(self, context: Context) -> "InitModel | None":
        """Return the model that the option `init` names. Refuse a run with none that suits."""
        from clefkit.nn.tagger.init_model import InitModel

        if self.init is None:
            return None
        return InitModel.find(self.init, self, self._can_start_from, context)

    def prepare(self, context: Context) -> None:
        if lora_rank_of(self):
            require_peft()
        self.find_init(context)

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        self.fit_from(self.find_init(context), data, folder, context)

    def fit_from(
        self, start: "InitModel | None", data: TrainingData, folder: Path, context: Context
    ) -> None:
        """Fit one network into `folder`, from the weights of `start` if there is one."""
        from clefkit.nn.tagger import training

        network = self._new_network(start, data, context)
        training.fit(network, start, data, folder, context)

    def score(
        self, images: Sequence[ImageFile], folder: Path, context: Context
    ) -> Iterable["ArrayLike"]:
        from clefkit.nn.tagger import training

        return training.score(self._fitted_network, self.tta, images, folder, context)

    def concept_maps(
        self, image: ImageFile, columns: Sequence[int], folder: Path, context: Context
    ) -> "ArrayLike | None":
        from clefkit.nn.tagger import training

        return training.concept_maps(self._fitted_network, image, columns, folder, context)

    def _can_start_from(self, other: Plugin) -> bool:
        return isinstance(other, TorchTagger) and not isinstance(other, BackboneTagger)

    def _new_network(
        self, start: "InitModel | None", data: TrainingData, context: Context
    ) -> "TaggerNetwork":
        from clefkit.nn.tagger.network import WholeNetwork

        network = WholeNetwork(self, data.concepts, start.folder if start else None)
        network.user.record_statistics(context)
        if inherited_options(self).finetune != "whole":
            network.freeze_backbone()
        if lora_rank_of(self):
            network.lora_targets()  # This refuses a backbone without attention, before any epoch.
        return network

    def _fitted_network(self, folder: Path) -> "TaggerNetwork":
        from clefkit.nn.tagger.network import WholeNetwork

        return WholeNetwork.load(self, folder)


class BackboneTagger(BackboneOptions, TorchTagger):
    """A tagger that trains the module of its `make_head` on a frozen or fine-tuned backbone.

    It has every option of `cnn` except `hidden` and `dropout`. With `freeze=true`, the features are
    standardised, and cached together with those of other taggers.

    `init=@RUN` needs a run whose `make_head` comes from a class of the same name. From any other
    run, take the backbone with `encoder=@RUN`. Your own fields carry over unless you state them.
    Add those that must not differ to `head_options`.
    """

    head_options: ClassVar[tuple[str, ...]] = ("pooling", "gem_power")
    """The options without which a trained head is useless. `init` refuses other values."""

    # A backbone has pixel statistics of its own, so these are no options here.
    pixel_mean: ClassVar[Literal["auto"]] = "auto"  # type: ignore[misc]
    pixel_std: ClassVar[Literal["auto"]] = "auto"  # type: ignore[misc]

    freeze: bool = False
    """The same as finetune=none. Features are computed once, for all members on this backbone."""
    freeze_layers: int = Field(default=0, ge=0, le=1_000)
    """Freeze the backbone's first N layers. Only layers with weights count."""
    pooling: PoolingKind = "auto"
    """`gem` is the generalised mean. `auto` is the model's `own` embedding, or else `gem`."""
    gem_power: float = Field(default=DEFAULT_GEM_POWER, ge=1)
    """GeM's power: 1 gives mean pooling, and a high power approaches max pooling."""
    learn_gem_power: bool = False
    """Train GeM's power, starting from `gem_power`."""

    @abstractmethod
    def make_head(self, width: int, concepts: Concepts) -> "nn.Module":
        """Return a module from pooled features, images x `width`, to a logit for each concept.

        If its last layer is an `nn.Linear` with an output for each concept, the bias starts at the
        concepts' base rates. For a loss or scores of its own, return a `clefkit.nn.TaggerHead`.
        """

    def starting_tensors(self, data: TrainingData, context: Context) -> "dict[str, Tensor]":
        """Return keyword arguments for `make_head` that come from the data, such as embeddings.

        The head must keep each as a parameter or buffer of that name: in prediction, `make_head`
        gets the stored one. If one has a row for each concept, that must be its first axis.
        """
        return {}

    @final
    def make_network(self, concepts: Concepts, pretrained: bool) -> Never:
        raise TypeError("A BackboneTagger's network is its backbone and `make_head`.")

    @classmethod
    def _with_synonyms(cls, options: dict[str, Any]) -> dict[str, Any]:
        if cls._hidden.keys() & {"freeze", "finetune"}:
            return options
        if "finetune" in options:
            return {"freeze": options["finetune"] == "none"} | options
        with suppress(KeyError, ValidationError):
            is_frozen = TypeAdapter(bool).validate_python(options["freeze"])
            return options | {"finetune": "none" if is_frozen else "whole"}
        return options

    @model_validator(mode="before")
    @classmethod
    def _agree_on_freezing(cls, options: Any) -> Any:
        """Give `freeze` and `finetune` the same meaning, also where a class changes one default."""
        if not isinstance(options, dict):
            return options
        own, usual = cls.model_fields, BackboneTagger.model_fields
        keys: list[str] = [key for key in ("freeze", "finetune") if key in own]
        defaults = {key: own[key].default for key in keys if own[key].default != usual[key].default}
        if (stated := options.get("embeddings")) and stated != "none":
            defaults = {"freeze": True}
        # What is added counts as stated, and would win over a recipe's settings.
        implied = cls._with_synonyms(defaults).items()
        added = {key: value for key, value in implied if key in own and value != own[key].default}
        return added | cls._with_synonyms(options)

    @model_validator(mode="after")
    def _check_backbone(self) -> Self:
        is_linked = not self._hidden.keys() & {"freeze", "finetune"}
        if is_linked and self.freeze != (self.finetune == "none"):
            raise ValueError(
                f"freeze={format_value(self.freeze)} contradicts finetune={self.finetune}, as "
                "freeze=true means finetune=none: leave one of them out"
            )
        if self.embeddings and not self.freeze:
            trains = "finetune=lora" if lora_rank_of(self) else "freeze=false"
            raise ValueError(f"{trains} needs a backbone and pixels, which embeddings replace")
        if self._has_several_backbones and not self.freeze:
            raise ValueError(
                f"backbone={self.backbone} names several backbones, which cannot be trained: use "
                "freeze=true, or name one"
            )
        if self.pooling == "auto" and (self.learn_gem_power or self.gem_power != DEFAULT_GEM_POWER):
            # Only GeM has a power. Copies and later runs, which may not learn it, must pool alike.
            vars(self)["pooling"] = "gem"
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.pooling not in ("auto", "gem"):
            idle |= dict.fromkeys(("gem_power", "learn_gem_power"), "matters only with pooling=gem")
        if self.freeze:
            why = "needs a backbone that is trained, not a frozen one"
            idle |= dict.fromkeys(("backbone_lr", "freeze_layers"), why)
        if self.embeddings:
            why = "needs a backbone and pixels, which embeddings replace"
            idle |= dict.fromkeys((*_NEED_PIXELS, "gem_power", "freeze_layers", "tta", "init"), why)
        elif self.init:
            why = f"has no effect with init={self.init}, which brings its own backbone"
            idle |= dict.fromkeys((*CHOOSE_THE_BACKBONE, "encoder"), why)
        elif self._has_several_backbones:  # Each view of `tta` has cached features of its own.
            why = "has no effect with several backbones, whose features are computed once"
            idle |= dict.fromkeys(_NEED_PIXELS, why)
        return idle

    def carried_options(self) -> dict[str, Any]:
        if self.embeddings:
            return {}
        if (start := init_member(self, self._can_start_from)) is None:
            return super().carried_options()
        carried = fitted_options(start.plugin, (*CHOOSE_THE_BACKBONE, *self.head_options))
        return authors_options(start.plugin, BackboneTagger) | carried

    def models(self) -> list[PretrainedModel]:
        return self.stated_backbone(weights=self.init or self.encoder or self.weights)

    def citations(self) -> list[Citation]:
        source = self.init or self.encoder
        name = self.carried_options().get("backbone", "") if source else self.backbone
        names = backbone_names(name, "required")
        is_gem = in_effect(self, "pooling") == "auto" and any(map(lacks_own_embedding, names))
        return super().citations() + (cite(GEM) if is_gem else [])

    def find_init(self, context: Context) -> "InitModel | None":
        """Return the model that `init` names. Refuse options under which it is of no use."""
        from clefkit.nn import Pooling, kept_encoder

        if (start := super().find_init(context)) is None:
            return None
        stored = fitted_options(start.plugin, ("backbone", "pooling", *self.head_options))
        now, then = (
            Pooling(kind, otherwise="gem").kinds_in(kept_encoder(start.folder))
            for kind in (self.pooling, stored["pooling"])
        )
        if now == then:  # `auto` is another name for one of the others.
            stored["pooling"] = self.pooling
        elif len(set(then)) == 1:
            stored["pooling"] = then[0]
        used = [key for key in self.head_options if key in stored.keys() - self.idle_options()]
        if keys := [key for key in used if getattr(self, key) != stored[key]]:
            wanted = ",".join(f"{key}={format_value(stored[key])}" for key in keys)
            raise UsageError(
                f"init={self.init} needs the head that it was trained with: give {wanted}. "
                f"To take only its backbone, use encoder={self.init}."
            )
        # A preset, such as `effnet`, is named after its backbone.
        usual = BackboneOptions.model_fields["backbone"].default
        if self.backbone not in (stored["backbone"], usual):
            raise UsageError(
                f"init={self.init} brings its own backbone, so it cannot start one of "
                f"{self.backbone}."
            )
        return start

    def prepare(self, context: Context) -> None:
        from clefkit.nn.backbones.stand_ins import concatenated_widths
        from clefkit.nn.tagger.backbone_network import Body

        if lora_rank_of(self):
            require_peft()
        encoder = self._starting_encoder(self.find_init(context), context)
        # Loading refuses too many frozen layers, and several backbones that have to see pixels.
        if lora_rank_of(self):
            Body(self, encoder).lora_targets(self)
        elif self.freeze_layers or concatenated_widths(encoder):
            Body(self, encoder)

    def _can_start_from(self, other: Plugin) -> bool:
        """Say whether the same class defines both heads: by name, as a run has its own copy."""
        is_alike = isinstance(other, BackboneTagger)
        return is_alike and _head_class(other) == _head_class(self)

    def _new_network(
        self, start: "InitModel | None", data: TrainingData, context: Context
    ) -> "TaggerNetwork":
        from clefkit.nn.tagger.backbone_network import BackboneNetwork, Body

        tensors = self.starting_tensors(data, context)
        returned(self, "starting_tensors", tensors, Mapping, "a dict of tensors by name")
        body = Body(self, self._starting_encoder(start, context), probe=bool(lora_rank_of(self)))
        if self.freeze and body.backbone:
            context.note("With augmentation or learn_gem_power, a frozen backbone runs each epoch.")
        body.fit_scaling(data.train, context)
        return BackboneNetwork(self, data.concepts, body, tensors)

    def _fitted_network(self, folder: Path) -> "TaggerNetwork":
        from clefkit.nn.tagger.backbone_network import BackboneNetwork

        return BackboneNetwork.load(self, folder)

    def _starting_encoder(self, start: "InitModel | None", context: Context) -> Path:
        from clefkit.nn.backbones.encoders import fetch_encoder, kept_encoder

        if start:
            return kept_encoder(start.folder)
        is_whole = not (self.freeze or self.freeze_layers or lora_rank_of(self))
        return fetch_encoder(self, context, to_train=is_whole)

    @property
    def _has_several_backbones(self) -> bool:
        names = backbone_names(self.backbone, self.init or self.encoder or self.weights)
        return len(names) > 1 and not self.embeddings


def _head_class(tagger: Plugin) -> str:
    return next(cls.__name__ for cls in type(tagger).__mro__ if "make_head" in vars(cls))
