"""Brings a finished run back to life, to predict with it or to build on it."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from clefkit import registry
from clefkit.api import FinishedRun, FittedModel, ImageFile, Predictions, Task, TrainingData
from clefkit.api.systems import Member, System
from clefkit.data.splits import fold
from clefkit.errors import ClefkitError, UsageError
from clefkit.pipeline.borrowed import FileMember, RunMember
from clefkit.pipeline.chain import Chain, make_stage
from clefkit.pipeline.lesson import Lesson, unlabelled
from clefkit.pipeline.loading import load_data, open_extra
from clefkit.pipeline.outputs import joined
from clefkit.pipeline.predictor import Predictor
from clefkit.pipeline.recipe import Recipe
from clefkit.pipeline.stage import Stage
from clefkit.pipeline.teamwork import Silence
from clefkit.scoring.editions import open_data_of
from clefkit.store.exposure import Exposure, mark
from clefkit.store.keys import digest
from clefkit.store.manifest import StageRecord
from clefkit.store.runs import CACHE, MANIFEST, Run, open_run
from clefkit.store.steps import StepCache
from clefkit.store.team import Team, working_as

_FOLDS = 2
_BORROWED: dict[str, type[System]] = {cls.kind: cls for cls in (RunMember, FileMember)}


def restore(run: Run, cache: StepCache) -> Predictor:
    manifest = run.manifest

    def restored(record: StageRecord) -> Stage[Any]:
        cls = _BORROWED.get(record.kind) or registry.find(record.kind, record.plugin).cls
        upstream = {
            key: StoredRun(_source(run, record, key), cache, fingerprint)
            for key, fingerprint in record.upstream.items()
        }
        system: Any = registry.configure(cls, record.options | upstream)
        stage = make_stage(record.label, system, manifest.task, cache, record.fold)
        stage.restore(record)
        return stage

    return Predictor(
        Chain([restored(record) for record in manifest.stages]),
        restored(manifest.baseline) if manifest.baseline else None,
        registry.create("edition", manifest.edition),
        cache,
    )


def with_sources(folders: Iterable[Path]) -> set[Path]:
    """Return these runs, and all that they use, directly or through others."""
    found, pending = set(), list(folders)
    while pending:
        if (folder := pending.pop()) not in found and (folder / MANIFEST).is_file():
            found.add(folder)
            run = open_run(folder)
            pending += [
                _source(run, one, key) for one in run.manifest.stages for key in one.upstream
            ]
    return found


def _source(run: Run, record: StageRecord, option: str) -> Path:
    return run.folder.parent / str(record.options[option]).removeprefix("@")


class _LiveRun(FinishedRun):
    def __init__(self, name: str, user: StepCache) -> None:
        self._name = name
        self._user = user

    @property
    @abstractmethod
    def chain(self) -> Chain: ...

    @property
    @abstractmethod
    def lesson(self) -> Lesson: ...

    @property
    def data(self) -> TrainingData:
        return self.lesson.data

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
        lesson, parts, rest = self.lesson, [], list(images)
        for number in range(_FOLDS):
            others, held = fold(lesson.data.train, number, _FOLDS)
            digests = {example.digest for example in held}
            if some := [image for image in rest if image.digest in digests]:
                copy = self.chain.without(held, lesson.on(others), self._user)
                parts.append(copy.predict(unlabelled(some))[-1].predictions)
                rest = [image for image in rest if image.digest not in digests]
        return joined([*parts, *([self.predict(rest)] if rest else [])]).of(images)

    def covers(self, images: Sequence[ImageFile]) -> bool:
        return not self.chain.lacking(images)

    def __str__(self) -> str:
        return f"@{self._name}"

    def __repr__(self) -> str:
        return str(self)


class StoredRun(_LiveRun):
    """It is opened on first use, as a run that copied what it needed outlives its source."""

    def __init__(self, folder: Path, user: StepCache, fingerprint: str | None = None) -> None:
        beside = folder.parent == user.root.parent
        super().__init__(folder.name if beside else str(folder), user)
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
        run = open_run(self.folder)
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
    def exposure(self) -> Exposure:
        return Exposure.read(self.run.folder)

    @cached_property
    def chain(self) -> Chain:
        cache = self._user
        if (root := self.folder.parent / CACHE) != cache.root:
            cache = StepCache(root, self._user)
            cache.splits = self._user.splits
        return restore(self.run, cache).chain

    @cached_property
    def lesson(self) -> Lesson:
        run, recipe = self.run, Recipe.load(self.run.folder)
        if not run.data_folder.is_dir():
            raise ClefkitError(f"The data of {self} is needed, and is not at {run.data_folder}.")
        cache = StepCache(self._user.root, Silence())  # Its own build has given these warnings.
        edition = registry.create("edition", run.manifest.edition)
        with working_as(Team()):  # Other processes may have read it already.
            files = open_data_of(run, self.task, cache, edition)
            extra = open_extra([Path(one.path) for one in run.manifest.data.extra], files)
            lesson = load_data(files, extra, recipe.split, recipe.skip_bad_images).lesson
        if lesson.source != run.manifest.data.hashes["train"]:
            raise ClefkitError(
                f"The data of {self} has changed since it was built. Build it again."
            )
        return lesson

    def without(
        self, held_out: Sequence[ImageFile], lesson: Lesson, cache: StepCache
    ) -> FinishedRun:
        if self.exposure.trained.isdisjoint(map(mark, held_out)):
            return self
        if self.run.manifest.data.hashes["train"] != lesson.source:
            # It may be of the other task. One trained on other images too is not worth the cost.
            known = {mark(image) for split in cache.splits for image in split}
            if not self.exposure.trained <= known:
                cache.warn(
                    f"{self} was trained on other data that has some of these training images, "
                    "and is not fitted again. Their drafts may be better than new images'."
                )
                return self
            kept = {example.digest for example in lesson.data.train}
            lesson = self.lesson.on([one for one in self.data.train if one.digest in kept])
        return _RefittedRun(self, self.chain.without(held_out, lesson, cache), lesson, cache)


class _RefittedRun(_LiveRun):
    def __init__(self, original: StoredRun, chain: Chain, lesson: Lesson, user: StepCache) -> None:
        super().__init__(str(original)[1:], user)
        self._original = original
        self._chain = chain
        self._lesson = lesson

    @property
    def chain(self) -> Chain:
        return self._chain

    @property
    def lesson(self) -> Lesson:
        return self._lesson

    @property
    def task(self) -> Task:
        return self._original.task

    @property
    def fingerprint(self) -> str:
        return _fingerprint([stage.record() for stage in self.chain.stages])

    def without(
        self, held_out: Sequence[ImageFile], lesson: Lesson, cache: StepCache
    ) -> FinishedRun:
        return self._original.without(held_out, lesson, cache)


def _fingerprint(stages: Sequence[StageRecord]) -> str:
    return digest([[one.fit_id, one.options, one.upstream, one.tuned] for one in stages])
