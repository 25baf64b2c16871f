"""A model's marks, such as `</think>` or `<unused95>`, and the blocks that they make of a reply.

A mark is known by its shape, so a new one needs no entry here. Its name only tells a block of
thinking from one of the answer. A block of any other name is never the answer.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

from clefkit.api.replies import voice

_Kind: TypeAlias = Literal["outside", "answer", "thinking", "other"]

_MARK = re.compile(
    r"(?:(?P<doubled><<|\[\[|\{\{)|[<\[«◁⟨⟪⟦〈《【])(?P<left>[|\uff5c]?/?)"
    r"(?P<name>[^\W\d_][\w:▁-]{0,40}+(?: [A-Za-z]{2,20}){0,3})"
    r"""(?: \w{1,20}=["'][^"'<>\n]{0,80}["']){0,4}(?P<right>[|\uff5c]| ?/)?"""
    r"(?(doubled)(?:>>|\]\]|\}\})|[>\]»▷⟩⟫⟧〉》】])"
)
_IN_CAPTIONS = "[«"
"""The opening brackets that captions use too."""
_NAME_PARTS = re.compile(r"[^\W\d_]+|\d+")
_EDGES = {"begin", "start", "end", "of"}
_ANSWER = re.compile(r"answer|caption|final|response|solution|output")
_FORMATTING = re.compile(r"[biu]|em|strong|su[bp]|span|unk|mask")
"""These marks stand within a sentence, and the next stand around a reply. Neither makes a block."""
_FRAMING = re.compile(r"s|p|br|div|pad|[bs]os|cls|assistant")
_SYMBOLS = {"CLS", "SEP", "PAD", "UNK", "MASK"}
_ABBREVIATION = re.compile(r"[A-Za-z]{1,2}\d*")
_CHANNEL = re.compile(r"\s*(?:(analysis|final)\Z|(?:assistant|model)(?:\n|\Z))")
_MID_SENTENCE = re.compile(r" +[a-z]|[,;.)](?!\S)")

_OPENING = re.compile(r"[A-Za-z]{4,}+[^\w ]{1,2}[A-Z\n]")
"""A word in brackets with no space after it, unlike the `[Left]` that may open a caption."""


class _Mark(NamedTuple):
    start: int
    end: int
    name: str
    """Without words such as `begin` and `end`, so both marks of a block have one name."""
    closes: bool
    is_tag: bool
    """Whether it has a slash, as in XML."""

    @property
    def kind(self) -> _Kind:
        if voice.THINKING.search(self.name):
            return "thinking"
        return "answer" if _ANSWER.search(self.name) else "other"


def first_mark(text: str) -> str | None:
    return next((text[mark.start : mark.end] for mark in _marks(text)), None)


def closing_marks(prompt: str) -> list[str]:
    """Return the marks that may close the thinking which a prompt ends in, or [] if it does not."""
    found = list(_marks(prompt))
    if not found or (last := found[-1]).closes:
        return []
    if last.kind != "thinking" and not voice.THINKING.search(prompt[last.end :]):
        return []
    mark = prompt[last.start : last.end]
    spellings = [
        re.sub(r"(?=\w)", "/", mark, count=1),
        re.sub(r"begin|start", "end", re.sub(r"BEGIN|START", "END", mark)),
        f"{mark[0]}{mark[2:-1]}|{mark[-1]}" if mark[1] == "|" != mark[-2] else mark,
        re.sub(r"\d+", lambda number: str(int(number[0]) + 1), mark),
    ]
    return [spelling for spelling in spellings if spelling != mark]


def answer_in(text: str) -> tuple[str | None, bool]:
    """Return the answer, or None if it is unclear which part that is, and whether it thinks."""
    blocks = _blocks(_without_formatting(text))
    if blocks is None:
        return None, False
    thinks = any(kind in ("thinking", "other") and part.strip() for kind, part in blocks)
    for wanted in ("answer", "outside"):
        parts = [part for kind, part in blocks if kind == wanted and part.strip()]
        if parts:
            is_whole = len(parts) == 1 and not (thinks and _MID_SENTENCE.match(parts[0]))
            return parts[0] if is_whole else None, thinks
    return None if any(kind == "other" for kind, _ in blocks) else "", thinks


def _marks(text: str) -> Iterator[_Mark]:
    found = list(_MARK.finditer(text))
    closed = {match["name"] for match in found if "/" in match["left"]}
    for match in found:
        left, right = match["left"], match["right"]
        parts = _NAME_PARTS.findall(match["name"].lower())
        name = "".join(part for part in parts if part not in _EDGES)
        is_tag = "/" in left
        if name == "box" and "of" in parts:  # GLM's, around the gist of its answer.
            name = "span"
        elif name == "s" and is_tag:  # It ends the text, and no block.
            name, is_tag = "eos", False
        closes = is_tag or "end" in parts or (not left and right in ("|", "\uff5c"))
        mark = _Mark(*match.span(), name, closes, is_tag)
        if left or right or match["name"] in closed or not _may_be_text(match, mark):
            yield mark


def _may_be_text(match: re.Match[str], mark: _Mark) -> bool:
    """Say whether a name in bare brackets may be a caption's, as in `[CCA]` or `LV<RV>LA`."""
    text, name = match.string, match["name"]
    if " " in name:
        return not name.startswith(("BEGIN ", "START ", "END "))
    if "_" in name or name.upper() in _SYMBOLS:
        return False
    if mark.start and name.isalpha() and _MID_SENTENCE.match(text, mark.end):
        return True
    if match[0][0] not in _IN_CAPTIONS:
        return bool(_ABBREVIATION.fullmatch(name)) and not _FRAMING.fullmatch(name)
    if mark.kind != "other":
        return bool(mark.start) and not name.isupper()
    return bool(mark.start) or not _OPENING.match(text, match.start("name"))


def _without_formatting(text: str) -> str:
    pieces, at = [], 0
    for mark in _marks(text):
        if (frames := _FRAMING.fullmatch(mark.name)) or _FORMATTING.fullmatch(mark.name):
            pieces += [text[at : mark.start], "\n" if frames else ""]
            at = mark.end
    return "".join([*pieces, text[at:]])


def _blocks(text: str) -> list[tuple[_Kind, str]] | None:
    """Divide a reply at its marks. Return None if one stands between two texts for no clear end."""
    marks = list(_marks(text))
    last_close = {mark.name: mark.start for mark in marks if mark.closes}
    blocks: list[tuple[_Kind, str]] = []
    kind: _Kind = "outside"
    awaited, at, thought = None, 0, 0
    for mark in marks:
        if awaited is not None and not (mark.closes and mark.name == awaited):
            continue  # Thinking may speak of marks.
        part, at, awaited = text[at : mark.start], mark.end, None
        if header := _CHANNEL.match(part):  # As in `<|channel|>final<|message|>`.
            if header[1] and not mark.closes:
                kind = "thinking" if header[1] == "analysis" else "answer"
                continue
            kind, part = "outside", part[header.end() :]
        is_open = kind in ("outside", "answer")
        if is_open and _ends_thinking(mark, part):  # The chat template opened this block.
            blocks[thought:] = [("thinking", earlier) for _, earlier in blocks[thought:]]
            kind, is_open, thought = "thinking", False, len(blocks)
        elif is_open and mark.closes and mark.kind == "answer":
            kind = "answer"
        blocks.append((kind, part))
        is_paired = last_close.get(mark.name, -1) > mark.start
        if mark.closes or (mark.kind == "other" and not is_open and not is_paired):
            kind = "outside"
        else:
            kind = mark.kind
            awaited = mark.name if is_paired and kind != "answer" else None
    part = text[at:]
    if marks and (header := _CHANNEL.match(part)):
        kind, part = "outside", part[header.end() :]
    if kind == "other" and part.strip():
        return None
    return [*blocks, (kind, part)]


def _ends_thinking(mark: _Mark, before: str) -> bool:
    """Say whether a mark that closes no block shows the text before it to be thinking."""
    if mark.kind == "other":
        thinks = voice.is_headed_as_thinking(before) or voice.muses(before)
        return mark.is_tag or mark.name == "channel" or thinks
    return mark.kind == "thinking" and mark.closes
