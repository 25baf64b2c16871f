"""The taggers built on `cnn`, and its options, trained on the sample with a tiny backbone."""

import json
import shutil
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import clefkit
from clefkit.api import Example, TrainingData, UnavailableError, UsageError
from clefkit.data.sample import CUIS, draw_cases
from clefkit.loader import registry
from clefkit.nn import Backbone
from clefkit_plugins.taggers import contrastive_head, multitask_head
from support import build, rows
from support.tagging import in_step
from support.tiny_text_models import write_text_model
from support.torch_taggers import Small

TINY = "backbone=test_resnet,weights=none,image_size=32,hidden=32,dropout=0"
FROZEN = f"{TINY},freeze=true,epochs=4,lr=0.01"
XRAY, CT, UNSEEN = "C1306645", "C0040405", "C9999999"
TAGGERS = [
    "multitask:warmup_steps=2,weight_step=0.1",
    "contrastive:text_weights=none",
    "contrastive:text_weights=none,mixed=false,learn_k=true",
    "per-modality:seed=0",
]


@pytest.fixture(scope="module")
def small_data(sample):
    """A small fold, with a column for a concept that no image has."""
    examples = [
        Example(id=c.id, path=sample / f"train/{c.id}.jpg", digest=c.id, concepts=c.concepts)
        for c in draw_cases("train")[:90]
    ]
    concepts = tuple(sorted([*CUIS.values(), UNSEEN]))
    names = {cui: name for name, cui in CUIS.items()}
    return TrainingData(train=examples[:70], tune=examples[70:], concepts=concepts, names=names)


def scores_of(spec, data, reporter=None):
    """Return a tagger's scores on tune, and what its fit recorded."""
    tagger = registry.create("tagger", spec)

    def work(folder, step):
        tagger.fit(data, folder, step)
        return np.array(list(tagger.score(data.tune, folder, step))), step.facts

    return in_step(work, reporter)


@pytest.mark.parametrize("spec", [*TAGGERS, "cnn:loss=asymmetric,stop_on=micro-f1,tta=zoom"])
def test_each_tagger_learns_and_predict_repeats_it(sample, spec):
    run = build(sample, f"{spec},{FROZEN}")
    assert run.scores.scores["f1"] > run.scores.baseline.valid["f1"] + 0.25
    for kind in ("score", "predict", "shared-backbone"):
        shutil.rmtree(f"runs/.cache/{kind}")
    predicted = clefkit.predict(run, sample / "valid")
    assert {key: ";".join(cuis) for key, cuis in predicted.items()} == rows(run.folder / "run.csv")


@pytest.mark.parametrize("spec", TAGGERS)
def test_each_tagger_fine_tunes_though_a_concept_has_no_example(small_data, spec):
    scores, _ = scores_of(f"{spec},{TINY},epochs=1,stop_on=micro-f1,tta=zoom", small_data)
    assert scores.shape == (20, 17)
    assert ((scores >= 0) & (scores <= 1)).all()
    assert scores[:, small_data.concepts.index(UNSEEN)].mean() < scores.mean() / 2


def test_each_tagger_takes_the_encoder_of_a_run(sample):
    build(sample, f"multitask:{TINY},epochs=1", name="first")
    specs = [f"{spec},encoder=@first,freeze=true,epochs=1" for spec in TAGGERS]
    run = build(sample, *specs, "knn:encoder=@first", ensemble="union")
    assert {stage.facts["weights"] for stage in run.manifest.stages[:5]} == {"@first"}
    kept = Path("runs/.cache/fit").glob("*/files/model/backbone/backbone.safetensors")
    assert len({path.read_bytes() for path in kept}) == 1


def test_tta_trains_nothing_and_encodes_each_view_once(sample, monkeypatch, reporter):
    plain = build(sample, f"cnn:{FROZEN}")
    seen, forward = [], Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda self, x: seen.append(len(x)) or forward(self, x)
    )
    run = build(sample, f"cnn:{FROZEN},tta=mirror", ensemble="union", members=2, reporter=reporter)
    sizes = run.manifest.data.sizes
    assert run.manifest.stages[0].fit_id == plain.manifest.stages[0].fit_id
    assert sum(seen) == sizes["tune"] + sizes["valid"] + sizes["test"]
    assert any("swaps left and right" in warning for warning in reporter.warnings)


@pytest.mark.parametrize("options", [FROZEN, f"{TINY},epochs=1"], ids=["frozen", "fine-tuned"])
def test_tta_is_the_mean_over_views(small_data, options):
    image = small_data.tune[0]
    image.open().transpose(0).save("mirrored.png")
    mirrored = replace(image, path=Path("mirrored.png"), digest="mirrored")
    plain, both = (registry.create("tagger", f"cnn:{options},tta={v}") for v in ("none", "mirror"))

    def work(folder, step):
        plain.fit(small_data, folder, step)
        return [*plain.score([image, mirrored], folder, step), *both.score([image], folder, step)]

    first, second, mean = in_step(work)
    assert not np.allclose(first, second)
    np.testing.assert_allclose(mean, (first + second) / 2, atol=1e-5)


def test_stop_on_chooses_the_early_stopping_metric(small_data):
    _, facts = scores_of(f"cnn:{FROZEN},stop_on=micro-f1", small_data)
    assert facts["best_epoch"] == max(facts["history"], key=lambda e: e["tune_score"])["epoch"]


class StartsAtBaseRates(Small):
    def make_network(self, concepts, pretrained):
        network = super().make_network(concepts, pretrained)
        torch.nn.init.constant_(network[-1].bias, -4)
        return network


@pytest.mark.parametrize(
    "spec",
    [
        f"cnn:{FROZEN},batch_size=8",
        f"multitask:{FROZEN},batch_size=8,warmup_steps=0",
        f"per-modality:{FROZEN},batch_size=8,modalities={XRAY}",
        StartsAtBaseRates(epochs=4, lr=0.005, batch_size=8),
    ],
    ids=["cnn", "multitask", "per-modality", "TorchTagger"],
)
def test_concepts_that_only_the_held_out_images_have_do_not_stop_the_training(small_data, spec):
    rare = {one.id: [f"{one.id}-{number}" for number in range(8)] for one in small_data.tune}
    data = replace(
        small_data,
        tune=[replace(one, concepts=(*one.concepts, *rare[one.id])) for one in small_data.tune],
        concepts=(*small_data.concepts, *chain(*rare.values())),
    )
    _, facts = scores_of(spec, data)
    assert min(value for key, value in facts.items() if key.startswith("best_epoch")) > 1


def test_the_adaptive_weight_moves_and_outlives_an_interruption(sample, monkeypatch):
    spec = f"multitask:{FROZEN},weight_step=0.1"
    whole = build(sample, spec).manifest.stages[0].facts
    shutil.rmtree("runs")
    after_epoch = multitask_head.MultitaskHead.after_epoch

    def interrupted(self, epoch):
        if epoch == 3:
            raise KeyboardInterrupt
        after_epoch(self, epoch)

    with monkeypatch.context() as patch:
        patch.setattr(multitask_head.MultitaskHead, "after_epoch", interrupted)
        with pytest.raises(KeyboardInterrupt):
            build(sample, spec)
    assert build(sample, spec).manifest.stages[0].facts == whole
    assert whole["modality_weights"][:2] == [0.5, 0.5]
    assert whole["modality_weights"][2] in (0.45, 0.55)


@pytest.mark.parametrize("name", ["multitask", "per-modality"])
def test_modalities_that_the_data_lacks_are_named(small_data, reporter, name):
    with pytest.raises(UsageError, match="none of C0000001"):
        scores_of(f"{name}:{FROZEN},modalities=C0000001", small_data)
    with pytest.raises(UsageError, match="each modality once"):
        registry.create("tagger", f"{name}:modalities={CT},{CT}")
    scores_of(f"{name}:{FROZEN},modalities={CT},C0000001,{UNSEEN}", small_data, reporter)
    assert "lacks: C0000001." in reporter.warnings[0]


def test_per_modality_tags_an_image_by_the_classifier_of_its_modality(small_data, reporter):
    found, facts = scores_of(
        f"per-modality:{FROZEN},modalities={XRAY},{UNSEEN}", small_data, reporter
    )
    general, _ = scores_of(f"cnn:{FROZEN}", small_data)
    xrays = replace(
        small_data,
        train=[one for one in small_data.train if XRAY in one.concepts],
        tune=[one for one in small_data.tune if XRAY in one.concepts],
    )
    options = registry.create("tagger", f"cnn:{FROZEN}")

    def specialist(folder, step):
        options.fit(xrays, folder, step)
        return np.array(list(options.score(small_data.tune, folder, step)))

    routed = general[:, [small_data.concepts.index(XRAY)]] > 0.5
    assert 0 < routed.sum() < len(routed)
    np.testing.assert_allclose(found, np.where(routed, in_step(specialist), general), atol=1e-4)
    assert facts["specialists"] == [XRAY]
    assert f"  {UNSEEN}: too few images for a classifier of its own" in reporter.notes


def test_a_final_fit_repeats_the_epochs_of_each_specialist(sample):
    build(sample, f"per-modality:{FROZEN},modalities={XRAY},{CT}", settings={"split.final": True})
    steps = [json.loads(path.read_text()) for path in Path("runs/.cache/fit").glob("*/step.json")]
    facts = [step["step"]["facts"] for step in steps if "specialists" in step["step"]["facts"]]
    final, first = sorted(facts, key=lambda one: "tune_loss" in one["history"][0])
    for suffix in ("", "_2", "_3"):
        assert "tune_loss" not in final[f"history{suffix}"][0]
        assert len(final[f"history{suffix}"]) == first[f"best_epoch{suffix}"]


def test_contrastive_assigns_the_learned_number_of_concepts(sample):
    run = build(sample, f"contrastive:text_weights=none,mixed=false,learn_k=true,{FROZEN}")
    stage = run.manifest.stages[0]
    counts = [len(cuis.split(";")) for cuis in rows(run.folder / "run.csv").values()]
    gold = [len(case.concepts) for case in draw_cases("valid")]
    assert stage.tuned["threshold"] == 0.5
    assert stage.facts["history_2"][-1]["train_loss"] < stage.facts["history_2"][0]["train_loss"]
    assert np.mean(counts) == pytest.approx(np.mean(gold), abs=0.5)


def vectors_of(data, weights, reporter=None):
    return in_step(
        lambda _, step: contrastive_head.concept_vectors("some/bert", weights, data, 0, step),
        reporter,
    )


def test_concept_vectors_are_the_centred_embeddings_of_the_names(sample, small_data, reporter):
    folder = write_text_model("bert", Path("bert").absolute())
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = [
        tokenizer(small_data.names[cui], return_tensors="pt") for cui in small_data.concepts[:-1]
    ]
    means = torch.cat([model(**one).last_hidden_state.mean(1) for one in tokens])
    expected = torch.nn.functional.normalize(means - means.mean(0))
    torch.testing.assert_close(
        vectors_of(small_data, folder, reporter)[:-1], expected, atol=1e-4, rtol=0
    )
    assert any("1 of 17 concepts have no name" in note for note in reporter.notes)
    with pytest.raises(UsageError, match=r"cui_mapping\.csv.*text_weights=none"):
        vectors_of(replace(small_data, names={}), folder)
    facts = build(sample, f"contrastive:{FROZEN},text_weights=bert").manifest.stages[0].facts
    assert (facts["weights"], facts["text_weights"]) == ("random", "local")


def test_random_concept_vectors_are_never_used_silently(small_data, reporter, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", unreachable)
    with pytest.raises(UnavailableError, match="text_weights=none"):
        vectors_of(small_data, "required")
    assert torch.equal(vectors_of(small_data, "optional", reporter), vectors_of(small_data, "none"))
    assert "RANDOM" in reporter.warnings[0]


def test_without_text_weights_no_text_model_is_said_to_start_at_random(cli, sample):
    spec = f"contrastive:{TINY},freeze=true,epochs=1,text_weights=none"
    built = cli("run", "build", "--data", sample, "--tagger", spec, "--name", "plain")
    assert "not pretrained ones: test_resnet." in built.out + built.err
    assert "bert" not in (built.out + built.err + cli("run", "show", "plain").out).lower()


def test_the_2023_recipe_is_the_union_of_the_papers_three_backbones(cli, sample):
    flags = ("--recipe", "aueb-2023-concepts", "--data", sample, "--dry-run", "--json")
    recipe = cli("run", "build", *flags).json["recipe"]
    assert [one["plugin"] for one in recipe["taggers"]] == ["effnet", "effnet-v2", "densenet"]
    assert recipe["ensemble"]["plugin"] == "union"
    papers = {"decide": "threshold", "threshold_range": [0.1, 0.7], "min_concepts": 0}
    papers |= {"loss": "bce", "stop_on": "loss", "patience": 3, "pooling": "gem"}
    assert all(papers.items() <= one.items() for one in recipe["taggers"])
