"""Takes the caption out of a chat model's reply.

A reply is read from the outside in: the model's marks, then fences and JSON, then its prose. Text
is dropped only where the structure shows that it is not the caption. If two readings remain, the
reply gives no caption.
"""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

from clefkit.api.replies import fences, marks, prose, voice

Fault: TypeAlias = Literal["refused", "empty", "unclear", "cut_off"]

_LONGEST_ANSWER = 20_000
"""In characters, without the thinking. A published caption seldom has a tenth of that."""
_WORD = re.compile(r"[^\W_]+")
_QUOTED_LENGTH = 60


@dataclass(frozen=True)
class Reading:
    """What `read_reply` finds in a reply."""

    caption: str
    """Empty if the reply gives none."""
    fault: Fault | None = None
    """Why it gives none. A reply that is `cut_off` may still give the start of one."""
    thinks: bool = False
    """Whether it has thinking that the model set apart."""


def read_reply(text: str, *, cut_off: bool = False) -> Reading:
    """Return the caption in a chat model's reply, or why there is none.

    A plain caption comes back unchanged. Pass `cut_off` if a limit on tokens ended the reply.

    Blocks of thinking, labels such as `Caption:`, Markdown, enclosing quotes and closing remarks
    are dropped. JSON gives its `caption`. Of several alternatives the first is kept, unless one is
    called final. Labels, remarks and refusals are recognised in English only. Thinking that has no
    mark, label, paragraph or phrase such as "Let me see" cannot be told from a caption.
    """
    answer, thinks = marks.answer_in(text.removeprefix("\ufeff"))
    caption = None
    if answer is not None and len(answer := answer.strip()) <= _LONGEST_ANSWER:
        answer = fences.without_data(answer, cut_off=cut_off)
        caption = None if answer is None else prose.caption_in(answer, cut_off=cut_off)
    if caption and voice.refuses(caption):
        return Reading("", "refused", thinks)
    fault: Fault | None = None
    if caption is None or voice.speaks(caption):
        caption, fault = "", "unclear"
    elif not _WORD.search(caption):
        caption, fault = "", "empty"
    return Reading(caption, "cut_off" if cut_off else fault, thinks)


def leftover(caption: str) -> str | None:
    """Quote what shows that a caption is still a raw reply, or return None if nothing does."""
    if sign := marks.first_mark(caption) or fences.first_sign(caption):
        return sign
    read = read_reply(caption).caption
    if _WORD.findall(read) == _WORD.findall(caption):
        return None
    rest = caption.removeprefix(read).strip()
    return rest if len(rest) <= _QUOTED_LENGTH else f"{rest[:_QUOTED_LENGTH]}..."
