"""Finds the images that `run predict` is asked for: in a path, or in splits of the run's data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clefkit.api import Edition, ImageFile, Reporter
from clefkit.data.dataset import Inspection
from clefkit.data.discovery.directory import images_by_id
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.listing import holds_images
from clefkit.data.discovery.names import TrackChoice, tracks_chosen
from clefkit.data.discovery.rows import divide_ids
from clefkit.data.discovery.sources import missing_data_error
from clefkit.data.ids import (
    IMAGE_ENDINGS,
    SplitName,
    first_few,
    in_official_order,
    is_image_name,
    without_ending,
)
from clefkit.errors import ClefkitError
from clefkit.output import SilentReporter
from clefkit.pipeline.loading import load_data
from clefkit.pipeline.recipe.recipe import Recipe
from clefkit.pipeline.stages.fit_data import unlabelled
from clefkit.scoring.editions import open_data, open_data_at
from clefkit.store.runs import Run, data_folder_of
from clefkit.store.seen_images import SeenImages, short_digest
from clefkit.store.steps import StepCache


def images_in(
    path: Path,
    run: Run,
    cache: StepCache,
    edition: Edition,
    track: TrackChoice | None,
    skip_bad_images: bool,
) -> tuple[ImageFile, ...]:
    """Return one image, a folder's images, or else the test split of a zip or data folder."""
    if path.is_file() and is_image_name(path.name):
        paths = {without_ending(path.name): [path]}
        ids = list(paths)
    elif holds_images(path, cache):
        data = open_data(path, run.manifest.task, cache, edition, track=track, files={})
        ids, paths = _listed_images(data, run)
    elif path.exists():
        raise ClefkitError(
            f"{path} is not a folder, nor a zip of images, nor an image ending in "
            f"{', '.join(IMAGE_ENDINGS)}."
        )
    else:
        raise ClefkitError(f"{path} does not exist.")
    inspection = Inspection(cache.root, cache.reporter)
    found = inspection.images(ids, paths, path)
    inspection.raise_faults(skip_bad_images)
    return found


def images_of_splits(
    splits: Sequence[SplitName],
    folder: Path | None,
    run: Run,
    cache: StepCache,
    edition: Edition,
    skip_bad_images: bool,
) -> dict[str, Sequence[ImageFile]]:
    """Return each split's images as the run's build had them. `folder` has the data if it moved."""
    recipe, record, root = Recipe.load(run.folder), run.manifest.data, folder or data_folder_of(run)
    if not root.is_dir():
        raise ClefkitError(
            f"The data of the run '{run.name}' is not at {root}. Give its folder with the split."
        )
    data = reopen_data(run, root, cache, edition)
    skip = skip_bad_images or recipe.skip_bad_images
    loaded = load_data(data, [], recipe.split, skip, keep_copies=not run.manifest.checked_for_leaks)
    tune, seen = loaded.fit_data.tune_images, SeenImages.read(run.folder)
    is_same = len(tune) == record.sizes["tune"] and seen.tuned.issuperset(map(short_digest, tune))
    drawn = {"train", "tune", *(["valid"] if recipe.split.scheme == "merged" else [])}
    if not is_same and not drawn.isdisjoint(splits):
        raise ClefkitError(
            f"The training images in {root} are not those that the run '{run.name}' was built "
            "on, so its splits cannot be drawn again."
        )
    if "train" in splits:  # The build cached features for train and tune together.
        cache.splits += loaded.splits
    images: dict[str, Sequence[ImageFile]] = {
        "train": unlabelled(loaded.fit_data.training.train),
        "tune": tune,
        "valid": loaded.dataset.valid.images,
        "test": loaded.dataset.test.images,
    }
    for split in splits:
        if not images[split]:
            raise ClefkitError(f"The data in {root} has no {split} split.")
        if split in ("tune", "valid") and not recipe.split.final:
            _warn_if_trained_on(images[split], split, seen.of_first_fit(), cache.reporter)
    return {split: images[split] for split in splits}


def reopen_data(run: Run, root: Path, cache: StepCache, edition: Edition) -> DataFolder:
    """Open the run's data, which may have moved to `root`. Its build gave the warnings."""
    return open_data_at(root, run, StepCache(cache.root, SilentReporter()), edition)


def _warn_if_trained_on(
    images: Sequence[ImageFile], split: str, seen: SeenImages, reporter: Reporter
) -> None:
    """Warn if the run was trained on these images, as one that was not checked for leaks can be."""
    if count := sum(short_digest(image) in seen.trained for image in images):
        reporter.warn(
            f"The run was trained on {count:,} of the {len(images):,} {split} images, so its "
            "predictions for them are better than for new images. Build it again, with --force."
        )


def _listed_images(data: DataFolder, run: Run) -> tuple[list[str], dict[str, list[Path]]]:
    if data.root.is_dir() and (paths := _top_level_images(data)):
        return list(paths), paths
    data = replace(data, track=data.track or run.manifest.data.track)
    test, reporter = data.images("test"), data.cache.reporter
    if not test.folders:
        endings = f"It holds no files ending in {', '.join(IMAGE_ENDINGS)} itself."
        raise missing_data_error(data, "test images", endings)
    reporter.note(f"Taking the test images in {' and '.join(map(str, test.folder_paths))}.")
    for doubt in data.doubts:
        reporter.warn(doubt)
    return list(data.ids("test")), test.paths(test.ids)


def _top_level_images(data: DataFolder) -> dict[str, list[Path]]:
    """Return the images directly in the folder, in official order."""
    folder = data.root
    names = sorted(path.name for path in folder.glob("[!.]*"))
    files = images_by_id(filter(is_image_name, names))
    if files and (others := [name for name in names if not is_image_name(name)]):
        data.cache.reporter.warn(
            f"Folders, and files with no image's ending, get no row: {first_few(others)}."
        )
    wanted = tracks_chosen(data.track or "both")
    subsets = divide_ids(files, (folder.name,)).items()
    ids = [image_id for (_, track), some in subsets if track in wanted for image_id in some]
    return {key: [folder / name for name in files[key]] for key in in_official_order(ids)}
