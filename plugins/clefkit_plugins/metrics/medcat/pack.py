"""Opens a MedCAT model pack and sets it up as the organisers do.

They use MedCAT 1, which cannot be installed beside transformers 5. MedCAT 2 reads its packs, with
one known difference: it misses a one-word concept name whose lemma only begins a longer name.
"""

import io
import json
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from clefkit.api import Reporter, UnavailableError, brief_cause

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


def pack_id(pack: Path) -> str:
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


def load_concept_finder(pack: Path, reporter: Reporter) -> Callable[[str], frozenset[str]]:
    """Return a function from a text to its concepts of the organisers' semantic types."""
    cat = _load(pack, reporter)
    cuis_of_type = cat.cdb.addl_info.get("type_id2cuis") or {
        type_id: info.cuis for type_id, info in cat.cdb.type_id2info.items()
    }
    wanted = {cui for type_id in SEMANTIC_TYPES for cui in cuis_of_type.get(type_id, ())}
    if not wanted:
        # To MedCAT, an empty filter would mean every concept.
        raise UnavailableError(f"{pack} has no UMLS semantic types. Use the full UMLS model pack.")
    # Filtering afterwards would differ: an excluded concept could hide one that it overlaps.
    cat.config.components.linking.filters.cuis = wanted

    def concepts_in(text: str) -> frozenset[str]:
        return frozenset(cat.get_entities(text, only_cui=True).get("entities", {}).values())

    return concepts_in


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
    if pack.is_dir() and not any(part.name.startswith(_ADD_ONS) for part in pack.iterdir()):
        yield pack
        return
    with TemporaryDirectory(prefix="clefkit-medcat-") as temporary:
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
        yield Path(temporary)
