"""The `multitask` tagger: a softmax head for the modality, and a sigmoid head for the rest.

Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, section 3.1.2.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, Field

from clefkit.api import Concepts, Context, TrainingData, UsageError
from clefkit_plugins.taggers.cnn import Cnn

if TYPE_CHECKING:
    from clefkit_plugins.taggers.multitask_head import MultitaskHead


def _each_once(modalities: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(modalities)) < len(modalities):
        raise ValueError("name each modality once")
    return modalities


Modalities = Annotated[
    tuple[str, ...], Field(min_length=1, max_length=1_000), AfterValidator(_each_once)
]
USUAL_MODALITIES = ("C1306645", "C0040405", "C0024485", "C0041618")


class Multitask(Cnn):
    """One backbone with two heads: a softmax over the modalities, and sigmoids for the rest.

    It is section 3.1.2 of Kaliosis et al. (2023). The softmax has a further class, "none", and an
    image with two modalities has a target of 0.5 for each.

    With `weight_step`, `modality_weight` moves after each epoch from the second on, in favour of
    the head whose training loss rose more or fell less, in relative terms. If both rose, it moves
    half as far. The tune loss keeps the initial weight, so that epochs can be compared. The heads
    share only the backbone, so with `freeze=true` the weight hardly matters.
    """

    name = "multitask"

    warmup_steps: int = 50
    modalities: Modalities = USUAL_MODALITIES
    """The CUIs of the modalities. The default is X-ray, CT, MRI and ultrasound."""
    modality_weight: float = Field(default=0.5, gt=0, lt=1)
    """The weight of the modality head's loss. The other head's loss gets 1 minus this."""
    weight_step: float = Field(default=0.0, ge=0, lt=1)
    """Adapt `modality_weight` by this fraction after each epoch, such as 0.1; 0 keeps it fixed."""

    def make_head(self, width: int, concepts: Concepts) -> "MultitaskHead":
        from clefkit_plugins.taggers.multitask_head import MultitaskHead

        columns = modality_columns(self.modalities, concepts)
        others = [column for column in range(len(concepts)) if column not in columns]
        return MultitaskHead(
            modality=self.feed_forward(width, len(columns) + 1),  # The last class is "none".
            rest=self.feed_forward(width, len(others)),
            modality_columns=columns,
            other_columns=others,
            weight=self.modality_weight,
            step=self.weight_step,
            epochs=self.epochs,
        )

    def fit(self, data: TrainingData, folder: Path, context: Context) -> None:
        check_modalities(self.name, self.modalities, data.concepts, context)
        super().fit(data, folder, context)


def modality_columns(modalities: Sequence[str], concepts: Concepts) -> list[int]:
    """Return the position in `concepts` of each modality that is among them."""
    return [concepts.index(cui) for cui in modalities if cui in concepts]


def check_modalities(
    tagger: str, modalities: Sequence[str], concepts: Concepts, context: Context
) -> None:
    """Name the modalities that the data lacks, and refuse data that has none."""
    absent = ", ".join(cui for cui in modalities if cui not in concepts)
    if not modality_columns(modalities, concepts):
        raise UsageError(
            f"'{tagger}' needs modalities, but the training data has none of {absent}. "
            "Give this data set's modalities with modalities=CUI,CUI."
        )
    if absent:
        # A data set need not have all the usual modalities, but a stated one may be mistyped.
        tell = context.note if modalities == USUAL_MODALITIES else context.warn
        tell(f"'{tagger}' leaves out the modalities that the data lacks: {absent}.")
