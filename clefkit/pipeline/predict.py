"""`clefkit run predict`: a finished run's predictions and scores, for any images."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from clefkit.api import BackboneOptions, DecisionRule, ImageFile, Plugin, Reporter, TemporaryFolder
from clefkit.api.decisions import rule_options
from clefkit.api.records import Label
from clefkit.data.discovery.candidates import resolve_keeping_name
from clefkit.data.discovery.names import TrackChoice, checked_track
from clefkit.data.ids import SplitName, first_few
from clefkit.data.scores_file import (
    ImageScores,
    check_scores_destination,
    read_scores,
    write_scores,
)
from clefkit.data.tables.writer import check_destination, write_table
from clefkit.distributed.group import main_process_first, single_process
from clefkit.distributed.launch import launch, needs_launch
from clefkit.distributed.torchrun import join_group
from clefkit.errors import ClefkitError, UsageError, did_you_mean
from clefkit.loader.running import explaining_full_gpu, running_plugins
from clefkit.output import default_reporter
from clefkit.pipeline.images import images_in, images_of_splits
from clefkit.pipeline.stages.chain import Chain, Labels, Predictor
from clefkit.pipeline.stages.external_members import FileMember, ScoresMember
from clefkit.pipeline.stages.kinds import DecidingStage
from clefkit.pipeline.stored_run import StoredRun, restore, run_of
from clefkit.scoring.overwriting import data_paths_of, refuse_overwrite
from clefkit.store.cleaning import Journal
from clefkit.store.files import explaining_failed_writes
from clefkit.store.read_only import writable
from clefkit.store.runs import PathLike, Run, cache_of, open_run
from clefkit.store.seen_images import SeenImages, short_digest
from clefkit.store.steps import StepCache

_HELD_OUT = ("tune", "valid")


@dataclass(frozen=True, kw_only=True)
class _Request:
    """The arguments of `predict`, checked."""

    images: Path | None
    split: Sequence[SplitName]
    track: TrackChoice | None
    skip_bad_images: bool
    out: Path | None = None
    scores: Path | None = None


def predict(
    run: Run | PathLike,
    images: PathLike | None = None,
    *,
    split: SplitName | Sequence[SplitName] | None = None,
    out: PathLike | None = None,
    scores: PathLike | None = None,
    track: TrackChoice | None = None,
    skip_bad_images: bool = False,
    runs: PathLike | None = None,
    devices: int = 1,
    reporter: Reporter | None = None,
) -> dict[str, Label]:
    """Return each image's prediction by ID, and write them to `out`, a CSV file or a zip.

    `images` is an image, a folder of images, or else a zip or data folder whose test split is
    taken. `split` takes one or more splits of the run's own data instead; `images` then says where
    that data is, if it has moved. `scores` is an `.npz` file for each concept's score.
    """
    request = replace(
        _request(images, split, track, skip_bad_images),
        out=Path(out).expanduser() if out else None,
        scores=Path(scores).expanduser() if scores else None,
    )
    finished = run if isinstance(run, Run) else open_run(run, runs=runs)
    reporter = reporter or default_reporter()
    with writable(finished, reporter) as usable:
        if not needs_launch(devices):
            return _predict(usable, request, bool(scores), reporter)[0]
        arguments = {"run": usable.folder, **asdict(request)}
        rows = launch(devices, predict, arguments, reporter)
    return {key: row if isinstance(row, str) else tuple(row) for key, row in rows.items()}


def predict_scores(
    run: Run | PathLike,
    images: PathLike | None = None,
    *,
    split: SplitName | Sequence[SplitName] | None = None,
    track: TrackChoice | None = None,
    skip_bad_images: bool = False,
    runs: PathLike | None = None,
    devices: int = 1,
    reporter: Reporter | None = None,
) -> ImageScores:
    """Return the scores of the run's last stage. The arguments are those of `predict`."""
    request = _request(images, split, track, skip_bad_images)
    finished = run if isinstance(run, Run) else open_run(run, runs=runs)
    if needs_launch(devices):
        with TemporaryFolder() as folder:
            file = Path(folder, "scores.npz")
            arguments = asdict(replace(request, scores=file))
            predict(finished, **arguments, devices=devices, reporter=reporter)
            return read_scores(file)
    reporter = reporter or default_reporter()
    with writable(finished, reporter) as usable:
        scores = _predict(usable, request, True, reporter)[1]
    assert scores is not None
    return scores


def _request(
    images: PathLike | None,
    split: SplitName | Sequence[SplitName] | None,
    track: TrackChoice | None,
    skip_bad_images: bool,
) -> _Request:
    splits: list[Any] = [split] if isinstance(split, str) else list(dict.fromkeys(split or ()))
    for name in splits:
        if name not in get_args(SplitName):
            raise UsageError(
                f"There is no split '{name}'. {did_you_mean(name, get_args(SplitName))}"
            )
    if images is None and not splits:
        raise UsageError("Give an image or a folder, or a split of the run's data: --split valid.")
    if splits and track:
        raise UsageError("A split has the tracks that the run was built on, so leave --track out.")
    return _Request(
        images=None if images is None else resolve_keeping_name(Path(images).expanduser()),
        split=splits,
        track=checked_track(track),
        skip_bad_images=skip_bad_images,
    )


@running_plugins()
def _predict(
    finished: Run, request: _Request, with_scores: bool, reporter: Reporter | None
) -> tuple[Labels, ImageScores | None]:
    root = cache_of(finished)
    with (
        join_group(reporter) as (group, log),
        explaining_failed_writes(root.parent),
        explaining_full_gpu(),
    ):
        with Journal(root) if group.is_main else nullcontext() as journal:
            cache = StepCache(root, log, journal=journal)
            predictor = restore(finished, cache)
            rule = _last_decision_rule(finished, predictor.chain) if with_scores else None
            if group.is_main:
                _check_destinations(request, finished, predictor)
            found = main_process_first(lambda: _find_images(request, finished, predictor))
            by_split = dict.fromkeys(found, predictor)
            if held_out := [name for name in found if name in _HELD_OUT]:
                by_split |= dict.fromkeys(held_out, _as_scored(finished, predictor, held_out[0]))
            labels: Labels = {}
            # Each split by itself, as in the build, whose cached steps are then reused.
            for name, images in found.items():
                cache.splits.append([image for image in images if image.digest])
                labels |= by_split[name].predict(images, name)[predictor.last]
            scores = _scores(finished, by_split, found, rule, log) if rule else None
        if scores and request.scores and group.is_main:
            write_scores(request.scores, **vars(scores))
        if request.out and group.is_main:
            write_table(request.out, finished.manifest.task, labels, predictor.edition.submission)
    return labels, scores


def _as_scored(run: Run, predictor: Predictor, split: str) -> Predictor:
    """Return the predictor for tune and valid: the first fit, if a final one trained on them."""
    stored = StoredRun(run.folder, predictor.cache)
    if not stored.has_final_fit:
        return predictor
    if first := stored.first_fit():
        return replace(predictor, chain=first.chain)
    raise ClefkitError(
        f"The final fit of '{run.name}' was trained on {split}, and the run does not have its "
        "first fit. Build it again from its recipe, with --force."
    )


def _last_decision_rule(run: Run, chain: Chain) -> DecisionRule:
    """Raise if the run does not end in scores."""
    last = chain.stages[-1]
    if member := run_of(last):
        return _last_decision_rule(run, member.chain)
    if run.manifest.task != "concepts":
        raise UsageError(
            f"The run '{run.name}' predicts {run.manifest.task}, which have no scores."
        )
    if not isinstance(last, DecidingStage):
        raise UsageError(
            f"The run '{run.name}' has no scores: it ends in {last.label}, which gives only "
            "labels. Use a run that ends in a tagger, or in an ensembler that averages scores. "
            "Building one from the same members trains nothing again."
        )
    return last.rule.model_copy(update={"decide": last.tuned.get("decide", last.rule.decide)})


def member_files(chain: Chain, kind: type[FileMember] = FileMember) -> list[Path]:
    plugins = [stage.plugin for stage in chain.stages]
    return [file for plugin in plugins if isinstance(plugin, kind) for file in plugin.files]


def _check_destinations(request: _Request, run: Run, predictor: Predictor) -> None:
    members = member_files(predictor.chain, ScoresMember)
    if request.out:
        check_destination(request.out, predictor.edition.submission)
        inputs = [*members, *([request.images] if request.images else [])]
        with single_process():
            refuse_overwrite(request.out, inputs, data_paths_of(run), predictor.cache)
    if file := request.scores:
        check_scores_destination(file)
        if file.exists() and any(member.exists() and file.samefile(member) for member in members):
            raise UsageError(f"Writing {file} would overwrite an input. Name another file.")


def _find_images(
    request: _Request, run: Run, predictor: Predictor
) -> Mapping[str, Sequence[ImageFile]]:
    cache, edition, skip = predictor.cache, predictor.edition, request.skip_bad_images
    if request.images and not request.split:
        warn_of_rows_by_name(predictor)
        images = images_in(request.images, run, cache, edition, request.track, skip)
        trained = SeenImages.read(run.folder).trained
        if count := sum(short_digest(image) in trained for image in images):
            cache.reporter.note(
                f"The run was trained on {count:,} of these images. For an ensemble or a score, "
                "use --split tune,valid,test, which predicts with models that have not seen them."
            )
        return {"given": images}
    return images_of_splits(request.split, request.images, run, cache, edition, skip)


def warn_of_rows_by_name(predictor: Predictor) -> None:
    if labels := _matched_by_id(predictor.chain):
        predictor.cache.reporter.warn(
            f"The rows of {', '.join(labels)} are found by file name, and no pixels are read. "
            "Another image with the same name would get the same result."
        )


def _matched_by_id(chain: Chain) -> list[str]:
    """Return the labels of the members that are files, or that use embeddings from files."""
    labels = []
    for stage in chain.stages:
        plugin: Plugin = stage.plugin
        has_embeddings = isinstance(plugin, BackboneOptions) and plugin.embeddings
        if has_embeddings or isinstance(plugin, FileMember):
            labels.append(stage.label)
        elif member := run_of(stage):
            labels += _matched_by_id(member.chain)
    return labels


def _scores(
    run: Run,
    predictors: Mapping[str, Predictor],
    found: Mapping[str, Sequence[ImageFile]],
    rule: DecisionRule,
    reporter: Reporter,
) -> ImageScores:
    every = [image for images in found.values() for image in images]
    outputs = [
        predictors[split].chain.predict(readable)[-1].predictions
        for split, images in found.items()
        if (readable := [image for image in images if image.digest])
    ]
    if not (parts := [output.scores for output in outputs if output.scores]):
        raise ClefkitError("No image can be read, so there are no scores.")
    if unreadable := [image.id for image in every if not image.digest]:
        reporter.warn(f"Images that cannot be read have no scores: {first_few(unreadable)}.")
    if len({part.concepts for part in parts}) > 1:
        raise UsageError(
            "The run's first and final fits score other concepts. Write the scores of tune and "
            "valid to one file, and those of the other splits to another."
        )
    trained = SeenImages.read(run.folder).trained
    others = (image for split in found if split not in _HELD_OUT for image in found[split])
    return ImageScores(
        ids=tuple(image.id for image in every if image.digest),
        trained_on=tuple(image.id for image in others if short_digest(image) in trained),
        concepts=parts[0].concepts,
        scores=np.vstack([part.values for part in parts]),
        decision_rule=rule_options(rule),
    )
