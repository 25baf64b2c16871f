"""`clefkit score`: a file's official scores."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from clefkit.api import Metric, Reporter
from clefkit.data.discovery.names import TrackChoice
from clefkit.data.tables.findings import Finding, Severity, bullets
from clefkit.data.tables.writer import check_table_name, write_csv
from clefkit.errors import ClefkitError
from clefkit.output import for_csv
from clefkit.scoring.editions import EditionChoice
from clefkit.scoring.format_check import MISSING_IDS, check_table
from clefkit.scoring.gold import find_gold, unseen_part
from clefkit.scoring.measure import Gold, MetricSuite, Scores, measure
from clefkit.scoring.prediction_file import PredictionFile, ScoredSplit, open_prediction_file
from clefkit.store.files import replacing
from clefkit.store.keys import digest
from clefkit.store.runs import PathLike

_NO_UPLOAD = "It is scored as it is, but cannot be uploaded"
_CONSEQUENCES = {
    Severity.REJECTED: "As it is, the upload would be rejected or misread",
    Severity.CRASH: "The official scorer would crash",
    Severity.DOUBT: "This looks wrong",
}


def score(
    file_or_run: PathLike,
    *,
    split: ScoredSplit | None = None,
    gold: PathLike | None = None,
    manual_gold: PathLike | None = None,
    data: PathLike | None = None,
    track: TrackChoice | None = None,
    edition: EditionChoice = None,
    metrics: Sequence[str | Metric] = (),
    per_image: PathLike | None = None,
    encoding: str | None = None,
    column: str | None = None,
    runs: PathLike | None = None,
    reporter: Reporter | None = None,
) -> Scores:
    """Score a file, or a run's predictions for `split`: `valid`, the default, or `tune`.

    Except on tune, images that the file's run was fitted or tuned on are left out.
    `metrics` are SPECs, by default the edition's; `ranking` is an estimate of its ranking.
    `per_image` names a CSV file to write.
    `track` leaves out the file's rows of the other track. `column` picks the predictions if
    several columns could hold them. `encoding` applies to tables that are not Unicode.

    `gold` is a table, a data folder, a zip of one, or a path into a zip. If it pools splits or
    tracks, only those that the file covers are used. For `gold="X.csv"`, `manual_gold` defaults to
    `X_manual.csv`.

    With `split="tune"`, a file from other code may hold rows of other splits too. Its rows of the
    training set are taken for tune. It is refused if they are over half of that set.

    For `ranking`, an image that a part leaves out gets that part's mean, and the other images move
    away from the mean in proportion, so that intervals keep their width. A single image's value may
    thus lie outside 0 to 1.
    """
    file = open_prediction_file(
        file_or_run,
        edition,
        runs,
        reporter,
        track=track,
        encoding=encoding,
        column=column,
        ids_from=gold or data,
        split=split,
    )
    table = file.table
    refuse_fatal(table.path, table.findings)
    suite = MetricSuite.choose(file.edition, table.task, metrics)
    found = find_gold(file, gold, manual_gold, data)
    if output := Path(per_image).expanduser() if per_image else None:
        check_table_name(output, zipped=False)
        file.check_output(output, found.files, [gold, data])

    check_predictions(file, found)
    unseen = unseen_part(found, {file.run.name: file}) if file.run else found
    result = replace(measure(table.labels, unseen, suite, file.cache), on_tune=file.split == "tune")
    if output:
        _write_per_image(output, result)
    return result


def check_predictions(file: PredictionFile, gold: Gold, prefix: str = "") -> None:
    """Refuse a file that cannot be scored on these labels, and warn of lesser faults."""
    table, on_tune = file.table, file.split == "tune"
    if on_tune or gold.other_track:
        others = table.labels.keys() - gold.labels.keys() if on_tune else gold.other_track
        kept = [image_id for image_id in table.labels if image_id not in others]
        table = replace(
            table,
            labels={image_id: table.labels[image_id] for image_id in kept},
            lines={image_id: table.lines[image_id] for image_id in kept},
        )
        if not kept:
            part = "tune" if on_tune else f"the {file.track} track"
            raise ClefkitError(f"{table.path} has no row of {part}.")
    findings = check_table(table, file.edition.submission, list(gold.labels))
    lacks_rows = any(finding.cause == MISSING_IDS for finding in findings)
    may_be_tune = lacks_rows and not on_tune and 2 * len(table.labels) < len(gold.labels)
    refuse_fatal(table.path, findings, "\nFor tune's rows, pass --split tune." * may_be_tune)
    for finding in findings:
        cause = finding.cause
        if on_tune and (cause.upload_only or cause.severity is Severity.REJECTED):
            continue  # Nobody uploads tune.
        consequence = _NO_UPLOAD if cause.upload_only else _CONSEQUENCES[cause.severity]
        file.reporter.warn(f"{prefix}{consequence}: {finding}")
    is_whole = len(table.labels) == len(file.table.labels)
    if is_whole and file.labels_at_build and file.labels_at_build != digest(gold.labels):
        source = gold.files[0]
        file.reporter.warn(
            f"{prefix}{source} differs from the labels that the build scored against."
        )


def refuse_fatal(path: Path, findings: Iterable[Finding], advice: str = "") -> None:
    if fatal := [
        finding for finding in findings if finding.fatal and not finding.cause.upload_only
    ]:
        raise ClefkitError(f"{path} cannot be scored:{bullets(fatal)}{advice}")


def _write_per_image(path: Path, result: Scores) -> None:
    ids = map(for_csv, result.ids)
    rows = zip(ids, *result.per_image.values(), strict=True)
    with replacing(path) as temporary:
        write_csv(temporary, ["ID", *result.per_image], rows)
