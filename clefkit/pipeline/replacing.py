"""Stops a build from replacing the models of a run that other runs depend on."""

from collections.abc import Iterable
from pathlib import Path

from clefkit.errors import ClefkitError
from clefkit.store.manifest import Manifest
from clefkit.store.runs import all_run_folders, intact_run


def manifest_in(folder: Path) -> Manifest | None:
    return run.manifest if (run := intact_run(folder)) else None


def has_other_fits(folder: Path, keys: Iterable[str]) -> bool:
    """Say whether the run in this folder has a fit that is not among these keys."""
    manifest = manifest_in(folder)
    return bool(manifest and {stage.fit_key for stage in manifest.stages} - set(keys))


def refuse_if_used(folder: Path) -> None:
    for other in all_run_folders(folder.parent) if folder.exists() else ():
        if other != folder and (manifest := manifest_in(other)):
            used = {manifest.upstream_name(s, key) for s in manifest.stages for key in s.upstream}
            if folder.name in used:
                raise ClefkitError(
                    f"The run '{other.name}' uses @{folder.name}, and may no longer predict once "
                    "that has other models. Choose another --name, or pass --force to replace it."
                )
