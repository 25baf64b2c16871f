"""Makes a run's heat maps: each member's by gradients or occlusion, mixed by their shares."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from clefkit.analysis.explaining.occlusion import Floats, occlusion_maps, stand_ins
from clefkit.analysis.explaining.regions import normalised
from clefkit.analysis.explaining.results import MemberShare, Method
from clefkit.analysis.explaining.targets import Targets
from clefkit.api import BackboneOptions, ImageFile, Predictions, RemoteCaptioner
from clefkit.pipeline.stages.chain import Chain
from clefkit.pipeline.stages.keys import images_key
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.pipeline.stored_run import RunOutput
from clefkit.store.keys import digest


class Heat(NamedTuple):
    values: Floats
    methods: frozenset[Method]


Maps = list[Heat | None]
"""One image's map for each target. None where nothing that reads pixels has a share."""
Advance = Callable[[int], None]


class ExplainedMember:
    """A tagger, a captioner or a file of predictions."""

    def __init__(self, stage: Stage[Any], output: Output) -> None:
        self.stage = stage
        self._output = output

    @cached_property
    def reads_pixels(self) -> bool:
        plugin = self.stage.plugin
        if isinstance(plugin, BackboneOptions | RemoteCaptioner):
            return not (isinstance(plugin, BackboneOptions) and plugin.embeddings)
        return _depends_on_pixels(self._output, lambda copy: self.stage.predict([copy], []))

    def predict_copies(self, image: ImageFile, copies: Sequence[ImageFile]) -> Output:
        if self.reads_pixels:
            return self.stage.predict(copies, [])
        # It may find its rows by ID, and the copies have IDs of their own.
        return _select(self._output, [image] * len(copies), as_if=copies)

    def heat_maps(self, wanted: Sequence[Targets], advance: Advance) -> Iterator[Maps]:
        with self.stage.context() as context:
            for targets in wanted:
                if (maps := targets.gradient_maps(self.stage, context)) is not None:
                    yield _heat(maps, "gradients")
                elif self.reads_pixels:
                    found = occlusion_maps(targets.image, partial(self.scores, targets))
                    yield _heat(list(found), "occlusion")
                else:
                    yield [None] * len(targets)
                advance(1)

    def scores(self, targets: Targets, copies: Sequence[ImageFile]) -> Floats:
        if (own := targets.own_scores(self.stage, copies)) is not None:
            return own
        return targets.member_scores(self.predict_copies(targets.image, copies))


class ExplainedRun:
    """A run, with its predictions for the images to explain. A member may be a run too."""

    def __init__(self, chain: Chain, outputs: Sequence[Output]) -> None:
        self.chain = chain
        self.outputs = outputs
        self._members = [
            ExplainedRun(output.chain, output.outputs)
            if isinstance(output, RunOutput)
            else ExplainedMember(stage, output)
            for stage, output in zip(chain.members, outputs, strict=False)
        ]
        self._shares: dict[str, Floats] = {}

    @property
    def models(self) -> list[ExplainedMember]:
        """The members, with a run's own members in place of each run."""
        nested = (
            [member] if isinstance(member, ExplainedMember) else member.models
            for member in self._members
        )
        return [model for models in nested for model in models]

    @cached_property
    def reads_pixels(self) -> bool:
        """Whether any stage reads pixels. A later one may, as the synthesizer can."""
        if any(model.reads_pixels for model in self.models):
            return True
        return _depends_on_pixels(self.outputs[-1], lambda copy: self.chain.predict([copy])[-1])

    def outputs_for(self, image: ImageFile) -> list[Output]:
        return [_select(output, [image], as_if=[image]) for output in self.outputs]

    def predict_copies(self, image: ImageFile, copies: Sequence[ImageFile]) -> Output:
        outputs = self._outputs_for_copies(image, copies)
        return RunOutput(outputs[-1].id, outputs[-1].predictions, self.chain, outputs)

    def scores(self, targets: Targets, copies: Sequence[ImageFile]) -> Floats:
        """Return the run's scores for copies of the targets' image."""
        if targets.averages_members and any(model.reads_pixels for model in self.models):
            by_member = [member.scores(targets, copies) for member in self._members]
            return np.asarray(np.mean(by_member, axis=0))
        return targets.run_scores(self.chain, self._outputs_for_copies(targets.image, copies))

    def member_shares(self, targets: Targets) -> list[list[MemberShare]]:
        """Return each target's members, or none if the run has only one."""
        found: list[list[MemberShare]] = [[] for _ in range(len(targets))]
        if len(self._members) == 1 or not targets:
            return found
        outputs, shares = self.outputs_for(targets.image), self._shares_in(targets)
        for stage, output, own in zip(self.chain.members, outputs, shares.tolist(), strict=False):
            scores = targets.member_scores(output)[0].tolist()
            rows = zip(found, scores, targets.predicted_by(output.predictions), own, strict=True)
            for members, score, has_it, share in rows:
                members.append(
                    MemberShare(member=stage.label, score=score, predicted=has_it, share=share)
                )
        return found

    def heat_maps(self, wanted: Sequence[Targets], advance: Advance) -> Iterator[Maps]:
        """Yield each image's maps, calling `advance` once for each image and each of `models`."""
        # Member by member, so that only one model is loaded at a time.
        by_member = [list(member.heat_maps(wanted, advance)) for member in self._members]
        for targets, maps in zip(wanted, zip(*by_member, strict=True), strict=True):
            if not any(map(any, maps)) and self.reads_pixels:
                found = occlusion_maps(targets.image, partial(self.scores, targets))
                yield _heat(list(found), "occlusion")
            else:
                shares = self._shares_in(targets).T
                yield [_mixed(*pair) for pair in zip(zip(*maps, strict=True), shares, strict=True)]

    def _shares_in(self, targets: Targets) -> Floats:
        """Return members x targets. A target's shares sum to 1, or are all 0."""
        if targets.image.id not in self._shares:
            parts = targets.contributions(self.chain, self.outputs_for(targets.image))
            self._shares[targets.image.id] = parts / parts.sum(axis=0).clip(min=1e-30)
        return self._shares[targets.image.id]

    def _outputs_for_copies(self, image: ImageFile, copies: Sequence[ImageFile]) -> list[Output]:
        members = [member.predict_copies(image, copies) for member in self._members]
        return self.chain.predict(copies, members)


def _heat(maps: Sequence[ArrayLike], method: Method) -> Maps:
    return [Heat(normalised(values), frozenset([method])) for values in maps]


def _mixed(maps: Sequence[Heat | None], shares: Floats) -> Heat | None:
    """Return the members' maps, weighted by their shares.

    If no member has a share, as in a phrase that a post-processor wrote, all count alike.
    """
    weights = shares if shares.any() else np.ones_like(shares)
    used = [(heat, weight) for heat, weight in zip(maps, weights, strict=True) if heat and weight]
    if not used:
        return None
    values = normalised(np.sum([weight * heat.values for heat, weight in used], axis=0))
    return Heat(values, frozenset(method for heat, _ in used for method in heat.methods))


def _select(output: Output, images: Sequence[ImageFile], as_if: Sequence[ImageFile]) -> Output:
    """Return the rows of `images`, as the output for the images `as_if`."""
    predictions = replace(output.predictions.of(images), images=as_if)
    if isinstance(output, RunOutput):
        within = [_select(inner, images, as_if) for inner in output.outputs]
        output = replace(output, outputs=within)
    return replace(output, id=digest([output.id, images_key(as_if)]), predictions=predictions)


def _depends_on_pixels(known: Output, predict: Callable[[ImageFile], Output]) -> bool:
    """Say whether other pixels change a prediction, so that no plugin has to declare it.

    Two images are tried, as one might just match all its stand-ins.
    """
    images = known.predictions.images
    results = [_result(known.predictions, row) for row in range(len(images))]
    other = next((row for row, result in enumerate(results) if result != results[0]), 0)
    for row in {0, other}:
        with closing(stand_ins(images[row])) as copies:
            if any(_result(predict(copy).predictions, 0) != results[row] for copy in copies):
                return True
    return False


def _result(predictions: Predictions[Any], row: int) -> object:
    scores, candidates = predictions.scores, predictions.candidates
    values = scores and scores.values[row].tobytes()
    return predictions.labels[row], candidates and candidates[row], values
