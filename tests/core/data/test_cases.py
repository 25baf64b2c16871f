"""Copies of valid stay out of the fit, and every held-out split keeps a case together."""

import io
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

import clefkit
from clefkit.api import ClefkitError
from clefkit.data.splits import SplitOptions
from clefkit.pipeline.loading import load_data, open_extra
from clefkit.scoring.editions import open_data
from clefkit.store.steps import StepCache
from support import Recorder
from support.data_sets import Item, baseline, by_split, csv_file, ids, of, picture, table

SLICES = 4
OLD_TUNE = ["train_16", "train_27", "train_3", "train_4"]
"""The tune split that earlier releases draw from `figures()`."""


def figures(seed=0, **sizes):
    return [
        Item(f"{split}_{n}", split, picture([seed, at, n], 96), "C0000001", "Chest X-ray.")
        for at, (split, size) in enumerate(({"train": 40, "valid": 4} | sizes).items())
        for n in range(size)
    ]


def case_of(image_id):
    split, _, number = image_id.rpartition("_")
    return int(number) // SLICES + 100 * split.endswith("valid")


def long_caption(case):
    return f"Axial CT of a man aged {case + 20} shows a hypodense mass in the left lobe."


def edited(content, edit, form="PNG"):
    buffer = io.BytesIO()
    edit(Image.open(io.BytesIO(content))).save(buffer, form)
    return buffer.getvalue()


def with_arrow(image):
    ImageDraw.Draw(image).line((10, 10, 34, 30), fill=255, width=2)
    return image


def load(root="d", task="concepts", extra=(), **split):
    files = open_data(Path(root).resolve(), task, StepCache(Path("runs/.cache"), Recorder()))
    folders = open_extra([Path(one).resolve() for one in extra], files)
    return load_data(files, folders, SplitOptions(**split), False)


def cases_in(images):
    return {case_of(getattr(image, "id", image)) for image in images}


def by_caption(caption_of):
    return lambda: by_split(
        "d", [replace(one, caption=caption_of(case_of(one.id))) for one in figures()]
    )


def by_table(name, header, cells_of):
    def write():
        rows = [(one.id, *cells_of(case_of(one.id))) for one in figures()]
        csv_file(by_split("d", figures()) / name, [header, *rows])

    return write


def by_near_copies():
    edits = [lambda one: one, lambda one: one.resize((64, 80)), lambda one: one.point(brighter)]
    some = figures()
    for at, one in enumerate(some[:40]):
        first = figures(train=0, valid=0, case=at // SLICES + 1)[-1].image
        some[at] = replace(one, image=edited(first, [*edits, with_arrow][at % SLICES]))
    by_split("d", some)


def brighter(grey):
    return min(255, grey + 12)


EVIDENCE = {
    "long caption": by_caption(long_caption),
    "short caption": by_caption(lambda case: f"CT showing a {case} mm appendicolith."),
    "PMCID": by_table(
        "license_information.csv",
        ("ID", "PMCID", "Attribution"),
        lambda case: (f"PMC{case + 1000}", "CC BY [Muacevic et al. (2022)]"),
    ),
    "DOI": by_table(
        "attribution.csv", ("ID", "Attribution"), lambda case: [f"CC BY, doi:10.1234/j.{case}."]
    ),
    "patient": by_table("licences.csv", ("ID", "Patient ID", "Licence"), lambda n: (n, "CC BY")),
    "credit": by_table(
        "attribution.csv", ("ID", "Attribution"), lambda n: [f"CC BY [Li et al. ({1900 + n})]"]
    ),
    "near copies": by_near_copies,
}


@pytest.mark.parametrize("write", EVIDENCE.values(), ids=EVIDENCE)
def test_tune_keeps_a_case_together_and_is_the_same_for_both_tasks(write):
    write()
    split = clefkit.split_data("d", settings={"split.tune": 0.3})
    assert (len(split.train), len(split.tune), len(cases_in(split.tune))) == (28, 12, 3)
    of_captions = clefkit.split_data("d", task="captions", settings={"split.tune": 0.3})
    assert of_captions.tune == split.tune


def test_folds_and_a_redrawn_valid_keep_a_case_together():
    EVIDENCE["long caption"]()
    loaded = load(scheme="merged")
    data, valid = loaded.fit_data, loaded.dataset.valid.images
    assert (len(valid), len(cases_in(valid)), len(data.training.train)) == (8, 2, 32)
    for number in range(3):
        rest, held = data.fold(number, 3)
        assert len(held) == SLICES * len(cases_in(held)) == 32 - len(rest) > 0
        assert data.of_fold(number, 3).training.tune == held


def test_the_split_ignores_the_order_of_rows_and_the_folder():
    EVIDENCE["long caption"]()
    some = [replace(one, caption=long_caption(case_of(one.id))) for one in figures()]
    assert clefkit.split_data(by_split("other", some[::-1])).tune == clefkit.split_data("d").tune


@pytest.mark.parametrize(
    "write",
    [
        by_caption(lambda case: f"Chest X-ray, day {case}."),
        by_caption(lambda case: long_caption(case // 100)),
        by_table("licences.csv", ("ID", "Licence"), lambda case: [f"CC BY {case}.0"]),
        by_table("licences.csv", ("ID", "Patient"), lambda case: ["n/a" if case < 2 else ""]),
    ],
    ids=["generic captions", "one caption for all", "licences", "unknown patients"],
)
def test_where_nothing_tells_a_case_the_split_is_the_old_one(write):
    write()
    assert clefkit.split_data("d").tune == OLD_TUNE


def test_the_samples_phantoms_and_templated_captions_join_nothing(sample):
    loaded = load(sample)
    assert (len(set(loaded.fit_data.cases.values())), loaded.left_out) == (600, [])


def test_flat_and_tiny_images_are_no_copies_of_each_other():
    def flat(at):
        return edited(picture(0), lambda _: Image.new("L", (1 + at % 9,) * 2, 5 * at))

    by_split("d", [replace(one, image=flat(at)) for at, one in enumerate(figures())])
    assert len(set(load().fit_data.cases.values())) == len(load().all_labelled) == 44


def test_groups_pixels_keeps_the_old_split(cli):
    EVIDENCE["long caption"]()
    assert cli("data", "split", "d", "--out", "ids", "--set", "split.groups=pixels").code == 0
    assert Path("ids/tune_ids.csv").read_text().split()[1:] == OLD_TUNE


def test_a_file_with_rows_for_the_old_tune_split_is_pointed_to_that_setting():
    EVIDENCE["long caption"]()
    keys = [*OLD_TUNE, *ids(figures(), "valid")]
    csv_file("theirs.csv", [("ID", "Caption"), *((key, "A scan.") for key in keys)])
    recipe = {"captioners": ["@theirs.csv", "constant"], "ensemble": "consensus"}
    with pytest.raises(ClefkitError, match=r"--set split\.groups=pixels"):
        baseline("d", "captions", **recipe)
    run = baseline("d", "captions", split={"groups": "pixels"}, **recipe)
    assert run.manifest.data.sizes["tune"] == len(OLD_TUNE)


def with_copies_of_valid():
    some = figures()
    saves = [
        lambda content: content,
        lambda content: edited(content, lambda one: one, "JPEG"),
        lambda content: edited(content, lambda one: one.resize((60, 60)), "JPEG"),
        lambda content: content,
    ]
    copies = ["train_0", "train_1", "train_2", "train_16"]
    for key, save, original in zip(copies, saves, of(some, "valid"), strict=True):
        at = ids(some, "train").index(key)
        some[at] = replace(some[at], image=save(original.image))
    by_split("d", some)
    return copies


def test_copies_of_valid_stay_out_and_are_counted(reporter):
    copies = with_copies_of_valid()
    run = baseline("d", reporter=reporter)
    assert run.manifest.data.sizes == {"train": 32, "tune": 4, "valid": 4, "test": 0}
    assert f"stay out (4): {', '.join(copies)}." in " ".join(reporter.notes)
    loaded = load()
    assert loaded.left_out == copies
    assert {one.id for one in loaded.all_labelled} == {one.id for one in figures()} - {*copies}


def test_with_groups_pixels_they_stay_out_too_and_no_other_image_moves_to_tune():
    with_copies_of_valid()
    split = clefkit.split_data("d", settings={"split.groups": "pixels"})
    assert len(split.train) + len(split.tune) == 36
    assert split.tune == ["train_27", "train_3", "train_4"]  # Earlier releases add train_0.


def test_a_recipe_of_an_earlier_release_reloads_its_data_with_the_copies():
    with_copies_of_valid()
    files = open_data(Path("d").resolve(), "concepts", StepCache(Path("cache"), Recorder()))
    data = load_data(files, [], SplitOptions(seed=0), False, keep_copies=True).fit_data
    assert (len(data.training.train), data.source[:12]) == (36, "f2d94bdfaf14")


def test_train_that_is_all_copies_of_valid_is_refused():
    root = by_split("d", figures(train=12, valid=0))
    shutil.copytree(root / "train", root / "valid")
    table(root / "valid_concepts.csv", figures(train=11, valid=0))
    with pytest.raises(ClefkitError, match=r"11 of the 12 training .* from the validation table"):
        baseline(root)


def test_a_training_image_of_a_valid_case_serves_only_the_final_fit():
    rows = [("train_5", "PMC1000"), ("valid_1", "PMC1000")]
    rows += [(key, "CC BY [Wang et al. (2020)]") for key in ("train_6", "valid_2")]
    csv_file(by_split("d", figures()) / "attribution.csv", [("ID", "Attribution"), *rows])
    split = clefkit.split_data("d")
    assert set(ids(figures(), "train")) - {*split.train, *split.tune} == {"train_5"}
    assert len(load().all_labelled) == 44


def test_extra_images_of_a_held_out_case_stay_out_of_its_fit():
    EVIDENCE["long caption"]()
    plain = load().fit_data
    tuned = cases_in(plain.training.tune)
    first, second, third, *_ = cases_in(plain.training.train)
    outside = figures(seed=1, train=5, valid=1)
    for at, case in enumerate([*tuned, 100, first, third]):
        outside[at] = replace(outside[at], caption=long_caption(case))
    of_second = figures()[second * SLICES].image
    outside[3] = replace(outside[3], image=edited(of_second, with_arrow))  # It is of two cases.
    loaded = load(extra=[by_split("outside", outside)])
    assert loaded.fit_data.extra == {
        "extra1_train_train_2",
        "extra1_train_train_4",
        "extra1_valid_valid_0",
    }
    assert len(loaded.all_labelled) == 50
    for number in range(2):
        fold = loaded.fit_data.of_fold(number, 2).training
        assert fold.tune == plain.of_fold(number, 2).training.tune
        has_extra = "extra1_train_train_2" in {one.id for one in fold.train}
        assert has_extra == (first not in cases_in(fold.tune))
