"""The systems of the two papers, with their published scores and conclusions. See papers.py."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from clefkit import Recipe

Part = Literal["whole", "outside", "task"]
"""All of train; the half that stands in for CSIRO's outside data; and the other half."""


@dataclass(frozen=True)
class System:
    name: str
    """The name of its run."""
    title: str
    recipe: Recipe
    small: Mapping[str, Any] = field(default_factory=dict)
    """The settings in which the small size differs from the paper's."""
    published: tuple[str, ...] = ()
    """The paper's score on each of the table's metrics, where it is known."""
    part: Part = "whole"
    needs: tuple[str, ...] = ()
    """The runs that it starts from."""


class Claim(NamedTuple):
    """The claim that `system` minus `other` is above or below a bound."""

    text: str
    system: str
    other: str
    metric: str
    side: Literal["above", "below"] = "above"
    bound: float = 0.0


@dataclass(frozen=True)
class Table:
    title: str
    metrics: tuple[str, ...]
    systems: Sequence[System]
    """The baseline comes first. Systems of the part `outside` are built, and get no row."""
    claims: Sequence[Claim]


def _changed(bundled: str, **changes: Any) -> Recipe:
    return Recipe.load(bundled).model_copy(update=changes)


_SMALL_CNN = {"image_size": 96, "epochs": 3}


def _tagger(name: str, spec: str, *published: str, title: str = "") -> System:
    recipe = _changed("aueb-2023-concepts", taggers=[spec], ensemble=None)
    return System(name, title or f"`{name}`", recipe, _SMALL_CNN, published)


def _vote(name: str, *published: str) -> System:
    recipe = _changed("aueb-2023-concepts", ensemble=name)
    return System(name, f"`{name}` of those three", recipe, _SMALL_CNN, published)


_MEMBERS = ("effnet", "effnet-v2", "densenet")
_PLAIN = "contrastive:mixed=false,learn_k=true"
AUEB_CONCEPTS = Table(
    "AUEB 2023, concepts",
    ("f1",),
    [
        System("frequent", "`frequent`, the baseline", Recipe(taggers=["frequent"])),
        _tagger("effnet", "effnet", "0.5174"),
        _tagger("effnet-v2", "effnet-v2"),
        _tagger("densenet", "densenet"),
        _vote("union", "0.5222"),
        _vote("intersection"),
        _vote("majority"),
        _tagger("multitask", "multitask", "0.4802 (development)"),
        _tagger("plain", _PLAIN, "0.4423", title=f"`{_PLAIN}`, the plain form"),
        _tagger("mixed", "contrastive", "0.5092", title="`contrastive`, the mixed form"),
        _tagger("per-modality", "per-modality"),
    ],
    [
        *(Claim(f"The union beats `{member}`", "union", member, "f1") for member in _MEMBERS),
        Claim("The mixed form beats the plain", "mixed", "plain", "f1"),
    ],
)

_EVERY_WORD = {"max_vocabulary": None}  # The paper keeps all that occur four times.
_SMALL_RNN = {"max_vocabulary": 2500}
_SHORT = {"train_tokens": 40, "max_tokens": 40}
_SMALL_VIT = {"backbone": "google/vit-base-patch16-224", "image_size": 112}


def _denoiser(name: str, small: Mapping[str, Any], *published: str) -> System:
    # With the plugin's name on each, the drafts are the captions of the row `cnn-rnn`.
    settings = {"epochs": 1, "source_tokens": 48, **_SHORT, **small}
    return System(
        name,
        f"`{name}` on `cnn-rnn`",
        _changed("aueb-2023-captions", post=[name], settings=_EVERY_WORD),
        _SMALL_RNN | {f"denoiser.{key}": value for key, value in settings.items()},
        published,
    )


_SMALL_BART = {"model": "facebook/bart-base", "lr": 1e-4}
AUEB_CAPTIONS = Table(
    "AUEB 2023, captions",
    ("bertscore", "rouge1"),
    [
        System("constant", "`constant`, the baseline", Recipe(captioners=["constant"])),
        System(
            "cnn-rnn",
            "`cnn-rnn`",
            _changed("aueb-2023-captions", post=[], settings=_EVERY_WORD),
            _SMALL_RNN,
            ("0.6064", "0.2273"),
        ),
        System(
            "vit-gpt2",
            "`vit-gpt2`",
            Recipe(captioners=["vit-gpt2"]),
            _SMALL_VIT
            | {"freeze": True, "rotate": 0, "pool_to": 2, "decoder": "distilbert/distilgpt2"}
            | {"epochs": 1, "batch_size": 8, "lr": 3e-4, **_SHORT},
            ("0.5629", "0.1682"),
        ),
        _denoiser("bart", _SMALL_BART, "0.6170", "0.2130"),
        _denoiser("clinical-bart", _SMALL_BART | {"pretrain_epochs": 1}, "0.6147", "0.2143"),
        _denoiser("t5", {}),
    ],
    [
        Claim("BART raises BERTScore", "bart", "cnn-rnn", "bertscore"),
        Claim("BART lowers ROUGE-1", "bart", "cnn-rnn", "rouge1", "below"),
        Claim("CNN-RNN beats ViT-GPT2 in BERTScore", "cnn-rnn", "vit-gpt2", "bertscore"),
        Claim("CNN-RNN beats ViT-GPT2 in ROUGE-1", "cnn-rnn", "vit-gpt2", "rouge1"),
    ],
)

# The training is that of the paper's section 3.2. Unlike the paper's, the head also reads the mean
# patch beside the class token, and images are scaled to the square instead of being cropped.
_MEDICAL_ENCODER = (
    "cnn:backbone=google/vit-base-patch16-384,hidden=none,dropout=0,pooling=mean,stop_on=micro-f1,"
    "lr=5e-5,lr_decay=1,warmup_steps=10000,weight_decay=0.01,batch_size=64,patience=5,epochs=200"
)
_SELF_CRITICAL = "loss=scst,reward=bleu,lr=1e-7,warmup_steps=0,batch_size=8,train_tokens=32"
_FEW_STEPS = {"epochs": 2, "min_epochs": 0, "warmup_steps": 20, "lr_decay": 0.1}
_SMALL_TRAINING = _FEW_STEPS | _SHORT | {"freeze": True, "batch_size": 8, "lr": 1e-4, "beams": 1}
_SMALL_MODEL = {"decoder": "google-bert/bert-base-uncased", "short_side": None, "pool_to": 2}
_SMALL_CSIRO = _SMALL_VIT | _SMALL_MODEL | _SMALL_TRAINING
# With an epoch on each half, a pre-trained model has taken as many steps as the others.
_ONE_EPOCH = {"epochs": 1}
LITTLE = 0.02
"""A gain in BLEU that is no longer little: each of these steps moved the paper's by less."""


def _csiro(options: str) -> Recipe:
    return Recipe(captioners=[f"vit-pubmedbert:{options}"])


CSIRO = Table(
    "CSIRO 2021",
    ("bleu",),
    [
        System(
            "task-constant",
            "`constant`, the baseline",
            Recipe(captioners=["constant"]),
            part="task",
        ),
        System(
            "vit-pubmedbert",
            "`vit-pubmedbert`",
            Recipe.load("csiro-2021"),
            _SMALL_CSIRO,
            ("0.432",),
            "task",
        ),
        System(
            "tagger",
            "The run `tagger`",
            Recipe(taggers=[_MEDICAL_ENCODER], settings={"split.tune": 0.05}),
            _SMALL_VIT
            | _FEW_STEPS
            | _ONE_EPOCH
            | {"freeze_layers": 73, "batch_size": 16, "lr": 1e-3, "backbone_lr": 1e-4},
            part="outside",
        ),
        System(
            "medical-encoder",
            "With `encoder=@tagger`",
            _csiro("encoder=@tagger"),
            _SMALL_MODEL | _SMALL_TRAINING,
            ("0.419",),
            "task",
            ("tagger",),
        ),
        System(
            "outside",
            "The run `outside`",
            Recipe(captioners=["vit-pubmedbert"]),
            _SMALL_CSIRO | _ONE_EPOCH,
            part="outside",
        ),
        System(
            "pre-trained",
            "With `init=@outside`: pre-trained",
            _csiro("init=@outside"),
            _SMALL_TRAINING | _ONE_EPOCH,
            ("0.423",),
            "task",
            ("outside",),
        ),
        System(
            "scst",
            "That, and then `loss=scst`",
            _csiro(f"init=@pre-trained,{_SELF_CRITICAL}"),
            {"freeze": True, "epochs": 1, "batch_size": 32, "lr": 1e-5}
            | {"beams": 1, "max_tokens": 40},
            ("0.426",),
            "task",
            ("pre-trained",),
        ),
    ],
    [
        Claim(f"{step} adds little", system, other, "bleu", "below", LITTLE)
        for step, system, other in (
            ("A medical encoder", "medical-encoder", "vit-pubmedbert"),
            ("Pre-training", "pre-trained", "vit-pubmedbert"),
            ("Self-critical training", "scst", "pre-trained"),
        )
    ],
)

TABLES = (AUEB_CONCEPTS, AUEB_CAPTIONS, CSIRO)
