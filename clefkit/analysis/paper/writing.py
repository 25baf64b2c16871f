"""What the parts of a paper share: escaped names, lists in words, and the works that are cited."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, count

from clefkit.analysis.paper.bibtex import as_bibtex
from clefkit.api import Citation, Task
from clefkit.output import for_latex

TASK_TITLES: dict[Task, str] = {"concepts": "concept detection", "captions": "caption prediction"}


def code(text: object) -> str:
    """Return a name, a path or an option in typewriter type."""
    return rf"\texttt{{{for_latex(str(text), breakable=True)}}}"


def listed(items: Iterable[str]) -> str:
    """Join items as in `a, b and c`."""
    *others, last = list(items) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def lines(texts: Iterable[str]) -> str:
    """Put each sentence on a line of its own, which suits editing and version control."""
    return "".join(f"{text}\n" for text in texts if text)


class Bibliography:
    """Collects the works that the text cites."""

    def __init__(self) -> None:
        self.works: dict[Citation, Citation] = {}
        """Each work as it was stated, and with the key that it has in this paper."""

    def cite(self, works: Iterable[Citation]) -> str:
        r"""Return `~\cite{KEYS}`, or nothing if there is no work."""
        keys = dict.fromkeys(map(self._key, works))
        return rf"~\cite{{{','.join(keys)}}}" if keys else ""

    def as_bibtex(self) -> str:
        return "\n".join(map(as_bibtex, dict.fromkeys(self.works.values())))

    def _key(self, work: Citation) -> str:
        if work not in self.works:
            # Two plugins may state one work differently, or two works under one key.
            title = work.fields["title"].casefold()
            same = (old for old in self.works.values() if old.fields["title"].casefold() == title)
            taken = {old.key.lower() for old in self.works.values()}  # BibTeX ignores case.
            keys = chain([work.key], (f"{work.key[:90]}-{number}" for number in count(2)))
            key = next(key for key in keys if key.lower() not in taken)
            self.works[work] = next(same, None) or replace(work, key=key)
        return self.works[work].key
