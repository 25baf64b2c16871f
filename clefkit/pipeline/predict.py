"""`clefkit run predict`: a finished run on any folder of images."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from clefkit.api import ImageFile, Reporter
from clefkit.api.records import Label
from clefkit.data.dataset import Inspection
from clefkit.data.discovery.directory import images_by_id
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.names import TrackChoice, checked_track, tracks_chosen
from clefkit.data.discovery.rows import divide_ids
from clefkit.data.discovery.sources import missing_data_error
from clefkit.data.discovery.stated import resolve_keeping_name
from clefkit.data.ids import IMAGE_ENDINGS, first_few, in_official_order, is_image_name
from clefkit.data.tables.writer import check_destination, write_table
from clefkit.distributed.group import main_process_first, single_process
from clefkit.distributed.launch import launch, needs_launch
from clefkit.distributed.torchrun import join_group
from clefkit.errors import ClefkitError
from clefkit.pipeline.gpu_memory import explaining_full_gpu
from clefkit.pipeline.stored_run import restore
from clefkit.scoring.editions import open_data
from clefkit.scoring.overwriting import data_paths_of, refuse_overwrite
from clefkit.scoring.selection import holds_images
from clefkit.store.files import explaining_full_disk
from clefkit.store.journal import Journal
from clefkit.store.read_only import writable
from clefkit.store.runs import CACHE, PathLike, Run, open_run
from clefkit.store.steps import StepCache


def predict(
    run: Run | PathLike,
    images: PathLike,
    *,
    out: PathLike | None = None,
    track: TrackChoice | None = None,
    skip_bad_images: bool = False,
    runs: PathLike | None = None,
    devices: int = 1,
    reporter: Reporter | None = None,
) -> dict[str, Label]:
    """Return each image's prediction by ID, and write them to `out`, a CSV file or a zip.

    `images` is a folder of images, or else a zip or data folder whose test split is taken.
    """
    finished = run if isinstance(run, Run) else open_run(run, runs=runs)
    folder = resolve_keeping_name(Path(images).expanduser())
    destination = Path(out).expanduser() if out else None
    with writable(finished, reporter or Reporter()) as usable:
        if not needs_launch(devices):
            return _predict(
                usable, folder, destination, checked_track(track), skip_bad_images, reporter
            )
        request = {"run": usable.folder, "images": folder, "out": destination}
        arguments = request | {"track": track, "skip_bad_images": skip_bad_images}
        rows = launch(devices, predict, arguments, reporter or Reporter())
    return {key: row if isinstance(row, str) else tuple(row) for key, row in rows.items()}


def _predict(
    finished: Run,
    folder: Path,
    destination: Path | None,
    track: TrackChoice | None,
    skip_bad_images: bool,
    reporter: Reporter | None,
) -> dict[str, Label]:
    root = finished.folder.parent / CACHE
    with (
        join_group(reporter) as (group, log),
        explaining_full_disk(root.parent),
        explaining_full_gpu(),
    ):
        with Journal(root) if group.is_main else nullcontext() as journal:
            cache = StepCache(root, log, journal=journal)
            predictor = restore(finished, cache)
            if destination and group.is_main:
                check_destination(destination, predictor.edition.submission)
                with single_process():
                    refuse_overwrite(destination, [folder], data_paths_of(finished), cache)
            data = open_data(
                folder,
                finished.manifest.task,
                cache,
                predictor.edition,
                track=track,
                files={},
            )
            found = main_process_first(lambda: _find_images(data, finished, skip_bad_images))
            cache.splits.append([image for image in found if image.digest])
            labels = predictor.predict(found, "given")[predictor.last]
        if destination and group.is_main:
            write_table(destination, finished.manifest.task, labels, predictor.edition.submission)
    return labels


def _find_images(data: DataFolder, run: Run, skip_bad_images: bool) -> tuple[ImageFile, ...]:
    folder, cache = data.root, data.cache
    if not holds_images(folder, cache):
        raise ClefkitError(f"{folder} is not a folder, nor a zip of images.")
    paths = _top_level_images(data) if folder.is_dir() else {}
    ids = list(paths)
    if not paths:
        data = replace(data, track=data.track or run.manifest.data.track)
        test = data.images("test")
        if not test.folders:
            endings = f"It holds no files ending in {', '.join(IMAGE_ENDINGS)} itself."
            raise missing_data_error(data, "test images", endings)
        cache.reporter.note(
            f"Taking the test images in {' and '.join(map(str, test.folder_paths))}."
        )
        for doubt in data.doubts:
            cache.reporter.warn(doubt)
        ids, paths = list(data.ids("test")), test.paths(test.ids)
    inspection = Inspection(cache.root, cache.reporter)
    found = inspection.images(ids, paths, folder)
    inspection.raise_faults(skip_bad_images)
    return found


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
