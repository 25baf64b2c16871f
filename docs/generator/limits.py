"""The page of limits, from the constants of `clefkit.api.limits` and their docstrings."""

import griffe

from clefkit.api import limits
from clefkit.cli.bounds import describe_bounds
from clefkit.data.splits import SplitOptions
from clefkit.data.tables import text
from generator.markup import blocks, prose, table

_OPENING = """\
# Limits

Every count, size and depth that you can give has a limit, far above real use. A value beyond it is
refused before any work, and the message states the limit. A value within it can still need more
memory than you have: see [`doctor`](commands.md#clefkit-doctor). A flag's limit also holds for its
Python argument."""

_OPTIONS = """\
## Options

[Plugins](plugins.md) and `clefkit plugins show NAME` give each option's limits. No option takes
`nan` or `inf`. A run that you built with larger options still predicts. An imported run is held to
the limits."""


def page(package: griffe.Module) -> str:
    rows = [
        (prose(constant.docstring.value).removesuffix("."), _range(getattr(limits, name)))
        for name, constant in package["api.limits"].attributes.items()
        if name.isupper() and not name.startswith("_")
    ]
    rows += [
        ("`split.folds`", describe_bounds(SplitOptions.model_fields["folds"])),
        ("The size of a table, unpacked, in MiB", _range(text.MAX_BYTES // 2**20)),
        ("The lines of a table", _range(text.MAX_LINES)),
        ("The characters in a row", _range(text.MAX_FIELD)),
        ("The entries in a submission's zip", _range(text.MAX_ZIP_ENTRIES)),
    ]
    return blocks(_OPENING, table(("What", "Limit"), rows), _OPTIONS)


def _range(limit: limits.Limit | int) -> str:
    if isinstance(limit, int):
        return f"up to {limit:,}"
    return f"from {limit.least:,} up to {limit.most:,}"
