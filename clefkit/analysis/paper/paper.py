"""Puts the parts of a paper together, and writes them to a folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from clefkit.analysis.paper import methods
from clefkit.analysis.paper.data import data_part
from clefkit.analysis.paper.folder import check_folder, write_folder
from clefkit.analysis.paper.results import figures_part, results_part
from clefkit.analysis.paper.systems import gather
from clefkit.analysis.paper.writing import Bibliography
from clefkit.api import Reporter
from clefkit.data.config import configured_data
from clefkit.errors import UsageError
from clefkit.output import WarningLog
from clefkit.store.runs import PathLike


@dataclass(frozen=True, kw_only=True)
class Paper:
    """The files that `paper` wrote or kept, and the parts that it left out."""

    folder: Path
    files: list[Path]
    """The LaTeX files, the bibliography and the figures. `main.tex` comes first."""
    kept: dict[Path, Path | None]
    """The files that were not replaced, each with its new version beside it if there is one."""
    left_out: dict[str, str]
    """What the paper lacks, and why."""


def paper(
    systems: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    data: PathLike | None = None,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> Paper:
    """Write the tables, figures, descriptions and references for working notes on these runs.

    A file in `out` that differs from what this function wrote is kept. `data` says where the runs'
    data is, if it has moved.

    It reads the runs' records and the data's labels, and runs no code that came with a run. Valid
    has only the scores that a build computes. Runs of another task, edition or validation set get
    their own table. A letter that pdfLaTeX lacks is printed as its code point, such as (U+5F71).

    The parts have no section headings, and need only `booktabs`, `graphicx` and the bibliography.
    `clefkit-paper.json` holds the hash of each file as it was written. Delete a file to have it
    written afresh.
    """
    names = [systems] if isinstance(systems, str | os.PathLike) else list(systems)
    if not names:
        raise UsageError("Name at least one run.")
    log, folder = WarningLog(reporter), Path(out).expanduser()
    everything = gather(names, runs)
    named = [system for system in everything if system.is_named]
    moved = configured_data(data) if data else None
    check_folder(folder, [system.run for system in everything], moved)

    works, left_out = Bibliography(), dict[str, str]()
    for system in everything:
        for warning in system.run.manifest.warnings:
            log.warn(f"{system.name}: {warning}")
        for name in system.lost_parts:
            left_out[f"The run {name}, which {system.name} uses"] = "It was deleted or rebuilt."
    figures, pictures = figures_part(everything, log)
    no_statistics: dict[str, str] = {}
    texts = {
        "main.tex": (files(__package__) / "templates/main.tex").read_text(encoding="utf-8"),
        "data.tex": data_part(everything, moved, log, no_statistics),
        "systems.tex": methods.descriptions(everything, works),
        "models.tex": methods.outside_models(everything, works),
        "results.tex": results_part(named, works, left_out),
        "figures.tex": figures,
        "options.tex": methods.options(everything),
        "references.bib": works.as_bibtex(),
    }
    if not works.works:  # BibTeX fails on a paper that cites nothing.
        texts["results.tex"] += "\\nocite{*}\n"
    contents = {name: text.encode() for name, text in texts.items()} | pictures
    return Paper(
        folder=folder,
        files=[folder / name for name in contents],
        # The earlier file may hold statistics that can no longer be made.
        kept=write_folder(folder, contents, keep=["data.tex"] if no_statistics else []),
        left_out=no_statistics | left_out,
    )
