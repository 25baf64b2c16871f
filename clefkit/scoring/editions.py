"""Chooses the edition whose rules apply, and opens data folders with the editions' layouts."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias, cast

from clefkit.api import Edition, Layout, Task
from clefkit.data.config import configured_files
from clefkit.data.discovery.candidates import Files
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.listing import Listing
from clefkit.data.discovery.names import TrackChoice, checked_track
from clefkit.data.ids import year_in
from clefkit.errors import ClefkitError
from clefkit.loader import registry
from clefkit.store.runs import Run, data_folder_of
from clefkit.store.steps import StepCache

EditionChoice: TypeAlias = str | int | Edition | None
"""A year, a SPEC or an instance. None leaves the choice to clefkit."""

_NO_EDITION = "No edition is installed. See `clefkit plugins list`."


def choose_edition(stated: EditionChoice, ids: Iterable[str]) -> Edition:
    """Return the stated edition, else the year in the IDs, else the newest with final metrics."""
    if isinstance(stated, Edition):
        return cast(Edition, registry.create("edition", stated))
    name = str(stated) if stated else year_in(ids)
    known = _newest_first()
    if name is None:
        settled = [edition for edition in known if edition.settled]
        if not settled:
            raise ClefkitError(_NO_EDITION)
        name = settled[0].name
    elif not stated and all(edition.name != name for edition in known):
        raise ClefkitError(
            f"The IDs are of {name}, and no edition of that year is installed. Pass --edition "
            f"with one of {', '.join(edition.name for edition in known)}."
        )
    edition: Edition = registry.create("edition", name)
    return edition


def open_data(
    root: Path,
    task: Task,
    cache: StepCache,
    edition: Edition | None = None,
    *,
    track: TrackChoice | None = None,
    files: Files | None = None,
    excluded: Collection[Path] = (),
    search: bool = True,
    encoding: str | None = None,
) -> DataFolder:
    """Open a data folder. `files` defaults to the `[files]` table of `clefkit.toml`.

    `excluded` folders hold other data sets. Without `search`, only the layouts' paths are tried.
    """
    files = configured_files(root) if files is None else files
    images = [path for key, paths in files.items() if key.endswith("images") for path in paths]
    return DataFolder(
        listing=Listing(
            root, cache, excluded=excluded, stated_images=images, search=search, encoding=encoding
        ),
        task=task,
        layouts=_layouts(edition),
        files=files,
        track=checked_track(track),
        tests_on_both=bool(edition and edition.submission.both_tracks),
    )


def open_data_of(
    run: Run, task: Task, cache: StepCache, edition: Edition | None, encoding: str | None = None
) -> DataFolder:
    """Open a run's data as its build did."""
    record = run.manifest.data
    return open_data(
        data_folder_of(run),
        task,
        cache,
        edition,
        track=record.track,
        files=record.files,
        excluded=[Path(extra.path) for extra in record.extra],
        encoding=encoding or record.encoding,
    )


def open_data_at(root: Path, run: Run, cache: StepCache, edition: Edition | None) -> DataFolder:
    """Open a run's data, which may have moved to `root`."""
    record, task = run.manifest.data, run.manifest.task
    if root == data_folder_of(run):
        return open_data_of(run, task, cache, edition)
    return open_data(root, task, cache, edition, track=record.track, encoding=record.encoding)


def with_edition(folder: DataFolder, stated: EditionChoice) -> tuple[DataFolder, Edition]:
    """Return the folder, set to try its edition's layout first, and that edition."""
    tables = [] if stated else folder.rows("train")
    edition = choose_edition(stated, (image_id for rows in tables for image_id in rows.tracks))
    layouts, both = _layouts(edition), edition.submission.both_tracks
    if (layouts, both) != (folder.layouts, folder.tests_on_both):
        folder = replace(folder, layouts=layouts, tests_on_both=both)
    return folder, edition


def _layouts(first: Edition | None) -> list[Layout]:
    layouts = [edition.layout for edition in (first, *_newest_first()) if edition]
    if not layouts:
        raise ClefkitError(_NO_EDITION)
    return [layout for at, layout in enumerate(layouts) if layout not in layouts[:at]]


def _newest_first() -> list[type[Edition]]:
    classes = [plugin.cls for plugin in registry.installed("edition")]
    editions = [cls for cls in classes if issubclass(cls, Edition)]
    return sorted(editions, key=lambda cls: (cls.name.isdigit(), cls.name), reverse=True)
