"""The denoiser: Kaliosis et al., AUEB NLP Group at ImageCLEFmedical Caption 2023, section 3.2.3."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import model_validator

from clefkit.api import Citation, Context, PostProcessor, Predictions, TrainingData
from clefkit.nn import Source, TextToText
from clefkit_plugins.bibliography import AUEB_2023, works


class Denoiser(TextToText, PostProcessor):
    """A sequence-to-sequence model, trained to turn each draft into its reference caption.

    It reads only the draft, so it cannot add what the captioner missed. A captioner writes better
    captions for its training images than for new ones, and a denoiser trained on those would trust
    it too much. So the drafts are cross-fitted, and a second denoiser reuses those fits.

    `init` starts from a run's denoiser, synthesizer or fuser, and skips `pretrain_epochs`.
    Characters of the training captions that the model's vocabulary lacks are added to it.
    """

    name = "denoiser"

    def citations(self) -> list[Citation]:
        return super().citations() + works(AUEB_2023)

    def stores_captions(self) -> bool:
        return False

    def fit(
        self, data: TrainingData, drafts: Predictions[str], folder: Path, context: Context
    ) -> None:
        self.train_on(data, _sources(drafts.of([*data.train, *data.tune])), folder, context)

    def revise(self, drafts: Predictions[str], folder: Path, context: Context) -> Iterable[str]:
        return self.write_from(_sources(drafts), folder, context)


class Bart(Denoiser):
    """`denoiser` on BART-large, which gave the best captions of the 2023 paper.

    It needs a GPU in practice. The paper gives no learning rate, so `lr` is clefkit's.
    """

    name = "bart"
    model: str = "facebook/bart-large"
    lr: float = 3e-5


class ClinicalBart(Bart):
    """`bart`, first trained to restore the reference captions from five kinds of noise.

    They are BART's: sentence permutation, rotation, span masking, token masking and token deletion.
    In each epoch, each caption gets a fresh draw of one or more.
    """

    name = "clinical-bart"
    pretrain_epochs: int = 3


class T5(Denoiser):
    """`denoiser` on T5-small, which can be trained on a CPU.

    The 2023 paper gives neither the size of its T5 nor a learning rate, so both are clefkit's.
    """

    name = "t5"
    model: str = "google-t5/t5-small"
    lr: float = 5e-4


class ClinicalT5(Denoiser):
    """`denoiser` on Clinical-T5, from your own copy: clinical-t5:weights=FOLDER.

    PhysioNet gives the model only to credentialed users, at physionet.org/content/clinical-t5. The
    fine-tuned weights are stored in `runs/.cache`, so check its terms before you share that folder
    or export the run.
    """

    name = "clinical-t5"
    model: str = "Clinical-T5"
    lr: float = 1e-4

    @model_validator(mode="after")
    def _check_folder(self) -> Self:
        if not self.init and not isinstance(self.weights, Path):
            raise ValueError(
                "Clinical-T5 is given only to credentialed users of PhysioNet: download it from "
                "physionet.org/content/clinical-t5 and name a model's folder with weights=FOLDER"
            )
        return self


def _sources(drafts: Predictions[str]) -> list[Source]:
    return [Source((draft,)) for draft in drafts.labels]
