"""Finds the images that would flatter a run's scores, because its models have seen them."""

from collections.abc import Iterable, Sequence

from clefkit.api import ImageFile, Reporter, TrainingData
from clefkit.data.dataset import DataSet
from clefkit.data.ids import name_some
from clefkit.pipeline.upstream import StoredRun
from clefkit.store.exposure import Exposure, mark


def trace_exposure(
    data: TrainingData,
    dataset: DataSet,
    upstream: Sequence[StoredRun],
    final: bool,
    reporter: Reporter,
) -> Exposure:
    """Return what the run will have seen, and warn where that touches tune or valid."""
    valid = dataset.valid.readable
    trained, tuned = set(map(mark, data.train)), set(map(mark, data.tune))
    if copies := _among(valid, trained | tuned):
        reporter.warn(
            "These validation images are also in the training set, which flatters their scores: "
            f"{name_some(copies)}."
        )
    for run in upstream:
        seen = run.exposure
        if ids := _among(valid, seen.trained | seen.tuned, but=trained | tuned):
            reporter.warn(
                f"{run} was fitted on {len(ids):,} of the validation images, which flatters "
                f"their scores: {name_some(ids)}."
            )
        if ids := _among(data.tune, seen.trained):
            reporter.warn(
                f"{run} was trained on {len(ids):,} of the {len(data.tune):,} tune images, so "
                "choices made on tune will trust it too much. Build both with the same split."
            )
    for run in upstream:
        trained |= run.exposure.trained
        tuned |= run.exposure.tuned
    labelled = [*dataset.train.readable, *valid]
    ids = _among(labelled, trained | tuned)
    if final:
        trained |= set(map(mark, labelled))
    ids += _among(dataset.test.readable, trained | tuned)
    return Exposure(frozenset(ids), frozenset(trained), frozenset(tuned))


def _among(images: Iterable[ImageFile], marks: Iterable[str], but: Iterable[str] = ()) -> list[str]:
    known = set(marks).difference(but)
    return [image.id for image in images if mark(image) in known]
