"""Restores the spacing, case and accents that a BERT tokenizer discards."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

_WORD = re.compile(r"[^\W_]+")
_FIRST_WORD = re.compile(r"(?:^|(?<=[.!?] )(?<!\.\w\. )(?<!\bvs\. ))[^\W_]+")
_SPACING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r'" ([^"]*) "', r'"\1"'),
        (r"(?<=\w) (['\u2019]) (?=s\b)", r"\1"),
        (r"' ([^']*) '", r"'\1'"),
        (r"(?<=\d) ([.:]) (?=\d)", r"\1"),
        (r"(?<=\d) , (?=\d{3}\b)", ","),
        (r"(?<=\b[^\W\d]) \. (?=[^\W\d] \.)", "."),
        (r" ?([-/_\u2010\u2011\u2013\u2014]) ?", r"\1"),
        (r" (?=[.,;:!?%)\]}'\u2019\u201d])", ""),
        (r"(?<=[(\[{#\u2018\u201c]) ", ""),
    ]
]


def restore_spacing(text: str) -> str:
    """Remove the spaces around punctuation, as in `3 . 5` and `x - ray`."""
    for pattern, replacement in _SPACING:
        text = pattern.sub(replacement, text)
    return text


def learn_spellings(captions: Iterable[str], normalise: Callable[[str], str]) -> dict[str, str]:
    """Map normalised words to their commonest spelling where that differs: `ct` to `CT`."""
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for caption in captions:
        for word in _WORD.findall(_FIRST_WORD.sub(_drop_if_capitalised, caption)):
            spellings[normalise(word)][word] += 1
    commonest = {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
    return {key: word for key, word in commonest.items() if key != word}


def restore_case(text: str, spellings: Mapping[str, str]) -> str:
    """Spell each word as learned, and open each sentence with a capital."""
    text = _WORD.sub(lambda word: spellings.get(word[0], word[0]), text)
    return _FIRST_WORD.sub(
        lambda word: word[0].capitalize() if word[0].islower() else word[0], text
    )


def _drop_if_capitalised(word: re.Match[str]) -> str:
    """Drop a capitalised first word: its capital says nothing about its usual spelling."""
    return "" if word[0].istitle() and word[0].isalpha() else word[0]
