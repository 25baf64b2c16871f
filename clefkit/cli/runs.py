"""The commands that show runs and their scores: `clefkit run show` and `list`."""

import shlex
import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

import clefkit
from clefkit.cli import options
from clefkit.cli.terminal import (
    TerminalReporter,
    handling_errors,
    print_json,
    print_table,
    say,
)
from clefkit.cli.uploads import print_submissions
from clefkit.loader.spec import format_value
from clefkit.output import one_line, short_path
from clefkit.scoring.findings import describe
from clefkit.scoring.style import GOLD_ROW, style_cells, style_headings
from clefkit.store.manifest import StageScores
from clefkit.store.provenance import data_name, differing_options
from clefkit.store.runs import SUBMISSION_TABLE, Run, data_folder_of, runs_folder
from clefkit.store.sweeps import describe_options, sweep_names

_COLUMN_GAP = 3
_NARROWEST_OPTIONS = 20
_LINES_OF_OPTIONS = 3
_MORE = " ..."


def show(run: options.RunName, runs: options.Runs = None, as_json: options.AsJson = False) -> None:
    """Show how a run was built, its scores and its submissions."""
    with handling_errors(as_json):
        provenance = clefkit.describe_run(run, runs=runs)
    if as_json:
        facts = {key: value for key, value in vars(provenance).items() if key != "run"}
        for key in ("submissions", "earlier_submissions"):
            facts[key] = [submission.model_dump(mode="json") for submission in facts[key]]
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
    print_submissions(provenance.submissions, provenance.earlier_submissions)


def _print_provenance(provenance: "clefkit.Provenance") -> None:
    run, manifest = provenance.run, provenance.run.manifest
    sizes = ", ".join(f"{size:,} {split}" for split, size in manifest.data.sizes.items())
    say(f"{run.name}: {manifest.task}, edition {manifest.edition}, built {_built_at(run)}", "bold")
    if manifest.imported:
        say(f"Imported from {manifest.imported.file}")
    say(f"Recipe: {short_path(run.folder / 'recipe.toml')}")
    if manifest.sources:
        say(f"Code in its folder: {', '.join(manifest.sources)}")
    say(f"Data: {data_name(run) if manifest.data.sample else data_folder_of(run)} ({sizes})")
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
    for stage in run.manifest.stages:
        say(f"\n{stage.label} ({stage.kind}, fitted in {stage.fit_seconds:,.0f} s)", "bold")
        facts = {key: value for key, value in stage.facts.items() if key != "source"}
        outcome = _scalars(facts | stage.tuned)
        rows = {"options": stage.options, "outcome": outcome, "versions": stage.versions}
        rows[f"precision on {stage.device}"] = stage.precision
        for title, values in rows.items():
            if values:
                say(f"  {title}: {_assignments(values)}")


def _print_training_images(run: Run) -> None:
    if counts := run.manifest.training_images:
        say("For the upload, each member was trained on:")
    for label, count in counts.items():
        images = f"{count:,} images" if count else "what clefkit did not record"
        if count == run.manifest.data.labelled:
            images = f"all {count:,} labelled images"
        say(f"  {label}: {images}")


def print_results(run: Run) -> None:
    """Print a run's table of scores, what qualifies them, and where its upload is."""
    scores = run.scores
    rows = [*scores.stages, *([scores.baseline] if scores.baseline else [])]
    if style := scores.reference_style:
        tracks: dict[str, dict[str, float]] = {track: {} for track in rows[0].tracks}
        rows.append(
            StageScores(
                label=GOLD_ROW, tune={}, valid={}, tracks=tracks, style=style, threshold_curve=[]
            )
        )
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
    if scores.out_of_fold:
        say(_out_of_fold(run))
    for row in (row for row in scores.stages if row.overnamed):
        say(f"Findings that {row.label} names too often: {describe(row.overnamed)}.")
    signatures = scores.signatures.items()
    if unofficial := [name for name, text in signatures if text.endswith("|unofficial")]:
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
    print_caveats([run])
    say(f"Run:    {short_path(run.folder)}")
    if run.upload:
        say(f"Upload: {short_path(run.upload)}", "bold")
    else:
        say(f"Upload: none. {_why_no_submission(run)}", "bold yellow")


def _out_of_fold(run: Run) -> str:
    data = run.manifest.data
    count = data.sizes["train"] - sum(extra.added for extra in data.extra)
    members = (
        f"{label} " + ", ".join(f"{metric} {score:.4f}" for metric, score in scores.items())
        for label, scores in run.scores.out_of_fold.items()
    )
    return f"Out of fold, on {count:,} training images: {'; '.join(members)}."


def print_caveats(runs: Sequence[Run]) -> None:
    """Say if the runs' scores come from the synthetic sample, or from random weights."""
    if runs[0].manifest.data.sample:
        say("These scores are on the built-in synthetic sample.")
    stages = (stage for run in runs for stage in run.manifest.stages)
    if random := dict.fromkeys(name for stage in stages for name in stage.random_weights):
        say(f"A model started from random weights, not pretrained ones: {', '.join(random)}.")


def _devices_and_precisions(run: Run) -> list[str]:
    used: dict[str, set[str]] = {}
    for stage in run.manifest.stages:
        for part, precision in stage.precision.items():
            what = "frozen features" if part.startswith("features") else "models"
            used.setdefault(str(stage.device), set()).add(f"{what} in {precision}")
    return [f"Fitted on {device}: {', '.join(sorted(parts))}." for device, parts in used.items()]


def _why_no_submission(run: Run) -> str:
    if SUBMISSION_TABLE in run.manifest.files:
        return "The run's submission has been deleted. Build the run again."
    if run.manifest.data.sizes["test"]:
        return "The run has no submission, as a member has no rows for the test split."
    return (
        "The run has no submission, as no test images were found. When you have them, build again "
        "with --force, or use `clefkit run predict`."
    )


def run_as_json(run: Run) -> dict[str, Any]:
    scores = run.scores.model_dump(mode="json", exclude={"format"})
    return _run_summary(run) | scores | {"manifest": run.manifest.model_dump(mode="json")}


def _run_summary(run: Run) -> dict[str, Any]:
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
    """Return the single values, rounded. Lists and tables are left to `--json`."""
    return {
        key: round(value, 4) if isinstance(value, float) and abs(value) >= 0.01 else value
        for key, value in values.items()
        if not isinstance(value, list | dict)
    }


def _assignments(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in values.items())


def _built_at(run: Run) -> str:
    return f"{run.manifest.created.astimezone():%Y-%m-%d %H:%M}"


def list_runs(runs: options.Runs = None, as_json: options.AsJson = False) -> None:
    """List the finished runs, oldest first, with their scores and the options that differ."""
    from clefkit.pipeline.leaks import has_leak  # Too slow for --help.

    with handling_errors(as_json):
        found = clefkit.list_runs(runs=runs, reporter=TerminalReporter())
        sweeps = sweep_names(runs_folder(runs))
        by_task: dict[str, list[Run]] = {}
        for run in found:
            by_task.setdefault(run.manifest.task, []).append(run)
        differing = {
            run.name: own
            for of_task in by_task.values()
            for run, own in zip(of_task, differing_options(of_task, defaults=as_json), strict=True)
        }
    leaked = {run.name for run in found if has_leak(run)}
    if as_json:
        listed = [
            _run_summary(run)
            | {"tune": run.tune_scores, "out_of_fold": run.scores.out_of_fold}
            | {"options": differing[run.name], "leak": run.name in leaked}
            for run in found
        ]
        print_json({"runs": listed, "sweeps": sweeps})
        return
    if not found:
        say("No runs yet. Try: clefkit run build --tagger effnet --ensemble mean")
    for at, of_task in enumerate(by_task.values()):
        if at:
            say()
        described = [one_line(describe_options(differing[run.name])) for run in of_task]
        _print_runs(of_task, described, leaked)
    if sweeps:
        say(f"Sweeps, for `clefkit compare`: {', '.join(sweeps)}")


def _print_runs(runs: Sequence[Run], described: Sequence[str], leaked: set[str]) -> None:
    tune = _score_columns("tune", [run.tune_scores for run in runs])
    valid = _score_columns("valid", [run.scores.scores for run in runs])
    names = [f"{run.name} *" if run.name in leaked else run.name for run in runs]
    columns = {"run": names, "built": [*map(_built_at, runs)], **tune, **valid}

    def room() -> int:
        widths = (max(map(len, [heading, *cells])) for heading, cells in columns.items())
        return shutil.get_terminal_size().columns - sum(width + _COLUMN_GAP for width in widths)

    # Where the options need the room, the secondary metrics give way, and then the date.
    optional, hidden = ["built", *list(valid)[1:]], []
    while optional and room() < max(map(len, described)):
        hidden.append(optional.pop())
        del columns[hidden[-1]]
    if any(described):
        width = max(room(), _NARROWEST_OPTIONS)
        columns["options"] = [_wrapped(text, width) for text in described]
    print_table(list(columns), zip(*columns.values(), strict=True))
    say()
    if len(data := {data_name(run) for run in runs}) == 1:
        say(f"Data: {data.pop()}")
    if not leaked.isdisjoint(run.name for run in runs):
        say("* Scored on images that its models were trained on. Build it again, with --force.")
    if any(cell.endswith(_MORE) for cell in columns.get("options", ())):
        hidden.append("more options")
    if hidden:
        say(f"With --json or a wider terminal: {', '.join(hidden)}.")


def _score_columns(split: str, scores: Sequence[dict[str, float]]) -> dict[str, list[str]]:
    return {
        f"{split} {metric}": [f"{row[metric]:.4f}" if metric in row else "" for row in scores]
        for metric in dict.fromkeys(metric for row in scores for metric in row)
    }


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(
        text, width, break_on_hyphens=False, max_lines=_LINES_OF_OPTIONS, placeholder=_MORE
    )
