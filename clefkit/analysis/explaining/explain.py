"""`clefkit explain`: checks the request, explains each image, and writes the files."""

import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, fields
from functools import partial
from pathlib import Path

import numpy as np

from clefkit.analysis.explaining.drawing import image_figure, render_page
from clefkit.analysis.explaining.explainer import Explainer
from clefkit.analysis.explaining.fits import by_fit
from clefkit.analysis.explaining.known_images import KnownImage, KnownImages
from clefkit.analysis.explaining.regions import resized
from clefkit.analysis.explaining.results import (
    NEIGHBOURS,
    Box,
    Explanation,
    Faithfulness,
    HeatMap,
    ImageExplanation,
)
from clefkit.analysis.explaining.run_data import RunData
from clefkit.analysis.pages import destinations, draw, file_stems
from clefkit.api import ImageFile, Reporter
from clefkit.api.limits import SHOWN_NEIGHBOURS
from clefkit.data.discovery.candidates import resolve_keeping_name
from clefkit.data.discovery.names import TrackChoice, checked_track
from clefkit.data.ids import first_few, is_image_name
from clefkit.data.scores_file import check_arrays_destination
from clefkit.data.tables.writer import check_file_name, check_table_name, write_csv
from clefkit.distributed.group import single_process
from clefkit.errors import ClefkitError, UsageError
from clefkit.loader.running import explaining_full_gpu, running_plugins
from clefkit.output import WarningLog, for_csv, one_line
from clefkit.pipeline.images import images_in
from clefkit.pipeline.predict import member_files, warn_of_rows_by_name
from clefkit.pipeline.stages.chain import Predictor
from clefkit.pipeline.stored_run import restore
from clefkit.scoring.overwriting import data_paths_of, refuse_overwrite
from clefkit.store.cleaning import Journal
from clefkit.store.files import explaining_failed_writes, replacing, write_bytes
from clefkit.store.keys import digest
from clefkit.store.read_only import writable
from clefkit.store.runs import PathLike, Run, cache_of, data_folder_of, open_run
from clefkit.store.steps import StepCache
from clefkit.tasks import TASKS

_FIGURE_FORMATS = ("pdf", "png")

_MAPS_FORMAT = 1
# As the zip's comment, so that the file has no array but the maps.
_MAPS_COMMENT = "clefkit maps, format "
_LONGEST_MAP_SIDE = 256


@running_plugins()
def explain(
    run: Run | PathLike,
    images: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    concepts: str | Sequence[str] = (),
    maps: PathLike | None = None,
    boxes: PathLike | None = None,
    figures: PathLike | None = None,
    neighbours: int = NEIGHBOURS,
    heat_maps: bool | None = None,
    data: PathLike | None = None,
    track: TrackChoice | None = None,
    skip_bad_images: bool = False,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> Explanation:
    """Write the HTML page `out`, which gives the run's reasons for its prediction on each image.

    `images` are images, folders of them, or else IDs in the run's data, as `ID` or `SPLIT:ID`.
    `concepts` are CUIs to explain even where they are not predicted. `maps` is an `.npz` file for
    the heat maps, `boxes` a CSV file for their boxes, and `figures` a folder for a PDF and a PNG of
    each image. `data` is the run's data, if it has moved.
    A run that uses a server gets heat maps only with `heat_maps=True`, `maps` or `boxes`.

    A file is recognised by its pixels, so a renamed copy of one of the run's images gets its gold
    labels. Test labels are never read. An ID that both tracks have means the run's own track, or
    `track`.

    - Concepts: the predicted ones, the missed gold ones, and up to three near misses that score
      0.01 or more. A score is that of the run's last stage or, under a vote, the members' mean. The
      confidence is one isotonic regression for all concepts, which the build fits on tune.
    - Ensembles: the map is the sum of the members' maps, each scaled to its peak and weighted by
      its share. Under a vote, the share is the member's part of the votes. Where scores are merged,
      it goes by how far the run's score falls when that member's scores are set to 0. For captions,
      it goes by how many of the phrase's words the member's candidates have.
    - Occlusion: each of 49 overlapping windows, a quarter of the width and height, is filled with
      the image's mean colour. A place's heat is the sum of its windows' falls in score.
    - The box: the connected region around the peak that is at half the peak or more, and within the
      hottest quarter of the map. It passes if hiding it lowers the score by over 1%, and that fall
      beats both the mean of 9 random boxes and at least 8 of the 9.
    - A phrase's score: the members' mean, without the later stages. A captioner with gradients
      gives its probability per token. Any other gives the share of its words in the candidates,
      which moves in large steps, so those maps are coarse and seldom pass.
    - Support: a caption has a phrase if it has the stems of all its words, in any order and negated
      alike. So `right effusion and left fracture` supports `left effusion`, and synonyms do not
      count. The neighbour from which `retrieval` copied the caption does not count.
    - Neighbours: those of the run's first `knn` or `retrieval`, else the nearest by its first
      backbone's features, else by thumbnails. A fine-tuned backbone first encodes the whole
      training set, once; `neighbours=0` skips that.

    `maps` holds a 2-D array from 0 to 1 for each `IMAGE_ID/CUI` or `IMAGE_ID/PHRASE`. It covers the
    whole upright image, at no more than 256 pixels a side. `boxes` is in pixels of the upright
    image, with `right` and `bottom` exclusive. The figures leave out missed concepts and near
    misses.
    """
    page, figure_folder = destinations(out, figures)
    maps_file, boxes_file, moved = (
        Path(path).expanduser() if path else None for path in (maps, boxes, data)
    )
    listed = [images] if isinstance(images, str | os.PathLike) else images
    wanted = list(map(_path_or_id, listed))
    given = [path for path in wanted if isinstance(path, Path)]
    requested = [concepts] if isinstance(concepts, str) else list(concepts)
    finished = run if isinstance(run, Run) else open_run(run, runs=runs)
    is_text = TASKS[finished.manifest.task].label_is_text
    if requested and is_text:
        raise UsageError(f"The run '{finished.name}' writes captions, so leave --concept out.")
    SHOWN_NEIGHBOURS.check(neighbours)
    if heat_maps is None and (maps_file or boxes_file):
        heat_maps = True
    if maps_file and not heat_maps:
        raise UsageError("--maps saves the heat maps, so leave --no-heat-maps out.")
    if moved and not moved.is_dir():
        raise ClefkitError(f"The data folder {moved} does not exist, or is not a folder.")
    if maps_file:
        check_arrays_destination(maps_file, _MAPS_COMMENT)
    if boxes_file:
        check_table_name(boxes_file, zipped=False)

    log = WarningLog(reporter)
    with _opened(finished, log) as (usable, predictor):
        root = moved.resolve() if moved else data_folder_of(usable)
        run_data = RunData(usable, predictor, root, given)
        known = _find_images(wanted, run_data, checked_track(track), skip_bad_images)
        found = [entry.image for entry in known]
        drawn = _figure_files(figure_folder, found, [root, *given]) if figure_folder else []
        inputs = [*(image.path for image in found), *member_files(predictor.chain)]
        for path in filter(None, [page, boxes_file, *(file for files in drawn for file in files)]):
            check_file_name(path)
            # Any image in a data folder counts as data, which would stop a repeated command.
            data_paths = [] if path.suffix == ".png" else [root, *data_paths_of(usable)]
            refuse_overwrite(path, inputs, data_paths, predictor.cache)

        explained: dict[str, ImageExplanation] = {}
        left_out: dict[str, str] = {}
        for fit, some in by_fit(run_data, known):
            explainer = Explainer(
                run_data, fit, some, log, neighbours=neighbours, heat_maps=heat_maps
            )
            results = explainer.captions() if is_text else explainer.concepts(requested)
            explained |= {image.id: image for image in results}
            left_out |= explainer.left_out
        if run_data.folder is None:
            left_out["Gold labels"] = run_data.absence
        explanation = Explanation(
            run=finished.name,
            task=finished.manifest.task,
            images=[explained[image.id] for image in found],
            file=page,
            figures=[path for files in drawn for path in files],
            maps=maps_file,
            boxes=boxes_file,
            left_out=left_out,
        )
        for image, files in zip(explanation.images, drawn, strict=False):
            contents = draw(partial(image_figure, image), _FIGURE_FORMATS, log)
            for path, content in zip(files, contents.values(), strict=True):
                write_bytes(path, content)
        html = render_page(explanation, run_data, explainer.similarity, log.warnings)
    write_bytes(page, html.encode())
    if maps_file:
        _write_maps(maps_file, explanation.images)
    if boxes_file:
        _write_boxes(boxes_file, explanation.images)
    return explanation


@contextmanager
def _opened(run: Run, log: Reporter) -> Iterator[tuple[Run, Predictor]]:
    with writable(run, log) as usable, single_process(), explaining_full_gpu():
        root = cache_of(usable)
        with explaining_failed_writes(), Journal(root) as journal:
            yield usable, restore(usable, StepCache(root, log, journal=journal))


def _path_or_id(given: PathLike) -> Path | str:
    path = Path(given).expanduser()
    return resolve_keeping_name(path) if path.exists() else os.fspath(given)


def _find_images(
    wanted: Sequence[Path | str], data: RunData, track: TrackChoice | None, skip: bool
) -> list[KnownImage]:
    predictor, cache = data.predictor, data.predictor.cache
    lookup = KnownImages(data, track, skip)
    by_id: dict[str, KnownImage] = {}
    for given in wanted:
        if isinstance(given, str):
            found = [lookup.by_id(given)]
        else:
            files = images_in(given, data.run, cache, predictor.edition, track, skip)
            found = list(map(lookup.of_file, files))
        for known in found:
            image = known.image
            if (first := by_id.setdefault(image.id, known).image).digest != image.digest:
                raise UsageError(
                    f"{first.path} and {image.path} differ, but both have the ID {image.id}. "
                    "Rename one, or explain them separately."
                )
    if unreadable := [key for key, known in by_id.items() if not known.image.digest]:
        cache.reporter.warn(f"Images that cannot be read are left out: {first_few(unreadable)}.")
    if not (images := [known for known in by_id.values() if known.image.digest]):
        raise ClefkitError("There is no readable image to explain.")
    warn_of_rows_by_name(predictor)
    return images


def _figure_files(
    folder: Path, images: Sequence[ImageFile], sources: Sequence[Path]
) -> list[list[Path]]:
    """Return the files of each image's figure, in a folder that holds none of the images.

    `sources` are where images are read from. A figure among those would be taken for one.
    """
    others = (file.name for file in folder.glob("*") if "-explained" not in file.stem)
    is_source = any(folder.resolve().is_relative_to(source.resolve()) for source in sources)
    if is_source and any(map(is_image_name, others)):
        raise UsageError(f"{folder} holds the images themselves. Name another folder for figures.")
    # A stem has only ASCII letters and digits, so another command's ID could lead to the same one.
    names = (
        image.id
        if re.fullmatch(r"[\w-]{1,100}", image.id, re.A)
        else f"{image.id[:100]} {digest(image.id)[:6]}"
        for image in images
    )
    stems = file_stems(f"{name} explained" for name in names)
    return [[folder / f"{stem}.{form}" for form in _FIGURE_FORMATS] for stem in stems]


def _write_maps(path: Path, images: Sequence[ImageExplanation]) -> None:
    """Write the heat maps as an `.npz` file, one at a time: `np.savez` would hold them all."""
    with (
        replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as file,
    ):
        file.comment = f"{_MAPS_COMMENT}{_MAPS_FORMAT}".encode()
        for image in images:
            scale = min(1, _LONGEST_MAP_SIDE / max(image.size))
            width, height = (max(1, round(side * scale)) for side in image.size)
            for key, _, _, heat_map in _targets(image):
                if heat_map:
                    with file.open(one_line(f"{image.id}/{key}.npy"), "w") as entry:
                        np.save(entry, resized(heat_map.values, (width, height)))


def _write_boxes(path: Path, images: Sequence[ImageExplanation]) -> None:
    """Write each heat map's box and faithfulness as a CSV file."""
    measures = [field.name for field in fields(Faithfulness)]
    header = [
        "ID",
        "target",
        "name",
        "status",
        *Box._fields,
        "image_width",
        "image_height",
        *measures,
    ]
    rows = [
        [
            *map(for_csv, (image.id, key, name)),
            status,
            *heat_map.box,
            *image.size,
            *astuple(heat_map.faithfulness),
        ]
        for image in images
        for key, name, status, heat_map in _targets(image)
        if heat_map and heat_map.box and heat_map.faithfulness
    ]
    with replacing(path) as temporary:
        write_csv(temporary, header, rows)


def _targets(image: ImageExplanation) -> Iterator[tuple[str, str, str, HeatMap | None]]:
    """Yield the key, name, status and map of each concept or phrase."""
    for concept in image.concepts:
        yield concept.cui, concept.name, concept.status, concept.heat_map
    for phrase in image.phrases:
        status = "unsupported" if phrase.unsupported else "predicted"
        yield phrase.text, phrase.text, status, phrase.heat_map
