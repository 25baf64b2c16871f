"""Tells a model that speaks of itself or to its reader from one that describes an image.

Structure cannot show this, so these rules are English. They err towards a failure: a sentence in
the first person is the model's own, unless it says what is to be seen.
"""

import re

THINKING = re.compile(r"think|thought|reason|rationale|analysis|reflect|scratch", re.I)
"""Part of the name of a block of thinking."""

# The pronoun starts a clause and has a verb, unlike the numeral in `Chiari I malformation`.
_I = (
    r"(?:\bI(?=['\u2019](?:m|ll|ve|d)\b| am\b)"
    r"|(?:^|[.!?:,;(] ?|\b(?i:but|so|as|now|first|then|unfortunately) )I(?= (?:can|could|do|did|"
    r"will|won|would|shall|should|must|may|might|need|have|want|think|hope|apologi[sz]e)"
    r"(?:not|n)?\b))"
)
_OBSERVES = (
    r"(?:[\w'\u2019]*+ ){1,5}(?:see|note|notice|observe|appreciate|identify|detect|find|exclude|"
    r"rule out)\b(?! (?:\w+ ){0,2}(?:image|picture|attachment|people|person|individual)s?\b)"
)
_OFFER = r"let me know|(?:i )?hope (?:this|that|it)|would you like|feel free|this caption"
_OWN = re.compile(
    rf"(?:{_I}|^Unable(?= to ))(?!{_OBSERVES})|\ba (?:[\w-]+ ){{0,3}}caption\b"
    rf"|^\W*+(?i:sorry|as an AI|apologies|please (?:provide|upload|share)|{_OFFER})\b(?!-)"
)
_MUSES = re.compile(
    rf"{_I}(?=['\u2019]ll| (?:will|should|must|need|have to|want|think|am asked))"
    r"|\b(?i:let me(?! know)|let['\u2019]s|we need to|the user|caption (?:should|must|needs))\b"
    r"|(?:^|[.!?] )(?:Hm+|Wait|Okay|Alright)[,.]"
)
_REMARK = re.compile(
    rf"\b(?:you|please)\b(?!{_OBSERVES})|\bcaptions?\b"
    r"|^\W*(?:explanation|reasoning|disclaimer|alternative\w*|shorter|longer)\b[\w ,]{0,40}:",
    re.I,
)


def is_headed_as_thinking(text: str) -> bool:
    """Say whether a text opens with a label, or a line of its own, that names thinking."""
    found = re.match(r"\W*+((?:\S++ ){0,4}?\w++)(?: \d)?[*_]*(?:[:\r\n…%)]|\.\.\.)", text)
    heading = found[1].lower() if found else ""
    # Of several words, few name it: `Texture analysis: ...` may open a caption.
    names = r"think|reasoning|rationale|thoughts?\b(?! to)" if " " in heading else THINKING.pattern
    # A name runs into the thinking if the marks between them were dropped.
    runs_on = re.match(rf"\s*(?:(?:{THINKING.pattern})\s*[A-Z]|<!--)", text)
    return bool(re.search(names, heading) or runs_on)


def muses(text: str) -> bool:
    """Say whether the model talks to itself, as in `Let me look again`."""
    return bool(_MUSES.search(text))


def speaks(text: str) -> bool:
    """Say whether the model speaks for itself anywhere in a text."""
    return muses(text) or bool(_OWN.search(text))


def refuses(text: str) -> bool:
    first = _first_sentence(text)
    declines = re.search(r"sorry|apologi|please|\bAI\b|unable|not\b|n['\u2019]t\b", first, re.I)
    return bool(declines and _OWN.search(first))


def is_remark(text: str, *, apart: bool = False) -> bool:
    """Say whether a text opens by talking to the reader, or about the caption.

    A note is a remark only if it stands `apart`, in a paragraph of its own.
    """
    first = _first_sentence(text)
    is_note = apart and re.match(r"\W*(?:\w+ )?notes?:", first, re.I)
    return bool(is_note or _OWN.search(first) or _REMARK.search(first))


def without_farewell(text: str) -> str:
    """Drop a closing offer, such as `Let me know if you need more`, and what follows it."""
    farewell = rf"(?:if you[^.]{{0,100}})?(?:{_OFFER})|\(note: [^()]*caption|reasoning:|disclaimer:"
    return re.split(rf'(?<=[.!?"”]) +(?:{farewell})', text, maxsplit=1, flags=re.I)[0]


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=[.!?]) ", text, maxsplit=1)[0]
