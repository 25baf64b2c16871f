"""`cnn-rnn` and `encoder-decoder`, on tiny models and images that are told apart by colour."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import clefkit
from clefkit.api import DecodingOptions, UsageError
from clefkit.loader import registry
from clefkit.nn import Backbone, kept_encoder
from clefkit.nn import sample as draw
from clefkit.nn.captioner.model import padded
from clefkit.nn.captioner.training import CaptionLoss, DecoderPolicy
from clefkit_plugins.captioners.cnn_rnn import CnnRnn
from clefkit_plugins.captioners.encoder_decoder import EncoderDecoder
from support import rows
from support.captioning import FakeTaggerRun
from support.neural_captioners import CaptionerHarness
from support.tiny_text_models import tokenizer_of, write_text_model

FAMILIES = ("gru", "gpt2", "bert")


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return CaptionerHarness(tmp_path_factory.mktemp("captioners"))


def random_memory(model, images):
    return torch.randn(images, *model.encoder.shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("beams", [1, 3])
def test_a_trained_decoder_reproduces_each_images_caption(harness, family, beams):
    found = harness.caption(harness.converged(family), beams=beams, candidates=beams)
    assert [captions[0] for captions in found] == [one.caption for one in harness.data.tune]
    assert {len(captions) for captions in found} == {beams}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_decoder_is_causal(harness, family):
    model = harness.converged(family).model()
    tokens = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 7, 10, 11]])
    first, second = model.decoder(random_memory(model, 1).expand(2, -1, -1), tokens)
    torch.testing.assert_close(first[:3], second[:3])
    assert not torch.allclose(first[3], second[3], atol=1e-3)


@pytest.mark.parametrize("has_cross_attention", [False, True])
def test_a_bert_decoder_starts_with_all_that_it_has_learned(harness, tmp_path, has_cross_attention):
    folder = write_text_model("bert", tmp_path / "bert")
    bert = transformers.BertLMHeadModel.from_pretrained(
        folder, is_decoder=True, add_cross_attention=has_cross_attention
    )
    for name, weights in bert.named_parameters():
        if "LayerNorm" in name:
            weights.data += torch.randn_like(weights)
    bert.save_pretrained(folder)
    plugin, started = EncoderDecoder(decoder_weights=folder), []
    harness.step(lambda _, step: started.append(plugin.new_decoder((3, 32), ["ct"], step)))
    tokens, image = torch.tensor([[3, 5, 6, 7]]), torch.randn(1, 3, 32)
    expected = bert(tokens, encoder_hidden_states=image if has_cross_attention else None).logits
    torch.testing.assert_close(started[0](image, tokens), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_stepping_through_reordered_rows_equals_one_pass(harness, family):
    model = harness.converged(family).model()
    memory = random_memory(model, 2)
    step, images, tokens = model.decoder.stepper(memory), torch.arange(2), torch.empty(2, 0).long()
    for parents in ([0, 1], [0, 0, 1, 1], [1, 0, 3, 3], [2, 1, 0, 3], [3, 1]):
        new = torch.arange(len(parents)) + 5 + tokens.shape[1]
        images, tokens = images[parents], torch.cat([tokens[parents], new[:, None]], dim=1)
        whole = model.decoder(memory[images], tokens)[:, -1]
        torch.testing.assert_close(step(torch.tensor(parents), new), whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gru", "gpt2"])
def test_samples_follow_the_seed_and_not_the_order_of_images(harness, family):
    run, images = harness.converged(family), harness.data.tune
    options = {"top_p": 0.99, "temperature": 3, "candidates": 4, "max_tokens": 8}
    found = harness.caption(run, **options)
    assert harness.caption(run, images[:1:-1], **options) == found[:1:-1]
    assert harness.caption(run, seed=1, **options) != found
    assert len({caption for captions in found for caption in captions}) > 12


def test_a_caption_that_was_cut_still_teaches_the_end(harness):
    run = harness.fit("gpt2", epochs=20, train_tokens=4)
    assert harness.caption(run)[:3] == [["CT:"], ["Ches"], ["Left"]]


def test_cleaned_text_is_an_option_and_empty_captions_are_left_out(harness):
    data = harness.relabelled(lambda one: "\u202f" if one.id in ("3", "27") else one.caption)
    found = harness.caption(harness.fit("gru", data, epochs=20, clean_text=True))
    assert found[:3] == [["ct numbernumber mass"], ["chest xray"], ["left lung tnumber"]]


@pytest.mark.parametrize(("family", "share"), [("gru", 0), ("gru", 0.1), ("bert", 0)])
def test_self_critical_training_raises_its_reward(harness, family, share):
    # The starting model has learned to favour `scan`, which earns nothing.
    misleading = harness.relabelled(lambda one: "lung" if int(one.id) < 6 else "scan")
    start = harness.fit(family, misleading, epochs=8)
    stage = {"loss": "scst", "cross_entropy_share": share, "epochs": 12, "train_tokens": 4}
    run = harness.fit(family, harness.relabelled(lambda _: "lung"), init=start, lr=0.003, **stage)
    rewards = [epoch["tune_score"] for epoch in run.facts["history"]]
    assert (rewards[0], max(rewards)) == (0, 1)
    assert {captions[0].lower() for captions in harness.caption(run)} == {"lung"}
    assert not run.warnings


def test_self_critical_training_keeps_a_start_that_stays_best(harness):
    start = harness.converged("gru")
    run = harness.fit("gru", init=start, loss="scst", cross_entropy_share=0.5, lr=1)
    assert run.facts["best_epoch"] == 0
    assert "No epoch of self-critical training beat @toy" in run.warnings[0]
    torch.testing.assert_close(run.model().state_dict(), start.model().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("family", ["gru", "bert"])
def test_a_sample_is_rescored_under_the_distribution_that_drew_it(harness, family):
    """The expected gradient of the log-probability is 0 only for the true distribution."""
    model = harness.fit(family, lr=1e-9).model()
    memory, draws = random_memory(model, 1), 3000
    (found,) = draw(
        model.decoder.stepper(memory),
        [range(draws)],
        model.vocabulary,
        DecodingOptions(max_tokens=2),
    )
    firsts = padded([one.tokens[:1] for one in found])
    assert family == "gru" or len(firsts.unique()) > 50
    DecoderPolicy(model, memory, None).log_probs(firsts[:, None].tolist()).mean().backward()
    bias = next(
        value
        for value in model.decoder.parameters()
        if value.shape == model.vocabulary.banned.shape and value.grad is not None
    )
    assert bias.grad.abs().max() < 0.025
    assert not bias.grad[model.vocabulary.banned].any()
    assert bias.grad[model.vocabulary.end] == 0


@pytest.mark.parametrize("family", ["gru", "bert"])
def test_concept_guidance_is_plain_search_at_0_and_else_brings_in_a_concept(harness, family):
    # The images do not show the mass, and most captions lack it.
    data = harness.relabelled(lambda one: f"Chest {'mass' if int(one.id) < 9 else 'scan'}.")
    run, found = harness.fit(family, data, epochs=12), [("C1",), (), ("C9",), ("C9", "C1"), (), ()]
    tags, wide = FakeTaggerRun(data, found, {"C1": "Mass"}), {"beams": 3, "candidates": 3}
    plain = harness.caption(run, **wide)
    assert harness.caption(run, concepts=tags, concept_weight=0, **wide) == plain
    # So small a model takes `mass` and `scan` for near synonyms, and so the weight must be high.
    guided = harness.caption(run, concepts=tags, concept_weight=0.999, **wide)
    for concepts, before, after in zip(found, plain, guided, strict=True):
        assert "mass" not in before[0]
        if "C1" in concepts:
            assert "mass" in after[0]
        else:
            assert after == before


@pytest.mark.parametrize(("names", "message"), [({"C1": "Spleen"}, "share no training image")])
def test_concepts_that_cannot_guide_are_refused(harness, names, message):
    with pytest.raises(UsageError, match=message):
        harness.caption(harness.converged("gru"), concepts=FakeTaggerRun(harness.data, [], names))


def test_init_takes_the_design_of_its_run_and_learns_new_words(harness):
    defaults = {"hidden": 256, "embedding": 256, "backbone": "efficientnet_b0"}
    data = harness.relabelled(lambda one: one.caption.replace("Chest", "Pelvic"))
    run = harness.fit("gru", data, init=harness.converged("gru"), epochs=12, **defaults)
    assert harness.caption(run) == [[one.caption] for one in data.tune]
    assert run.model().decoder.network.gru.hidden_size == 32


def test_the_l2_term_is_half_the_squared_weights_in_training_only(harness):
    model = harness.fit("gru", dropout=0, l2=0.2).model()
    batch = {"targets": padded([[5, 1]]), "positions": None, "inputs": random_memory(model, 1)}
    loss = CaptionLoss(model, 2, None)
    squares = sum(weights.square().sum() for weights in model.parameters())
    torch.testing.assert_close(loss.train()(**batch) - loss.eval()(**batch), 0.1 * squares)


def test_stopping_on_a_metric_ignores_the_decoding_options(harness):
    options = {"epochs": 40, "patience": 6, "stop_on": "rouge1"}
    facts = harness.fit("gru", **options).facts
    assert facts["history"][facts["best_epoch"] - 1]["tune_score"] == 1
    assert len(facts["history"]) == facts["best_epoch"] + 6
    assert harness.fit("gru", top_k=9, max_tokens=1, **options).facts == facts


@pytest.mark.parametrize("freeze", [True, False])
def test_only_an_unfrozen_backbone_changes(harness, freeze):
    run = harness.fit("gpt2", freeze=freeze, pool_to=None, rotate=30, short_side=40)
    used, start = (
        Backbone.load(kept_encoder(one.folder)).state_dict()
        for one in (run, harness.converged("gpt2"))
    )
    assert all(torch.equal(used[key], start[key]) for key in used) == freeze
    encoder = run.model().encoder.train()
    assert encoder.backbone.training != freeze
    assert harness.caption(run, max_tokens=5) == harness.caption(run, max_tokens=5)


def test_a_frozen_backbone_is_standardised_with_augmentation_too(harness):
    cached, running = (harness.fit("gru", brightness=change).model().encoder for change in (0, 0.1))
    assert running.backbone is not None
    torch.testing.assert_close(running.centre, cached.centre, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(running.spread, cached.spread, atol=1e-4, rtol=1e-2)


def test_the_design_of_a_users_decoder_keeps_its_types(harness, tmp_path):
    class Sized(CnnRnn):
        design = (*CnnRnn.design, "sizes")
        sizes: tuple[int, ...] = (1,)

    Sized(sizes=(2, 3))._store_design(tmp_path)
    assert Sized()._stored_design(tmp_path)["sizes"] == (2, 3)


def test_the_crop_is_random_in_training_and_central_otherwise(harness):
    wide = np.zeros((40, 120, 3), dtype=np.uint8) + np.arange(120, dtype=np.uint8)[:, None]
    Image.fromarray(wide).save("wide.png")
    images = [replace(harness.images[0], path=Path("wide.png")), harness.images[1]]
    encoder = harness.fit("gpt2", short_side=40).model().encoder
    seen = []
    encoder.backbone.register_forward_pre_hook(lambda _, pixels: seen.append(pixels[0][0, 0, 0]))
    for training in (False, True, True, True, True):
        encoder.train(training)(**encoder.loader(images, None)([0, 1]))
    assert seen[0].tolist() == list(range(44, 76))
    assert len({int(row[0]) for row in seen[1:]}) > 1


@pytest.mark.parametrize(("pool_to", "vectors"), [(1, 2), (2, 5), (None, 17)])
def test_cached_vectors_equal_those_of_a_running_backbone(harness, pool_to, vectors):
    vit = {"backbone": "test_vit", "image_size": 64, "pool_to": pool_to}
    run, found = harness.fit("bert", **vit), []
    running = run.plugin.model_copy(update={"freeze": False})._load_model(run.folder).eval()
    for encoder in (run.model().encoder, running.encoder):
        harness.step(
            lambda _, step, e=encoder: found.append(e(**e.loader(harness.images, step)([7, 2])))
        )
    assert found[0].shape == (2, vectors, 64)
    torch.testing.assert_close(*found, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gru", {"stop_on": "f1"}, "does not score captions"),
        ("gru", {"stop_on": "rogue1"}, "rouge1"),
        ("gpt2", {"pool_to": 9}, "more than the backbone's 1 patches"),
        ("gpt2", {"short_side": 20}, "less than the 32 px"),
        ("bert", {"max_tokens": 600}, "509 at most"),
        ("gru", {"init": "gpt2"}, "no model like 'cnn-rnn'"),
    ],
)
def test_a_wrong_option_is_named_before_training(harness, family, options, message):
    if "init" in options:
        options = options | {"init": harness.converged(options["init"])}
    with pytest.raises(UsageError, match=message):
        harness.fit(family, **options)


def test_a_decoder_that_would_ignore_the_image_is_refused(harness, tmp_path):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=257, num_hidden_layers=1, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "llama")
    tokenizer_of("gpt2").save_pretrained(tmp_path / "llama")
    with pytest.raises(UsageError, match="cannot be given cross-attention"):
        harness.fit("gpt2", decoder_weights=tmp_path / "llama")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("loss=scst", "init=@RUN"),
        ("reward=bleu", "only with loss=scst"),
        ("candidates=4", "as many beams"),
        ("temperature=0.5", "top_k or top_p"),
        ("min_tokens=9,max_tokens=8", "above max_tokens"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        registry.create("captioner", f"cnn-rnn:{options}")


def test_runs_chain_from_a_tagger_to_a_self_critical_stage(sample, cli):
    def build(name, *arguments):
        result = cli("run", "build", "--data", sample, "--name", name, *arguments)
        assert result.code == 0, result.err
        return clefkit.open_run(name)

    build("tags", "--tagger", "cnn:backbone=test_resnet,weights=none,image_size=32,epochs=1")
    spec = "cnn-rnn:encoder=@tags,hidden=32,embedding=32,epochs=4,lr=0.02"
    first = build("first", "--captioner", spec)
    assert first.scores.scores["rouge1"] > first.scores.baseline.valid["rouge1"]
    beams = build("beams", "--captioner", f"{spec},beams=2,max_tokens=5,concepts=@tags")
    assert beams.manifest.stages[0].fit_key == first.manifest.stages[0].fit_key
    assert rows(beams.folder / "run.csv") != rows(first.folder / "run.csv")
    wrong = cli("run", "build", "--data", sample, "--captioner", f"{spec},concepts=@first")
    assert (wrong.code, "needs a run of taggers" in wrong.err) == (2, True)

    stage = "cnn-rnn:init=@first,loss=scst,reward=cider,epochs=1,train_tokens=12,batch_size=64"
    last = build("last", "--captioner", stage)
    assert clefkit.validate(last.upload).valid
    for kind in ("predict", "shared-backbone", "shared-features"):
        shutil.rmtree(Path("runs/.cache") / kind)
    assert cli("run", "predict", "last", sample / "test", "--out", "again.csv").code == 0
    assert rows("again.csv") == rows(last.folder / "submission.csv")
