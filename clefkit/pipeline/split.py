"""`clefkit data split`: the IDs of the splits that a build makes, for models trained elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clefkit.api import ImageFile, Reporter, Task
from clefkit.data.config import configured_data, configured_settings
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.names import TrackChoice
from clefkit.data.discovery.sources import other_track_note, require_training_files
from clefkit.data.splits import SplitOptions
from clefkit.data.tables.writer import check_file_name, id_list
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.output import WarningLog
from clefkit.pipeline.job import stated_files
from clefkit.pipeline.loading import load_data
from clefkit.pipeline.recipe.options import Settings, stated_edition
from clefkit.pipeline.recipe.plan import resolve_split, task_of
from clefkit.pipeline.recipe.recipe import Recipe
from clefkit.scoring.editions import EditionChoice, open_data, with_edition
from clefkit.store.files import write_bytes
from clefkit.store.runs import CACHE, PathLike, runs_folder
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS


@dataclass(frozen=True, kw_only=True)
class DataSplit:
    """The image IDs of each split. Train and tune lack the images that cannot be read."""

    task: Task
    options: SplitOptions
    train: list[str]
    tune: list[str]
    valid: list[str]
    test: list[str]
    files: dict[str, Path]
    """The files that were written, by split."""


def split_data(
    data: PathLike | None = None,
    out: PathLike | None = None,
    *,
    task: Task | None = None,
    recipe: Recipe | None = None,
    settings: Mapping[str, Any] | None = None,
    track: TrackChoice | None = None,
    encoding: str | None = None,
    edition: EditionChoice = None,
    skip_bad_images: bool = False,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> DataSplit:
    """Return the splits of a build with these arguments, and write their IDs to the folder `out`.

    `settings`, such as `{"split.seed": 1}`, and the other arguments win over `recipe`. The task
    defaults to the recipe's, then to concepts, and to captions if the data has only those.
    """
    flags: dict[str, object] = {
        "data": data,
        "track": track,
        "encoding": encoding,
        "edition": edition,
    }
    flags |= {"skip_bad_images": skip_bad_images}
    stated = (recipe or Recipe()).model_copy(update={k: v for k, v in flags.items() if v})
    if (root := configured_data(stated.data)) is None:
        raise UsageError("Give the data folder to split.")
    if task not in (None, *TASKS):
        raise UsageError(f"There is no task '{task}'. {did_you_mean(str(task), TASKS)}")
    options = _options(stated, root, Settings(settings or {}))
    folder = Path(out).expanduser().resolve() if out else None
    cache = StepCache(runs_folder(runs) / CACHE, WarningLog(reporter))
    if not task and (stated.taggers or stated.captioners):
        task = task_of(stated)
    choices = [_open(stated, root, choice, cache) for choice in ([task] if task else TASKS)]
    files = next((choice for choice in choices if choice.rows("train")), choices[0])
    files, _ = with_edition(files, stated_edition(stated))
    require_training_files(files)
    if note := other_track_note(files):
        cache.reporter.note(note)
    loaded = load_data(files, [], options, stated.skip_bad_images)
    training, dataset = loaded.fit_data.training, loaded.dataset
    train, tune, valid = _ids(training.train), _ids(training.tune), _ids(dataset.valid.images)
    # The official valid is the data's own. Only a redrawn one needs a list.
    lists = {"train": train, "tune": tune} | (
        {"valid": valid} if options.scheme == "merged" else {}
    )
    return DataSplit(
        task=files.task,
        options=options,
        train=train,
        tune=tune,
        valid=valid,
        test=_ids(dataset.test.images),
        files=_write(folder, lists) if folder else {},
    )


def _options(recipe: Recipe, root: Path, overrides: Settings) -> SplitOptions:
    known = [f"split.{key}" for key in SplitOptions.model_fields]
    if overrides.unknown_keys([], known):
        # With no dot in a key, only keys without one would be suggested.
        key = overrides.unknown_keys([], known)[0].partition(". ")[0]
        raise UsageError(f"The split has no option {key}. Choose from: {', '.join(known)}.")
    configs = [Settings(*stated) for stated in configured_settings(root).values()]
    return resolve_split(recipe, configs, [Settings(recipe.settings), overrides])


def _open(recipe: Recipe, root: Path, task: Task, cache: StepCache) -> DataFolder:
    return open_data(
        root,
        task,
        cache,
        track=recipe.track,
        files=stated_files(recipe, root)[1],
        excluded=[Path(extra).expanduser().resolve() for extra in recipe.extra_train],
        encoding=recipe.encoding,
    )


def _ids(images: Sequence[ImageFile]) -> list[str]:
    return [image.id for image in images]


def _write(folder: Path, lists: Mapping[str, Sequence[str]]) -> dict[str, Path]:
    files = {split: folder / f"{split}_ids.csv" for split in lists}
    for split, file in files.items():
        check_file_name(file)
        # A model may have been trained on the earlier split, so its record is never replaced.
        if file.exists() and file.read_bytes() != id_list(lists[split]):
            raise ClefkitError(f"{file} exists, and has other content. Name another folder.")
    for split, file in files.items():
        write_bytes(file, id_list(lists[split]))
    return files
