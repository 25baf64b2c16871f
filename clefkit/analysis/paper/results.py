"""`results.tex` and `figures.tex`: the runs' scores on each split, and their curves."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from clefkit.analysis.pages import draw, file_stems
from clefkit.analysis.paper.systems import System
from clefkit.analysis.paper.writing import TASK_TITLES, Bibliography, code, lines, listed
from clefkit.analysis.reporting.curves import learning_charts, threshold_charts
from clefkit.analysis.reporting.sections import chart_figure
from clefkit.analysis.score_table import MISSING, Row, Score, ScoreTable
from clefkit.analysis.uploads import score_columns, uploads_of
from clefkit.api import Reporter
from clefkit.output import for_latex
from clefkit.pipeline.leaks import has_leak
from clefkit.store.citations import EDITION, citations_of_scoring
from clefkit.store.leaderboard import Leaderboard
from clefkit.store.submissions import installed_edition

_CHARTS_PER_FIGURE = 6
_FIGURES = {
    "learning": (
        learning_charts,
        "the learning curves",
        "Solid lines are on held-out images, and dashed ones on the training images. A ring marks "
        "the epoch that was kept.",
    ),
    "threshold": (
        threshold_charts,
        "F1 on tune against the decision threshold",
        "One threshold applies to all of a stage's scores. A ring marks the threshold in use, "
        "where the stage's rule has one.",
    ),
}


def results_part(systems: Sequence[System], works: Bibliography, left_out: dict[str, str]) -> str:
    """Return a table for each set of comparable runs. Add the missing scores to `left_out`."""
    comparable: dict[object, list[System]] = {}
    for system in systems:
        manifest = system.run.manifest
        key = (manifest.task, manifest.edition, manifest.edition_source, manifest.data.valid_labels)
        comparable.setdefault(key, []).append(system)
    parts, numbers = [], Counter[str]()
    for group in comparable.values():
        run = group[0].run
        task = run.manifest.task
        numbers[task] += 1
        label = f"tab:results-{task}" + (f"-{numbers[task]}" if numbers[task] > 1 else "")
        rows = [*(row for system in group for row in _rows(system, left_out)), *_baselines(group)]
        scored = {row.texts[0] for row in rows if row.scores.get("test")}
        if unscored := ", ".join(system.name for system in group if system.name not in scored):
            left_out[f"Test scores of {unscored}"] = "None is recorded. See `clefkit run record`."
        columns = score_columns(rows, [Leaderboard.of(installed_edition(run), task)])
        table = ScoreTable(["run", "ID"], columns, rows)
        caption = " ".join(_caption(group, columns))
        if sum(other[0].run.manifest.task == task for other in comparable.values()) > 1:
            caption += f" Valid has {run.manifest.data.sizes['valid']:,} images here. This task's "
            caption += (
                "other tables have another validation set or edition, and are not comparable."
            )
        has_value = [
            c for c in columns if any(c.metric in row.scores.get(c.split, ()) for row in rows)
        ]
        parts += [
            lines(_introduction(group, has_value, label, works)),
            table.as_latex(caption, label),
        ]
    return "\n".join(parts)


def figures_part(systems: Sequence[System], reporter: Reporter) -> tuple[str, dict[str, bytes]]:
    """Return the `figure` environments, and each chart's PDF by its path in the paper's folder."""
    parts, files = [], {}
    for kind, (make_charts, what, legend) in _FIGURES.items():
        charts = make_charts([(system.name, system.run) for system in systems])
        paths = [f"figures/{stem}.pdf" for stem in file_stems(chart.name for chart in charts)]
        for path, chart in zip(paths, charts, strict=True):
            files[path] = draw(partial(chart_figure, chart), ["pdf"], reporter)["pdf"]
        label = f"fig:{kind}"
        if charts:
            parts.append(rf"Figure~\ref{{{label}}} shows {what}." + "\n")
        for at in range(0, len(paths), _CHARTS_PER_FIGURE):
            caption = rf"\caption{{{what[0].upper()}{what[1:]}. {legend}}}\label{{{label}}}"
            if at:
                caption = rf"\caption{{Further charts of Figure~\ref{{{label}}}.}}"
            size = r"width=0.48\linewidth,height=0.28\textheight,keepaspectratio"
            shown = paths[at : at + _CHARTS_PER_FIGURE]
            graphics = (rf"\includegraphics[{size}]{{{path}}}" for path in shown)
            opening = [r"\begin{figure}[!htbp]", r"\centering"]
            parts.append(lines([*opening, *graphics, caption, r"\end{figure}"]))
    return "\n".join(parts) or "% These runs have no curves.\n", files


def _rows(system: System, left_out: dict[str, str]) -> Iterator[Row]:
    """Yield a row for each submission of the run's present upload, or else one without."""
    run, uploads = system.run, uploads_of(system.run)
    scores = {"tune": run.tune_scores, "valid": run.scores.scores}
    current = [sent for sent in uploads if sent.is_current]
    for sent in current:
        yield Row([system.name, sent.submission_id or MISSING], scores | {"test": sent.test})
    if not current:
        yield Row([system.name, MISSING], scores | {"test": {}})
    if earlier := [sent.submission_id or "no ID" for sent in uploads if not sent.is_current]:
        left_out[f"Earlier uploads of {system.name} ({', '.join(earlier)})"] = (
            "The run has changed since. `clefkit run uploads` lists them."
        )


def _baselines(systems: Sequence[System]) -> list[Row]:
    """Return the baseline's row, if all these runs give it the same scores."""
    rows = [
        Row([own.label, MISSING], {"tune": own.tune, "valid": own.valid})
        for system in systems
        if (own := system.run.scores.baseline)
    ]
    return rows[:1] if all(row == rows[0] for row in rows) else []


def _introduction(
    systems: Sequence[System], columns: Sequence[Score], label: str, works: Bibliography
) -> Iterator[str]:
    run = systems[0].run
    titles = {column.metric: column.title for column in columns}
    cited = citations_of_scoring(run, titles)
    rules = f"the edition {code(run.manifest.edition)}"
    if run.manifest.edition.isdigit() and installed_edition(run):
        rules = f"ImageCLEFmedical Caption {run.manifest.edition}"
    yield (
        rf"Table~\ref{{{label}}} gives the scores for {TASK_TITLES[run.manifest.task]}, under the "
        f"rules of {rules}."
    )
    if background := works.cite(cited[EDITION]):
        yield f"For background on the task, see{background}."
    # An aggregate would repeat the citations of its parts.
    ordered = sorted(titles, key=lambda name: len(cited[name]))
    said: list[object] = []
    names = {}
    for name in ordered:
        names[name] = for_latex(titles[name]) + works.cite(w for w in cited[name] if w not in said)
        said += cited[name]
    if names:
        verb = "metrics are" if len(names) > 1 else "metric is"
        yield f"The {verb} {listed(names[name] for name in titles)}."


def _tune_draw(system: System) -> tuple[object, ...]:
    """Return what decides which images of a data set are in tune."""
    stated = (str(system.split.get(key)) for key in ("scheme", "tune", "seed", "groups"))
    return system.run.manifest.data.sizes.get("tune"), *stated


def _caption(systems: Sequence[System], columns: Sequence[Score]) -> Iterator[str]:
    manifest = systems[0].run.manifest
    sample = ", on clefkit's synthetic sample" if manifest.data.sample else ""
    yield f"Scores for {TASK_TITLES[manifest.task]}{sample}."
    yield "Tune and valid are development splits, and the test scores are the leaderboard's."
    yield "ID is that of the submission, and a dash marks what is not recorded."
    if len(set(map(_tune_draw, systems))) > 1:
        yield "The runs do not all have the same tune images."
    signatures = [item for system in systems for item in system.run.scores.signatures.items()]
    unofficial = {name for name, signature in signatures if not signature.endswith("|official")}
    if titles := dict.fromkeys(for_latex(c.title) for c in columns if c.metric in unofficial):
        verb = "are" if len(titles) > 1 else "is"
        yield f"On tune and valid, {listed(titles)} {verb} unofficial."
    if leaked := [code(system.name) for system in systems if has_leak(system.run)]:
        yield f"The development scores of {listed(leaked)} include images seen in training."
