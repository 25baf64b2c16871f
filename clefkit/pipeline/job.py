"""The steps before training: find the data, make the plan, fetch models and check images."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from clefkit.api import BackboneOptions, DraftOptions, Edition, ImageFile, Plugin, Reporter, Task
from clefkit.api.plugin import Affects
from clefkit.api.records import Label
from clefkit.data.arrays import require_embeddings
from clefkit.data.config import configured_data, configured_files, configured_settings
from clefkit.data.dataset import DataSet
from clefkit.data.discovery.candidates import Files, with_absolute_paths
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.sources import (
    as_lines,
    other_track_note,
    require_training_files,
    sources_of,
)
from clefkit.data.sample import cached_sample
from clefkit.data.tables.findings import bullets
from clefkit.errors import ClefkitError, UsageError
from clefkit.loader import registry
from clefkit.loader.classes import spec_name
from clefkit.loader.running import running_plugins
from clefkit.pipeline.final_fit import check_final_fit
from clefkit.pipeline.loading import hash_of, load_data, manual_splits, open_extra
from clefkit.pipeline.recipe.options import Settings, stated_edition
from clefkit.pipeline.recipe.plan import (
    SEED_OFFSET,
    Plan,
    make_plan,
    task_of,
    with_plain_sums,
    with_seed_offset,
)
from clefkit.pipeline.recipe.recipe import Recipe
from clefkit.pipeline.stages.chain import Chain, Predictor, make_stage
from clefkit.pipeline.stages.external_members import StageOfFiles
from clefkit.pipeline.stages.fit_data import FitData
from clefkit.pipeline.stages.keys import identity_of, metric_models, sources_key
from clefkit.pipeline.stored_run import StoredRun, runs_within, with_upstream_runs
from clefkit.scoring.editions import open_data, with_edition
from clefkit.store.keys import digest, local_path
from clefkit.store.manifest import DataSource, ExtraRecord, Manifest
from clefkit.store.runs import all_run_folders, check_name, check_replaceable, intact_run
from clefkit.store.stated_models import metrics_of
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS

_LONGEST_STEM = 60


@dataclass(frozen=True, kw_only=True)
class Job:
    """A build that is ready to train."""

    folder: Path
    identity: str
    recipe: Recipe
    """With every option resolved."""
    task: Task
    data_root: Path
    files: Files
    sources: list[DataSource]
    extra: Sequence[ExtraRecord]
    dataset: DataSet
    hashes: dict[str, str]
    fit_data: FitData
    predictor: Predictor
    everything: FitData
    """All labelled images, for a final fit."""
    left_out: list[str]
    to_predict: dict[str, Sequence[ImageFile]]
    """The images of tune, valid and test. A split that some member has no rows for is left out."""

    @property
    def tune_labels(self) -> dict[str, Label]:
        tune = self.fit_data.training.tune
        return {example.id: self.dataset.train.labels[example.id] for example in tune}

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "train": len(self.fit_data.training.train),
            "tune": len(self.fit_data.training.tune),
            "valid": len(self.dataset.valid.images),
            "test": len(self.dataset.test.images),
        }


def prepare_job(
    recipe: Recipe,
    cache: StepCache,
    *,
    name: str | None,
    overrides: Mapping[str, Any],
    force: bool,
    fetch: bool,
) -> Job:
    task, root = task_of(recipe), cache.root.parent
    if name is not None:
        check_name(name)
    stated_data = stated_data_of(recipe)
    data_root = data_of(recipe, cache)
    plan = resolve_plan(recipe, data_root, overrides, cache)
    options = (value for system in plan.systems for _, value in system)
    upstream = [run.folder for run in options if isinstance(run, StoredRun)]
    if name and root / name in with_upstream_runs(upstream):
        raise UsageError(f"A run cannot replace @{name}, which it uses. Choose another --name.")

    extra_folders = extra_folders_of(recipe)
    own, named = stated_files(recipe, stated_data)
    files, edition = open_with_edition(recipe, data_root, named, cache)
    entries = plan.entries()  # The recipe still names the objective, so that it can be changed.
    plan = with_plain_sums(plan, edition)
    extra = open_extra(extra_folders, files)
    for data_folder in (files, *extra):
        require_training_files(data_folder)
    sources = sources_of(files, manual_splits(plan.split))
    if stated_data:
        cache.reporter.note(f"Data in {data_root}:{bullets(as_lines(sources))}")
    if note := other_track_note(files):
        cache.reporter.note(note)
    predictor = _unfitted_predictor(plan, edition, cache)
    _refuse_idle_extra(predictor.chain, extra_folders)
    for stage in predictor.stages if fetch else ():
        stage.prepare()
    loaded = load_data(files, extra, plan.split, recipe.skip_bad_images)
    cache.splits += loaded.splits
    plugins: Sequence[Plugin] = plan.systems
    stated = (plugin.embeddings for plugin in plugins if isinstance(plugin, BackboneOptions))
    for embeddings in dict.fromkeys(filter(None, stated)):
        require_embeddings(embeddings, loaded.splits)
    dataset, fit_data = loaded.dataset, loaded.fit_data
    hashes = {
        "train": fit_data.source,
        "valid": hash_of(dataset.valid),
        "test": hash_of(dataset.test),
    }
    for stage in predictor.stages:
        if isinstance(stage, StageOfFiles):
            stage.image_ids = {image.id for split in loaded.splits for image in split}
    predictor.chain.check(fit_data)
    everything = fit_data.with_examples(loaded.all_labelled)
    if plan.split.final:
        check_final_fit(predictor.chain, everything)
    identity = _identity(plan, edition, hashes, fit_data)
    folder = root / (name or _default_name(plan, identity))
    check_replaceable(folder, identity, force)
    if cache.reuse.refit and not force:
        refuse_if_used(folder)
    if earlier := manifest_in(folder):
        cache.reuse.preferred = set(earlier.steps)
    return Job(
        folder=folder,
        identity=identity,
        recipe=Recipe(
            data=stated_data,
            sample=stated_data is None,
            track=recipe.track,
            # The data folder's own `[files]` are left out, so that the folder can be moved.
            files={key: paths for key, paths in named.items() if own.get(key) != paths},
            encoding=recipe.encoding,
            extra_train=extra_folders,
            edition=spec_name(edition),
            skip_bad_images=recipe.skip_bad_images,
            split=plan.split,
            **entries,
        ),
        task=task,
        data_root=data_root,
        files=named,
        sources=sources,
        extra=loaded.extra,
        dataset=dataset,
        hashes=hashes,
        fit_data=fit_data,
        predictor=predictor,
        everything=everything,
        left_out=loaded.left_out,
        to_predict=_splits_to_predict(predictor.chain, fit_data, dataset, cache.reporter),
    )


def edition_of(recipe: Recipe, root: Path, cache: StepCache) -> Edition:
    """Return the edition of a build on this data: the recipe's, or else that of the IDs."""
    _, named = stated_files(recipe, stated_data_of(recipe))
    _, edition = open_with_edition(recipe, root, named, cache)
    return edition


def open_with_edition(
    recipe: Recipe, root: Path, named: Files, cache: StepCache
) -> tuple[DataFolder, Edition]:
    files = open_data(
        root,
        task_of(recipe),
        cache,
        track=recipe.track,
        files=named,
        excluded=extra_folders_of(recipe),
        encoding=recipe.encoding,
    )
    return with_edition(files, stated_edition(recipe))


def extra_folders_of(recipe: Recipe) -> list[Path]:
    return list(dict.fromkeys(Path(extra).expanduser().resolve() for extra in recipe.extra_train))


def stated_data_of(recipe: Recipe) -> Path | None:
    if recipe.sample and not recipe.data:
        return None
    return configured_data(recipe.data) or (Path.cwd().resolve() if recipe.files else None)


def stated_files(recipe: Recipe, data: Path | None) -> tuple[Files, Files]:
    """Return the data folder's own `[files]`, and all that apply."""
    if data is None:
        return {}, {}
    own = configured_files(data, own_only=True)
    return own, own | (
        with_absolute_paths(recipe.files, Path.cwd(), data) or configured_files(data)
    )


@running_plugins()
def resolve_plan(
    recipe: Recipe, data: Path | None, overrides: Mapping[str, Any], cache: StepCache
) -> Plan:
    configs = {str(file): Settings(*stated) for file, stated in configured_settings(data).items()}
    overrides = dict(overrides)
    seed_offset = overrides.pop(SEED_OFFSET, 0)
    plan = make_plan(recipe, configs, Settings(overrides), partial(StoredRun.named, cache=cache))
    for warning in plan.warnings:
        cache.reporter.warn(warning)
    return with_seed_offset(plan, seed_offset)


def data_of(recipe: Recipe, cache: StepCache) -> Path:
    """Return the folder of the data that is stated, or else that of the built-in sample."""
    if stated := stated_data_of(recipe):
        return stated
    cache.reporter.note(
        "No data was given, so this uses the built-in sample of synthetic phantoms. "
        "Pass --data DIR for real images."
    )
    return cached_sample(cache)


def _unfitted_predictor(plan: Plan, edition: Edition, cache: StepCache) -> Predictor:
    task = plan.task
    stages = [
        make_stage(stage.label, stage.system, task, cache, stage.fold) for stage in plan.stages()
    ]
    baseline = None
    if spec := edition.scoring(task).baseline:
        system = registry.create(TASKS[task].member_kind, spec)
        baseline = make_stage(f"{system.name} (baseline)", system, task, cache)
    return Predictor(Chain(stages), baseline, edition, cache)


def _refuse_idle_extra(chain: Chain, folders: Sequence[Path]) -> None:
    """Refuse extra data that no stage learns from, unless a run among the members has it."""
    if any(stage.is_trained or isinstance(stage.plugin, DraftOptions) for stage in chain.stages):
        return
    used = {Path(extra.path) for run in runs_within(chain) for extra in run.run.manifest.data.extra}
    for folder in folders:
        if folder not in used:
            raise UsageError(
                f"--extra-train {folder} has no effect, as the members are runs or files. Build "
                "those runs with it, or leave it out."
            )


def _splits_to_predict(
    chain: Chain, fit_data: FitData, dataset: DataSet, reporter: Reporter
) -> dict[str, Sequence[ImageFile]]:
    splits = {
        "tune": fit_data.tune_images,
        "valid": dataset.valid.images,
        "test": dataset.test.images,
    }
    consequences = {"valid": "no scores on it", "test": "no submission"}
    to_predict: dict[str, Sequence[ImageFile]] = {}
    for split, images in splits.items():
        missing = chain.missing_members([image for image in images if image.digest])
        if missing and split in consequences:
            reporter.warn(
                f"{missing[0]} has no rows for {split}, so the run has {consequences[split]}."
            )
        elif images and not missing:
            to_predict[split] = images
    if not to_predict:
        raise ClefkitError("No split of the data has rows from every member. Check --data.")
    return to_predict


def _identity(plan: Plan, edition: Edition, hashes: Mapping[str, str], fit_data: FitData) -> str:
    systems = [identity_of(system, Affects.DECISION) for system in plan.systems]
    rules = sources_key([edition]) or edition.name
    # The options hold only the paths of the metrics' local models. A `Path` counts by its content.
    sources = [model for system in plan.systems for model in metric_models(metrics_of(system))]
    models = [path for source in sources if (path := local_path(source))]
    names = fit_data.training.names
    return digest([systems, plan.copies, plan.split, rules, hashes, names, models])


def _default_name(plan: Plan, identity: str) -> str:
    words = dict.fromkeys(re.sub(r"^@| #\d+$", "", planned.label) for planned in plan.stages())
    stem = re.sub(r"[^\w.-]", "_", "-".join(words)).lstrip(".-")
    return f"{stem[:_LONGEST_STEM]}-{identity[:6]}"


def manifest_in(folder: Path) -> Manifest | None:
    return run.manifest if (run := intact_run(folder)) else None


def has_other_fits(folder: Path, keys: Iterable[str]) -> bool:
    """Say whether the run in this folder has a fit that is not among these keys."""
    manifest = manifest_in(folder)
    return bool(manifest and {stage.fit_key for stage in manifest.stages} - set(keys))


def refuse_if_used(folder: Path) -> None:
    for other in all_run_folders(folder.parent) if folder.exists() else ():
        if other != folder and (manifest := manifest_in(other)):
            used = {manifest.upstream_name(s, key) for s in manifest.stages for key in s.upstream}
            if folder.name in used:
                raise ClefkitError(
                    f"The run '{other.name}' uses @{folder.name}, and may no longer predict once "
                    "that has other models. Choose another --name, or pass --force to replace it."
                )
