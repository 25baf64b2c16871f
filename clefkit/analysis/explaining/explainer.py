"""Gathers each image's explanation. A part that lacks its inputs is left out, with the reason."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from clefkit.analysis.explaining.fits import FittedRun
from clefkit.analysis.explaining.heat_maps import ExplainedRun, Maps
from clefkit.analysis.explaining.known_images import KnownImage
from clefkit.analysis.explaining.neighbours import find_neighbours
from clefkit.analysis.explaining.occlusion import WINDOWS
from clefkit.analysis.explaining.regions import RANDOM_BOXES, box_of, measure_faithfulness
from clefkit.analysis.explaining.results import (
    ConceptExplanation,
    GoldConcept,
    HeatMap,
    ImageExplanation,
    Neighbour,
    PhraseExplanation,
)
from clefkit.analysis.explaining.run_data import RunData
from clefkit.analysis.explaining.targets import (
    ConceptTargets,
    PhraseTargets,
    Targets,
    choose_concepts,
    draft_of,
    other_candidates,
    requested_concepts,
)
from clefkit.api import Concepts, ImageFile, NeighbourSearch, RemoteCaptioner
from clefkit.api.cutoffs import calibrated
from clefkit.api.phrases import clinical_phrases
from clefkit.errors import UnavailableError
from clefkit.output import WarningLog
from clefkit.pipeline.results import Curve, run_scores, scored_concepts
from clefkit.pipeline.stored_run import predict_within
from clefkit.store.seen_images import short_digest


class Explainer:
    """Explains a run's predictions for some images, as `concepts` or as `captions`."""

    def __init__(
        self,
        data: RunData,
        fit: FittedRun,
        known: Sequence[KnownImage],
        log: WarningLog,
        *,
        neighbours: int,
        heat_maps: bool | None,
    ) -> None:
        images = [entry.image for entry in known]
        self._data, self._fit, self._images, self._log = data, fit, images, log
        self._known = {entry.image.id: entry for entry in known}
        self._neighbour_count, self._with_maps = neighbours, heat_maps
        predictor = fit.predictor
        predictor.cache.splits.append(images)
        self._labels: dict[str, Any] = predictor.predict(images, "given")[predictor.last]
        self._run = ExplainedRun(predictor.chain, predict_within(predictor.chain, images))
        self._sizes = {image.id: image.open().size for image in images}
        self.left_out: dict[str, str] = {}
        self.similarity = ""
        """What the neighbours are similar in."""

    def concepts(self, requested: Sequence[str]) -> Iterator[ImageExplanation]:
        run, names = self._run, self._data.names
        scored = scored_concepts(run.outputs)
        extra = requested_concepts(requested, scored, names)
        rows = run_scores(run.chain, run.outputs, scored)
        scores = [dict(zip(scored, row.tolist(), strict=True)) for row in rows]
        chosen = [
            choose_concepts(self._labels[image.id], extra, self._gold_concepts(image) or (), own)
            for image, own in zip(self._images, scores, strict=True)
        ]
        wanted = list(map(ConceptTargets, self._images, map(tuple, chosen)))
        curve: Curve = []
        with self._or_left_out("Calibrated confidence"):
            curve = self._data.calibration()
        if not names:
            self.left_out["Concept names"] = "The run's data has no table of them."
        parts = zip(
            wanted, chosen, scores, self._neighbours(), self._heat_maps(wanted), strict=True
        )
        for targets, statuses, own, neighbours, maps in parts:
            values = np.array([own.get(cui, 0) for cui in statuses], dtype=np.float32)
            confidences = calibrated(values, curve).tolist() if curve else [None] * len(values)
            shares, gold = run.member_shares(targets), self._gold_concepts(targets.image)
            concepts = [
                ConceptExplanation(
                    cui=cui,
                    name=names.get(cui) or cui,
                    status=status,
                    in_gold=None if gold is None else cui in gold,
                    score=float(values[at]),
                    confidence=confidences[at],
                    members=shares[at],
                    heat_map=maps[at],
                )
                for at, (cui, status) in enumerate(statuses.items())
            ]
            yield self._explanation(targets.image, neighbours, concepts=concepts)

    def captions(self) -> Iterator[ImageExplanation]:
        captions = [self._labels[image.id] for image in self._images]
        wanted = list(map(PhraseTargets, self._images, captions, map(clinical_phrases, captions)))
        return map(self._caption, wanted, self._neighbours(), self._heat_maps(wanted))

    def _caption(
        self, targets: PhraseTargets, neighbours: list[Neighbour], maps: list[HeatMap | None]
    ) -> ImageExplanation:
        run, outputs = self._run, self._run.outputs_for(targets.image)
        if any(isinstance(model.stage.plugin, NeighbourSearch) for model in run.models):
            neighbours = _with_source(neighbours, draft_of(run.chain, outputs))
        others = other_candidates(run.chain, outputs)
        independent = [neighbour for neighbour in neighbours if not neighbour.is_source]
        if not (others or independent):
            self.left_out["Support"] = "There is no other candidate or neighbour to check by."
        phrases, shares, gold = [], run.member_shares(targets), self._gold_caption(targets.image)
        for phrase, members, heat_map in zip(targets.phrases, shares, maps, strict=True):
            agreeing = sum(map(phrase.is_in, others))
            supporting = [
                neighbour.id for neighbour in independent if phrase.is_in(neighbour.caption)
            ]
            explanation = PhraseExplanation(
                text=phrase.text,
                spans=phrase.spans,
                candidates=agreeing,
                neighbours=supporting,
                unsupported=bool(others or independent) and not (agreeing or supporting),
                in_gold=None if gold is None else phrase.is_in(gold),
                members=members,
                heat_map=heat_map,
            )
            phrases.append(explanation)
        return self._explanation(
            targets.image,
            neighbours,
            caption=targets.caption,
            phrases=phrases,
            other_candidates=len(others),
        )

    def _explanation(
        self, image: ImageFile, neighbours: list[Neighbour], **parts: Any
    ) -> ImageExplanation:
        return ImageExplanation(
            id=image.id,
            path=image.path,
            size=self._sizes[image.id],
            attribution=self._data.attribution(image),
            split=self._known[image.id].split,
            fit=self._fit.name,
            trained_on=short_digest(image) in self._fit.trained,
            gold_concepts=self._marked_gold(image),
            gold_caption=self._gold_caption(image),
            neighbours=neighbours,
            **parts,
        )

    def _gold_caption(self, image: ImageFile) -> str | None:
        return gold if isinstance(gold := self._known[image.id].gold, str) else None

    def _gold_concepts(self, image: ImageFile) -> Concepts | None:
        return None if isinstance(gold := self._known[image.id].gold, str) else gold

    def _marked_gold(self, image: ImageFile) -> list[GoldConcept] | None:
        if (gold := self._gold_concepts(image)) is None:
            return None
        names, predicted = self._data.names, self._labels[image.id]
        return [
            GoldConcept(cui=cui, name=names.get(cui) or cui, predicted=cui in predicted)
            for cui in gold
        ]

    def _neighbours(self) -> list[list[Neighbour]]:
        found: list[list[Neighbour]] = [[] for _ in self._images]
        if count := self._neighbour_count:
            with self._or_left_out("Similar training images"):
                found, self.similarity = find_neighbours(self._run, self._images, count, self._data)
        return found

    def _heat_maps(self, every: Sequence[Targets]) -> list[list[HeatMap | None]]:
        run, wanted = self._run, [targets for targets in every if targets]
        found: dict[str, list[HeatMap | None]] = {}
        if wanted and self._wants_maps(wanted) and self._reads_pixels():
            total = len(wanted) * len(run.models)
            with self._log.only_progress("Making heat maps", total) as advance:
                maps = list(run.heat_maps(wanted, advance))
            with self._log.only_progress("Testing their faithfulness", len(wanted)) as advance:
                for targets, own in zip(wanted, maps, strict=True):
                    found[targets.image.id] = self._tested(targets, own)
                    advance(1)
        return [found.get(targets.image.id, [None] * len(targets)) for targets in every]

    def _tested(self, targets: Targets, maps: Maps) -> list[HeatMap | None]:
        size = self._sizes[targets.image.id]
        boxes = [box_of(heat.values, size) if heat else None for heat in maps]
        results = measure_faithfulness(targets.image, boxes, partial(self._run.scores, targets))
        return [
            HeatMap(
                values=heat.values,
                methods=tuple(sorted(heat.methods)),
                box=box,
                faithfulness=result,
            )
            if heat
            else None
            for heat, box, result in zip(maps, boxes, results, strict=True)
        ]

    def _reads_pixels(self) -> bool:
        with self._log.only_progress("Checking which models read pixels", 1) as advance:
            for model in self._run.models:
                if not model.reads_pixels:
                    part = f"Heat maps of {model.stage.label}"
                    self.left_out[part] = "It reads no pixels, so no region bears on its result."
            advance(1)
            return self._run.reads_pixels

    def _wants_maps(self, wanted: Sequence[Targets]) -> bool:
        """Say whether to make heat maps. By default they are made unless they take requests."""
        plugins = [model.stage.plugin for model in self._run.models]
        remote = [plugin for plugin in plugins if isinstance(plugin, RemoteCaptioner)]
        if self._with_maps is False or not remote:
            return self._with_maps is not False
        copies = sum(1 + WINDOWS + (1 + RANDOM_BOXES) * len(targets) for targets in wanted)
        count = copies * sum(plugin.requests_per_image() for plugin in remote)
        servers = " and ".join(dict.fromkeys(plugin.url for plugin in remote))
        cost = f"take up to {count:,} more requests to {servers}."
        if self._with_maps:
            self._log.note(f"The heat maps {cost}")
        else:
            self.left_out["Heat maps"] = f"They {cost} Ask for them with --heat-maps."
        return bool(self._with_maps)

    @contextmanager
    def _or_left_out(self, part: str) -> Iterator[None]:
        try:
            yield
        except UnavailableError as reason:
            self.left_out[part] = str(reason)


def _with_source(neighbours: Sequence[Neighbour], draft: str) -> list[Neighbour]:
    source = next(
        (neighbour for neighbour in neighbours if neighbour.caption.split() == draft.split()), None
    )
    return [replace(neighbour, is_source=neighbour is source) for neighbour in neighbours]
