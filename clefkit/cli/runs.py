"""`clefkit run show` and `clefkit run record`."""

import shlex
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Option

import clefkit
from clefkit.cli.options import AsJson, RunName, Runs, repeatable
from clefkit.cli.terminal import (
    TerminalReporter,
    handling_errors,
    print_json,
    print_table,
    say,
    short_path,
)
from clefkit.scoring.style import style_cells, style_headings
from clefkit.spec import format_value, parse_assignments
from clefkit.store.differences import data_name
from clefkit.store.provenance import stages_of
from clefkit.store.runs import SUBMISSION_TABLE


def show(run: RunName, runs: Runs = None, as_json: AsJson = False) -> None:
    """Show how a run was built, its scores and its submissions."""
    with handling_errors(as_json):
        provenance = clefkit.describe_run(run, runs=runs)
    if as_json:
        facts = {key: value for key, value in vars(provenance).items() if key != "run"}
        for key in ("submissions", "earlier_submissions"):
            facts[key] = [one.model_dump(mode="json") for one in facts[key]]
        print_json(run_as_json(provenance.run) | facts)
        return
    _print_provenance(provenance)
    say()
    for warning in provenance.run.manifest.warnings:
        say(f"Warning: {warning}\n", "yellow")
    print_results(provenance.run)
    if provenance.upload_sha256:
        say(f"SHA-256: {provenance.upload_sha256}")
    if provenance.upload_edited:
        say("The upload has been changed since the build.", "yellow")
    _print_submissions(provenance.submissions, provenance.earlier_submissions)


def record(
    run: RunName,
    submission_id: Annotated[
        str | None, Option(metavar="ID", help="The ID that the platform gave the upload.")
    ] = None,
    score: Annotated[
        list[str] | None, repeatable("--score", "NAME=VALUE", "An official score.")
    ] = None,
    runs: Runs = None,
    as_json: AsJson = False,
) -> None:
    """Record the submission ID and official scores of a run's upload."""
    with handling_errors(as_json):
        submission = clefkit.record_submission(
            run,
            submission_id=submission_id,
            scores=parse_assignments(score or []),
            runs=runs,
            reporter=TerminalReporter(),
        )
    if as_json:
        print_json(submission.model_dump(mode="json"))
    else:
        _print_submissions([submission])


def _print_provenance(provenance: "clefkit.Provenance") -> None:
    run, manifest = provenance.run, provenance.run.manifest
    sizes = ", ".join(f"{size:,} {split}" for split, size in manifest.data.sizes.items())
    say(f"{run.name}: {manifest.task}, edition {manifest.edition}, built {built_at(run)}", "bold")
    if manifest.imported:
        say(f"Imported from {manifest.imported.file}")
    say(f"Recipe: {short_path(run.folder / 'recipe.toml')}")
    if manifest.sources:
        say(f"Code in its folder: {', '.join(manifest.sources)}")
    say(f"Data: {data_name(run) if manifest.data.sample else run.data_folder} ({sizes})")
    if manifest.data.track:
        say(f"Track: {manifest.data.track}")
    for extra in manifest.data.extra:
        say(f"Extra training data: {extra}")
    say(f"Split: {_assignments(provenance.recipe.get('split', {}))}")
    if left_out := manifest.data.left_out:
        say(f"Left out as copies of validation images: {len(left_out):,} training images")
    _print_training_images(run)
    used = (fit for stage in manifest.stages for fit in stage.for_prediction())
    fits = {fit.fit_id: fit.fit_seconds for fit in used}  # Stages may share a fit.
    say(f"Fitting took {sum(fits.values()):,.0f} s.")
    models = dict.fromkeys(map(_assignments, provenance.outside_models.values()))
    none = " none that its code states" if manifest.sources else " none"
    say("Outside models:" + ("".join(f"\n  {line}" for line in models) or none))
    for stage in stages_of(run):
        say(f"\n{stage.label} ({stage.kind}, fitted in {stage.fit_seconds:,.0f} s)", "bold")
        facts = {key: value for key, value in stage.facts.items() if key != "source"}
        outcome = _scalars(facts | stage.tuned)
        rows = {"options": stage.options, "outcome": outcome, "versions": stage.versions}
        rows[f"precision on {stage.device}"] = stage.precision
        for title, values in rows.items():
            if values:
                say(f"  {title}: {_assignments(values)}")


def _print_training_images(run: "clefkit.Run") -> None:
    if counts := run.manifest.training_images:
        say("For the upload, each member was trained on:")
    for label, count in counts.items():
        images = f"{count:,} images" if count else "what clefkit did not record"
        if count == run.manifest.data.labelled:
            images = f"all {count:,} labelled images"
        say(f"  {label}: {images}")


def _print_submissions(
    now: Sequence["clefkit.Submission"], earlier: Sequence["clefkit.Submission"] = ()
) -> None:
    for one in [*now, *earlier]:
        stale = "" if one in now else f", of an earlier upload ({one.upload_sha256[:12]})"
        scores = _assignments(one.scores) or "no official score yet"
        say(f"Submission {one.submission_id or 'with no ID'}{stale}: {scores}")


def print_results(run: "clefkit.Run") -> None:
    scores = run.scores
    rows = [*scores.stages, *([scores.baseline] if scores.baseline else [])]
    tuned = {stage.label: stage.tuned for stage in run.manifest.stages}
    on_tune = list(dict.fromkeys(name for row in rows for name in row.tune))
    # Only the primary metric is shown for each track. `clefkit score` has them all.
    by_track = [(track, name) for track in rows[0].tracks for name in list(scores.scores)[:1]]
    print_table(
        [
            "system",
            *(f"valid {name}" for name in scores.scores),
            *(f"{track} {name}" for track, name in by_track),
            *(f"tune {name}" for name in on_tune),
            *style_headings(rows[0].style),
            "",
        ],
        (
            [row.label]
            + [row.valid.get(name, "") for name in scores.scores]
            + [row.tracks[track].get(name, "") for track, name in by_track]
            + [row.tune.get(name, "") for name in on_tune]
            + style_cells(row.style)
            + [_assignments(_scalars(tuned.get(row.label, {})))]
            for row in rows
        ),
    )
    say()
    if unofficial := [
        name for name, one in scores.signatures.items() if one.endswith("|unofficial")
    ]:
        say(f"Unofficial: {', '.join(unofficial)}.")
    for name, reason in scores.unavailable.items():
        say(f"{name} is unavailable. {reason}")
    if scores.costly:
        command = f"clefkit score {shlex.quote(str(short_path(run.folder)))}"
        say(f"For {', '.join(scores.costly)}, which need models, run: {command}")
    for line in _devices_and_precisions(run):
        say(line)
    for service, counts in run.manifest.usage.items():
        say(f"Usage of {service}: {_assignments(counts)}")
    if run.manifest.data.sample:
        say("These scores are on the built-in synthetic sample.")
    if random := dict.fromkeys(name for one in stages_of(run) for name in one.random_weights):
        say(f"A model started from random weights, not pretrained ones: {', '.join(random)}.")
    say(f"Run:    {short_path(run.folder)}")
    if run.upload:
        say(f"Upload: {short_path(run.upload)}", "bold")
    else:
        say(f"Upload: none. {_why_no_submission(run)}", "bold yellow")


def _devices_and_precisions(run: "clefkit.Run") -> list[str]:
    used: dict[str, set[str]] = {}
    for stage in run.manifest.stages:
        for part, precision in stage.precision.items():
            what = "frozen features" if part.startswith("features") else "models"
            used.setdefault(str(stage.device), set()).add(f"{what} in {precision}")
    return [f"Fitted on {device}: {', '.join(sorted(parts))}." for device, parts in used.items()]


def _why_no_submission(run: "clefkit.Run") -> str:
    if SUBMISSION_TABLE in run.manifest.files:
        return "The run's submission has been deleted. Build the run again."
    if run.manifest.data.sizes["test"]:
        return "The run has no submission, as a member has no rows for the test split."
    return (
        "The run has no submission, as no test images were found. When you have them, repeat the "
        "build or use `clefkit run predict`."
    )


def run_as_json(run: "clefkit.Run") -> dict[str, Any]:
    scores = run.scores.model_dump(mode="json", exclude={"format"})
    return run_summary(run) | scores | {"manifest": run.manifest.model_dump(mode="json")}


def run_summary(run: "clefkit.Run") -> dict[str, Any]:
    return {
        "name": run.name,
        "folder": run.folder,
        "upload": run.upload,
        "task": run.manifest.task,
        "edition": run.manifest.edition,
        "created": run.manifest.created.isoformat(),
        "scores": run.scores.scores,
        "tracks": run.scores.stages[-1].tracks,
    }


def _scalars(values: dict[str, Any]) -> dict[str, Any]:
    """Leave lists and tables to `--json`."""
    return {
        key: round(value, 4) if isinstance(value, float) and abs(value) >= 0.01 else value
        for key, value in values.items()
        if not isinstance(value, list | dict)
    }


def _assignments(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in values.items())


def built_at(run: "clefkit.Run") -> str:
    return f"{run.manifest.created.astimezone():%Y-%m-%d %H:%M}"
