"""Decodes a batch as the options ask: by sampling, or by beam search."""

from collections.abc import Sequence

from clefkit.api import DecodingOptions
from clefkit.nn.generation.beam_search import Guide, beam_search
from clefkit.nn.generation.hypotheses import Hypothesis
from clefkit.nn.generation.sampling import sample
from clefkit.nn.generation.step import Step, VocabularyInfo


def search(
    step: Step,
    batch_size: int,
    vocabulary: VocabularyInfo,
    options: DecodingOptions,
    seeds: Sequence[Sequence[int]] = (),
    guide: Guide | None = None,
) -> list[list[Hypothesis]]:
    """Return each image's captions, best first: from `sample` if the options ask, else by beams."""
    if options.samples:
        return sample(step, seeds, vocabulary, options)
    return beam_search(step, batch_size, vocabulary, options, guide)
