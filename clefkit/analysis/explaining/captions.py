"""Says how a run scores a caption's phrases: by their probability, or by who has their words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clefkit.analysis.explaining.occlusion import Floats
from clefkit.analysis.explaining.phrases import Phrase
from clefkit.analysis.explaining.targets import Targets, checked_array, overrides_only_prediction
from clefkit.api import Context, Ensembler, ImageFile, PhraseGradients, Predictions
from clefkit.pipeline.member_runs import RunOutput
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.stage import Output, Stage


@dataclass(frozen=True)
class PhraseTargets(Targets):
    caption: str
    phrases: Sequence[Phrase]
    # The final caption keeps a phrase or loses it, so most boxes would tie.
    averages_members = True

    def __len__(self) -> int:
        return len(self.phrases)

    def member_scores(self, output: Output) -> Floats:
        return np.stack([self._shares(some).mean(axis=0) for some in _candidates(output)])

    def run_scores(self, chain: Chain, outputs: Sequence[Output]) -> Floats:
        return self._shares(outputs[-1].predictions.labels)

    def predicted_by(self, predictions: Predictions[Any]) -> list[bool]:
        return [phrase.is_in(predictions.labels[0]) for phrase in self.phrases]

    def contributions(self, chain: Chain, outputs: Sequence[Output]) -> Floats:
        members = outputs[: len(chain.members)]
        return np.vstack([self.member_scores(one) for one in members])

    def gradient_maps(self, stage: Stage[Any], context: Context) -> list[Floats] | None:
        if (plugin := _with_gradients(stage)) is None:
            return None
        maps = plugin.phrase_maps(self.image, self.caption, self._spans, stage.model, context)
        return (
            None if maps is None else list(checked_array(maps, len(self), 3, "phrase_maps", stage))
        )

    def own_scores(self, stage: Stage[Any], images: Sequence[ImageFile]) -> Floats | None:
        if (plugin := _with_gradients(stage)) is None:
            return None
        with stage.context() as step:
            found = plugin.phrase_probabilities(
                images, self.caption, self._spans, stage.model, step
            )
        return checked_array(found, len(images), 2, "phrase_probabilities", stage)

    @property
    def _spans(self) -> list[tuple[int, int]]:
        return [phrase.spans[0] for phrase in self.phrases]

    def _shares(self, captions: Sequence[str]) -> Floats:
        shares = [[phrase.share_in(caption) for phrase in self.phrases] for caption in captions]
        return np.array(shares, dtype=np.float32)


def draft_of(chain: Chain, outputs: Sequence[Output]) -> str:
    """Return the first image's caption as it was before any post-processor."""
    is_ensemble = any(isinstance(stage.plugin, Ensembler) for stage in chain.stages)
    output = outputs[len(chain.members) if is_ensemble else 0]
    if isinstance(output, RunOutput):
        return draft_of(output.chain, output.outputs)
    return str(output.predictions.labels[0])


def other_candidates(chain: Chain, outputs: Sequence[Output]) -> list[str]:
    """Return the first image's candidates but the draft, which is no evidence for itself."""
    offered = [one for output in outputs[: len(chain.members)] for one in _candidates(output)[0]]
    if (draft := draft_of(chain, outputs)) in offered:
        offered.remove(draft)
    return [caption for caption in offered if caption]


def _with_gradients(stage: Stage[Any]) -> PhraseGradients | None:
    if isinstance(stage.plugin, PhraseGradients) and not overrides_only_prediction(
        stage, "phrase_maps", "caption"
    ):
        return stage.plugin
    return None


def _candidates(output: Output) -> Sequence[Sequence[str]]:
    if isinstance(output, RunOutput):
        by_member = map(_candidates, output.outputs[: len(output.chain.members)])
        return [[one for some in own for one in some] for own in zip(*by_member, strict=True)]
    return output.predictions.candidates or [[label] for label in output.predictions.labels]
