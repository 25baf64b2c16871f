"""Tells a model that speaks of itself or to its reader from one that describes an image.

Structure cannot show this, so here are the reader's English rules. They err towards a failure: a
sentence in the first person is the model's own, unless it says what is to be seen.
"""

import re

THINKING = re.compile(r"think|thought|reason|rationale|analysis|reflect|scratch", re.I)
"""Part of the name of a block of thinking."""

_THINKING_LABEL = re.compile(
    r"\s*+(?:<!--|[^\w\s]++ ?(?i:think(?:ing)?|thoughts?|reasoning) ?[^\w\s])"
    r"|\W*+(?:(?:thought|analysis)\s*+(?=[A-Z])"
    r"|(?i:.{0,20}\b(?:thinking|thought) process"
    r"|(?:my )?(?:think(?:ing)?|thoughts?|reasoning)[*_]*(?::|\.\.\.|…)"
    r"|(?:thinking|thoughts?|reasoning|analysis|step 1)(?: process)?[*_]*(?:\r?\n|:.*+\s++\S)))"
)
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
_OWN = re.compile(
    rf"(?:{_I}|^Unable(?= to ))(?!{_OBSERVES})"
    r"|^\W*+(?i:sorry|as an AI|(?:my )?apologies|please (?:provide|upload|share))\b(?!-)"
)
_DECLINES = re.compile(r"(?i:sorry|apologi|please|\bAI\b|unable|\bnot\b|cannot|n['\u2019]t\b)")
_MUSES = re.compile(
    rf"{_I}(?=['\u2019]ll| (?:will|shall|should|must|need|have to|want|think|am asked))"
    rf"(?!{_OBSERVES})|\b(?i:let me(?! know)|let['\u2019]s|we need to"
    r"|the (?:user|prompt) (?:is |has )?(?:want|ask|request|need|say|provid|upload)\w*"
    r"|caption (?:should|must|needs))\b|(?:^|[.!?] )(?:Hm+|Wait|Okay|Alright)[,.]"
)
_OFFER = r"let me know|(?:i )?hope (?:this|that|it)|would you like|feel free|this caption"
_FAREWELL = re.compile(
    rf"(?<=[.!?\"”*]) +(?:{_OFFER}|if you[^.]{{0,100}}\b(?:let me know|I can|feel free)"
    r"|\(note: [^()]*caption|(?:reasoning|explanation|disclaimer):)",
    re.I,
)
_ADDRESSES = re.compile(rf"\b(?:(?:you|please)\b(?!{_OBSERVES})|captions?\b|{_OFFER})", re.I)
_SENTENCE_END = re.compile(r"(?<=[.!?]) ")


def opens_with_thinking(text: str) -> bool:
    """Say whether a text is headed as thinking, or muses."""
    return is_headed_as_thinking(text) or muses(text)


def is_headed_as_thinking(text: str) -> bool:
    return bool(_THINKING_LABEL.match(text))


def muses(text: str) -> bool:
    """Say whether the model talks to itself, as in `Let me look again`."""
    return bool(_MUSES.search(text))


def speaks(text: str) -> bool:
    """Say whether the model speaks for itself anywhere in a text."""
    return muses(text) or bool(_OWN.search(text) or re.match(_OFFER, text, re.I))


def refuses(text: str) -> bool:
    first = _SENTENCE_END.split(text, maxsplit=1)[0]
    return bool(_OWN.search(first) and _DECLINES.search(first))


def is_remark(paragraph: str) -> bool:
    """Say whether a paragraph opens by talking to the reader, or about the caption."""
    first = _SENTENCE_END.split(paragraph, maxsplit=1)[0]
    return bool(_OWN.search(first) or _ADDRESSES.search(first))


def without_farewell(text: str) -> str:
    """Drop a closing offer, such as `Let me know if you need more`, and what follows it."""
    return _FAREWELL.split(text, maxsplit=1)[0]
