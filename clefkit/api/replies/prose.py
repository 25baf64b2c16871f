"""Finds the caption in a reply's prose: the paragraph after its label, or else the first.

All that follows that paragraph must be a remark. Otherwise it is unclear where the caption is.
"""

import re
from itertools import pairwise

from clefkit.api.replies import voice

# In a caption, `>` before a number means "more than", and a star after a letter is text, as in T2*.
_MARKDOWN = re.compile(
    r"^[-_*=]{3,}$|^>(?: +(?![\d.]++(?:[\s%]|[cm]m)|[a-z])|$)"
    r"|(?<![\w*])\*\*(?=[^\s),;])(?!\*?[pP] ?[<=>])((?:(?! \*\*\w).)+?)(?<=[^\s(])\*\*(?![\w*])"
    r"|(?<![\w(*])\*([A-Za-z][A-Za-z .:-]++)(?<=[a-z.:])\*(?![\w)-])",
    re.M,
)
_HEADING = re.compile(r"^#{1,6} +(?![\da-z])(.+?):?$", re.M)
# Published captions begin with `Figure 1.` too, so that goes only if it is set apart.
_FIGURE = re.compile(r"""\*\*Fig\S* ?\d+[.:]?\*\*[.:]? *|^Fig\S* \d+[.:] (?=[*"“].*[*"”]$)""", re.M)
_ITEM = r"(?:[-*•]|\d{1,2}[.)]) +"
_KIND = (
    r"(?:(?!(?:of|for|about|on|in|to|behind|why|how|see|with|here|another|alternat\w+|shorter|"
    r"longer) )[\w-]+,? )"
)
"""A word that may say what kind of caption follows, as in `a short figure caption`."""
_LABEL = re.compile(
    # A clause that only names the caption,
    rf"(?:^(?:{_ITEM})?|(?<=[.!?] ))(?P<name>{_KIND}{{0,4}}caption(?: for [\w ]{{1,30}})?"
    r"|(?:final )?answer|final response|option(?= 1\b(?s:.{0,2000})\boption 2))"
    r"(?: \d)?(?: \([^()\n]{0,60}\))?(?::|$| [-\u2013\u2014] )"
    # or that introduces it.
    rf"|\b(?:here|below)(?:['\u2019]s| is| are) (?:{_KIND}|(?:couple|number) of ){{0,8}}"
    r"(?:captions?|options)\b[^\n.:]{0,200}(?:[.:]|$)"
    r"""|\bcaption\b[^\n.:]{0,60}\b(?:be|is|reads?|follows)(?::| (?=["“]))""",
    re.I | re.M,
)
_OPENING = re.compile(
    r"(?:(?:sure(?: thing)?|certainly|of course|absolutely)[!.,]\s*)?"
    r"(?:(?:(?:\w+ ){0,2}description|assistant|response|output|here you go):"
    r"|[^.\n]{0,60}\bhere\b.*:\n)?\s*",
    re.I,
)
_QUOTES = {'"': '"', "“": "”", "'": "'", "\u2018": "\u2019", "«": "»", "`": "`", "_": "_", "*": "*"}
_LONGEST_TITLE = 6


def caption_in(text: str, *, cut_off: bool) -> str | None:
    """Return the caption in a reply's prose, or None if it is unclear which part that is."""
    is_thinking = voice.is_headed_as_thinking(text)
    text = _plain(text)
    label = _label_of_caption(text, is_thinking, cut_off)
    if (is_thinking and not label) or (label and _may_be_within_a_caption(label)):
        return None
    text = _without(_OPENING, text[label.end() if label else 0 :].strip())
    is_list = bool(label and re.search(r"captions|options?\b", label[0], re.I))
    if is_list:
        has_names = len(re.findall(rf"^{_ITEM}[\w ]{{1,30}}: ", text, re.M)) > 1
        text = _without(rf"{_ITEM}[\w ]+: " if has_names else _ITEM, text)
    own, rest = _first_paragraph(text.splitlines(), is_list)
    caption = _unquoted(voice.without_farewell(" ".join(own)), cut_off)
    if voice.refuses(caption):
        return caption
    headed = [line for line in own[1:] if re.match(rf"(?:{_ITEM})?[\w ]{{3,30}}:", line)]
    # A caption's own lines may have headings too, such as `Left:` and `Right:`.
    is_outline = any(
        label or re.match(rf"{_ITEM}|Step \d", line) or voice.is_headed_as_thinking(line)
        for line in headed
    )
    if is_outline or caption.endswith(":") or any(map(voice.muses, rest)):
        return None
    is_closed = is_list or (label and own and _inside(own[0]))
    return caption if is_closed or _are_remarks(rest, bool(label)) else None


def _plain(text: str) -> str:
    """Remove Markdown. A heading becomes a line that ends in a colon, and a title goes."""

    def heading(found: re.Match[str]) -> str:
        title = found[1].strip()
        if len(title.split()) > _LONGEST_TITLE or title.endswith(".") or found.end() == len(text):
            return f"\n{title}\n"
        return f"\n{title}:" if found.start() or _LABEL.search(title) else ""

    text = _FIGURE.sub("", "\n".join(map(str.strip, text.splitlines())))
    for _ in range(2):  # Emphasis may hold more of it.
        text = _MARKDOWN.sub(lambda found: found[1] or found[2] or "", text).strip()
    return _HEADING.sub(heading, text).strip()


def _label_of_caption(text: str, is_thinking: bool, cut_off: bool) -> re.Match[str] | None:
    """Choose among the labels of drafts, of alternatives and of the caption."""
    labels = [label for label in _LABEL.finditer(text) if not voice.muses(label[0])]
    if finals := [label for label in labels if "final" in label[0].lower()]:
        labels = labels[labels.index(finals[-1]) :]
    elif is_thinking:  # A label within one of its steps is a draft's.
        last = [] if cut_off else labels[-1:]
        labels = [one for one in last if text.endswith("\n", 0, one.start(one.lastgroup or 0))]
    # After an introduction, a model may describe the image before it comes to the caption.
    named = [label for label in labels if "caption" in (label["name"] or "").lower()]
    introductions = [label for label in labels if not label["name"]]
    chosen = next(iter(named or introductions or labels), None)
    for label in labels:  # As in `Here are two options: Option 1:`.
        if chosen and text[chosen.end() : label.start()].isspace():
            chosen = label
    return chosen


def _may_be_within_a_caption(label: re.Match[str]) -> bool:
    """Say whether a label follows a description on its line, as in `Axial CT. Answer: a cyst`."""
    before = _without(_OPENING, label.string[: label.start()].rpartition("\n")[2])
    return bool(label["name"] and before) and not (voice.is_remark(before) or voice.muses(before))


def _first_paragraph(lines: list[str], is_list: bool) -> tuple[list[str], list[str]]:
    """Return the lines of the first paragraph, and the others."""
    for at, line in enumerate(lines[1:], 1):
        is_item = is_list and re.match(rf"{_ITEM}|Option \d", line)
        if not line or is_item or _inside(lines[0]) or _LABEL.match(line) or voice.is_remark(line):
            return lines[:at], lines[at:]
    return lines, []


def _are_remarks(lines: list[str], is_labelled: bool) -> bool:
    """Say whether these lines are surely no part of the caption, and not the caption itself."""
    paragraphs = [text for part in "\n".join(lines).split("\n\n") if (text := part.strip())]
    if not paragraphs:
        return True
    first = paragraphs[0]
    if is_labelled:
        is_headed = first.partition("\n")[0].endswith(":") or _LABEL.match(first)
        return bool(is_headed) or voice.is_remark(first, apart=True)
    return all(
        before.endswith(":") or voice.is_remark(paragraph, apart=True)
        for before, paragraph in pairwise(["", *paragraphs])
    )


def _unquoted(text: str, cut_off: bool) -> str:
    for _ in range(3):  # Quotes may be within emphasis.
        text = _inside(text) or text
    is_open = cut_off and text[:1] in ('"', "“") and _QUOTES[text[0]] not in text[1:]
    return _without(r"Figure(?: X| \[\w+\])?: ", text[is_open:]).strip()


def _inside(text: str) -> str | None:
    """Return what one pair of quotes encloses. In `"Halo" or "target"`, no pair does."""
    opening, body = text[:1], text.removesuffix(".")
    if opening not in _QUOTES or not body.endswith(closing := _QUOTES[opening]):
        return None
    inner = body[1:-1]
    opens = re.search(rf"(?<![^\s(]){re.escape(opening)}(?=\w)", inner)
    return None if inner[:1].isspace() or (opens and closing in inner[: opens.start()]) else inner


def _without(prefix: re.Pattern[str] | str, text: str) -> str:
    found = re.match(prefix, text)
    return text[found.end() :] if found else text
