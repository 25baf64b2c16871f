"""The organisers' factuality score: F1 of the UMLS concepts that MedCAT finds in two captions.

They use MedCAT 1, which cannot be installed beside transformers 5. MedCAT 2 reads its packs, with
one known difference: it misses a one-word concept name whose lemma only begins a longer name.
"""

import io
import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import lru_cache
from pathlib import Path
from typing import Any

from clefkit.api import (
    Citation,
    Evaluation,
    LeaderboardColumn,
    Reporter,
    TemporaryFolder,
    UnavailableError,
    brief_cause,
    f1_from_sets,
)
from clefkit_plugins.bibliography import works
from clefkit_plugins.metrics.text import CompareFn, PreparedMetric

PACK_VARIABLE = "CLEFKIT_MEDCAT_PACK"
OFFICIAL_PACK_ID = "3760d588371755d0"
"""The full UMLS pack, which the organisers' scorer names."""
CACHED_TEXTS = 100_000

# The organisers' 127 semantic types, as inclusive ranges.
_TYPE_RANGES = (
    (1, 2), (4, 5), (7, 8), (10, 26), (28, 34), (37, 75), (77, 83), (85, 104), (109, 109),
    (114, 114), (116, 116), (120, 123), (125, 127), (129, 131), (167, 171), (184, 185), (190, 192),
    (194, 197), (200, 201), (203, 204),
)  # fmt: skip
SEMANTIC_TYPES = frozenset(f"T{n:03}" for low, high in _TYPE_RANGES for n in range(low, high + 1))

# These models only label concepts that are already found, and they need transformers 4.
_ADD_ONS = ("meta_", "rel_")
_INSTALL = 'In a clone of clefkit, run: pip install ".[medcat]"'


class PackMetric(PreparedMetric):
    """A metric that needs a MedCAT model pack."""

    cheap = False
    pickle_options = ("pack",)

    pack: Path | None = None
    """Your licensed model pack, a zip or its folder; by default $CLEFKIT_MEDCAT_PACK.

    A pack holds pickles, which can run code: use only one that you trust.
    """

    def settings(self) -> Mapping[str, Any]:
        """Name a substituted pack by its ID, which is the same wherever the pack is kept."""
        path = self._path()
        found = _pack_id(path) if path else OFFICIAL_PACK_ID
        return {} if found == OFFICIAL_PACK_ID else {"pack": found}

    def model_sources(self) -> dict[str, Path]:
        """Hash a custom pack, whose ID may be absent or stale, but not the huge official one."""
        path = self._path()
        return {"pack": path} if path and self.is_substitute() else {}

    def citations(self) -> list[Citation]:
        return super().citations() + works("kraljevic2021medcat")

    def is_substitute(self) -> bool:
        return "pack" in self.settings()

    def required_pack(self) -> Path:
        if not (path := self._path()):
            raise UnavailableError(
                "It needs MedCAT's full UMLS model pack, which takes a UMLS licence "
                f"(https://uts.nlm.nih.gov). Set {PACK_VARIABLE} to the pack's zip or folder, "
                f"or give the metric as {self.name}:pack=PATH."
            )
        return path

    def _path(self) -> Path | None:
        given = self.pack or os.environ.get(PACK_VARIABLE)
        return Path(given).expanduser() if given else None


class MedCat(PackMetric):
    """F1 of the UMLS concepts found in a caption and in its reference; 0 if either has none.

    Only the organisers' 127 semantic types count, the texts are not cleaned, and negation is
    ignored. It needs the `medcat` extra and a licensed pack. The official pack is recognised by the
    ID in its model card.

    The organisers use MedCAT 1, which cannot be installed beside transformers 5, so the pack is
    read with MedCAT 2. It matches their scorer to 1e-16 on a home-made pack of 1,900 concepts.
    """

    name = "medcat"
    leaderboard_column = LeaderboardColumn("MedCAT", aliases=("UMLS Concept F1",))
    cheap_term = "concept_f1:optional=true"

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        path = self.required_pack()
        concepts_in = lru_cache(maxsize=CACHED_TEXTS)(_load_concept_finder(path, reporter))
        if self.is_substitute():
            reporter.warn(f"{path} is not the organisers' MedCAT pack: the score is not theirs.")

        def compare(evaluation: Evaluation[str], reporter: Reporter) -> Iterator[float]:
            with reporter.progress("medcat", len(evaluation.ids)) as advance:
                for predicted, gold in zip(evaluation.predicted, evaluation.gold, strict=True):
                    found, true = concepts_in(predicted), concepts_in(gold)
                    yield f1_from_sets(found, true) if found & true else 0.0
                    advance(1)

        return compare


def _pack_id(pack: Path) -> str:
    """Return the hash in the pack's model card, without loading the pack."""
    try:
        if pack.is_dir():
            card = (pack / "model_card.json").read_bytes()
        else:
            with zipfile.ZipFile(pack) as archive:
                card = archive.read("model_card.json")
        return str(json.loads(card)["Model ID"] or "unknown")
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
        return "unknown"


def _load_concept_finder(pack: Path, reporter: Reporter) -> Callable[[str], frozenset[str]]:
    """Return a function from a text to its concepts of the organisers' semantic types."""
    cat = _load(pack, reporter)
    # Filtering afterwards would differ: an excluded concept could hide one that it overlaps.
    cat.config.components.linking.filters.cuis = _cuis_of(SEMANTIC_TYPES, cat, pack)

    def concepts_in(text: str) -> frozenset[str]:
        return frozenset(cat.get_entities(text, only_cui=True).get("entities", {}).values())

    return concepts_in


def load_span_finder(
    pack: Path, types: Iterable[str], reporter: Reporter
) -> Callable[[str], list[tuple[int, int]]]:
    """Return a function from a text to where its entities of these semantic types start and end."""
    cat = _load(pack, reporter)
    wanted = _cuis_of(types, cat, pack)

    def spans_in(text: str) -> list[tuple[int, int]]:
        entities = cat.get_entities(text, only_cui=False).get("entities", {}).values()
        return [(found["start"], found["end"]) for found in entities if found["cui"] in wanted]

    return spans_in


def _cuis_of(types: Iterable[str], cat: Any, pack: Path) -> set[str]:
    cuis_of_type = cat.cdb.addl_info.get("type_id2cuis") or {
        type_id: info.cuis for type_id, info in cat.cdb.type_id2info.items()
    }
    wanted = {cui for type_id in types for cui in cuis_of_type.get(type_id, ())}
    if not wanted:
        # To MedCAT, an empty filter would mean every concept.
        raise UnavailableError(f"{pack} has no UMLS semantic types. Use the full UMLS model pack.")
    return wanted


def _load(pack: Path, reporter: Reporter) -> Any:
    if not pack.exists():
        raise UnavailableError(f"There is no MedCAT pack at {pack}. Name its zip or its folder.")
    try:
        import spacy  # noqa: F401  (Without it, MedCAT fails only after reading the whole pack.)
        from medcat import __version__ as version
        from medcat.cat import CAT
    except ImportError as error:
        raise UnavailableError(f"MedCAT or spaCy is missing ({error}). {_INSTALL}") from error
    if version.startswith("1."):
        raise UnavailableError(f"MedCAT {version} is too old. {_INSTALL}")
    reporter.note(f"Loading the MedCAT pack {pack}.")
    try:
        # MedCAT prints while it converts a pack, which would spoil JSON on standard output.
        with _without_add_ons(pack) as folder, redirect_stdout(io.StringIO()):
            return CAT.load_model_pack(str(folder))
    except Exception as error:  # Unpickling and spaCy raise many kinds.
        cause = brief_cause(error)
        raise UnavailableError(
            f"{pack} could not be loaded as a MedCAT pack ({cause}). Name the zip as it was "
            "downloaded, or the folder that it unpacks to."
        ) from error


@contextmanager
def _without_add_ons(pack: Path) -> Iterator[Path]:
    """Yield a folder with the pack's files, less the models that it does not need."""
    if pack.is_dir() and not any(part.name.startswith(_ADD_ONS) for part in pack.iterdir()):
        yield pack
        return
    with TemporaryFolder() as temporary:
        if pack.is_dir():
            for part in pack.resolve().iterdir():
                if not part.name.startswith(_ADD_ONS):
                    link = Path(temporary, part.name)
                    try:
                        link.symlink_to(part, part.is_dir())
                    except OSError:  # Windows gives most users no right to make symbolic links.
                        (shutil.copytree if part.is_dir() else shutil.copyfile)(part, link)
        else:
            with zipfile.ZipFile(pack) as archive:
                names = [name for name in archive.namelist() if not name.startswith(_ADD_ONS)]
                archive.extractall(temporary, names)
        yield temporary
