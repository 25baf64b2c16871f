"""Builds a report. A part whose inputs are missing is left out, and the page says why."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from clefkit.analysis.comparison.compare import compare_scores
from clefkit.analysis.comparison.entries import (
    Entry,
    choose_main_file,
    choose_suite,
    open_entries,
    score_entries,
)
from clefkit.analysis.comparison.results import (
    HEADINGS,
    RESAMPLES,
    Comparison,
    table_notes,
    table_rows,
)
from clefkit.analysis.comparison.significance import Resampling
from clefkit.analysis.pages import destinations, draw, file_stems, render
from clefkit.analysis.reporting import breakdowns, curves, losses, predictions
from clefkit.analysis.reporting.next_steps import next_steps
from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Section, chart_figure
from clefkit.analysis.reporting.suspects import (
    SUSPECTS_HEADER,
    Suspects,
    find_suspects,
    suspect_rows,
    suspects_section,
)
from clefkit.api import Metric, Reporter, Task
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.names import TrackChoice
from clefkit.data.redrawn import RedrawnFolder
from clefkit.data.tables.writer import check_table_name, write_csv
from clefkit.errors import ClefkitError, UsageError
from clefkit.output import WarningLog
from clefkit.scoring.editions import EditionChoice
from clefkit.scoring.gold import find_gold
from clefkit.scoring.measure import Gold, Scores
from clefkit.scoring.prediction_file import PredictionFile, ScoredSplit
from clefkit.store.files import replacing, write_bytes
from clefkit.store.runs import PathLike, data_folder_of, ids_fitted_on

_TITLES: dict[Task, str] = {"concepts": "Concept detection", "captions": "Caption prediction"}
_SECTIONS: dict[Task, dict[str, Callable[[ReportData], Section]]] = {
    "concepts": {
        "Where the score is lost": losses.gains,
        "Next steps": next_steps,
        "Faulty predictions": losses.faulty_predictions,
        "Modality confusions": losses.modality_confusions,
        "Learning curves": curves.learning_curves,
        "F1 against threshold": curves.threshold_curves,
        "By modality": breakdowns.by_modality,
        "By concept frequency": breakdowns.by_concept_frequency,
        "By concept": breakdowns.by_concept,
        "Commonest misses": breakdowns.concept_misses,
    },
    "captions": {
        "Where the score is lost": losses.gains,
        "Next steps": next_steps,
        "Faulty predictions": losses.faulty_predictions,
        "Modality confusions": losses.modality_confusions,
        "Caption style": breakdowns.caption_style,
        "Learning curves": curves.learning_curves,
        "By modality": breakdowns.by_modality,
        "By concept frequency": breakdowns.by_rarest_concept,
        "Commonest misses": breakdowns.caption_misses,
    },
}


@dataclass(frozen=True, kw_only=True)
class Report:
    """The files that `report` wrote, its findings, and the parts that it left out."""

    file: Path
    figures: list[Path]
    """The PDF files that were written."""
    comparison: Comparison
    left_out: dict[str, str]
    """For each part that is missing or incomplete, the reason. The page lists them too."""
    concept_table: Path | None = None
    """The CSV file of each concept's precision, recall and counts, if it was asked for."""
    suspects: Path | None = None
    """The CSV file of the training images by their labels' doubt, if it was asked for."""
    findings: list[str] = field(default_factory=list)
    """Each system's largest loss, and the next steps that were checked and found to help."""


def report(
    runs_or_files: Sequence[PathLike],
    *,
    out: PathLike,
    figures: PathLike | None = None,
    concept_table: PathLike | None = None,
    suspects: PathLike | None = None,
    split: ScoredSplit | None = None,
    gold: PathLike | None = None,
    manual_gold: PathLike | None = None,
    data: PathLike | None = None,
    track: TrackChoice | None = None,
    edition: EditionChoice = None,
    metrics: Sequence[str | Metric] = (),
    resamples: int = RESAMPLES,
    seed: int = 0,
    encoding: str | None = None,
    column: str | None = None,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> Report:
    """Write the HTML page `out` and, into the folder `figures`, each of its charts as a PDF.

    `concept_table` is a CSV file for each concept's precision, recall and counts. `suspects` is
    one for the training images, with the most doubtful labels first. The other arguments are
    those of `compare`. The first metric groups and ranks the images.

    `figures` replaces files of the same name, so give each task its own folder. If the runs' data
    has gone, the page keeps their curves and their builds' scores, without intervals.

    To suggest next steps, the report neither reads valid nor predicts anew:

    - For concepts, it tries each other decision rule, each member alone, the run without its last
      stages, and the members' mean score in place of a vote. It advises the best on tune, if its
      gain passes the test of `compare`. Each rule is tuned on four fifths of tune and judged on the
      rest, in turn, so the figures differ a little from the build's.
    - It advises more epochs if a model kept its last epoch, and its score or loss on tune improved
      by over 1% in the last third.

    For `suspects`, a linear model learns the 300 commonest labels that ten images or more have. A
    label's doubt is the log of how much less likely the image makes it than its frequency does, so
    no concept is doubted for being rare. In an image's rank, a wrong modality counts most, then its
    worst label, and then its worst omission.
    """
    page, folder = destinations(out, figures)
    table, suspects_file = _table_files(concept_table, suspects)
    resampling = Resampling(resamples=resamples, seed=seed)
    log = WarningLog(reporter)
    entries = open_entries(
        runs_or_files,
        edition,
        runs,
        log,
        split=split,
        track=track,
        encoding=encoding,
        column=column,
        ids_from=gold or data,
    )
    suite = choose_suite(entries, metrics)
    main_file = choose_main_file(entries, stated=bool(gold or data or track))
    place = data or (data_folder_of(main_file.run) if main_file.run else None)
    why_no_data = f"The data was not found{f' at {place}' if place else ''}. Pass --data DIR."
    left_out = {}
    inputs: list[Path] = []
    found: Gold | None
    try:
        found = find_gold(main_file, gold, manual_gold, data)
    except ClefkitError as error:
        # The builds' own scores can stand in only if no other scoring was asked for, and no image
        # must be left out.
        stated = gold or manual_gold or data or track or edition or metrics
        stated = stated or main_file.split == "tune"
        if stated or not all(entry.run for entry in entries):
            raise
        if any(
            entry.run and ids_fitted_on(entry.run) & entry.file.table.labels.keys()
            for entry in entries
        ):
            raise
        if place and Path(place).is_dir():
            why_no_data = str(error)
        found, labels, scores, data_folder = None, None, _stored_scores(entries), None
        left_out["Intervals and tests"] = f"The scores are those of the builds. {why_no_data}"
    else:
        unseen, scores = score_entries(entries, found, suite)
        labels = unseen.labels
        gold_folder = gold if gold and Path(gold).expanduser().is_dir() else None
        data_folder = _data_folder(main_file, data or gold_folder)
        inputs += found.files
    inputs += [entry.file.table.path for entry in entries]
    for path in filter(None, [page, table, suspects_file]):
        main_file.check_output(path, inputs, [gold, data])
    comparison = compare_scores(entries, scores, found, resampling)
    # An aggregate or an estimate comes after its parts in the table, even if it was named first.
    first = [name for name in comparison.signatures if name in list(metrics)[:1]]
    report_data = ReportData(
        entries=entries,
        scores=scores,
        metric=[*first, *comparison.signatures][0],
        labels=labels,
        folder=data_folder,
        why_no_data=why_no_data,
        resampling=resampling,
    )
    if table and comparison.task != "concepts":
        raise UsageError("--concept-table needs predicted concepts, and these are captions.")
    concept_rows = list(breakdowns.concept_rows(report_data)) if table else []
    ranked = find_suspects(report_data, may_compute=True) if suspects_file else None
    sections, incomplete = _make_sections(report_data, ranked)
    findings = [finding for section in sections.values() for finding in section.findings]
    left_out |= comparison.unavailable | incomplete

    formats = ["svg", "pdf"] if folder else ["svg"]
    charts = [chart for section in sections.values() for chart in section.charts]
    drawn = {chart.name: draw(partial(chart_figure, chart), formats, log) for chart in charts}
    html = render(
        "report.html.jinja",
        script="report.js",
        page_title=_TITLES[comparison.task],
        findings=findings,
        metric=report_data.metric,
        comparison=comparison,
        headings=HEADINGS,
        rows=table_rows(comparison),
        notes=table_notes(comparison),
        sections=sections,
        drawings={name: b64encode(files["svg"]).decode() for name, files in drawn.items()},
        left_out=left_out,
        warnings=log.warnings,
        synthetic=any(entry.run and entry.run.manifest.data.sample for entry in entries),
    )
    pdfs = [folder / f"{stem}.pdf" for stem in file_stems(drawn)] if folder else []
    for path in pdfs:
        main_file.check_output(path, inputs, [gold, data])
    write_bytes(page, html.encode())
    for path, files in zip(pdfs, drawn.values(), strict=False):
        write_bytes(path, files["pdf"])
    if table:
        with replacing(table) as temporary:
            write_csv(temporary, breakdowns.CONCEPT_HEADER.split(","), concept_rows)
    if suspects_file and ranked:
        with replacing(suspects_file) as temporary:
            write_csv(temporary, SUSPECTS_HEADER, suspect_rows(ranked))
    return Report(
        file=page,
        figures=pdfs,
        comparison=comparison,
        left_out=left_out,
        concept_table=table,
        suspects=suspects_file,
        findings=findings,
    )


def _table_files(*given: PathLike | None) -> list[Path | None]:
    files = [Path(file).expanduser() if file else None for file in given]
    for file in (named := list(filter(None, files))):
        check_table_name(file, zipped=False)
    if len({file.resolve() for file in named}) < len(named):
        raise UsageError(f"{named[0]} cannot hold both tables. Name another file for one.")
    return files


def _data_folder(file: PredictionFile, data: PathLike | None) -> DataFolder | None:
    """Return the data set in its official splits, or None if it has none of the file's images."""
    folder = file.data(data)
    if folder is None or (split := file.split_in(folder)) is None:
        return None
    return split.folder.official if isinstance(split.folder, RedrawnFolder) else split.folder


def _stored_scores(entries: Sequence[Entry]) -> list[Scores]:
    return [
        Scores(
            task=entry.run.manifest.task,
            edition=entry.run.manifest.edition,
            ids=list(entry.file.table.labels),
            scores=entry.run.scores.scores,
            unavailable=entry.run.scores.unavailable,
            signatures=entry.run.scores.signatures,
        )
        for entry in entries
        if entry.run
    ]


def _make_sections(
    report_data: ReportData, suspects: Suspects | None
) -> tuple[dict[str, Section], dict[str, str]]:
    """Return the sections and the reasons for what is left out, both by title."""

    def doubtful_labels(data: ReportData) -> Section:
        return suspects_section(data, suspects or find_suspects(data, may_compute=False))

    with suppress(ClefkitError):  # Their section gives the reason.
        _ = report_data.thumbnails  # They take longest, so they start first.
    last = {
        "Doubtful training labels": doubtful_labels,
        "Predictions": predictions.all_predictions,
    }
    sections, left_out = {}, {}
    for title, make in (_SECTIONS[report_data.task] | last).items():
        try:
            sections[title] = make(report_data)
            left_out[title] = sections[title].left_out
        except ClefkitError as reason:  # A damaged table drops only the sections that read it.
            left_out[title] = str(reason)
    return sections, {title: reason for title, reason in left_out.items() if reason}
