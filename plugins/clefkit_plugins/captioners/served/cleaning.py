"""Takes the caption out of a chat model's reply."""

import re
from typing import Literal, NamedTuple, TypeAlias

from clefkit_plugins.captioners.served.replies import Reply

Fault: TypeAlias = Literal["refused", "empty", "cut_off"]

# A chat template may open the block itself, and `max_tokens` may end it.
_THINKING = re.compile(r"\A.*</(think|thinking)>|<(think|thinking)>.*", re.S | re.I)
_MARKUP = re.compile(
    r"</?(answer|caption|s|pad|eos|end_of_\w+)>|<\|\w+\|>"
    r"|^ *```\w*|```|^ *(>+|[-*•]|\d\.) +",
    re.M,
)
# A star after a letter or digit is text, as in T2*, and so is one in brackets.
_EMPHASIS = re.compile(
    r"(?<!\()\*\*|\*\*(?!\))|(?<![\w(*])\*(?=\w)([^*\n]+)(?<=[\w.:])\*(?![\w)-])"
)
_HEADING = re.compile(r"^ *#+ +(.*)$", re.M)
_RULE = re.compile(r"^ *[-_*=]{3,} *$", re.M)
_BREAK = "\f"  # Stands for a rule. It is white space, so one before the caption is stripped.
_ASSENT = re.compile(r"\A(sure|certainly|okay|ok|of course|absolutely)( thing)?[!.,]\s*", re.I)
_INTRODUCTION = re.compile(
    r"\A(?:[^\n:]{0,300}\b)?(?:here(?:'s| is| are)|below is)\b[^\n:.]*\b(?:caption|option)s?\b"
    r"[^\n:.]*[:.\n]"
    r"|\A[^\n:]{0,300}\bcaption\b[^\n:.]{0,60}\b(?:be|is|reads?)(?: as follows)?:",
    re.I,
)
_SEVERAL = re.compile(r"\b(?:captions|options)\b", re.I)
_ALTERNATIVE = re.compile(r"(?<=[.!?\"])\s*\n(?:alternative|shorter|longer) [\w ]*:.*", re.I | re.S)
_LABEL = r"(?:\w+ ){0,3}caption(?: \d)?|option \d(?: \([^)\n]*\))?"
_LABELLED = re.compile(rf"^ *(?:{_LABEL}) *(?::|$)", re.I | re.M)
_DESCRIPTION = re.compile(r"\A(?:\w+ ){0,2}description: *", re.I)
_FIGURE_NUMBER = re.compile(
    r"\Afig(?:ure|\.)? ?(?:\d+[a-z]?|x|\[\w+\])? ?(?:[:.|]|\s[-\u2013])\s*", re.I
)
_AFTERWORD = re.compile(
    r"(?:\n\s*|(?<=[.!?\"]) +)(?:let me know|i hope|hope this|would you like|feel free|if you|"
    r"please (?:consult|let|provide)|disclaimer|this caption)\b.*"
    r"|\n\s*\(?(?:(?:(?:important )?notes?|explanation|reasoning)[:\n]|alternatively,).*",
    re.I | re.S,
)
_REFUSAL = re.compile(
    r"(?:unfortunately, )?(?:sorry\b|as an ai\b|i apologi[sz]e|i(?:'m| am) (?:\w+ )?"
    r"(?:sorry|unable|not able|an ai)|i (?:can't|cannot|can not|won't|don't|do not)\b)",
    re.I,
)
_QUOTED = re.compile(r"[\"“]([^\"“”]*)[\"”]?\.?|'([^']*)'")
_QUOTED_FIRST_LINE = re.compile(r"\A([\"“][^\"“”\n]*[\"”]) *\n.*", re.S)
_UP_TO_LAST_SENTENCE = re.compile(r".*(?:[a-z]{2}|[A-Z\d)])[.!?](?= [A-Z(]|$)")


class Cleaned(NamedTuple):
    caption: str
    """Empty if the reply holds none."""
    fault: Fault | None


def clean(reply: Reply) -> Cleaned:
    """Return the caption in a reply, and what is wrong with the reply, if anything."""
    caption = _unwrapped(reply.text)
    if reply.refused or _REFUSAL.match(caption):
        return Cleaned("", "refused")
    if not re.search(r"\w", caption):
        return Cleaned("", "cut_off" if reply.cut_off else "empty")
    if reply.cut_off:
        whole = _UP_TO_LAST_SENTENCE.match(caption)
        return Cleaned(whole[0] if whole else caption, "cut_off")
    return Cleaned(caption, None)


def _unwrapped(text: str) -> str:
    text = _THINKING.sub("", text).replace("\u2019", "'").replace("\r\n", "\n")
    text = _EMPHASIS.sub(lambda found: found[1] or "", _MARKUP.sub("", _RULE.sub(_BREAK, text)))
    text = _ASSENT.sub("", text.strip())
    offers_several = bool((opening := _INTRODUCTION.match(text)) and _SEVERAL.search(opening[0]))
    text = _ALTERNATIVE.sub("", _INTRODUCTION.sub("", text).strip())
    # What comes before a label is talk, and a second label starts an alternative.
    if labelled := [
        part for part in _LABELLED.split(_HEADING.sub(r"\1", text))[1:] if part.strip()
    ]:
        text = labelled[0]
    else:
        text = _HEADING.sub("", text).strip() or _HEADING.sub(r"\1", text)
    text = text.strip().partition("\n" if offers_several else _BREAK)[0]
    text = " ".join(_QUOTED_FIRST_LINE.sub(r"\1", _AFTERWORD.sub("", text)).split())
    text = _FIGURE_NUMBER.sub("", _DESCRIPTION.sub("", text))
    if quoted := _QUOTED.fullmatch(text):
        text = _FIGURE_NUMBER.sub("", quoted[1] or quoted[2] or "")
    return text
