"""The organisers' factuality score: F1 of the UMLS concepts that MedCAT finds in two captions."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from clefkit.api import Evaluation, Reporter, UnavailableError, f1_from_counts
from clefkit_plugins.metrics.medcat.pack import load_concept_finder, pack_id
from clefkit_plugins.metrics.text import CompareFn, PreparedMetric

PACK_VARIABLE = "CLEFKIT_MEDCAT_PACK"
OFFICIAL_PACK_ID = "3760d588371755d0"
"""The full UMLS pack, which the organisers' scorer names."""
_CACHED_TEXTS = 100_000


class MedCat(PreparedMetric):
    """F1 of the UMLS concepts found in a caption and in its reference; 0 if either has none."""

    name = "medcat"
    cheap = False
    pickle_options = ("pack",)

    pack: Path | None = None
    """Your licensed model pack, a zip or its folder; by default $CLEFKIT_MEDCAT_PACK.

    A pack holds pickles, which can run code: use only one that you trust.
    """

    def settings(self) -> Mapping[str, Any]:
        """Name a substituted pack by its ID, which is the same wherever the pack is kept."""
        path = self._path()
        found = pack_id(path) if path else OFFICIAL_PACK_ID
        return {} if found == OFFICIAL_PACK_ID else {"pack": found}

    def model_sources(self) -> dict[str, Path]:
        """Hash a custom pack, whose ID may be absent or stale, but not the huge official one."""
        path = self._path()
        return {"pack": path} if path and self.is_substitute() else {}

    def is_substitute(self) -> bool:
        return bool(self.settings())

    def prepare(self, references: Sequence[str], reporter: Reporter) -> CompareFn:
        if not (path := self._path()):
            raise UnavailableError(
                "It needs MedCAT's full UMLS model pack, which takes a UMLS licence "
                f"(https://uts.nlm.nih.gov). Set {PACK_VARIABLE} to the pack's zip or folder, "
                "or pass --metric medcat:pack=PATH."
            )
        concepts_in = lru_cache(maxsize=_CACHED_TEXTS)(load_concept_finder(path, reporter))
        if self.is_substitute():
            reporter.warn(f"{path} is not the organisers' MedCAT pack: the score is not theirs.")

        def compare(evaluation: Evaluation[str], reporter: Reporter) -> Iterator[float]:
            with reporter.progress("medcat", len(evaluation.ids)) as advance:
                for predicted, gold in zip(evaluation.predicted, evaluation.gold, strict=True):
                    found, true = concepts_in(predicted), concepts_in(gold)
                    hits = len(found & true)
                    yield float(f1_from_counts(hits, len(found), len(true))) if hits else 0.0
                    advance(1)

        return compare

    def _path(self) -> Path | None:
        given = self.pack or os.environ.get(PACK_VARIABLE)
        return Path(given).expanduser() if given else None
