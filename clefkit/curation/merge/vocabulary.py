"""Gives each label of the merged sets a code: its CUI, or a made-up stand-in in CUI format."""

from collections.abc import Sequence

from clefkit.curation.merge.columns import CUI, plain_name
from clefkit.curation.merge.sets import LabelledSet

# UMLS assigns CUIs in rising order, and is millions short of this number.
_FIRST_STAND_IN = 9_000_000


class Vocabulary:
    def __init__(self, sets: Sequence[LabelledSet]) -> None:
        self.names: dict[str, str] = {}
        """The name of each code."""
        self.stand_ins: set[str] = set()
        for one in sets:
            for cui, name in one.names.items():
                if CUI.fullmatch(cui) and not _is_stand_in(cui):
                    self.names.setdefault(cui, name)
        cuis_by_name: dict[str, list[str]] = {}
        for cui, name in self.names.items():
            cuis_by_name.setdefault(plain_name(name), []).append(cui)
        self._codes = {name: cuis[0] for name, cuis in cuis_by_name.items() if len(cuis) == 1}

    def code(self, label: str, source: LabelledSet) -> str:
        if CUI.fullmatch(label) and not _is_stand_in(label):
            return label.upper()
        # Match an earlier merge's stand-ins by name, as each merge assigns its own codes.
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
