"""`clefkit run predict`: a finished run on any folder of images."""

from contextlib import nullcontext
from pathlib import Path

from clefkit.api import ImageFile, Reporter
from clefkit.api.records import Label
from clefkit.data.dataset import Inspection, name_some
from clefkit.data.discovery.directory import images_by_id
from clefkit.data.ids import IMAGE_ENDINGS, in_official_order, is_image_name
from clefkit.data.writer import check_destination, write_table
from clefkit.errors import ClefkitError
from clefkit.pipeline.launch import launch, needs_launch
from clefkit.pipeline.teamwork import joining, leader_first
from clefkit.pipeline.upstream import restore
from clefkit.scoring.destinations import data_paths_of, protect
from clefkit.store.journal import journalled
from clefkit.store.mirror import writable
from clefkit.store.runs import CACHE, PathLike, Run, open_run
from clefkit.store.steps import StepCache
from clefkit.store.team import Team, working_as


def predict(
    run: Run | PathLike,
    images: PathLike,
    *,
    out: PathLike | None = None,
    skip_bad_images: bool = False,
    runs: PathLike | None = None,
    devices: int = 1,
    reporter: Reporter | None = None,
) -> dict[str, Label]:
    """Return each image's prediction by ID, and write them to `out`, a CSV file or a zip."""
    finished = run if isinstance(run, Run) else open_run(run, runs=runs)
    folder = Path(images).expanduser().resolve()
    destination = Path(out).expanduser() if out else None
    with writable(finished, reporter or Reporter()) as usable:
        if not needs_launch(devices):
            return _predict(usable, folder, destination, skip_bad_images, reporter)
        request = {"run": usable.folder, "images": folder, "out": destination}
        arguments = request | {"skip_bad_images": skip_bad_images}
        rows = launch(devices, "predict", arguments, reporter or Reporter())
    return {key: row if isinstance(row, str) else tuple(row) for key, row in rows.items()}


def _predict(
    finished: Run,
    folder: Path,
    destination: Path | None,
    skip_bad_images: bool,
    reporter: Reporter | None,
) -> dict[str, Label]:
    with joining(reporter) as (team, listener):
        cache = StepCache(finished.folder.parent / CACHE, listener)
        with journalled(cache) if team.leads else nullcontext():
            predictor = restore(finished, cache)
            if destination and team.leads:
                check_destination(destination, predictor.edition.submission)
                with working_as(Team()):
                    protect(destination, [], data_paths_of(finished), cache)
            found = leader_first(team, lambda: _inspect(folder, skip_bad_images, cache))
            cache.splits.append([image for image in found if image.digest])
            labels = predictor.predict(found, "given")[predictor.last]
        if destination and team.leads:
            write_table(destination, finished.manifest.task, labels, predictor.edition.submission)
    return labels


def _inspect(folder: Path, skip_bad_images: bool, cache: StepCache) -> tuple[ImageFile, ...]:
    if not folder.is_dir():
        raise ClefkitError(f"{folder} is not a folder.")
    files = images_by_id(sorted(filter(is_image_name, (p.name for p in folder.glob("[!.]*")))))
    if not files:
        raise ClefkitError(f"{folder} holds no files ending in {', '.join(IMAGE_ENDINGS)}.")
    taken = {name for names in files.values() for name in names}
    if others := sorted(p.name for p in folder.glob("[!.]*") if p.name not in taken):
        cache.warn(f"Folders, and files with no image's ending, get no row: {name_some(others)}.")
    inspection = Inspection(cache.root, cache)
    paths = {image_id: [folder / name for name in names] for image_id, names in files.items()}
    found = inspection.images(in_official_order(files), paths, folder)
    inspection.conclude(skip_bad_images)
    return found
