"""Finds the caption among the labels, paragraphs and Markdown of a reply."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from clefkit.api.replies import voice

_RULE = re.compile(r"[-_*=]{3,}")
_HEADING = re.compile(r"#{1,6} +(?!\d+\b(?![.)])|of )")
# Before a number or in mid-sentence, `>` means "more than".
_BLOCK_QUOTE = re.compile(r">(?: +(?![\d.]++(?:[\s%]|[cm]m)|[a-z]+\b(?!-))|$)")
_ITEM = re.compile(r"(?:[-*•]|\d{1,2}[.)]) +")
# A star after a letter is text, as in T2*, and so is one in brackets or before a p-value.
_BOLD_OPENS = r"(?<![\w*])\*\*(?=[^\s),;])(?!\*?[pP] ?[<=>])"
_EMPHASIS = re.compile(
    rf"{_BOLD_OPENS}((?:(?!{_BOLD_OPENS}).)+?)(?<=[^\s(])\*\*(?![\w*])"
    r"|(?<![\w(*])\*(?=[A-Za-z])([A-Za-z .:-]++)(?<=[a-z.:])\*(?![\w)-])"
)
_BOLD_LABEL = re.compile(r"\*\*[^*:]{1,60}(?::\*\*|\*\*:) *")
_QUOTES = {'"': '"', "“": "”", "'": "'", "\u2018": "\u2019", "«": "»", "`": "`"}
_WRAPPERS = _QUOTES | {"*": "*", "_": "_", "__": "__"}

# Published captions begin with `Figure 1.` too, so that goes only if Markdown sets it apart.
_NUMBER = r"(?i:fig(?:ure|\.)?) ?\d+[a-z]?"
_BOLD_NUMBER = re.compile(rf"(^|[:*\"“] ?)\*\*{_NUMBER}[.:]?\*\*[.:]? *")
_PLAIN_NUMBER = re.compile(rf"{_NUMBER}[.:] +(?=[*\"“].*[*\"”]$)")
_NO_NUMBER = re.compile(r"(?:Figure|Fig\.)(?: (?:X|#|\[\w+\]))?[:.] +")

_CLAUSE = re.compile(r" *(.+?(?:[.!?][\"”)]?(?= )|:|$))")
_LIKE_A_COLON = re.compile(
    r"(?i)(^caption(?= [-\u2013\u2014] )|\bcaption is(?= [\"“]))(?: [^\"“])?"
)
_QUALIFIER = r"(?: \d+)?(?: \([^()]{0,60}\))?"
_NOT_A_KIND = r"(?!(?:of|for|about|on|in|to|behind|why|how|see|this|with) )"
_NAME = re.compile(
    rf"(?!(?:here|below) )(?:{_NOT_A_KIND}[\w-]+,? ){{0,4}}caption"
    rf"(?: (?:option|suggestion|text)s?| for [\w ]+)?{_QUALIFIER}:?",
    re.I,
)
_INTRODUCTION = re.compile(
    rf".{{0,300}}\b(?:here(?:['\u2019]s| is| are)|below (?:is|are)) (?:{_NOT_A_KIND}[\w-]+,? |"
    r"(?:couple|number) of ){0,8}captions?\b.{0,200}"
    r"|.{0,300}\bcaption\b.{0,60}\b(?:be|is|reads?|follows):",
    re.I,
)
_FINAL_ANSWER = re.compile(r"final answer:?", re.I)
_LINE_LABEL = re.compile(r"(?:answer|(?:final )?response|output|assistant|here you go):?", re.I)
_OPTION = re.compile(rf"option(?= \d){_QUALIFIER}:?", re.I)
_FIRST_LABEL = re.compile(
    r"(?:(?:medical|image|figure|short|brief) ){0,2}(?:description|title):?", re.I
)
_OFFERS = re.compile(r"\bhere(?: it is| are [\w ]*options|['\u2019]s one)\b.*:", re.I)
_ASSENT = re.compile(r"(?:sure(?: thing)?|certainly|of course|absolutely)[!.,](?: +|$)", re.I)
_FINAL = re.compile(r"\bfinal\b", re.I)
_OKAY = re.compile("(?:Okay|Alright), ")
_SEVERAL = re.compile(r"\b(?:captions|options)\b", re.I)
_ALTERNATIVE = re.compile(r"\b(?:alternative(?:ly)?|another|shorter|longer|more)\b", re.I)
_ASIDE = re.compile(
    r"\W*(?:(?:explanation|reasoning|rationale|disclaimer)\b[\w ]{0,30}(?::|$)"
    r"|alternatively,|(?:alternative|shorter|longer)[\w ]{0,30}:)",
    re.I,
)
_NOTE = re.compile(r"\W*(?:important )?notes?(?::( this\b)?|$)", re.I)
_LONGEST_TITLE = 6


@dataclass(frozen=True)
class _Line:
    text: str
    """Without its Markdown, other than a list's bullet or number."""
    raw: str
    is_heading: bool
    is_quote: bool
    after_gap: bool
    after_rule: bool

    @property
    def is_header(self) -> bool:
        """Whether it only names what follows."""
        return self.is_heading or self.text.endswith(":")

    @property
    def is_aside(self) -> bool:
        """Whether it opens a remark or an explanation. A plain `Note:` may be the caption's own."""
        note = _NOTE.match(self.text)
        is_note = note and (self.is_heading or self.raw[0] in "*_(" or (note[1] and self.after_gap))
        return bool(is_note or _ASIDE.match(self.text)) or voice.is_remark(self.text)


class _Label(NamedTuple):
    line: int
    start: int
    end: int
    text: str


def caption_in(text: str, *, cut_off: bool) -> str | None:
    """Return the caption in a reply's prose, or None if it is unclear which part that is."""
    lines = _without_assent(list(_lines(text)))
    labels = list(_labels(lines))
    if rival := next(filter(_is_alternative, labels), None):  # It ends the caption before it.
        lines, labels = _between(lines, (0, 0), rival[:2]), labels[: labels.index(rival)]
    is_thinking = voice.is_headed_as_thinking(text)
    labels = _without_drafts(labels, is_thinking, cut_off)
    if is_thinking and not labels:
        return None
    offers_several = any(_SEVERAL.search(label.text) for label in labels[:1])
    if labels:
        ends = [*(label[:2] for label in labels[1:]), None]
        sections = (
            _between(lines, (label.line, label.end), end)
            for label, end in zip(labels, ends, strict=True)
        )
        lines = next(filter(None, map(_without_assent, sections)), [])
    if len(lines) > 1 and _is_title(lines[0]):
        lines = lines[1:]
    if not lines:
        return ""
    if offers_several:
        first = _BOLD_LABEL.sub("", _without(_ITEM, lines[0].raw), count=1)
        is_item = _ITEM.match(lines[0].text) and first
        lines[0] = replace(lines[0], text=_unstressed(first)) if is_item else lines[0]
    own, rest = _first_paragraph(lines, offers_several)
    caption = _unwrapped(voice.without_farewell(" ".join(line.text for line in own)), cut_off)
    if voice.refuses(caption):
        return caption
    is_report = sum(bool(_BOLD_LABEL.search(line.raw)) for line in own) > 1
    if is_report or any(voice.muses(line.text) for line in rest) or (labels and own[-1].is_header):
        return None
    return caption if offers_several or _is_whole(own, rest, bool(labels)) else None


def _lines(text: str) -> Iterator[_Line]:
    after_gap = after_rule = False
    for line in map(str.strip, text.splitlines()):
        unquoted = _without(_BLOCK_QUOTE, line)
        raw = _without(_HEADING, unquoted)
        if _RULE.fullmatch(raw) or not raw:
            after_gap, after_rule = True, after_rule or bool(raw)
        elif plain := _unstressed(raw):
            yield _Line(plain, raw, raw != unquoted, unquoted != line, after_gap, after_rule)
            after_gap = after_rule = False


def _unstressed(line: str) -> str:
    line = _LIKE_A_COLON.sub(r"\1:", line, count=1)
    line = _without(_PLAIN_NUMBER, _BOLD_NUMBER.sub(r"\1", line))
    inner = _inside(line, {"*": "*"}) if not line.startswith("**") else None
    return _EMPHASIS.sub(lambda found: found[1] or found[2], inner or line).strip()


def _labels(lines: list[_Line]) -> Iterator[_Label]:
    """Yield each clause that says that a caption follows."""
    has_options = sum(line.text.lower().startswith("option ") for line in lines) > 1
    for at, line in enumerate(lines):
        start = len(line.text) - len(_without(_ITEM, line.text))
        for clause in _CLAUSE.finditer(line.text, start):
            text, has_colon = clause[1], clause[1].endswith(":")
            is_first, is_last = clause.start() == start, clause.end() == len(line.text)
            if voice.muses(_without(_OKAY, text)):
                continue
            is_named = is_first and (
                _LINE_LABEL.fullmatch(text)
                or (has_options and _OPTION.fullmatch(text))
                or (not at and _FIRST_LABEL.fullmatch(text))
            )
            # An opening line of talk introduces what follows its colon.
            is_opening = not at and has_colon and is_last and len(lines) > 1
            introduces = is_opening and (_OFFERS.search(text) or voice.is_remark(text))
            is_label = any(kind.fullmatch(text) for kind in (_NAME, _INTRODUCTION, _FINAL_ANSWER))
            if is_named or introduces or (is_label and (has_colon or is_first or not at)):
                yield _Label(at, 0 if is_first else clause.start(), clause.end(), text)


def _is_alternative(label: _Label) -> bool:
    return bool((label.line or label.start) and _ALTERNATIVE.search(label.text))


def _without_drafts(labels: list[_Label], is_thinking: bool, cut_off: bool) -> list[_Label]:
    """Return the labels from that of the caption on."""
    if finals := [label for label in labels if _FINAL.search(label.text)]:
        labels = labels[labels.index(finals[-1]) :]
    elif is_thinking:
        return [] if cut_off else labels[-1:]
    # An answer may describe the image before it comes to the caption.
    for kind in (_NAME, _INTRODUCTION):
        if naming := [label for label in labels if kind.fullmatch(label.text)]:
            return labels[labels.index(naming[0]) :]
    return labels


def _without_assent(lines: list[_Line]) -> list[_Line]:
    assent = _ASSENT.match(lines[0].text) if lines else None
    return _between(lines, (0, assent.end())) if assent else lines


def _is_title(line: _Line) -> bool:
    is_short = len(line.text.split()) <= _LONGEST_TITLE and not line.text.endswith(".")
    return line.is_heading and is_short and not voice.THINKING.search(line.text)


def _between(
    lines: list[_Line], start: tuple[int, int], end: tuple[int, int] | None = None
) -> list[_Line]:
    """Return the lines between two places, each given as a line and an offset in it."""
    kept = lines[start[0] : end[0] + 1 if end else None]
    if end:
        kept[-1] = replace(kept[-1], text=kept[-1].text[: end[1]].strip())
    if start[1]:
        kept[0] = replace(kept[0], text=kept[0].text[start[1] :].strip(), is_heading=False)
    return [line for line in kept if line.text]


def _first_paragraph(lines: list[_Line], is_list: bool) -> tuple[list[_Line], list[_Line]]:
    """Return the lines of the first paragraph, and the others."""
    first = lines[0]
    is_closed = first.is_heading or _inside(first.text, _QUOTES)
    for at, line in enumerate(lines[1:], 1):
        is_apart = line.after_gap or line.is_heading or line.is_quote != first.is_quote
        if is_closed or is_apart or line.is_aside or (is_list and _ITEM.match(line.text)):
            return lines[:at], lines[at:]
    return lines, []


def _is_whole(own: list[_Line], rest: list[_Line], is_labelled: bool) -> bool:
    """Say whether the rest is surely no part of the caption, and not the caption itself."""
    if not rest or _inside(own[0].text, _QUOTES):
        return True
    after = rest[0]
    if is_labelled:
        left_quote = own[0].is_quote and not after.is_quote
        return after.after_rule or after.is_header or after.is_aside or left_quote
    continues = (
        before.is_header or not line.after_gap or _ITEM.match(line.text) or line.is_aside
        for before, line in pairwise(rest)
    )
    return after.is_aside and all(continues)


def _unwrapped(text: str, cut_off: bool) -> str:
    for _ in range(3):
        text = _inside(text, _WRAPPERS) or text
    if cut_off and text[:1] in ('"', "“") and _QUOTES[text[0]] not in text[1:]:
        text = text[1:]
    return _without(_NO_NUMBER, text).strip()


def _inside(text: str, pairs: dict[str, str]) -> str | None:
    """Return what one pair of delimiters encloses. In `"Halo" or "target"`, no pair does."""
    for opening, closing in sorted(pairs.items(), key=lambda pair: -len(pair[0])):
        body = text.removesuffix(".") if opening in _QUOTES else text
        inner = body[len(opening) : -len(closing)]
        if body.startswith(opening) and body.endswith(closing) and inner[:1].strip():
            opens = re.search(rf"(?<![^\s(]){re.escape(opening)}(?=\w)", inner)
            return None if opens and closing in inner[: opens.start()] else inner
    return None


def _without(prefix: re.Pattern[str], text: str) -> str:
    found = prefix.match(text)
    return text[found.end() :] if found else text
