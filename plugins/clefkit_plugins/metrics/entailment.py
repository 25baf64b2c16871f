"""An open stand-in for AlignScore, on any cross-encoder for natural language inference (NLI)."""

from collections.abc import Sequence

from pydantic import Field

from clefkit.api import Reporter
from clefkit_plugins.metrics.hub import fetch_model
from clefkit_plugins.metrics.support import SupportByModel
from clefkit_plugins.metrics.text import CompareFn


class Entailment(SupportByModel):
    """The mean probability that the reference entails each sentence of the caption.

    An unofficial, open stand-in for `alignscore`. The texts are not cleaned, and an empty caption
    scores 0. A vague caption, such as `An image.`, scores high unless `informative` is on.

    A pair holds at most 512 tokens, but no token is dropped: a longer reference is read in
    overlapping chunks, of which the best counts. A sentence of over half that length counts as
    several.

    It matches transformers, run a pair at a time, to 1.4e-6 with the real nli-MiniLM2-L6-H768 and
    nli-deberta-v3-xsmall (36 pairs) and bart-large-mnli (24).
    """

    name = "entailment"

    model: str = Field(default="cross-encoder/nli-MiniLM2-L6-H768", min_length=1)
    """An NLI classifier in the format of transformers: a name on the hub, or a folder."""
    label: str = "auto"
    """The class that means entailment, such as LABEL_1. `auto` takes the one whose name begins
    with `entail`."""

    def model_sources(self) -> dict[str, str]:
        return {"model": self.model}

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        folder = fetch_model(self.model, reporter)
        from clefkit_plugins.metrics.entailment_network import EntailmentScorer

        return EntailmentScorer(folder, self.label).compare
