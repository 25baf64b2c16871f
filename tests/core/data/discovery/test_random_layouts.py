"""Property tests: a small data set is nested, zipped, pooled and renamed at random."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clefkit
from clefkit.api import ClefkitError
from support import write
from support.data_sets import (
    CHALLENGE,
    SIZES,
    baseline,
    by_split,
    images,
    items,
    of,
    picture,
    table,
    zip_up,
)

ID_FORMS = [CHALLENGE + "_{split}_{number}", "synpic{serial}", "{number}"]
OUTER = ["", "a", "input/imageclef-2026/v1", "test_area", "with synthetic", "données"]
SPELLINGS = {
    "train": ["train", "Training-Set"],
    "valid": ["val", "Validation"],
    "test": ["TestSet"],
}
TABLE_NAMES = ["concepts.csv", "Concept_Detection.tsv", "labels.txt", "tabelle.csv"]
CLUTTER = {
    ".ipynb_checkpoints/concepts-checkpoint.csv": lambda path, some: table(path, some),
    "__MACOSX/train_concepts.csv": lambda path, some: table(path, some),
    "submission.csv": lambda path, some: table(path, of(some, "test")),
    "run.csv": lambda path, some: table(path, of(some, "valid")),
    "predictions/valid_concepts.csv": lambda path, some: table(path, of(some, "valid")),
    "figures/test_loss.png": lambda path, some: write(path, picture(99)),
    "notes.txt": lambda path, some: write(
        path, "Ask about the GPU.\nIt is slow, or so they say.\n"
    ),
}


@st.composite
def arrangements(draw):
    form = draw(st.sampled_from(ID_FORMS))
    return {
        "form": form,
        # Something must tell the split: the ID, or else the folder.
        "pool_tables": form != "{number}" and draw(st.booleans()),
        "pool_images": "{split}" in form and draw(st.booleans()),
        "outer": draw(st.sampled_from(OUTER)),
        "inner": draw(st.sampled_from(["", "images", "{name}/{name}", "home/user/{name}"])),
        "names": {split: draw(st.sampled_from(SPELLINGS[split])) for split in SIZES},
        "table": draw(st.sampled_from(TABLE_NAMES)),
        "tables_with_images": draw(st.booleans()),
        "zipped": draw(st.lists(st.booleans(), min_size=4, max_size=4)),
        "clutter": draw(st.sets(st.sampled_from(sorted(CLUTTER)))),
    }


def arrange(root, plan):
    some, top = items(plan["form"]), root / plan["outer"]
    homes = {split: "all" if plan["pool_images"] else plan["names"][split] for split in SIZES}
    for split, name in homes.items():
        images(top / name / plan["inner"].format(name=name), of(some, split))
    delimiter = "," if plan["table"].endswith(".csv") else "\t"
    if plan["pool_tables"]:
        table(top / "meta" / plan["table"], of(some, "train", "valid"), delimiter=delimiter)
    for split in () if plan["pool_tables"] else ("train", "valid"):
        folder = top / (homes[split] if plan["tables_with_images"] else "meta")
        name = f"{plan['names'][split]}_{plan['table']}"
        table(folder / name, of(some, split), delimiter=delimiter)
    for folder, zipped in zip(sorted(top.iterdir()), plan["zipped"], strict=False):
        if zipped:
            zip_up(folder)
    for name in plan["clutter"]:
        CLUTTER[name](top / name, [replace(item, concepts="C0000009") for item in some])
    return root


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The hashes for each form of ID, and a runs folder that all examples share."""
    work = tmp_path_factory.mktemp("clean")

    def hashes_of(data):
        recipe = clefkit.Recipe(data=data, taggers=["frequent"])
        run = clefkit.build_run(recipe, runs=work / "runs")
        return run.manifest.data.hashes

    folders = {form: by_split(work / str(at), items(form)) for at, form in enumerate(ID_FORMS)}
    return {form: hashes_of(folder) for form, folder in folders.items()}, hashes_of


@settings(max_examples=100)
@given(plan=arrangements())
def test_nesting_zipping_pooling_and_renaming_change_nothing(clean, plan):
    expected, hashes_of = clean
    assert hashes_of(arrange(Path(tempfile.mkdtemp(dir=".")), plan)) == expected[plan["form"]]


def pack_again(root, some):
    for file in list(root.rglob("*.zip"))[:1]:
        (root / "again").mkdir()
        file.rename(root / "again" / file.name)
        zip_up(root / "again")


# Each makes the folder ambiguous or hides a part. The key is a phrase that the message must have.
FAULTS = {
    "Two tables that differ": lambda root, some: table(root / "old/concepts_v1.csv", some[:5]),
    "have the same names but differ": lambda root, some: images(
        root / "small", [replace(item, image=picture(1, side=9)) for item in some]
    ),
    "Unpack it first": pack_again,
}


@settings(max_examples=60)
@given(plan=arrangements(), cause=st.sampled_from(sorted(FAULTS)))
def test_a_harmed_folder_gives_the_same_data_or_a_message_with_the_cause(clean, plan, cause):
    expected, _ = clean
    root = arrange(Path(tempfile.mkdtemp(dir=".")), plan | {"table": "concepts.csv"})
    FAULTS[cause](root / plan["outer"], items(plan["form"]))
    try:
        manifest = baseline(root).manifest
        said = "" if manifest.data.hashes == expected[plan["form"]] else str(manifest.warnings)
    except ClefkitError as error:
        said = str(error)
    assert not said or cause in said
