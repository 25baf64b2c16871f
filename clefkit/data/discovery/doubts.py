"""Warnings about what discovery chose: skipped files, unused tables, tracks and lost test IDs."""

from collections.abc import Collection, Iterator

from clefkit.data.discovery import names
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.ids import first_few


def doubts_of(folder: DataFolder) -> list[str]:
    tables = folder.rows("train") + folder.rows("valid")
    labelled = {image_id for rows in tables for image_id in rows.tracks}
    found = [
        *_passed_over(folder),
        *_unused_tables(folder, labelled),
        *_missing_tracks(folder),
        *_missing_test_ids(folder, labelled),
    ]
    return list(dict.fromkeys([*folder.doubts, *found]))


def _passed_over(folder: DataFolder) -> Iterator[str]:
    """Name a skipped file if a split is missing, it is unreadable, or its path names a split."""
    listing, complete = folder.listing, folder.rows("valid") and folder.images("test").ids
    for path, why in listing.passed_over.items():
        if not complete or path in listing.unreadable or names.split_in(*listing.short(path).parts):
            yield why


def _unused_tables(folder: DataFolder, labelled: Collection[str]) -> Iterator[str]:
    """Name the tables that a layout's table overrides: they may be a whole other download."""
    used = {rows.file.path for split in ("train", "valid") for rows in folder.rows(split)}
    if folder.files or folder.track or not folder.layout.table(folder.task, "train"):
        return
    for file in folder.listing.tables:
        has_labels = folder.task in file.kinds and names.is_standard(file.stem)
        if not has_labels or file.path in used or file.is_synthetic:
            continue
        if others := [one for one in file.read(folder.task).labels if one not in labelled]:
            yield (
                f"{file.path} is not used, though it labels {len(others):,} other images, such as "
                f"{others[0]}. To use it, name it in clefkit.toml, under [files] as {folder.task}."
            )


def _missing_tracks(folder: DataFolder) -> Iterator[str]:
    for split in names.SPLITS if folder.track == "both" else ():
        if len(present := set(folder.images(split).ids.values())) == 1:
            yield f"The {split} split has only the {present.pop()} track."


def _missing_test_ids(folder: DataFolder, labelled: Collection[str]) -> Iterator[str]:
    """With no list of test IDs, only the IDs' pattern can reveal a missing image."""
    test, groups = folder.images("test"), names.by_prefix(labelled)
    if test.lists or not groups or len(groups) > names.MOST_ID_PREFIXES:
        return
    data_sets = set(map(names.data_set_of, groups))
    consecutive = all(names.split_in(one) and not _gaps(one, groups[one]) for one in groups)
    gaps = [
        gap
        for prefix, ids in names.by_prefix(test.ids).items()
        if consecutive and names.data_set_of(prefix) in data_sets
        for gap in _gaps(prefix, ids)
    ]
    if gaps:
        yield (
            "The numbers in the test IDs have gaps, and those in the training IDs do not. "
            f"The submission has no row for {first_few(gaps)}."
        )


def _gaps(prefix: str, ids: Collection[str]) -> list[str]:
    """Return the IDs that are missing between the lowest number and the highest."""
    numbers = {int(digits) for one in ids if (digits := one[len(prefix) :][:9])}
    if not numbers or max(numbers) - min(numbers) > 10 * len(numbers):
        return [f"many after {min(ids)}"] if numbers else []
    width = min(map(len, ids)) - len(prefix)
    return [f"{prefix}{n:0{width}}" for n in range(min(numbers), max(numbers)) if n not in numbers]
