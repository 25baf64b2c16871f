"""BLEURT: Sellam et al. 2020, with the distilled checkpoints of Pu et al. 2021."""

from collections.abc import Sequence
from importlib.util import find_spec

from clefkit.api import Citation, LeaderboardColumn, Reporter, UnavailableError
from clefkit_plugins.bibliography import works
from clefkit_plugins.metrics.hub import fetch_model
from clefkit_plugins.metrics.text import CompareFn, PreparedMetric


class Bleurt(PreparedMetric):
    """A learned rating of the cleaned caption against the cleaned reference, about 0 to 1.

    A pair is cut at 512 tokens. Two empty texts score 1, where the organisers' scorer has no rule
    for them.

    MedBLEURT, named for 2027, is probably the ClinicalBLEURT of Ben Abacha et al. (2023), a
    fine-tuned BLEURT-20. To use it, convert its checkpoint to the format of bleurt-pytorch and pass
    `model=FOLDER`.

    It matches bleurt-pytorch to 2.4e-7 with a tiny random model. The loader follows that project's
    source code, and has read neither the published files nor ClinicalBLEURT.
    """

    name = "bleurt"
    # A regression has no strict bounds. These are wide of any mean, and still catch a percentage.
    leaderboard_column = LeaderboardColumn("BLEURT", low=-2, high=2)
    cheap = False

    model: str = "lucadiliello/BLEURT-20-D12"
    """A BLEURT-20 model in the format of bleurt-pytorch: a name on the hub, or a folder."""

    def model_sources(self) -> dict[str, str]:
        return {"model": self.model}

    def citations(self) -> list[Citation]:
        return super().citations() + works("sellam2020bleurt")

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        if find_spec("sentencepiece") is None:
            raise UnavailableError(
                "BLEURT's tokenizer needs the package sentencepiece: pip install sentencepiece"
            )
        folder = fetch_model(
            self.model,
            reporter,
            weights=("model.safetensors", "pytorch_model.bin"),
            settings=("config.json", "spm.model"),
        )
        from clefkit_plugins.metrics.bleurt_network import BleurtScorer

        return BleurtScorer(folder).compare
