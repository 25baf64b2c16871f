"""Classifies a table by its name and first rows: as labels, a list of IDs or a lookup table."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Literal, TypeAlias

from clefkit.api import Reporter, Task
from clefkit.data.discovery import names
from clefkit.data.discovery.directory import Directory
from clefkit.data.ids import is_image_name
from clefkit.data.tables.headings import (
    METADATA_WORD,
    PREDICTION_WORD,
    could_hold,
    has_word,
    heading_words,
    mostly,
    plain_heading,
    task_named,
)
from clefkit.data.tables.id_column import KnownIds, counts_rows
from clefkit.data.tables.json_lines import JSON_LINES_ENDINGS
from clefkit.data.tables.lookups import Cells, attribution_column, name_columns, read_cells
from clefkit.data.tables.reader import Table, guess_task, read_table
from clefkit.data.tables.shape import label_columns
from clefkit.errors import ClefkitError

Kind: TypeAlias = Literal[
    "concepts", "manual_concepts", "captions", "ids", "file_names", "concept_names", "attribution"
]
"""What a table can hold. All but `attribution` are fields of `Layout`."""

_LINES_SAMPLED = 50
_WORDS_FOR_NAMES = {"map", "mapping", "name", "names"}
_TEXT_HEADINGS = {"text", "description", "label", "labels"}
# The tables that `report` and `explain` write hold CUIs and their names, but are no data.
_RESULT_HEADINGS = ({"precision", "recall"}, {"betterthanchance"})


@dataclass(frozen=True, eq=False)
class TableFile:
    directory: Directory
    name: str
    encoding: str | None
    known: KnownIds = tuple
    """The IDs by which its header and its column of IDs are known."""
    in_data: bool = False
    """Whether `known` are the names of a data folder's image files."""
    _tables: dict[Task | None, Table] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        """The path that messages show. It may lead through a zip."""
        return self.directory.path_of(self.name)

    @cached_property
    def local(self) -> Path:
        """The file on the disk. A packed file is unpacked now."""
        return self.directory.unpack([self.name]) / self.name

    @cached_property
    def stem(self) -> str:
        """The name without its ending, and with `valid` for a `dev` that means it."""
        beside = (PurePath(name).stem for name in self.directory.table_names)
        return names.dev_as_valid(PurePath(self.name).stem, beside)

    @property
    def is_json_lines(self) -> bool:
        return self.name.lower().endswith(JSON_LINES_ENDINGS)

    @property
    def parts(self) -> tuple[str, ...]:
        return (*self.directory.parts, self.stem)

    @property
    def split(self) -> str | None:
        """The split that its name or folder gives, as in `valid_concepts` or `valid/concepts`."""
        own_folder = [name for name in self.directory.parts[-1:] if names.is_standard(name)]
        return names.split_in(*own_folder, self.stem)

    @property
    def track(self) -> names.Track:
        """The track that its path gives."""
        return names.track_in(*self.parts) or "original"

    @property
    def is_named_as_labels(self) -> bool:
        return names.is_standard(self.stem) or self._name_has(names.LABEL_WORDS)

    @property
    def is_synthetic(self) -> bool:
        """Whether both its path and its first IDs say so. This avoids reading the whole table."""
        by_path = self.track == "synthetic"
        return by_path and set(map(names.track_in, self.first_ids)) == {"synthetic"}

    @property
    def first_ids(self) -> list[str]:
        return self._first_rows.ids if self.kinds and self._first_rows else []

    @cached_property
    def split_of_ids(self) -> str | None:
        """The split that all its IDs name, if it is a bare list of them."""
        ids = self.read("ids").labels if "ids" in self.kinds else {}
        splits = set(map(names.split_in, names.by_prefix(ids)))
        return splits.pop() if len(splits) == 1 else None

    @cached_property
    def file_names(self) -> dict[str, str]:
        """Each ID's file name, if it is a table of those."""
        return {image_id: name for image_id, name in self.cells().pairs().items() if image_id}

    @cached_property
    def renames_images(self) -> bool:
        """Whether it gives each of a split's IDs a file of another name, as ROCO's tables do."""
        is_of_split = self.in_data and names.split_in(*self.parts)
        if not is_of_split or not (cells := self._read_first_rows(tuple)):
            return False
        ids, files = cells.column(0), cells.column(1)
        if (
            cells.shape.id_column
            or len(set(ids)) < len(ids)
            or counts_rows(ids)  # Every split would have the same IDs.
            or not mostly(map(is_image_name, files))
        ):
            return False
        known = self.known()
        return not mostly(image_id in known for image_id in cells.ids)

    def ids(self, kind: Kind) -> Collection[str]:
        return self.file_names if kind == "file_names" else self.read(kind).labels

    def read(self, kind: Kind) -> Table:
        task = task_of(kind)
        if task not in self._tables:
            table = read_table(self.local, task, encoding=self.encoding, known=self._known_ids)
            self._tables[task] = replace(table, path=self.path)
        return self._tables[task]

    def cells(self, reporter: Reporter | None = None) -> Cells:
        return read_cells(self.local, self.encoding, reporter=reporter, known=self._known_ids)

    def _known_ids(self) -> Collection[str]:
        return () if self.renames_images else self.known()

    @cached_property
    def kinds(self) -> frozenset[Kind]:
        """What the table holds. A file that is named like a model's output is not opened."""
        if names.is_output(self.stem):
            return frozenset()
        if names.split_in(*self.parts) == "test":
            return self._kinds_of_test_file()
        kinds = self._kinds_by_content()
        is_manual = any(names.words(part) & names.MANUAL_WORDS for part in self.parts)
        if "concepts" in kinds and is_manual:
            kinds = kinds - {"concepts"} | {"manual_concepts"}
        return frozenset(kinds)

    @cached_property
    def could_hold_captions(self) -> bool:
        """Whether it has sentences about the images, though nothing calls them captions."""
        is_closed = names.is_output(self.stem) or names.split_in(*self.parts) == "test"
        if is_closed or self.kinds - {"file_names"} or not (cells := self._first_rows):
            return False
        is_named = self.is_named_as_labels
        return any(
            could_hold("captions", heading, cells.column(at))
            and mostly(" " in text and (is_named or text[-1] == ".") for text in cells.column(at))
            and not has_word(heading, PREDICTION_WORD)
            and not any(map(METADATA_WORD.fullmatch, heading_words(heading)[-1:]))
            for at, heading in enumerate(cells.header)
        )

    def describe(self) -> str:
        if self.kinds:
            return " and ".join(sorted(kind.replace("_", " ") for kind in self.kinds))
        if names.is_output(self.stem):
            return "named like a model's output, so not read"
        if names.split_in(*self.parts) == "test":
            return "of the test split, whose labels are not read"
        return "no table of image IDs with CUIs or captions"

    @property
    def _is_named_as_concept_names(self) -> bool:
        custom = names.custom_words(self.stem) - {"to"}
        return self._name_has(names.CONCEPT_WORDS) and bool(custom) and custom <= _WORDS_FOR_NAMES

    @property
    def _is_named_as_list(self) -> bool:
        return names.custom_words(self.stem) <= {"file", "files", "filenames", "name", "names"}

    def _name_has(self, words: Iterable[str]) -> bool:
        return not names.words(self.stem).isdisjoint(words)

    def _kinds_of_test_file(self) -> frozenset[Kind]:
        """Classify a test file, but never as labels. One named as labels is not opened."""
        may_list_images = self._is_named_as_list or self._name_has(names.ATTRIBUTION_WORDS)
        if self._name_has(names.LABEL_WORDS) or not may_list_images:
            return frozenset()
        return frozenset(self._kinds_by_content() & {"ids", "file_names", "attribution"})

    @cached_property
    def _first_rows(self) -> Cells | None:
        return self._read_first_rows(self._known_ids)

    def _read_first_rows(self, known: KnownIds) -> Cells | None:
        # A test file may hold labels, so read just enough to tell it from a list of IDs.
        lines = 2 if names.split_in(*self.parts) == "test" else _LINES_SAMPLED
        try:
            cells = read_cells(self.local, self.encoding, lines=lines, known=known)
        except ClefkitError:
            return None
        return cells if cells.rows else None

    def _kinds_by_content(self) -> set[Kind]:
        if (cells := self._first_rows) is None:
            return self._kinds_by_name()
        headings = set(map(plain_heading, cells.headings or cells.rows[0]))
        if any(headings >= result for result in _RESULT_HEADINGS):
            return set()
        if name_columns(cells, known=self._is_named_as_concept_names):
            return {"concept_names"}
        if max(map(len, cells.rows)) == 1 and len(cells.headings) < 2:
            return {"ids"} if self._is_named_as_list else set()
        kinds: set[Kind] = {*self._tasks(cells)}
        if attribution_column(cells) is not None or self._name_has(names.ATTRIBUTION_WORDS):
            kinds.add("attribution")
        if mostly(map(is_image_name, cells.column(1))) and not is_image_name(cells.rows[-1][0]):
            kinds.add("file_names")
        return kinds or self._kinds_by_name()

    def _kinds_by_name(self) -> set[Kind]:
        """Classify by name alone, so that the faults of a damaged `concepts.csv` are reported."""
        if self._is_named_as_concept_names:
            return {"concept_names"}
        if not names.is_standard(self.stem) or self._name_has(names.LIST_WORDS):
            return set()
        if self._name_has(names.CONCEPT_WORDS):
            return {"concepts"}
        return {"captions"} if self._name_has(names.CAPTION_WORDS) else set()

    def _tasks(self, cells: Cells) -> list[Task]:
        """Return the tasks that the table has labels for, by its headings or else its cells."""
        headings = list(enumerate(cells.headings))
        headed = {task: at for at, name in headings if (task := task_named(name))}
        if "concepts" in headed and not _are_cuis(cells.column(headed["concepts"])):
            del headed["concepts"]
        if headed:
            return list(headed)
        header = cells.header or [""] * max(map(len, cells.rows))
        others = [at for at in range(len(header)) if at != cells.shape.id_column]
        columns = label_columns(header, cells.rows, others, None)
        column = next(iter(columns or others), 1)
        values = cells.column(column)
        # ROCO leaves a cell empty before its CUIs.
        if cells.header or cells.shape.id_column:
            labels = values
        else:
            values, labels = cells.column(1), [" ".join(row[1:]) for row in cells.rows]
        if _are_cuis(labels):
            return ["concepts"]
        heading = cells.headings[column : column + 1]
        may_be_captions = self._name_has(names.CAPTION_WORDS) or (
            _TEXT_HEADINGS.issuperset(heading)
            and not self._name_has(names.ATTRIBUTION_WORDS | names.CONCEPT_WORDS)
        )
        return ["captions"] if may_be_captions and mostly(" " in text for text in values) else []


def task_of(kind: Kind) -> Task | None:
    if kind == "captions":
        return "captions"
    return "concepts" if kind in ("concepts", "manual_concepts") else None


def _are_cuis(cells: Sequence[str]) -> bool:
    return any(cells) and guess_task(cells) == "concepts"
