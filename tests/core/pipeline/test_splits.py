"""Folds, the merged split, the final fit, and the drafts that a post-processor learns from."""

import pytest
from PIL import Image

import clefkit
from clefkit.api import ClefkitError, UsageError
from clefkit.nn import Backbone, kept_encoder
from clefkit.pipeline.stored_run import StoredRun
from clefkit.store.runs import ids_fitted_on
from clefkit.store.steps import StepCache
from support import Recorder, build, rows

pytestmark = pytest.mark.usefixtures("toys")

TINY_CNN = "cnn:backbone=test_resnet,weights=none,freeze=true,image_size=32,epochs=3"


def words(path):
    return {caption.split()[0] for caption in rows(path).values()}


def drafts(sample, *captioners, post="reader", **recipe):
    run = build(sample, captioners=captioners, post=[post], **recipe)
    return run.manifest.stages[-1].facts["drafts"]


def test_k_fold_members_each_hold_out_their_own_part_of_train(sample):
    run = build(sample, captioners=["memory"], ensemble="last", settings={"split.folds": 4})
    held = [stage.facts["tune"] for stage in run.manifest.stages[:-1]]
    assert [len(ids) for ids in held] == [108] * 4
    assert len({image_id for ids in held for image_id in ids}) == run.manifest.data.sizes["train"]
    assert {stage.facts["trained"] for stage in run.manifest.stages[:-1]} == {324}
    again = clefkit.build_run(clefkit.Recipe.load(run.folder))
    assert again.folder == run.folder


def test_folds_share_frozen_features(sample, monkeypatch):
    encoded = []
    forward = Backbone.forward
    monkeypatch.setattr(
        Backbone,
        "forward",
        lambda self, pixels: encoded.append(len(pixels)) or forward(self, pixels),
    )
    build(
        sample, TINY_CNN, f"{TINY_CNN},pooling=max", ensemble="union", settings={"split.folds": 2}
    )
    assert sum(encoded) == 680 + 1  # Every image once, and the probe of the backbone.


def test_folds_that_make_no_sense_are_named(sample):
    with pytest.raises(UsageError, match="need an ensembler"):
        build(sample, "nearest", settings={"split.folds": 2})
    with pytest.raises(UsageError, match=r"members=3 has no effect with split\.folds=2"):
        build(sample, "nearest", ensemble="union", members=3, settings={"split.folds": 2})
    with pytest.raises(ClefkitError, match="too few for 400 folds"):
        build(sample, "nearest", ensemble="union", settings={"split.folds": 400})


def test_the_merged_split_is_75_10_15_and_is_scored_and_validated(sample, cli):
    run = build(sample, "nearest", settings={"split.scheme": "merged"})
    assert run.manifest.data.sizes == {"train": 450, "tune": 60, "valid": 90, "test": 80}
    ids = set(rows(run.folder / "run.csv"))
    assert {image_id.split("_")[1] for image_id in ids} == {"train", "valid"}
    assert not ids & ids_fitted_on(run)
    scored = cli("score", run.folder / "run.csv", "--json")
    assert (scored.json["scores"], scored.err) == (run.scores.scores, "")
    assert set(run.scores.scores) == {"f1", "f1_manual"}
    assert cli("validate", run.folder / "run.csv").code == 0
    assert not (build(sample, "nearest", name=run.name, force=True).folder / "gold.csv").exists()


def test_a_final_fit_makes_the_submission_and_leaves_the_scores_honest(sample):
    run = build(sample, captioners=["memory"], settings={"split.final": True})
    assert words(run.folder / "run.csv") == {"new"}
    for split in ("train", "valid"):
        assert {text.split()[0] for text in clefkit.predict(run, sample / split).values()} == {
            "seen"
        }


def test_a_final_fit_keeps_the_tuned_threshold_and_the_best_epoch(sample, reporter):
    first = build(sample, TINY_CNN.replace("epochs=3", "epochs=30,lr=0.3,patience=1"))
    recipe = clefkit.Recipe.load(first.folder)
    final = clefkit.build_run(recipe, overrides={"split.final": True}, reporter=reporter)
    stage = final.manifest.stages[0]
    assert (final.scores, stage.tuned) == (first.scores, first.manifest.stages[0].tuned)
    epochs = [note for note in reporter.notes if "epoch" in note]
    assert len(epochs) == stage.facts["best_epoch"] < len(stage.facts["history"])
    assert not any("tune" in note for note in epochs)
    assert stage.fit_id != first.manifest.stages[0].fit_id


def test_no_draft_comes_from_a_model_fitted_on_that_image(sample):
    assert drafts(sample, "memory") == ["new"]
    assert drafts(sample, "memory", post="reader:draft_folds=3", ensemble="last") == ["new"]
    assert drafts(sample, "memory", post="reader:drafts=in-sample") == ["seen"]


def test_cross_fitting_reaches_through_finished_runs(sample):
    build(sample, captioners=["memory"], name="first")
    build(sample, captioners=["memory:init=@first"], name="second")
    assert drafts(sample, "@second") == ["new"]
    assert drafts(sample, "memory:init=@second") == ["new"]


def test_a_tagger_gives_cross_fitted_concepts_for_its_own_training_images(sample, tmp_path):
    build(sample, "nearest:k=1,share=1", name="tags")
    tags = StoredRun.named("@tags", StepCache(tmp_path / "runs/.cache", Recorder()))
    examples = [*tags.data.tune[:9], *tags.data.train[::-1]]

    def share_right(predictions):
        pairs = zip(predictions.labels[9:], examples[9:], strict=True)
        return sum(set(label) == set(example.concepts) for label, example in pairs) / 432

    seen, unseen = tags.predict(examples), tags.predict_unseen(examples)
    assert share_right(seen) == 1 > share_right(unseen) > 0.3
    assert seen.labels[:9] == unseen.labels[:9]
    assert tags.data.names["C0006104"] == "Brain"


def test_cross_fitting_reaches_a_run_on_other_data_that_saw_the_images(sample, data):
    for number in range(1, 9):
        Image.new("L", (9, 9), number * 20).save(data / f"train/synthetic_train_{number:06}.jpg")
    build(data, captioners=["memory"], name="other")
    assert drafts(sample, "memory:init=@other") == ["new"]


def test_an_encoder_comes_from_a_finished_run(sample):
    source = build(sample, TINY_CNN.replace("freeze=true", "lr=0.01"), name="tuned")
    run = build(sample, captioners=["retrieval:encoder=@tuned"])
    kept = [
        kept_encoder(
            one.folder.parent / ".cache/fit" / one.manifest.stages[0].fit_key / "files/model"
        )
        for one in (source, run)
    ]
    assert len({(folder / "backbone.safetensors").read_bytes() for folder in kept}) == 1
    build(sample, "frequent", name="blind")
    with pytest.raises(UsageError, match="no member of that run has a backbone"):
        build(sample, captioners=["retrieval:encoder=@blind"])
