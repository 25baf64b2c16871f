"""Gives the labels of several sets their codes: a CUI, or a stand-in that looks like one."""

from collections.abc import Sequence

from clefkit.curation.merge.columns import CUI, plain_name
from clefkit.curation.merge.sets import LabelledSet

# UMLS hands out CUIs in rising order, and is millions short of this one.
_FIRST_STAND_IN = 9_000_000


class Vocabulary:
    def __init__(self, sets: Sequence[LabelledSet]) -> None:
        self.names: dict[str, str] = {}
        """By code."""
        self.stand_ins: set[str] = set()
        for one in sets:
            for cui, name in one.names.items():
                if CUI.fullmatch(cui) and not _is_stand_in(cui):
                    self.names.setdefault(cui, name)
        claims: dict[str, list[str]] = {}
        for cui, name in self.names.items():
            claims.setdefault(plain_name(name), []).append(cui)
        self._codes = {name: cuis[0] for name, cuis in claims.items() if len(cuis) == 1}

    def code(self, label: str, source: LabelledSet) -> str:
        if CUI.fullmatch(label) and not _is_stand_in(label):
            return label.upper()
        # An earlier merge's stand-ins count by their names, as another merge gave other codes.
        key = name = source.names.get(label, label)
        if CUI.fullmatch(name) or not any(map(str.isalpha, name)):
            # A bare number means something else in every set.
            key, name = f"{source.path} {name}", f"{source.path.stem} {name}"
        key = plain_name(key)
        if key not in self._codes:
            code = self._codes[key] = f"C{_FIRST_STAND_IN + len(self.stand_ins)}"
            self.names[code] = name
            self.stand_ins.add(code)
        return self._codes[key]


def _is_stand_in(cui: str) -> bool:
    return int(cui[1:]) >= _FIRST_STAND_IN
