"""A work to cite, and the TOML files that list such works."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from clefkit.errors import did_you_mean

_METHODS = Path(__file__).with_name("bibliography") / "methods.toml"
_MODELS = _METHODS.with_name("models.toml")
_PATTERNS = ("architectures", "checkpoints")
_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9_:.+/-]{0,99}")
_ENTRY_TYPES = (
    *("article", "book", "inbook", "incollection", "inproceedings"),
    *("manual", "mastersthesis", "misc", "phdthesis", "techreport", "unpublished"),
)
_FIELDS = (
    *("title", "year", "month", "journal", "booktitle", "howpublished", "series", "edition"),
    *("volume", "number", "chapter", "pages", "publisher", "institution", "organization"),
    *("school", "address", "note", "isbn", "issn", "doi", "url"),
)


@dataclass(frozen=True, kw_only=True)
class Citation:
    """A BibTeX entry. All its text is plain Unicode, not LaTeX: clefkit does the escaping."""

    key: str
    """Its name in a paper, such as `hu2021lora`."""
    entry_type: str = "misc"
    """A BibTeX type, such as `article` or `inproceedings`."""
    authors: tuple[str, ...] = ()
    """Each as `Family, Given`. A name without a comma stays whole. The last may be `others`."""
    fields: Mapping[str, str] = field(hash=False)
    """BibTeX's other fields, such as `year`, `booktitle` and `doi`. `title` is required."""

    def __post_init__(self) -> None:
        if fault := self._fault():
            raise ValueError(f"The citation {self.key!r} {fault}")
        object.__setattr__(self, "authors", tuple(self.authors))
        object.__setattr__(self, "fields", {name: str(text) for name, text in self.fields.items()})

    def _fault(self) -> str | None:
        if not (isinstance(self.key, str) and _KEY.fullmatch(self.key)):
            return "needs a key of up to 100 ASCII letters, digits and _:.+/-, as in he2016resnet."
        if self.entry_type not in _ENTRY_TYPES:
            hint = did_you_mean(str(self.entry_type), _ENTRY_TYPES)
            return f"cannot have the entry_type {self.entry_type!r}. {hint}"
        if not (isinstance(self.authors, tuple | list) and all(map(_is_text, self.authors))):
            return 'needs its authors as a tuple of names, such as ("He, Kaiming",).'
        if not isinstance(self.fields, Mapping):
            return 'needs its fields as a dict, such as {"title": "A title"}.'
        for name, text in self.fields.items():
            if name not in _FIELDS:
                return f"cannot have the field {name!r}. {did_you_mean(str(name), _FIELDS)}"
            if not _is_text(text, or_number=True):
                return f"needs text in its field '{name}', and has {text!r}."
        return None if "title" in self.fields else "needs the field 'title'."


def _is_text(value: object, *, or_number: bool = False) -> bool:
    return bool(value.strip()) if isinstance(value, str) else or_number and type(value) is int


def cite(*keys: str, toml: str | None = None) -> list[Citation]:
    """Return the works with these keys, from clefkit's own list of methods or from TOML text.

    The text has a table for each key, with `entry_type`, `authors` and the fields.

    Read a file of your own at the top of your module, so that a run's copy of the code includes it.
    """
    entries = _read(_METHODS) if toml is None else _parse(toml)
    for key in keys:
        if key not in entries:
            raise ValueError(f"No citation has the key '{key}'. {did_you_mean(key, entries)}")
    return [_citation(key, entries[key]) for key in keys]


def model_citations(name: str, *, pretrained: bool = True) -> list[Citation]:
    """Return the papers of a timm or hub model, or none if it is unknown.

    With random weights, only a paper that introduced its architecture is cited.
    """
    found = _entries_of(name, _PATTERNS if pretrained else _PATTERNS[:1])
    return [_citation(key, entry) for key, entry in found.items()]


def lacks_own_embedding(name: str) -> bool:
    """Say whether a model is known, and known to have no embedding of its own."""
    found = _entries_of(name, _PATTERNS).values()
    return bool(found) and not any(entry.get("own_embedding") for entry in found)


def _entries_of(name: str, kinds: Sequence[str]) -> dict[str, Any]:
    plain = re.sub(r"^(open-clip:|hf[-_]hub:)*(timm/)?|@.*", "", name.lower())
    return {
        key: entry
        for key, entry in _read(_MODELS).items()
        if any(re.fullmatch(pattern, plain) for kind in kinds for pattern in entry.get(kind, ()))
    }


@cache
def _read(file: Path) -> dict[str, Any]:
    return tomllib.loads(file.read_text(encoding="utf-8"))


_parse = cache(tomllib.loads)


def _citation(key: str, entry: Mapping[str, Any]) -> Citation:
    of_models = (*_PATTERNS, "own_embedding")
    fields = {name: value for name, value in entry.items() if name not in of_models}
    head = {name: fields.pop(name) for name in ("entry_type", "authors") if name in fields}
    return Citation(key=key, fields=fields, **head)
