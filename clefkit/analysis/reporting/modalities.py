"""The imaging modalities that a set of concepts or a caption names."""

import re

from clefkit.api.records import Label

_MODALITIES = {
    "CT": ("C0040405", r"(?:ce|hr|cb|md|nc)?ct\b|comput\w+ (?:axial )?tomogra"),
    "X-ray": ("C1306645", r"x[- ]?rays?\b|radiogra(?:ph|phs|phy|m)\b|cxr\b"),
    "MRI": ("C0024485", r"mri?\b|magnetic resonance|t[12][- ]?weighted"),
    "ultrasound": ("C0041618", r"ultraso|sonogra|echocardiogra"),
    "angiogram": ("C0002978", r"angiogra|arteriogra"),
    "PET": ("C0032743", r"pet\b|positron"),
    "OCT": ("C0920367", r"oct\b|optical coherence"),
}
MODALITY_OF = {cui: name for name, (cui, _) in _MODALITIES.items()}
_IN_WORDS = {name: re.compile(rf"\b(?:{words})") for name, (_, words) in _MODALITIES.items()}
SEVERAL, NO_MODALITY = "several", "none given"
MODALITIES = tuple(_MODALITIES)
GROUPS = [*MODALITIES, SEVERAL, NO_MODALITY]


def modalities_in(label: Label) -> frozenset[str]:
    if isinstance(label, str):
        caption = label.lower()
        return frozenset(name for name, words in _IN_WORDS.items() if words.search(caption))
    return frozenset(MODALITY_OF[cui] for cui in label if cui in MODALITY_OF)


def group_of(modalities: frozenset[str]) -> str:
    """Return the one of `GROUPS` that an image with these modalities falls in."""
    return SEVERAL if len(modalities) > 1 else next(iter(modalities), NO_MODALITY)
