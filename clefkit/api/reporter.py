"""How library and plugin code reports to the user."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from clefkit.errors import flags_in_python

_log = logging.getLogger("clefkit")


class Reporter:
    """Receives notes, warnings and progress. This base class logs to the `clefkit` logger."""

    def note(self, message: str) -> None:
        """Say what is happening."""
        _log.info(message)

    def warn(self, message: str) -> None:
        """Say that the result may not be what the user expects."""
        _log.warning(f"{message} {note}" if (note := flags_in_python(message)) else message)

    def progress(
        self, description: str, total: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        """Show a bar in `with progress(...) as advance`. Call `advance(n)` after n more items."""
        return nullcontext(lambda count: None)
