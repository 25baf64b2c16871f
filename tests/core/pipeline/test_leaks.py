"""No run that another uses has seen its tune or valid, and a final fit reaches every member."""

import json
import shutil
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from PIL import Image

import clefkit
from clefkit.api import (
    Affects,
    Captioner,
    ClefkitError,
    FinishedRun,
    PostProcessor,
    UsageError,
    require_init,
)
from clefkit.store.runs import ids_fitted_on
from support import build, rows, write
from support.small_sample import small_sample

pytestmark = pytest.mark.usefixtures("toys")

FINAL = {"final": True}
OTHER = {"seed": 1}


@pytest.fixture(scope="module")
def sample(sample, tmp_path_factory):
    """45 images of train, 5 of tune, 16 of valid and 30 of test."""
    folder = small_sample(sample, tmp_path_factory.mktemp("small"))
    (folder / "test").mkdir()
    for file in sorted((sample / "test").iterdir())[:30]:
        shutil.copy(file, folder / "test")
    return folder


class Echo(Captioner):
    """Repeats the captions of the run that guides it."""

    guide: Annotated[FinishedRun, Affects.PREDICTION]

    def fit(self, data, folder, context):
        pass

    def caption(self, images, folder, context):
        return self.guide.predict(images).labels


class Marker(PostProcessor):
    """Says whether it, or the one of `init`, has learned from an image."""

    tasks = ("captions",)
    init: FinishedRun | None = None

    def fit(self, data, drafts, folder, context):
        start = require_init(self, lambda plugin: isinstance(plugin, Marker), context)
        earlier = (start.folder / "seen").read_text().split() if start else []
        (folder / "seen").write_text(" ".join([*earlier, *(image.digest for image in data.train)]))

    def revise(self, drafts, folder, context):
        known = (folder / "seen").read_text().split()
        return [
            f"{'seen' if image.digest in known else 'new'} {image.id}" for image in drafts.images
        ]


def captioner(data, *members, **recipe):
    return build(data, captioners=members, **recipe)


def seen(run, images=None, **where):
    """Return the share of these images that the model behind their captions was trained on."""
    captions = clefkit.predict(run, images, **where).values()
    return sum(caption.startswith("seen") for caption in captions) / len(captions)


def is_honest(run):
    scored = rows(run.folder / "run.csv")
    assert not ids_fitted_on(run) & scored.keys()
    assert {caption.split()[0] for caption in scored.values()} == {"new"}
    return seen(run, split=["tune", "valid"]) == 0


def counts(run):
    return run.manifest.training_images


def test_a_member_of_another_split_is_fitted_again_on_this_one(sample, toys):
    build(sample, "nearest:share=1,k=1", name="other", split=OTHER)
    build(sample, "nearest:share=0.1", name="b")
    run = build(sample, "@other", "@b", ensemble="mean")
    toys.clear()
    honest = build(sample, "nearest:share=1,k=1", "nearest:share=0.1", ensemble="mean")
    assert not [call for call in toys if call.startswith("fit")]
    assert (run.tune_scores, run.scores.scores) == (honest.tune_scores, honest.scores.scores)
    assert run.upload.read_bytes() == honest.upload.read_bytes()
    assert not any("tune images" in warning for warning in run.manifest.warnings)


@pytest.mark.parametrize("split", [FINAL, OTHER, OTHER | FINAL, {"scheme": "merged"}], ids=str)
@pytest.mark.parametrize("use", ["@source", "memory:init=@source", Echo(guide="@source")], ids=str)
def test_no_use_of_a_run_leaks_at_any_depth(sample, split, use):
    captioner(sample, "memory", name="source", split=split)
    assert is_honest(captioner(sample, use, name="middle"))
    assert is_honest(captioner(sample, "@middle", split={"seed": 2}))


def test_a_final_member_is_scored_by_its_first_fit_and_uploads_by_its_final_one(sample, toys):
    first = build(sample, "nearest:k=1", name="first")
    final = build(sample, "nearest:k=1", name="final", split=FINAL)
    toys.clear()
    run = build(sample, "@final")
    assert toys == []
    assert (run.scores.scores, run.tune_scores) == (first.scores.scores, first.tune_scores)
    assert run.upload.read_bytes() == final.upload.read_bytes() != first.upload.read_bytes()
    assert clefkit.predict(final, split="valid") == clefkit.predict(first, split="valid")


def test_a_run_that_was_only_tuned_on_valid_is_fitted_again(sample):
    captioner(sample, "memory", name="source")
    run = captioner(sample, "@source", split={"scheme": "merged"})
    [record] = run.manifest.stages[0].other_fits["run"]
    assert not set(record.facts["tune"]) & rows(run.folder / "run.csv").keys()


@pytest.mark.parametrize("source", [{}, {"ensemble": "last", "split": {"folds": 2}}], ids=str)
def test_a_fold_starts_from_a_model_that_has_not_seen_it(sample, source):
    captioner(sample, "memory", name="source", **source)
    before = len(list(Path("runs/.cache/fit").glob("*/step.json")))
    run = captioner(sample, "memory:init=@source", ensemble="last", split={"folds": 2})
    for stage in run.manifest.stages[:2]:
        known = Path("runs/.cache/fit", stage.fit_key, "files/model/seen").read_text().split()
        assert len(set(known)) == stage.facts["trained"] <= 23
    new = len(list(Path("runs/.cache/fit").glob("*/step.json"))) - before
    assert new == (2 if source else 5)  # Its own folds serve as they are.


def test_a_tagger_that_guides_a_captioner_gets_its_split(sample):
    build(sample, "nearest", name="tags", split=OTHER)
    run = captioner(sample, "constant:sample=20", post=[Tagged(concepts="@tags")])
    assert run.manifest.stages[-1].facts["same_split"]


class Tagged(clefkit.api.PostProcessor):
    tasks = ("captions",)
    concepts: FinishedRun

    def fit(self, data, drafts, folder, context):
        own, theirs = (
            [{one.id for one in part} for part in (split.train, split.tune)]
            for split in (data, self.concepts.data)
        )
        context.record(same_split=own == theirs)

    def revise(self, drafts, folder, context):
        return drafts.labels


@pytest.fixture
def overlapping(sample):
    """Another data set, whose training images include ten of valid's, saved again."""
    lines = ["ID,Caption"]
    Path("other/train").mkdir(parents=True)
    for split, count in (("valid", 10), ("test", 30)):
        for number, file in enumerate(sorted((sample / split).iterdir())[:count]):
            Image.open(file).save(f"other/train/{split[0]}{number}.jpg", quality=90)
            lines.append(f"{split[0]}{number},Figure {number}.")
    write("other/train_captions.csv", "\n".join(lines) + "\n")
    return captioner(Path("other"), "memory", name="pretrained")


def test_a_run_of_other_data_is_fitted_again_without_its_copies_of_valid(sample, overlapping):
    run = captioner(sample, "memory:init=@pretrained")
    [record] = run.manifest.stages[0].other_fits["init"]
    assert record.facts["trained"] + len(record.facts["tune"]) == 30


@pytest.fixture
def of_valid_s_cases(sample):
    """Other data: 30 unrelated images, and 8 that are from the articles of images of valid."""
    data = Path(shutil.copytree(sample, "main"))
    valid = sorted(rows(data / "valid_captions.csv"))[:8]
    write(data / "attribution.csv", "ID,PMCID\n" + "".join(f"{i},PMC70{i[-6:]}\n" for i in valid))
    names = [*(f"PMC70{key[-6:]}_1" for key in valid), *(f"other{n}" for n in range(30))]
    Path("other/train").mkdir(parents=True)
    for number, name in enumerate(names):
        noise = np.random.default_rng(number).integers(256, size=(32, 32), dtype=np.uint8)
        Image.fromarray(noise).save(f"other/train/{name}.png")
    write("other/train_captions.csv", "ID,Caption\n" + "".join(f"{n},{n}.\n" for n in names))
    return data


@pytest.mark.parametrize("use", ["@pretrained", "memory:init=@pretrained", "@middle"])
def test_a_run_of_other_data_is_fitted_again_without_the_cases_of_valid(of_valid_s_cases, use):
    captioner(Path("other"), "memory", name="pretrained")
    captioner(Path("other"), "@pretrained", name="middle")
    run = captioner(of_valid_s_cases, use)
    assert seen("pretrained", "other/train") > 0.8
    captions = clefkit.predict(run, "other/train").values()
    assert {caption.split()[0] for caption in captions if "PMC" in caption} == {"new"}
    assert sum(caption.startswith("seen") for caption in captions) >= 25


def test_a_refit_takes_no_extra_image_that_a_build_would_leave_out(of_valid_s_cases):
    extra = {"extra_train": [Path("other")]}
    captioner(of_valid_s_cases, "memory", name="source", split=OTHER, **extra)
    direct = captioner(of_valid_s_cases, "memory", **extra)
    for stated in ({}, extra):
        assert counts(captioner(of_valid_s_cases, "@source", **stated)) == {
            "@source/memory": counts(direct)["memory"]
        }


def test_extra_data_that_no_member_can_learn_from_is_refused(of_valid_s_cases):
    captioner(of_valid_s_cases, "memory", name="source")
    with pytest.raises(UsageError, match=r"--extra-train .* has no effect"):
        captioner(of_valid_s_cases, "@source", extra_train=[Path("other")], split=FINAL)


def test_predicting_a_folder_counts_the_images_that_the_run_was_trained_on(sample, reporter):
    run = captioner(sample, "memory", split=FINAL)
    for split in ("test", "valid"):
        clefkit.predict(run, sample / split, reporter=reporter)
    [note] = [note for note in reporter.notes if "trained on" in note]
    assert "trained on 16 of these images" in note


def test_a_run_that_cannot_be_fitted_again_is_refused_before_training(sample, data, toys):
    write(data / "train_concepts.csv", (data / "train_concepts.csv").read_text().rstrip() + ";C1\n")
    build(data, "nearest", name="theirs", split=OTHER)
    shutil.rmtree(data)
    toys.clear()
    recipe = clefkit.Recipe(data=sample, taggers=["nearest:seed=7", "@theirs"], ensemble="mean")
    for call in (clefkit.preview_run, clefkit.build_run):
        with pytest.raises(
            ClefkitError, match=r"@theirs has seen \d+ of .* cannot be fitted again"
        ):
            call(recipe)
    assert toys == []


def test_the_scores_file_of_a_run_of_another_split_is_refused(sample):
    other = build(sample, "nearest:share=0.2", split=OTHER)
    clefkit.predict(other, split=["train", "tune", "valid", "test"], scores="other.npz")
    assert build(sample, "@other.npz", split=OTHER).scores.scores == other.scores.scores
    with pytest.raises(ClefkitError, match=r"@other\.npz comes from a run that was trained on"):
        build(sample, "@other.npz")


def test_a_final_fit_reaches_the_members_of_runs_of_runs(sample, cli):
    captioner(sample, "memory", name="a")
    captioner(sample, "memory:seed=1", name="b", split=OTHER)
    captioner(sample, "@a", name="inner")
    first = captioner(sample, "@b", "@inner", ensemble=Agreed(), name="sel")
    command = ("run", "build", "--name", "upload", "--recipe", "runs/sel")
    assert cli(*command, "--set", "split.final=true").code == 0
    final = clefkit.open_run("upload")
    assert counts(first) == {"@b/memory": 45, "@inner/@a/memory": 45}
    assert counts(final) == {"@b/memory": 66, "@inner/@a/memory": 66}
    assert cli("run", "show", "upload").out.count(": all 66 labelled images") == 2
    assert final.scores == first.scores
    assert is_honest(final)
    assert (seen(final, sample / "valid"), seen("a", sample / "valid")) == (1, 0)


class Agreed(clefkit.api.Ensembler):
    """Says `seen` only where every member does."""

    tasks = ("captions",)

    def combine(self, members, folder, context):
        return map(min, zip(*(member.labels for member in members), strict=True))


def test_a_final_fit_starts_from_a_final_fit(sample):
    captioner(sample, "memory", name="source")
    run = captioner(sample, "memory:init=@source", split=FINAL)
    starts = [stages[0].other_fits for stages in (run.manifest.first_fit, run.manifest.stages)]
    assert (starts[0], starts[1]["init"][0].training_images) == ({}, 66)


def test_a_final_fit_of_files_alone_is_refused(sample):
    source = build(sample, "frequent")
    with pytest.raises(UsageError, match="nothing to fit"):
        build(sample, f"@{source.upload}", split=FINAL)


@pytest.mark.parametrize("runs", ["runs", "theirs"])
def test_refitted_members_survive_cleaning_and_travel_in_an_export(sample, runs):
    recipe = clefkit.Recipe(data=sample, taggers=["nearest:k=1"], ensemble="mean", split=OTHER)
    member = clefkit.build_run(recipe, name="a", runs=runs)
    build(sample, f"@{member.folder}", name="inner")
    run = build(sample, "@inner", split=FINAL, name="outer")
    expected = (run.folder / "submission.csv").read_bytes()
    clefkit.clean_runs()
    clefkit.export_run(run, "outer.zip")
    imported = clefkit.import_run("outer.zip", runs="elsewhere").run
    for one in (run, imported):
        clefkit.predict(one, sample / "test", out="again.csv")
        assert Path("again.csv").read_bytes() == expected
        shutil.rmtree("runs", ignore_errors=True)
    with pytest.raises(ClefkitError, match="does not have its first fit"):
        clefkit.predict(imported, split="valid")


def test_run_list_marks_a_run_of_format_1_that_was_scored_on_what_it_had_seen(sample, cli):
    for name in ("honest", "leaked"):
        run = build(sample, "frequent", name=name)
        manifest = run.manifest.model_dump(mode="json") | {"format": 1, "warnings": ["A doubt."]}
        write(run.folder / "manifest.json", json.dumps(manifest))
    images = json.loads((run.folder / "images.json").read_text())
    images["ids"] += rows(run.folder / "run.csv")
    write(run.folder / "images.json", json.dumps(images))
    listed = cli("run", "list").out
    assert ("leaked *" in listed, "honest *" in listed) == (True, False)


def test_a_post_processor_starts_from_one_that_has_not_seen_its_tune(sample):
    first = captioner(sample, "memory", post=[Marker()], split=OTHER, name="first")
    captioner(sample, "@first", post=["shout"], split=OTHER, name="outer")
    run = captioner(sample, "memory", post=[Marker(init="@outer")])
    assert is_honest(run)
    inner = run.manifest.stages[1].other_fits["init"][0].other_fits["run"]
    assert inner[1].fit_id != first.manifest.stages[1].fit_id
