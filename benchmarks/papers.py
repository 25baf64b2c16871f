"""Builds every system of AUEB 2023 and CSIRO 2021, and prints their tables as Markdown.

Usage: python benchmarks/papers.py DATA_FOLDER WORK_FOLDER [--small] [--only RUN ...]

The data folder is laid out like ROCOv2. The systems have the papers' settings, and need a GPU.
`--small` is for two cores: captioners learn from half of train, and a table under the scores lists
the settings that differ. Repeat the command to resume.
"""

import argparse
import random
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from paper_systems import TABLES, Claim, Part, System, Table
from subsets import read_rows, write_rows, write_subset

import clefkit
from clefkit.analysis.comparison.results import RESAMPLES
from clefkit.analysis.comparison.significance import (
    Resampling,
    Values,
    per_image_means,
    without_nan,
)
from clefkit.api import Reporter
from clefkit.errors import ClefkitError
from clefkit.loader.spec import format_value

SYSTEMS = {system.name: system for table in TABLES for system in table.systems}
TITLES = {"f1": "F1", "bertscore": "BERTScore", "rouge1": "ROUGE-1", "bleu": "BLEU"}
BERTSCORE_2023 = "bertscore:idf=false"
SMALL_BERTSCORE = f"{BERTSCORE_2023},model=roberta-base"
SMALL_NOTE = "At the small size, captioners learn from half of train. BERTScore is roberta-base's."
RESAMPLING = Resampling(resamples=RESAMPLES, seed=0)


class Mean(NamedTuple):
    """A mean over images, and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Values) -> "Mean":
        counted = without_nan(values)
        return cls(float(counted.mean()), *RESAMPLING.interval(counted))

    def __format__(self, sign: str) -> str:
        value, low, high = (f"{number:{sign}.3f}" for number in self)
        return f"{value} ({low} to {high})"


class Progress(Reporter):
    """Keeps the builds' notes off standard output, which holds the tables."""

    def note(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    warn = note


@dataclass(frozen=True)
class Bench:
    """The data folders and runs of one size."""

    parts: Mapping[Part, Path]
    work: Path
    small: bool

    def data(self, system: System) -> Path:
        is_halved = self.small and system.recipe.captioners and system.part == "whole"
        return self.parts["task" if is_halved else system.part]

    def build(self, system: System) -> clefkit.Run:
        Progress().note(f"\nBuilding {system.name}")
        return clefkit.build_run(
            system.recipe.model_copy(update={"data": self.data(system)}),
            name=system.name,
            runs=self.work / "runs",
            overrides=system.small if self.small else {},
            force=True,
            trial=not self.small,
            reporter=Progress(),
        )

    def measure(self, run: clefkit.Run, metrics: Sequence[str]) -> dict[str, Values]:
        """Return each metric's value for each image of valid.

        Captions also get `image`: their ROUGE-1 less what they score on other images' references.
        """
        file = run.folder / "run.csv"
        if "f1" in metrics:
            return self._scores(file, metrics)
        values = self._scores(file, {*metrics, "rouge1"})
        write_rows(moved := self.work / "moved.csv", given_to_other_images(read_rows(file)))
        return values | {"image": values["rouge1"] - self._scores(moved, ["rouge1"])["rouge1"]}

    def _scores(self, file: Path, metrics: Collection[str]) -> dict[str, Values]:
        bertscore = SMALL_BERTSCORE if self.small else BERTSCORE_2023
        specs = [bertscore if metric == "bertscore" else metric for metric in metrics]
        data, runs = self.parts["whole"], self.work / "runs"
        scores = clefkit.score(file, data=data, metrics=specs, runs=runs, reporter=Progress())
        if scores.unavailable:
            raise ClefkitError("\n".join(scores.unavailable.values()))
        return {metric: per_image_means(metric, [scores]) for metric in metrics}


def write_parts(data: Path, work: Path) -> dict[Part, Path]:
    """Make the data folder of each part. No case is in both halves, and none has a test split."""
    work.mkdir(parents=True, exist_ok=True)
    if not (source := work / "data").is_symlink():
        source.symlink_to(data)
    if source.readlink() != data:
        raise ClefkitError(f"{work} holds runs on {source.readlink()}. Name another work folder.")
    halves = clefkit.split_data(
        data, settings={"split.tune": 0.5}, runs=work / "runs", reporter=Progress()
    )
    valid = set(halves.valid)
    parts: dict[Part, dict[str, set[str]]] = {
        "whole": {"train": {*halves.train, *halves.tune}, "valid": valid},
        "outside": {"train": set(halves.tune)},
        "task": {"train": set(halves.train), "valid": valid},
    }
    return {part: write_subset(data, work / part, splits) for part, splits in parts.items()}


def given_to_other_images(table: Sequence[list[str]]) -> list[list[str]]:
    """Return a table of predictions in which every image has another's, drawn at random."""
    header = [row for row in table[:1] if row[0] == "ID"]  # Some editions' files have none.
    rows = table[len(header) :]
    ring = random.Random(0).sample(rows, len(rows))
    moved = {row[0]: ring[at - 1][1] for at, row in enumerate(ring)}
    return [*header, *([image, moved[image]] for image, _ in rows)]


def with_needs(names: Iterable[str]) -> set[str]:
    """Return these runs, and all that they start from."""
    return {needed for name in names for needed in (name, *with_needs(SYSTEMS[name].needs))}


def verdict(claim: Claim, difference: Mean) -> str:
    if difference.low <= claim.bound <= difference.high:
        return "Within the noise"
    return "Holds" if (difference.low > claim.bound) == (claim.side == "above") else "Fails"


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    return "\n".join([head, "|---" * len(headings) + "|", *body]) if body else ""


def scores_table(table: Table, values: Mapping[str, Mapping[str, Values]]) -> str:
    """Tabulate the scores, and the gain that shows whether each system has learned anything."""
    baseline, is_concepts = values[table.systems[0].name], "f1" in table.metrics

    def row(system: System) -> Iterator[str]:
        own = values[system.name]
        yield system.title
        yield from (f"{Mean.of(own[metric])}" for metric in table.metrics)
        gain = own["f1"] - baseline["f1"] if is_concepts else own["image"]
        yield "" if own is baseline else f"{Mean.of(gain):+}"
        yield ", ".join(system.published)

    titles = [TITLES[metric] for metric in table.metrics]
    learned = "Over the baseline" if is_concepts else "ROUGE-1 from the image"
    rows = [list(row(system)) for system in table.systems if system.name in values]
    return markdown(["System", *titles, learned, "The paper's"], rows)


def claims_table(table: Table, values: Mapping[str, Mapping[str, Values]]) -> str:
    rows = []
    for claim in table.claims:
        if {claim.system, claim.other} <= values.keys():
            gap = Mean.of(values[claim.system][claim.metric] - values[claim.other][claim.metric])
            rows.append([claim.text, f"{gap:+}", verdict(claim, gap)])
    return markdown(["The paper's conclusion", "Difference", "Here"], rows)


def differences_table(systems: Iterable[System]) -> str:
    names_by_settings: dict[str, list[str]] = {}
    for system in systems:
        settings = ", ".join(
            f"`{key}={format_value(value)}`" for key, value in system.small.items()
        )
        names_by_settings.setdefault(settings, []).append(f"`{system.name}`")
    rows = [[", ".join(names), shown] for shown, names in names_by_settings.items() if shown]
    return markdown(["Runs", "The small size sets"], rows)


def report(table: Table, wanted: Collection[str], bench: Bench) -> str:
    """Build the table's baseline and its wanted systems, and return their section."""
    baseline, *others = table.systems
    systems = [baseline, *(system for system in others if system.name in wanted)]
    runs = {system.name: bench.build(system) for system in systems}
    values = {
        system.name: bench.measure(runs[system.name], table.metrics)
        for system in systems
        if system.part != "outside"
    }
    parts = [f"### {table.title}", scores_table(table, values), claims_table(table, values)]
    parts += [differences_table(systems)] if bench.small else []
    return "\n\n".join(filter(None, parts))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--small", action="store_true", help="shrink the systems for two cores")
    parser.add_argument("--only", nargs="+", choices=SYSTEMS, default=SYSTEMS, metavar="RUN")
    arguments = parser.parse_args(argv)
    work, wanted = arguments.work.resolve(), with_needs(arguments.only)
    try:
        bench = Bench(write_parts(arguments.data.resolve(), work), work, arguments.small)
        if bench.small:
            print(SMALL_NOTE, end="\n\n")
        for table in TABLES:
            if any(system.name in wanted for system in table.systems):
                print(report(table, wanted, bench), end="\n\n", flush=True)
    except (ClefkitError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
