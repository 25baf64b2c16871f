"""`clefkit run trust`: allow the code that came with a run to be executed."""

from pathlib import Path

from clefkit.local.classes import stored_source
from clefkit.local.trust import trust
from clefkit.pipeline.stored_run import with_upstream_runs
from clefkit.store.runs import PathLike, open_run


def trust_run(run: PathLike, *, runs: PathLike | None = None) -> list[Path]:
    """Let a run predict with its local plugins, and those of the runs that it uses.

    Return the files that are now trusted. They can do all that you can, so read them first.
    """
    files: dict[Path, None] = {}
    for folder in sorted(with_upstream_runs([open_run(run, runs=runs).folder])):
        for stored in open_run(folder).manifest.sources:
            source = stored_source(folder, stored)
            trust(source)
            assert source.root
            files |= dict.fromkeys(source.root / file for file in source.files)
    return list(files)
