"""The synthesizer and the fuser in builds. `test_denoiser` tests the model that they share."""

import csv
import shutil

import pytest
import torch
from safetensors.torch import load_file

import clefkit
from clefkit.api import ClefkitError, UsageError
from clefkit.nn import TextToText
from clefkit.pipeline.stored_run import StoredRun
from clefkit.store.runs import cache_of
from clefkit.store.steps import StepCache
from support import Recorder, build, rows
from support.captioning import holds_captions
from support.small_sample import small_sample
from support.tiny_text_models import write_text_model

BACKBONE = "backbone=test_resnet,backbone_weights=none,image_size=32"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = write_text_model("t5", tmp_path_factory.mktemp("t5"))
    return f"weights={folder},epochs=1,batch_size=64,source_tokens=16,train_tokens=2,max_tokens=2"


@pytest.fixture
def small(sample, tmp_path):
    (folder := tmp_path / "small").mkdir()
    shutil.copy(sample / "cui_mapping.csv", folder)
    return small_sample(sample, folder)


@pytest.fixture
def read(monkeypatch):
    """The sources of each call: the first is for training, and the others for predictions."""
    calls, original = [], TextToText._tokenize

    def spy(plugin, sources, *rest):
        calls.append(sources)
        return original(plugin, sources, *rest)

    monkeypatch.setattr(TextToText, "_tokenize", spy)
    return calls


def captions(data, *captioners, **recipe):
    return build(data, captioners=captioners, name="captions", **recipe)


def draft_of(source):
    """Return whether `memory` had seen the image, and its ID."""
    return source.drafts[0].split()[-2:]


@pytest.mark.usefixtures("toys")
def test_the_synthesizer_reads_nothing_that_was_learned_from_the_image(data, tiny, read):
    ids = rows(data / "train_captions.csv")
    (data / "train_captions.csv").write_text("ID,Caption\n" + "".join(f"{i},{i}\n" for i in ids))
    tagger = build(data, "nearest", name="tags")
    post = f"synthesizer:{tiny},{BACKBONE},neighbours=2,hints=@tags"
    run = captions(data, "memory", post=[post])

    learned, *predicted = read
    assert {draft_of(source)[1] for source in learned} == set(ids)
    for source in learned:
        seen, own = draft_of(source)
        similar = {hint.removeprefix("similar: ") for hint in source.hints[1:]}
        assert seen == "new"
        assert len(similar) == 2
        assert similar <= set(ids) - {own}

    with (data / "cui_mapping.csv").open() as file:
        names = dict(csv.reader(file))
    hints = {draft_of(source)[1]: source.hints[0] for part in predicted for source in part}
    for image, cuis in rows(tagger.folder / "run.csv").items():
        assert hints[image] == "concepts: " + "; ".join(names[cui] for cui in cuis.split(";"))
    assert clefkit.validate(run.upload).valid


@pytest.mark.usefixtures("toys")
def test_training_concepts_are_cross_fitted_unless_drafts_are_in_sample(data, tiny, read):
    tagger = build(data, "nearest", name="tags")
    with (data / "cui_mapping.csv").open() as file:
        names = dict(csv.reader(file))
    in_sample = {
        image: ("concepts: " + "; ".join(names[cui] for cui in cuis),)
        for image, cuis in clefkit.predict(tagger, data / "train").items()
    }
    for drafts in ("in-sample", "cross-fitted"):
        read.clear()
        post = f"synthesizer:{tiny},neighbours=0,hints=@tags,drafts={drafts}"
        captions(data, "memory", post=[post], force=True)
        learned = {draft_of(source)[1]: source.hints for source in read[0]}
        assert (learned == in_sample) == (drafts == "in-sample")
    assert "backbone" not in clefkit.describe_run("captions").outside_models["synthesizer"]


def test_hints_that_are_cut_or_too_good_are_warned_of(sample, tiny, reporter):
    build(sample, "knn:backbone=test_resnet,weights=none,image_size=32", name="tags")
    captions(sample, "constant", post=[f"synthesizer:{tiny},encoder=@tags"], reporter=reporter)
    assert any("encoder=@tags is not cross-fitted" in one for one in reporter.warnings)
    assert any("room for less than half" in one for one in reporter.warnings)
    models = clefkit.describe_run("captions").outside_models["synthesizer"]
    assert set(models) == {"weights", "encoder"}


def test_the_synthesizer_refuses_hints_that_say_nothing(data, tiny):
    (data / "cui_mapping.csv").unlink()
    build(data, "frequent", name="tags")
    build(data, captioners=["constant"], name="words")
    for hints, message in [
        ("", "needs hints=@RUN"),
        (",hints=@words", "must name a run of taggers"),
        (",hints=@tags", "such as cui_mapping.csv"),
    ]:
        with pytest.raises(ClefkitError, match=message):
            captions(data, "constant", post=[f"synthesizer:{tiny},neighbours=0{hints}"])


@pytest.mark.usefixtures("toys")
def test_the_fuser_reads_each_members_cross_fitted_draft_in_order(sample, tiny, read):
    run = captions(sample, "memory", "constant", ensemble=f"fuser:{tiny}")
    sources = [source for call in read for source in call]
    assert {source.drafts[0].rsplit(" ", 1)[0] for source in sources} == {"draft 1: new"}
    assert {source.drafts[1][:8] for source in sources} == {"draft 2:"}
    assert clefkit.validate(run.upload).valid


def test_the_fuser_needs_two_members(sample, tiny):
    with pytest.raises(UsageError, match="two members"):
        captions(sample, "constant", ensemble=f"fuser:{tiny}", members=1)


@pytest.mark.usefixtures("toys")
def test_each_plugin_says_whether_its_folder_holds_captions(small, tiny):
    ids = rows(small / "train_captions.csv")
    (small / "train_captions.csv").write_text(
        "ID,Caption\n" + "".join(f"{i},of {i}\n" for i in ids)
    )
    build(small, "frequent", name="tags")
    post = ["denoiser:{}", "synthesizer:{},neighbours=0,hints=@tags", "synthesizer:{}," + BACKBONE]
    post = [spec.format(f"{tiny},drafts=in-sample") for spec in post] + ["dedupe"]
    ensemble = f"fuser:{tiny},drafts=in-sample"
    run = captions(small, "memory", "constant", ensemble=ensemble, post=post)
    stages = StoredRun(run.folder, StepCache(cache_of(run), Recorder())).stages[2:]
    held = [holds_captions(stage.folder, [f"of {i}" for i in ids]) for stage in stages]
    assert [stage.plugin.stores_captions() for stage in stages] == held
    assert held == [False, False, False, True, False]


def test_init_carries_the_hints_over_and_starts_from_a_fit_without_this_runs_tune(
    small, tiny, monkeypatch
):
    fits, train_on = [], TextToText.train_on

    def spy(plugin, data, sources, folder, context):
        train_on(plugin, data, sources, folder, context)
        weights = load_file(folder / "rewriter/model.safetensors")
        fits.append(
            ({image.id for image in data.train}, {image.id for image in data.tune}, weights)
        )

    monkeypatch.setattr(TextToText, "train_on", spy)
    post = f"synthesizer:{tiny},{BACKBONE},neighbours=1,drafts=in-sample"
    build(small, captioners=["constant"], post=[post], name="first", split={"seed": 1})
    post = "synthesizer:init=@first,epochs=1,lr=1e-12,max_tokens=2,drafts=in-sample"
    run = captions(small, "constant", post=[post])
    (first_train, _, first), (refit_train, _, refit), (_, tune, last) = fits
    assert tune & first_train
    assert not tune & refit_train
    torch.testing.assert_close(last, refit)
    assert not torch.allclose(last["shared.weight"], first["shared.weight"])
    options = run.manifest.stages[-1].options
    assert options.items() >= {"neighbours": 1, "image_size": 32, "source_tokens": 16}.items()
    assert not {"model", "weights"} & options.keys()
