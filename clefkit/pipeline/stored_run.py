"""Loads a finished run's fitted stages, to predict with it or to use it as `@RUN`."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from clefkit import registry
from clefkit.api import (
    Edition,
    FinishedRun,
    FittedModel,
    ImageFile,
    Plugin,
    Predictions,
    Task,
    TrainingData,
)
from clefkit.api.systems import Member
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.splits import fold
from clefkit.distributed.group import single_process
from clefkit.errors import ClefkitError, UsageError
from clefkit.local.classes import from_run
from clefkit.local.origins import with_origins
from clefkit.pipeline.loading import LoadedData, load_data, open_extra
from clefkit.pipeline.predictor import Predictor
from clefkit.pipeline.recipe.recipe import Recipe, origin_of_run
from clefkit.pipeline.stages.chain import Chain, make_stage
from clefkit.pipeline.stages.external_members import EXTERNAL_MEMBERS, RunMember
from clefkit.pipeline.stages.fit_data import FitData, unlabelled
from clefkit.pipeline.stages.outputs import concatenate
from clefkit.pipeline.stages.stage import Stage
from clefkit.reporters import SilentReporter
from clefkit.scoring.editions import open_data_of
from clefkit.store.keys import digest
from clefkit.store.manifest import StageRecord
from clefkit.store.runs import MANIFEST, Run, open_run
from clefkit.store.seen_images import SeenImages, short_digest
from clefkit.store.steps import StepCache

_FOLDS = 2


def restore(run: Run, cache: StepCache) -> Predictor:
    manifest = run.manifest

    def restored(record: StageRecord) -> Stage[Any]:
        cls = _class_of(run, record)
        upstream = {
            key: StoredRun(upstream_folder(run, record, key), cache, fingerprint)
            for key, fingerprint in record.upstream.items()
        }
        system: Any = registry.configure(cls, record.options | upstream)
        with_origins(system, [origin_of_run(run, record.options, [record])])
        stage = make_stage(record.label, system, manifest.task, cache, record.fold)
        stage.restore(record)
        return stage

    return Predictor(
        Chain([restored(record) for record in manifest.stages]),
        restored(manifest.baseline) if manifest.baseline else None,
        edition_of(run),
        cache,
    )


def edition_of(run: Run) -> Edition:
    source, name = run.manifest.edition_source, run.manifest.edition
    cls = from_run(run.folder, source) if source else registry.find("edition", name).cls
    return cast(Edition, cls())


def reload_data(run: Run, files: DataFolder, title: str) -> LoadedData:
    """Load the run's data as its build did. `title` names the run if the data has changed."""
    recipe = Recipe.load(run.folder)
    extra = open_extra([Path(one.path) for one in run.manifest.data.extra], files)
    loaded = load_data(files, extra, recipe.split, recipe.skip_bad_images, stored=True)
    if loaded.fit_data.source != run.manifest.data.hashes["train"]:
        raise ClefkitError(f"The data of {title} has changed since it was built. Build it again.")
    return loaded


def _class_of(run: Run, record: StageRecord) -> type[Plugin]:
    if record.source:
        return from_run(run.folder, record.source)
    external = EXTERNAL_MEMBERS.get((record.kind, record.plugin))
    return external or registry.find(record.kind, record.plugin).cls


def with_upstream_runs(folders: Iterable[Path]) -> set[Path]:
    """Return these runs and all the runs that they use, directly or indirectly."""
    found, pending = set(), list(folders)
    while pending:
        if (folder := pending.pop()) not in found and (folder / MANIFEST).is_file():
            found.add(folder)
            run = open_run(folder)
            pending += [
                upstream_folder(run, one, key)
                for one in run.manifest.stages
                for key in one.upstream
            ]
    return found


def upstream_folder(run: Run, record: StageRecord, option: str) -> Path:
    return run.find_other(
        run.manifest.upstream_name(record, option),
        lambda other: _fingerprint(other.manifest.stages) == record.upstream[option],
    )


class _ChainRun(FinishedRun):
    def __init__(self, name: str, cache: StepCache) -> None:
        self._name = name
        self._cache = cache

    @property
    @abstractmethod
    def chain(self) -> Chain: ...

    @property
    @abstractmethod
    def fit_data(self) -> FitData: ...

    @property
    def data(self) -> TrainingData:
        return self.fit_data.training

    @property
    def members(self) -> list[FittedModel]:
        members: list[FittedModel] = []
        for stage in self.chain.stages:
            if isinstance(stage.plugin, RunMember):
                members += stage.plugin.run.members
            elif isinstance(stage.plugin, Member):
                members.append(FittedModel(plugin=stage.plugin, folder=stage.model))
        return members

    def predict(self, images: Sequence[ImageFile]) -> Predictions[Any]:
        return self.chain.predict(unlabelled(images))[-1].predictions

    def predict_unseen(self, images: Sequence[ImageFile]) -> Predictions[Any]:
        fit_data, parts, rest = self.fit_data, [], list(images)
        for number in range(_FOLDS):
            others, held = fold(fit_data.training.train, number, _FOLDS)
            digests = {example.digest for example in held}
            if some := [image for image in rest if image.digest in digests]:
                copy = self.chain.refit_excluding(held, fit_data.with_examples(others), self._cache)
                parts.append(copy.predict(unlabelled(some))[-1].predictions)
                rest = [image for image in rest if image.digest not in digests]
        return concatenate([*parts, *([self.predict(rest)] if rest else [])]).of(images)

    def covers(self, images: Sequence[ImageFile]) -> bool:
        return not self.chain.missing_members(images)

    def __str__(self) -> str:
        return f"@{self._name}"

    def __repr__(self) -> str:
        return str(self)


class StoredRun(_ChainRun):
    """Opened on first use, so a run that copied what it needed works after this one is deleted."""

    def __init__(self, folder: Path, cache: StepCache, fingerprint: str | None = None) -> None:
        same_runs_folder = folder.parent == cache.root.parent
        super().__init__(folder.name if same_runs_folder else str(folder), cache)
        self.folder = folder
        self._expected = fingerprint

    @classmethod
    def named(cls, text: str, cache: StepCache) -> "StoredRun":
        try:
            return cls(open_run(Path(text[1:]).expanduser(), runs=cache.root.parent).folder, cache)
        except ClefkitError as error:
            raise UsageError(str(error)) from None

    @cached_property
    def run(self) -> Run:
        if not (self.folder / MANIFEST).is_file():
            raise ClefkitError(f"This run uses {self}, which is no longer at {self.folder}.")
        run = open_run(self.folder, runs=self._cache.root.parent)
        if self._expected not in (None, _fingerprint([*run.manifest.stages])):
            raise ClefkitError(f"{self} has changed since this run was built. Build it again.")
        return run

    @property
    def task(self) -> Task:
        return self.run.manifest.task

    @property
    def fingerprint(self) -> str:
        return self._expected or _fingerprint(self.run.manifest.stages)

    @cached_property
    def seen_images(self) -> SeenImages:
        return SeenImages.read(self.run.folder)

    @cached_property
    def chain(self) -> Chain:
        cache = self._cache
        if (root := self.run.cache) != cache.root:
            cache = StepCache(root, cache.reporter, splits=cache.splits)
        return restore(self.run, cache).chain

    @cached_property
    def fit_data(self) -> FitData:
        run = self.run
        if not run.data_folder.is_dir():
            raise ClefkitError(f"The data of {self} is needed, and is not at {run.data_folder}.")
        cache = StepCache(self._cache.root, SilentReporter())  # Its build gave the warnings.
        edition = edition_of(run)
        with single_process():  # Other processes may have read it already.
            files = open_data_of(run, self.task, cache, edition)
            return reload_data(run, files, str(self)).fit_data

    def refit_excluding(
        self, held_out: Sequence[ImageFile], fit_data: FitData, cache: StepCache
    ) -> FinishedRun:
        if self.seen_images.trained.isdisjoint(map(short_digest, held_out)):
            return self
        if self.run.manifest.data.hashes["train"] != fit_data.source:
            # A run of the other task is refitted, unless it also trained on other images.
            known = {short_digest(image) for split in cache.splits for image in split}
            if not self.seen_images.trained <= known:
                cache.reporter.warn(
                    f"{self} was trained on other data that has some of these training images, "
                    "and is not fitted again. Their drafts may be better than new images'."
                )
                return self
            kept = {example.digest for example in fit_data.training.train}
            train = [example for example in self.data.train if example.digest in kept]
            fit_data = self.fit_data.with_examples(train)
        chain = self.chain.refit_excluding(held_out, fit_data, cache)
        return _RefittedRun(self, chain, fit_data, cache)


class _RefittedRun(_ChainRun):
    """A stored run that was fitted again without some images, for cross-fitting."""

    def __init__(
        self, original: StoredRun, chain: Chain, fit_data: FitData, cache: StepCache
    ) -> None:
        super().__init__(str(original)[1:], cache)
        self._original = original
        self._chain = chain
        self._fit_data = fit_data

    @property
    def chain(self) -> Chain:
        return self._chain

    @property
    def fit_data(self) -> FitData:
        return self._fit_data

    @property
    def task(self) -> Task:
        return self._original.task

    @property
    def fingerprint(self) -> str:
        return _fingerprint([stage.record() for stage in self.chain.stages])

    def refit_excluding(
        self, held_out: Sequence[ImageFile], fit_data: FitData, cache: StepCache
    ) -> FinishedRun:
        return self._original.refit_excluding(held_out, fit_data, cache)


def _fingerprint(stages: Sequence[StageRecord]) -> str:
    return digest([[one.fit_id, one.options, one.upstream, one.tuned] for one in stages])
