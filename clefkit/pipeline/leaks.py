"""Finds data leaks: tune and validation images that a run's models have been fitted on."""

from collections.abc import Iterable, Sequence

from clefkit.api import ImageFile, Plugin, Reporter, TaggerOptions, TrainingData
from clefkit.data.dataset import DataSet
from clefkit.data.ids import first_few
from clefkit.pipeline.stored_run import StoredRun
from clefkit.store.seen_images import SeenImages, short_digest


def trace_seen_images(
    data: TrainingData,
    dataset: DataSet,
    upstream: Sequence[StoredRun],
    final: bool,
    reporter: Reporter,
) -> SeenImages:
    """Return the images that the run will have seen, and warn of those in tune or valid."""
    valid = dataset.valid.readable
    trained, tuned = set(map(short_digest, data.train)), set(map(short_digest, data.tune))
    if copies := _among(valid, trained | tuned):
        reporter.warn(
            "These validation images are also in the training set, which flatters their scores: "
            f"{first_few(copies)}."
        )
    for run in upstream:
        seen = run.seen_images
        if ids := _among(valid, seen.trained | seen.tuned, but=trained | tuned):
            reporter.warn(
                f"{run} was fitted on {len(ids):,} of the validation images, which flatters "
                f"their scores: {first_few(ids)}."
            )
        if ids := _among(data.tune, seen.trained):
            reporter.warn(
                f"{run} was trained on {len(ids):,} of the {len(data.tune):,} tune images, so "
                "choices made on tune will trust it too much. Build both with the same split."
            )
    for run in upstream:
        trained |= run.seen_images.trained
        tuned |= run.seen_images.tuned
    labelled = [*dataset.train.readable, *valid]
    ids = _among(labelled, trained | tuned)
    if final:
        trained |= set(map(short_digest, labelled))
    ids += _among(dataset.test.readable, trained | tuned)
    return SeenImages(frozenset(ids), frozenset(trained), frozenset(tuned))


def warn_of_seen_folds(systems: Sequence[Plugin], data: TrainingData, reporter: Reporter) -> None:
    """With `split.folds`, a member stops early on a part of train, which `init` may have seen."""
    for run in (one.init for one in systems if isinstance(one, TaggerOptions)):
        if isinstance(run, StoredRun) and (ids := _among(data.train, run.seen_images.trained)):
            reporter.warn(
                f"init={run} was trained on {len(ids):,} of the images that the folds hold out, "
                "so early stopping will favour the first epochs. Leave out split.folds."
            )


def _among(
    images: Iterable[ImageFile], digests: Iterable[str], but: Iterable[str] = ()
) -> list[str]:
    known = set(digests).difference(but)
    return [image.id for image in images if short_digest(image) in known]
