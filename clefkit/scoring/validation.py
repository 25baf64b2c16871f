"""`clefkit validate`: would the organisers accept this file, and can it be repaired?"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from clefkit.api import Reporter, Task
from clefkit.data.discovery.candidates import resolve_keeping_name
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.listing import holds_images
from clefkit.data.discovery.names import SPLITS, Track, TrackChoice, mentions_training
from clefkit.data.discovery.rows import divide_ids
from clefkit.data.discovery.sources import missing_data_error
from clefkit.data.ids import in_official_order
from clefkit.data.tables.findings import Cause, Finding, Findings, Severity
from clefkit.data.tables.reader import read_table, usable_as_ids
from clefkit.data.tables.writer import as_written, check_destination, write_table
from clefkit.errors import ClefkitError
from clefkit.scoring.editions import EditionChoice
from clefkit.scoring.format_check import ODD_IDS, check_table, official_order
from clefkit.scoring.prediction_file import (
    PredictionFile,
    open_prediction_file,
    select,
    select_rows,
)
from clefkit.store.runs import SUBMISSION_TABLE, SUBMISSION_ZIP, PathLike

_Ids = tuple[str | None, dict[str, Track]]
"""The name of a split, if it is known, and its IDs with their tracks."""

_DELIMITER_IN_CAPTION = Cause("a delimiter that would cut a caption, now a slash")
_ODD_SPACES = Cause("repeated or unusual spaces in a caption")


@dataclass(frozen=True, kw_only=True)
class Validation:
    """The faults that `validate` found in a file, and those that it repaired."""

    file: Path
    """The file that the findings are about: the repaired one, if one was written."""
    task: Task
    edition: str
    rows: int
    split: str | None
    """The split of the data whose IDs the file was checked against, if known."""
    findings: list[Finding]
    unchecked: list[str]
    """What could not be checked, and how to have it checked."""
    tracks: list[str] = field(default_factory=list)
    """The tracks of the expected IDs."""
    written: bool = False
    repaired: list[Finding] = field(default_factory=list)
    """The faults of the input that the written file no longer has."""

    @property
    def valid(self) -> bool:
        """Whether the upload would be accepted and scored."""
        return all(finding.cause.severity is Severity.DOUBT for finding in self.findings)


def validate(
    file: PathLike,
    *,
    ids: PathLike | None = None,
    track: TrackChoice | None = None,
    edition: EditionChoice = None,
    fix: PathLike | None = None,
    encoding: str | None = None,
    column: str | None = None,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> Validation:
    """Check a CSV file, a zip or a run's upload, and list every fault.

    `ids` is a table of the expected IDs, a folder of the images, or a data folder. If `ids` pools
    splits or tracks, only those that the file covers are expected, or the given `track`.
    `fix` names a CSV file or zip to write in the edition's format. Nothing is written if a
    prediction would have to be guessed. `column` and `encoding` are as in `score`.

    Every command reads tables in the same way, and keeps each cell as text. It accepts:

    - UTF-8, UTF-16, UTF-32 and Windows-1252, with any line ends, bare or in a zip.
    - Commas, tabs, semicolons or pipes; any headings or none; title rows, repeated headers, blank
      rows, an index and other extra columns.
    - JSON Lines, in a file named `.jsonl`. Nested keys are joined, as in `Description.Caption`.
    - IDs with a folder or an extension; CUIs in lower case or as Python lists; unquoted commas, and
      quotes that are not doubled.

    It refuses mixed encodings, a quote that never closes, an ID with a stray quote, and other JSON.
    The ID column is the one that holds the expected IDs or, without those, whose cells look like
    IDs. If two columns name different images, head the right one `ID`.
    """
    in_run = (SUBMISSION_ZIP, SUBMISSION_TABLE)
    opened = open_prediction_file(
        file,
        edition,
        runs,
        reporter,
        track=track,
        encoding=encoding,
        column=column,
        ids_from=ids,
        in_run=in_run,
    )
    table, form = opened.table, opened.edition.submission
    source = Path(ids).expanduser() if ids else None
    if output := Path(fix).expanduser() if fix else None:
        check_destination(output, form)
        opened.check_output(output, [source] if source else [], [source])
    folder = None if source else opened.data(None)
    found = _stated_ids(opened, source) if source else folder and _ids_in(opened, folder)
    split, tracks = found or (None, {})
    expected = list(tracks) if found else None
    unchecked = []
    if expected is None and table.labels:
        why = f"none of them is in {folder.root}; " if folder else ""
        unchecked.append(f"missing or unknown IDs, and their order: {why}pass --ids FILE_OR_DIR")
    result = Validation(
        file=table.path,
        task=table.task,
        edition=opened.edition.name,
        rows=len(table.labels),
        split=split,
        tracks=sorted(set(tracks.values())),
        findings=check_table(table, form, expected),
        unchecked=unchecked,
    )
    if output and not any(finding.fatal or finding.cause == ODD_IDS for finding in result.findings):
        return _repair(opened, result, expected, output)
    return result


def _repair(
    file: PredictionFile, before: Validation, expected: Sequence[str] | None, output: Path
) -> Validation:
    table, form = file.table, file.edition.submission
    order = official_order(table, expected) if form.ordered else table.labels
    write_table(output, table.task, {key: table.labels[key] for key in order}, form)
    rewritten = Findings()
    for image_id, label in table.labels.items():
        if isinstance(label, str) and (written := as_written(label, form)) != label:
            only_spaces = written == " ".join(label.split())
            cause = _ODD_SPACES if only_spaces else _DELIMITER_IN_CAPTION
            rewritten.add(cause, table.lines[image_id])
    repairable = [finding for finding in before.findings if finding.cause.repairable]
    return replace(
        before,
        file=output,
        findings=check_table(read_table(output, table.task, known=lambda: order), form, expected),
        written=True,
        repaired=[*repairable, *rewritten],
    )


def _stated_ids(file: PredictionFile, source: Path) -> _Ids:
    predicted, track = file.table.labels, file.track
    if not holds_images(source, file.cache):
        listed = file.open_table(source)
        chosen = select_rows(
            listed, usable_as_ids(listed.read("ids"), file.reporter), predicted, track
        )
        return chosen.split, chosen.ids
    source = resolve_keeping_name(source)
    # The data folder above a split's images may have a list in the official order.
    for root in source.parents[:2]:
        if splits := set(SPLITS).intersection(source.relative_to(root).parts):
            found = _test_ids_of_build(file, root, source) if "test" in splits else None
            found = found or _ids_in(file, file.open_data(root, search=False))
            if found and found[0] in splits:
                return found
    folder = file.open_data(source)
    images = in_official_order(folder.listing.folder(source).images) if source.is_dir() else []
    kinds = (table.kinds for table in folder.listing.tables)
    is_data = predicted.keys().isdisjoint(images) or any(kinds)
    if is_data and (found := _ids_in(file, folder)):
        return found
    if not images:
        raise missing_data_error(
            folder,
            f"split with the IDs of {file.table.path}",
            "Give --ids a table of the IDs, or the folder of the images.",
        )
    chosen = select(images, divide_ids(images), predicted, track, source)
    return chosen.split, chosen.ids


def _test_ids_of_build(file: PredictionFile, root: Path, source: Path) -> _Ids | None:
    """Return the test IDs of the data in `root`, if a build takes them from `source` alone."""
    # Only what looks like a data folder is searched: `root` could be the home folder.
    if any(mentions_training(path.name) for path in root.glob("*")):
        with suppress(ClefkitError):
            split = file.split_in(file.open_data(root))
            folders = split.folder.images(split.name).folder_paths if split else []
            if split and split.name == "test" and folders == [source]:
                return split.name, split.ids
    return None


def _ids_in(file: PredictionFile, folder: DataFolder) -> _Ids | None:
    if (split := file.split_in(folder)) is None:
        return None
    # Images of an unknown split count as train, so show that name only if they have labels.
    is_known = split.name != "train" or split.folder.rows("train")
    return split.name if is_known else None, split.ids
