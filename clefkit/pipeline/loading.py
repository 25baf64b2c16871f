"""Loads a data folder, and any extra training data, as the data to fit on.

Nothing is scored or tuned on an image that was trained on, on its copy or on one of its case.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress
from pathlib import Path

from clefkit.api import Example, ImageFile, Reporter, TrainingData
from clefkit.data.cases import CaseClue, attach_cases, find_cases, read_clues
from clefkit.data.config import configured_files
from clefkit.data.dataset import DataSet, ImageSet, load_dataset
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.rows import divide_ids
from clefkit.data.duplicates import Sketchbook, find_copies, find_near_copies
from clefkit.data.extra import load_extra
from clefkit.data.ids import first_few
from clefkit.data.redrawn import redraw_valid
from clefkit.data.splits import SplitOptions, case_keys, divide_by_case, train_and_tune
from clefkit.errors import ClefkitError
from clefkit.pipeline.stages.fit_data import FitData, unlabelled
from clefkit.scoring.editions import open_data
from clefkit.store.keys import digest
from clefkit.store.manifest import ExtraRecord


@dataclass(frozen=True, kw_only=True)
class LoadedData:
    dataset: DataSet
    fit_data: FitData
    extra: Sequence[ExtraRecord] = ()
    splits: Sequence[Sequence[ImageFile]]
    """The readable images of train, valid and test, then of each folder of extra data."""
    left_out: list[str]
    """The IDs of the training images that are copies of valid's. No fit has them."""
    same_case: list[Example]
    """Other training images of a held-out case. Only a final fit has them."""

    @property
    def all_labelled(self) -> list[Example]:
        """The examples of a final fit."""
        data = self.fit_data.training
        return [*data.train, *data.tune, *self.dataset.valid.examples(), *self.same_case]


def open_extra(paths: Sequence[Path], main: DataFolder) -> list[DataFolder]:
    """Open the `--extra-train` folders. The main set's track and `[files]` do not apply."""
    folders = []
    for path in paths:
        if not path.is_dir():
            raise ClefkitError(f"The extra data {path} does not exist, or is not a folder.")
        files = configured_files(path, own_only=True)
        folders.append(
            open_data(
                path,
                main.task,
                main.cache,
                files=files,
                excluded=[main.root],
                encoding=main.listing.encoding,
            )
        )
    return folders


def load_data(
    files: DataFolder,
    extra: Sequence[DataFolder],
    split: SplitOptions,
    skip_bad_images: bool,
    *,
    keep_copies: bool = False,
) -> LoadedData:
    """Load and split the data. `keep_copies` ignores cases, and leaves valid's copies in train."""
    is_merged, book = split.scheme == "merged", Sketchbook()
    dataset = load_dataset(
        files, skip_bad_images=skip_bad_images, manual_splits=manual_splits(split), visit=book.add
    )
    train, valid, test = (part.readable for part in (dataset.train, dataset.valid, dataset.test))
    files.cache.splits += [train, valid]  # So that each is sketched once, whatever is drawn.
    own_clues = cache(partial(read_clues, files, {"train": train, "valid": valid}))
    extra_clues: list[CaseClue] = []
    cases = {}
    if split.groups == "cases" and not keep_copies:
        near_copies = find_near_copies([*train, *valid], [], files.cache, book)
        cases = find_cases(own_clues(), near_copies, pooled=is_merged)
    if is_merged:
        dataset = redraw_valid(dataset, split.seed, cases)
    elif not dataset.valid.images:
        _warn_of_no_valid(dataset, files)

    examples, scored = dataset.train.examples(), dataset.valid.readable
    is_copy = find_copies(examples, [] if keep_copies else [scored], files.cache, book)
    copies, usable = list(compress(examples, is_copy)), list(compress(examples, ~is_copy))
    same_case: list[Example] = []
    if cases:
        usable, same_case = divide_by_case(usable, set(case_keys(scored, cases)), cases)
    loaded = LoadedData(
        dataset=dataset,
        fit_data=replace(
            _fit_data(dataset, usable, cases, files, split),
            clues=lambda: [*own_clues(), *extra_clues],
        ),
        splits=[train, valid, test],
        left_out=[example.id for example in copies],
        same_case=same_case,
    )
    for folder in extra:
        loaded = _with_extra(loaded, extra_clues, folder, skip_bad_images, book)
    _note_left_out(loaded, files.cache.reporter)
    scored, labelled = [*scored, *copies], [*loaded.all_labelled, *copies]
    return replace(loaded, fit_data=replace(loaded.fit_data, labelled=labelled, scored=scored))


def manual_splits(split: SplitOptions) -> tuple[str, ...]:
    """Return the splits whose manual concepts the run needs for scoring."""
    return ("train", "valid") if split.scheme == "merged" else ("valid",)


def hash_of(split: ImageSet) -> str:
    return digest(
        [[(image.id, image.digest) for image in split.images], split.labels, split.manual]
    )


def _warn_of_no_valid(dataset: DataSet, files: DataFolder) -> None:
    files.cache.reporter.warn(
        "The data has no labelled validation split, so the run has no scores on it."
    )
    if any(split == "valid" for split, _ in divide_ids(dataset.train.labels)):
        files.cache.reporter.warn(
            f"{files.images('train').listed_in} is taken as train by its name or folder, but "
            "some of its IDs say valid. To divide it by its IDs, name it in clefkit.toml, under "
            f"[files] as {files.task}."
        )


def _fit_data(
    dataset: DataSet,
    usable: Sequence[Example],
    cases: Mapping[str, str],
    files: DataFolder,
    split: SplitOptions,
) -> FitData:
    examples, ids = dataset.train.examples(), {example.id for example in usable}
    # With `groups=pixels`, leaving out a copy must not move another image into tune.
    drawn = train_and_tune(usable if cases else examples, split, cases)
    train, tune = ([example for example in part if example.id in ids] for part in drawn)
    if len(train) < 2 or not tune:
        raise _too_few_images(examples, usable, split)
    source, keys = hash_of(dataset.train), case_keys(usable, cases)
    if keys != [example.digest for example in examples]:
        source = digest([source, keys])
    data = TrainingData(train=train, tune=tune)
    fit_data = FitData(data, source, all_names=cache(files.concept_names), cases=cases)
    if not data.concepts:
        return fit_data
    known = fit_data.all_names()
    names = {cui: known[cui] for cui in data.concepts if known.get(cui)}
    return replace(fit_data, training=replace(data, names=names))


def _too_few_images(
    examples: Sequence[Example], usable: Sequence[Example], split: SplitOptions
) -> ClefkitError:
    if dropped := len(examples) - len(usable):
        return ClefkitError(
            f"{dropped:,} of the {len(examples):,} training images are copies of validation "
            "images, or of the same cases, which leaves too few to train and tune on. Remove "
            "those images from the validation table, or add other training images."
        )
    return ClefkitError(
        f"The training set has {len({example.digest for example in examples})} different usable "
        f"images: too few to train on after holding out {split.tune:.0%} for tuning."
    )


def _with_extra(
    loaded: LoadedData,
    clues: list[CaseClue],
    folder: DataFolder,
    skip_bad_images: bool,
    book: Sketchbook,
) -> LoadedData:
    """Add a folder of outside data to `loaded`, and append its images to the extra `clues`."""
    fit_data, known = loaded.fit_data, loaded.splits
    examples, own_clues, record = load_extra(
        folder, len(loaded.extra) + 1, known, fit_data.training.concepts, skip_bad_images, book
    )
    loaded = replace(loaded, extra=[*loaded.extra, record])
    if not examples:
        return loaded
    loaded = replace(loaded, splits=[*known, unlabelled(examples)])
    clues += own_clues
    if fit_data.cases:
        labelled = [image for split in known for image in split if image.digest in fit_data.cases]
        near_copies = find_near_copies(examples, labelled, folder.cache, book)
        cases, bridges = attach_cases(fit_data.cases, fit_data.clues(), near_copies)
        held = case_keys([*fit_data.training.tune, *loaded.dataset.valid.readable], cases)
        examples, same_case = divide_by_case(examples, set(held), cases)
        same_case += [example for example in examples if example.digest in bridges]
        examples = [example for example in examples if example.digest not in bridges]
        loaded = replace(loaded, same_case=loaded.same_case + same_case)
        fit_data = replace(fit_data, cases=cases)
    return replace(loaded, fit_data=fit_data.with_extra(examples))


def _note_left_out(loaded: LoadedData, reporter: Reporter) -> None:
    if ids := loaded.left_out:
        reporter.note(
            f"Training images that are copies of validation images stay out ({len(ids):,}): "
            f"{first_few(ids)}."
        )
    if ids := [example.id for example in loaded.same_case]:
        reporter.note(
            "Training images of the same case as a held-out image serve only a final fit "
            f"({len(ids):,}): {first_few(ids)}."
        )
