"""Which sources this user has agreed to run.

The record is kept outside the runs, as a stranger's run can claim anything about itself.
"""

from pathlib import Path

from platformdirs import user_state_path

from clefkit.errors import ClefkitError
from clefkit.local.source import Source


def is_trusted(source: Source) -> bool:
    return _record(source).is_file()


def trust(source: Source) -> None:
    record = _record(source)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    except OSError as error:
        raise ClefkitError(
            f"The code of {source.class_name} cannot be marked as trusted in {record.parent} "
            f"({error.strerror}), so its runs will not predict in another process. "
            "On Linux, set XDG_STATE_HOME to a folder that you can write."
        ) from error


def _record(source: Source) -> Path:
    return user_state_path("clefkit") / "trusted" / source.digest
