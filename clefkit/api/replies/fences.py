"""Code fences and JSON in a reply."""

import json
import re
from typing import Any

from clefkit.api.replies import voice

_FENCE = re.compile(r"`{3,}|~{3,}")
_LANGUAGE = re.compile(r"([a-z][\w+-]*) *\r?\n|(json)\b", re.ASCII)
_PROSE = {"text", "txt", "plain", "plaintext", "markdown", "md", "caption", "json"}
_JSON = re.compile(
    r"""(?:\[\s*+)?\{\s*+["'][^\n"']{0,80}["']\s*+:|^ *+\[\s*+(?:["\[]|[\d.]++,[\d\s,.]*+\] *$)""",
    re.M,
)
_RULE = "\n\n---\n\n"


def first_sign(text: str) -> str | None:
    found = _FENCE.search(text) or _JSON.search(text)
    return found[0] if found else None


def without_data(text: str, *, cut_off: bool) -> str | None:
    """Return the prose of a reply, or the caption that its JSON states. None means broken JSON."""
    parts = _FENCE.split(text)
    for at in range(1, len(parts), 2):
        if language := _LANGUAGE.match(parts[at]):
            is_prose = (language[1] or language[2]) in _PROSE
            parts[at] = parts[at][language.end() :] if is_prose else ""
    text, pieces, values, at = _RULE.join(parts), [], [], 0
    while found := _JSON.search(text, at):
        pieces.append(text[at : found.start()])
        try:
            value, at = json.JSONDecoder(strict=False).raw_decode(
                text, found.end() - len(found[0].lstrip())
            )
        except (ValueError, RecursionError):
            return _RULE.join(pieces) if cut_off else None
        values.append(value)
    pieces.append(text[at:])
    prose = _RULE.join(pieces)
    if not any(map(str.isalnum, prose)):  # Beside prose, the captions in a list are of boxes.
        values = [value[0] if isinstance(value, list) and value else value for value in values]
    stated = {at: caption for at, value in enumerate(values) if (caption := _stated(value))}
    if not stated:
        return prose
    # JSON that the model goes on from may be a draft.
    after = "\n".join(pieces[min(stated) + 1 :]).splitlines()
    is_last = all(voice.is_remark(line) for line in after if line.strip("- "))
    return stated[min(stated)] if len(stated) == 1 and is_last else None


def _stated(value: Any) -> str | None:
    if isinstance(value, dict):
        by_key = {key.lower(): text for key, text in value.items()}
        keys = ("final_caption", "caption", "figure_caption", "answer", "description", "text")
        value = next((by_key[key] for key in keys if key in by_key), None)
    return value if isinstance(value, str) else None
