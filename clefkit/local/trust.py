"""The record of the code and servers that this user has named or trusted.

It is kept outside the runs, as a stranger's run can claim anything about itself.
"""

import hashlib
from pathlib import Path
from typing import TypeAlias

from platformdirs import user_state_path

from clefkit.errors import ClefkitError
from clefkit.local.source import Source

Subject: TypeAlias = Source | Path | str
"""Python files as they are now, the path of a file with pickles, or a server's URL."""


def is_trusted(subject: Subject) -> bool:
    return _record(subject).is_file()


def trust(subject: Subject) -> None:
    record = _record(subject)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    except OSError as error:
        what = f"The code of {subject.class_name}" if isinstance(subject, Source) else subject
        raise ClefkitError(
            f"{what} cannot be marked as trusted in {record.parent} "
            f"({error.strerror}), so its runs will not predict in another process. "
            "On Linux, set XDG_STATE_HOME to a folder that you can write."
        ) from error


def _record(subject: Subject) -> Path:
    if isinstance(subject, Source):
        name = subject.digest
    else:
        name = hashlib.sha256(ascii(str(subject)).encode()).hexdigest()
    return user_state_path("clefkit") / "trusted" / name
