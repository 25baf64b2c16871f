"""The runs of a paper: those that the user named, and the ones that they were built from."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clefkit.errors import ClefkitError
from clefkit.store.manifest import StageRecord
from clefkit.store.provenance import Provenance, describe_run
from clefkit.store.runs import PathLike, Run, upstream_folder


@dataclass(eq=False)
class System:
    name: str
    """Unique within the paper."""
    provenance: Provenance
    is_named: bool
    """False for a run that is only there as a part of another."""
    parts: dict[str, "System"] = field(default_factory=dict)
    """The runs that its stages use, by fingerprint. One that has gone is missing."""

    @property
    def run(self) -> Run:
        return self.provenance.run

    @property
    def split(self) -> dict[str, Any]:
        return dict(self.provenance.recipe.get("split", {}))

    @property
    def scored_stages(self) -> list[StageRecord]:
        """The stages as they were scored on tune and valid."""
        return self.run.manifest.first_fit or self.run.manifest.stages

    @property
    def lost_parts(self) -> list[str]:
        """The names of the runs that it uses, and that have since been deleted or rebuilt."""
        lost = (
            self.name_of_part(stage, option)
            for stage, option in _upstream(self.run)
            if stage.upstream[option] not in self.parts
        )
        return list(dict.fromkeys(lost))

    def name_of_part(self, stage: StageRecord, option: str) -> str:
        part = self.parts.get(stage.upstream[option])
        return part.name if part else Path(self.run.manifest.upstream_name(stage, option)).name


def gather(names: Sequence[PathLike], runs: PathLike | None) -> list[System]:
    """Return the named runs once each, and then the runs that they use, at any depth."""
    named = {own.run.folder: own for own in (describe_run(name, runs=runs) for name in names)}
    systems = [System(own.run.name, own, is_named=True) for own in named.values()]
    for system in systems:  # The list grows.
        for stage, option in _upstream(system.run):
            if part := _part(system.run, stage, option):
                known = (other for other in systems if other.run.folder == part.run.folder)
                if (found := next(known, None)) is None:
                    systems.append(found := System(part.run.name, part, is_named=False))
                system.parts[stage.upstream[option]] = found
    seen: Counter[str] = Counter()
    for system in systems:
        seen[system.name] += 1
        if seen[system.name] > 1:
            system.name += f" ({seen[system.name]})"
    return systems


def _upstream(run: Run) -> Iterator[tuple[StageRecord, str]]:
    return ((stage, option) for stage in run.manifest.stages for option in stage.upstream)


def _part(run: Run, stage: StageRecord, option: str) -> Provenance | None:
    with suppress(ClefkitError):
        part = describe_run(upstream_folder(run, stage, option), runs=run.root)
        return part if part.run.manifest.fingerprint == stage.upstream[option] else None
    return None
