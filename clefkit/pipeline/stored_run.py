"""Loads a finished run's fitted stages, to predict with it or to use it as `@RUN`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from clefkit.api import (
    Edition,
    FittedModel,
    ImageFile,
    Predictions,
    Task,
    TrainingData,
)
from clefkit.api.limits import RUN_DEPTH
from clefkit.api.systems import Member
from clefkit.data.discovery.folder import DataFolder
from clefkit.distributed.group import single_process
from clefkit.errors import ClefkitError, UsageError
from clefkit.loader import registry
from clefkit.loader.classes import from_run
from clefkit.loader.origins import with_origins
from clefkit.output import SilentReporter
from clefkit.pipeline.leaks import HeldOut, split_like
from clefkit.pipeline.loading import LoadedData, load_data, open_extra
from clefkit.pipeline.recipe.options import recorded_class
from clefkit.pipeline.recipe.recipe import Recipe, origin_of_run
from clefkit.pipeline.stages.chain import Chain, Predictor, make_stage
from clefkit.pipeline.stages.external_members import EXTERNAL_MEMBERS, FileMember, RunMember
from clefkit.pipeline.stages.fit_data import FitData, Fold, UsedRun, unlabelled
from clefkit.pipeline.stages.outputs import concatenate
from clefkit.pipeline.stages.stage import Output, Stage
from clefkit.scoring.editions import open_data_of
from clefkit.store.manifest import StageRecord, fingerprint_of
from clefkit.store.migrations import configure_as_fitted
from clefkit.store.runs import (
    MANIFEST,
    Run,
    cache_of,
    data_folder_of,
    intact_run,
    open_run,
    upstream_folder,
)
from clefkit.store.seen_images import SeenImages, short_digests
from clefkit.store.steps import StepCache

_FOLDS = 2


def restore(run: Run, cache: StepCache) -> Predictor:
    """Return the run's stages as they made its upload."""
    manifest = run.manifest
    return Predictor(
        _restore_chain(run, manifest.stages, [cache]),
        _restore_stage(run, manifest.baseline, [cache]) if manifest.baseline else None,
        edition_of(run),
        cache,
    )


def _restore_chain(run: Run, records: Sequence[StageRecord], caches: Sequence[StepCache]) -> Chain:
    return Chain([_restore_stage(run, record, caches) for record in records])


def _restore_stage(run: Run, record: StageRecord, caches: Sequence[StepCache]) -> Stage[Any]:
    """Load a stage's fit from the run's cache, or from that of a run which has refitted it."""
    cls = EXTERNAL_MEMBERS.get((record.kind, record.plugin)) or recorded_class(run, record)
    upstream = {}
    for key, fingerprint in record.upstream.items():
        upstream[key] = used = StoredRun(upstream_folder(run, record, key), caches[0], fingerprint)
        used.caches = caches
        if key in record.other_fits:
            upstream[key] = _OtherFit(used, record.other_fits[key])
    configure = registry.configure if run.manifest.imported else configure_as_fitted
    system: Any = configure(cls, record.options | upstream)
    with_origins(system, [origin_of_run(run, record.options, [record])])
    cache = _cache_with(record, caches) or caches[-1]
    stage = make_stage(record.label, system, run.manifest.task, cache, record.fold)
    stage.restore(record)
    return stage


def _cache_with(record: StageRecord, caches: Sequence[StepCache]) -> StepCache | None:
    steps = ((cache, cache.find("fit", record.fit_key)) for cache in reversed(caches))
    return next((cache for cache, step in steps if step and step.id == record.fit_id), None)


def edition_of(run: Run) -> Edition:
    source, name = run.manifest.edition_source, run.manifest.edition
    cls = from_run(run.folder, source) if source else registry.find("edition", name).cls
    return cast(Edition, cls())


def reload_data(run: Run, files: DataFolder, title: str) -> LoadedData:
    """Load the run's data as its build did. `title` names the run if the data has changed."""
    recipe = Recipe.load(run.folder)
    extra = open_extra([Path(outside.path) for outside in run.manifest.data.extra], files)
    keep_copies = not run.manifest.checked_for_leaks
    loaded = load_data(files, extra, recipe.split, recipe.skip_bad_images, keep_copies=keep_copies)
    if loaded.fit_data.source != run.manifest.data.hashes["train"]:
        raise ClefkitError(f"The data of {title} has changed since it was built. Build it again.")
    return loaded


def with_upstream_runs(folders: Iterable[Path]) -> set[Path]:
    """Return these runs and all the runs that they use, directly or indirectly."""
    found, pending = set(), list(folders)
    while pending:
        if (folder := pending.pop()) not in found and (folder / MANIFEST).is_file():
            found.add(folder)
            pending += _used_by(open_run(folder))
    return found


def _used_by(run: Run) -> list[Path]:
    stages = run.manifest.stages
    return [upstream_folder(run, stage, key) for stage in stages for key in stage.upstream]


def _refuse_long_chain(folder: Path) -> None:
    """Refuse a run whose chain of `@RUN`s would be too long with one more run on top."""
    level = {folder}
    for _ in range(RUN_DEPTH):
        level = {used for run in filter(None, map(intact_run, level)) for used in _used_by(run)}
    if level:
        raise UsageError(
            f"With @{folder.name}, the runs that use each other would be deeper than the limit "
            f"of {RUN_DEPTH}. Use the earlier runs directly."
        )


class StoredRun(UsedRun):
    """Opened on first use, so a run that copied what it needed works after this one is deleted."""

    def __init__(self, folder: Path, cache: StepCache, fingerprint: str | None = None) -> None:
        self.folder = folder
        self.caches: Sequence[StepCache] = [cache]
        """The caches of the runs that use it, starting with this command's."""
        self._expected = fingerprint
        self._unseen: dict[tuple[str, Fold | None], StoredRun] = {}

    @classmethod
    def named(cls, text: str, cache: StepCache) -> "StoredRun":
        try:
            folder = open_run(Path(text[1:]).expanduser(), runs=cache.root.parent).folder
            _refuse_long_chain(folder)
            return cls(folder, cache)
        except ClefkitError as error:
            raise UsageError(str(error)) from None

    def __str__(self) -> str:
        is_beside = self.folder.parent == self._cache.root.parent
        return f"@{self.folder.name if is_beside else self.folder}"

    __repr__ = __str__

    @cached_property
    def run(self) -> Run:
        if not (self.folder / MANIFEST).is_file():
            raise ClefkitError(f"This run uses {self}, which is no longer at {self.folder}.")
        run = open_run(self.folder, runs=self._cache.root.parent)
        if self._expected not in (None, run.manifest.fingerprint):
            raise ClefkitError(f"{self} has changed since this run was built. Build it again.")
        return run

    @property
    def as_stored(self) -> "StoredRun":
        """The run with the models that made its upload."""
        return self

    @property
    def records(self) -> list[StageRecord]:
        return self.run.manifest.stages

    @property
    def task(self) -> Task:
        return self.run.manifest.task

    @property
    def fingerprint(self) -> str:
        return self._expected or self.run.manifest.fingerprint

    @cached_property
    def is_final(self) -> bool:
        return Recipe.load(self.run.folder).split.final

    @property
    def has_final_fit(self) -> bool:
        """Whether its upload's models, or those of a run that it uses, come from a final fit."""
        return self.is_final or bool(self.seen_images.final)

    @cached_property
    def seen_images(self) -> SeenImages:
        return SeenImages.read(self.run.folder)

    @cached_property
    def chain(self) -> Chain:
        chain = _restore_chain(self.run, self.records, self._with_own_cache)
        for stage in chain.stages:
            stage.run_name = str(self)
        return chain

    @property
    def fit_data(self) -> FitData:
        return self.as_stored._loaded.fit_data

    @property
    def data(self) -> TrainingData:
        return self.fit_data.training

    @property
    def members(self) -> list[FittedModel]:
        return [stage for stage in self.stages if isinstance(stage.plugin, Member)]

    @property
    def stages(self) -> list[FittedModel]:
        fitted: list[FittedModel] = []
        for stage in self.chain.stages:
            if isinstance(stage.plugin, RunMember):
                fitted += stage.plugin.run.stages
            elif not isinstance(stage.plugin, FileMember):
                fitted.append(FittedModel(plugin=stage.plugin, folder=stage.model))
        return fitted

    def covers(self, images: Sequence[ImageFile]) -> bool:
        return not self.chain.missing_members(images)

    def predict(self, images: Sequence[ImageFile]) -> Predictions[Any]:
        return self.chain.predict(unlabelled(images))[-1].predictions

    def predict_unseen(self, images: Sequence[ImageFile]) -> Predictions[Any]:
        fit_data, parts, rest = self.fit_data, [], list(images)
        for number in range(_FOLDS):
            others, held = fit_data.fold(number, _FOLDS)
            digests = {example.digest for example in held}
            if some := [image for image in rest if image.digest in digests]:
                copy = self.chain.refitted(fit_data.with_examples(others), self._cache)
                parts.append(copy.predict(unlabelled(some))[-1].predictions)
                rest = [image for image in rest if image.digest not in digests]
        return concatenate([*parts, *([self.predict(rest)] if rest else [])]).of(images)

    def first_fit(self) -> "StoredRun | None":
        """Return the run as it was scored, if its upload has other models and those are kept."""
        records = self.run.manifest.first_fit
        if not records or not all(_cache_with(record, self._with_own_cache) for record in records):
            return None
        return _OtherFit(self, records, self.seen_images.of_first_fit())

    def unseen(self, data: FitData, fold: Fold | None, fit: bool) -> "StoredRun | None":
        if self is not self.as_stored:
            return self.as_stored.unseen(data, fold, fit)
        if (key := (data.fingerprint, fold)) in self._unseen:
            return self._unseen[key]
        digests = self.seen_images.trained | self.seen_images.tuned
        others = [] if digests <= short_digests(data.labelled) else list(self._data_within())
        held = HeldOut.of(data, others, self._cache)
        fits = [self, *filter(None, [self.first_fit()])]
        if found := next((other for other in fits if not held.count_in(other.seen_images)), None):
            return self._unseen.setdefault(key, found)
        leak = (
            f"{self} has seen {held.count_in(fits[-1].seen_images):,} of the images that this "
            "run holds out, or others of their cases"
        )
        try:
            self.require_files()
            if not self._is_of(data):
                # A new fit may get images that the earlier one left out.
                held = HeldOut.of(data, [self.fit_data], self._cache)
                data = split_like(data, self.fit_data, self._loaded.all_labelled, held)
            chain = self.chain.of_fold(fold)
            chain.check(data)
        except ClefkitError as error:
            raise ClefkitError(
                f"{leak}, and cannot be fitted again without them. {error} Build that run on this "
                "data and with this split, or leave it out."
            ) from None
        self._cache.reporter.note(f"{leak}, so it is fitted again without them.")
        if not fit:
            return None
        chain = chain.refitted(data, self._cache)
        seen = chain.seen_images(data.training.train, data.training.tune)
        return self._unseen.setdefault(key, self.with_chain(chain, seen, data))

    def with_chain(self, chain: Chain, seen: SeenImages, data: FitData | None) -> "StoredRun":
        """Return the run with these models. `data` is what they were fitted on, if not its own."""
        # A record's code and runs are found from the run's folder, by the names that it gave them.
        kept = {"source", "metric_sources", "options"}
        named = {record.label: record.model_dump(include=kept) for record in self.records}
        records = [stage.record().model_copy(update=named[stage.label]) for stage in chain.stages]
        other = _OtherFit(self.as_stored, records, seen, data)
        other.chain = chain
        return other

    @property
    def other_data(self) -> FitData | None:
        """The data of a refit that was not on the run's own split."""
        return None

    def has_data(self, data: FitData) -> bool:
        return self._is_of(data) or data_folder_of(self.run).is_dir()

    def everything(self, data: FitData) -> FitData:
        """Return all of the run's labelled images. `data` has those of the run that uses it."""
        if self._is_of(data):
            return data
        loaded = self.as_stored._loaded
        return loaded.fit_data.with_examples(loaded.all_labelled)

    def require_files(self) -> None:
        """Raise if a file or folder that a fit reads, such as local weights, has gone."""
        for stage in self.chain.stages:
            if missing := [path for path in stage.files_of_fit if not path.exists()]:
                raise ClefkitError(f"Its {stage.label} needs {missing[0]}, which does not exist.")

    @property
    def _cache(self) -> StepCache:
        return self.caches[0]

    @cached_property
    def _with_own_cache(self) -> list[StepCache]:
        root = cache_of(self.run)
        if any(other.root == root for other in self.caches):
            return list(self.caches)
        return [*self.caches, self._cache.at(root)]

    @cached_property
    def _loaded(self) -> LoadedData:
        run = self.run
        if not (folder := data_folder_of(run)).is_dir():
            raise ClefkitError(f"The data of {self} is needed, and is not at {folder}.")
        cache = StepCache(self._cache.root, SilentReporter())  # Its build gave the warnings.
        edition = edition_of(run)
        with single_process():  # Other processes may have read it already.
            return reload_data(run, open_data_of(run, self.task, cache, edition), str(self))

    def _is_of(self, data: FitData) -> bool:
        return self.run.manifest.data.hashes["train"] == data.source

    def _data_within(self) -> Iterator[FitData]:
        """Yield the data of this run and of those that it uses, as far as it is at hand."""
        for folder in sorted(with_upstream_runs([self.folder])):
            with suppress(ClefkitError):
                yield (self if folder == self.folder else StoredRun(folder, self._cache)).fit_data


class _OtherFit(StoredRun):
    """A run with other models than those of its upload: its first fit, or a refit."""

    def __init__(
        self,
        stored: StoredRun,
        records: list[StageRecord],
        seen: SeenImages | None = None,
        data: FitData | None = None,
    ) -> None:
        super().__init__(stored.folder, stored.caches[0])
        self.caches = stored.caches
        # One that is read from a manifest counts among the images of the run that holds it.
        self.seen_images = seen or SeenImages()
        self._stored = stored
        self._records = records
        self._data = data

    @cached_property
    def run(self) -> Run:
        return self._stored.run

    @property
    def as_stored(self) -> StoredRun:
        return self._stored

    @property
    def records(self) -> list[StageRecord]:
        return self._records

    @property
    def fingerprint(self) -> str:
        return fingerprint_of([record.model_dump() for record in self._records])

    @property
    def other_data(self) -> FitData | None:
        return self._data

    @property
    def fit_data(self) -> FitData:
        return self._data or self._stored.fit_data


@dataclass(frozen=True)
class RunOutput(Output):
    """A run's output as a member, with that of each of its own stages."""

    chain: Chain
    outputs: Sequence[Output]


def run_of(stage: Stage[Any]) -> StoredRun | None:
    run = stage.plugin.run if isinstance(stage.plugin, RunMember) else None
    return run if isinstance(run, StoredRun) else None


def runs_within(chain: Chain) -> Iterator[StoredRun]:
    """Yield the members that are runs, and theirs."""
    for run in filter(None, map(run_of, chain.members)):
        yield run
        yield from runs_within(run.chain)


def predict_within(chain: Chain, images: Sequence[ImageFile]) -> list[Output]:
    """Return each stage's output, as a `RunOutput` for a member that is a run."""
    return [
        RunOutput(output.id, output.predictions, run.chain, predict_within(run.chain, images))
        if (run := run_of(stage))
        else output
        for stage, output in zip(chain.stages, chain.predict(images), strict=True)
    ]
