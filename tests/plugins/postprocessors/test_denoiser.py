"""The denoiser and the text models under it, on tiny random checkpoints."""

import shutil
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

from clefkit.api import ClefkitError, Example, FittedModel, Predictions, TrainingData, UsageError
from clefkit.nn import Source, autocast, best_device
from clefkit.nn.text.models import TextModel, fetch_text_model
from clefkit.nn.text.seq2seq import Seq2Seq
from clefkit.store.steps import StepCache
from clefkit_plugins.postprocessors.denoiser import ClinicalBart, ClinicalT5, Denoiser
from support import Recorder, rows
from support.captioning import ToyRun, in_a_step
from support.tiny_text_models import write_text_model

FIXES = {"ct ct": "CT: 3.5", "ray of the the": "X-ray", "9": "±7°"}
EXAMPLES = [
    Example(id=str(at), path=Path(), digest=str(at), caption=caption)
    for at, caption in enumerate([*FIXES.values()] * 9)
]
DATA = TrainingData(train=EXAMPLES[:24], tune=EXAMPLES[24:])
# In another order than the examples, so that pairing them by position would fail.
DRAFTS = Predictions(images=EXAMPLES[::-1], labels=([*FIXES] * 9)[::-1])
FAMILIES = ["bart", "t5"]


class Harness:
    """Runs calls as cached steps, and keeps one checkpoint and trained model per family."""

    def __init__(self, root):
        self.root, self.steps, self.models = root, count(), {}
        self.cache = StepCache(root / "cache", Recorder())

    def checkpoint(self, family):
        folder = self.root / family
        return folder if folder.exists() else write_text_model(family, folder)

    def step(self, work):
        return self.cache.run("test", {"step": next(self.steps)}, work)

    def call(self, work):
        results = []
        self.step(lambda _, context: results.append(work(context)))
        return results[0]

    def fit(self, plugin, data=DATA):
        return self.step(lambda folder, context: plugin.fit(data, DRAFTS, folder, context))

    def trained(self, family):
        if family not in self.models:
            plugin = Denoiser(
                weights=self.checkpoint(family), lr=0.01, epochs=20, patience=20, batch_size=6
            )
            self.models[family] = plugin, self.fit(plugin).folder
        return self.models[family]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return Harness(tmp_path_factory.mktemp("denoiser"))


def revise(plugin, folder, drafts, reporter=None, **options):
    predictions = Predictions(images=EXAMPLES[: len(drafts)], labels=drafts)
    plugin = plugin.model_copy(update=options)
    return in_a_step(lambda context: list(plugin.revise(predictions, folder, context)), reporter)


def load(plugin, folder):
    return plugin._load(folder / "rewriter").to(best_device())


def generate(plugin, seq2seq, drafts, context):
    """Decode with a model that the test has changed, in place of the stored one."""
    context.load_once("model", lambda: seq2seq)
    return plugin.write_from([Source((draft,)) for draft in drafts], Path(), context)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{"beams": 1}, {"beams": 3}, {"top_k": 1}])
def test_it_turns_each_draft_into_its_caption_and_stops(harness, family, options):
    drafts = [*FIXES, *reversed(FIXES)]
    assert revise(*harness.trained(family), drafts, **options) == [FIXES[one] for one in drafts]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_training_and_decoding_agree_with_the_librarys_own_loss(harness, family):
    plugin = Denoiser(weights=harness.checkpoint(family))
    seq2seq = harness.call(plugin._starting_model)
    tokenizer = seq2seq.tokenizer
    sources = [tokenizer.encode(text) for text in ("ct", "the left lung shows a mass")]
    targets = [[*tokenizer.encode(text), tokenizer.end_id] for text in ("Q", "Chest X-ray")]
    ours = seq2seq.log_likelihood(sources, targets)
    for row, (source, target) in enumerate(zip(sources, targets, strict=True)):
        labels = torch.tensor([tokenizer.frame(target[:-1], 99)])
        logits = seq2seq.model(torch.tensor([tokenizer.frame(source, 99)]), labels=labels).logits
        expected = logits.log_softmax(2).gather(2, labels[..., None]).flatten()[-len(target) :]
        assert ours[row].item() == pytest.approx(expected.sum().item(), abs=1e-3)
        # One token at a time, the model cannot see the future. The rows swap at every step.
        step, swap = seq2seq.decoder_step(sources), torch.tensor([1, 0])
        for at, (last, token) in enumerate(zip([0, *target], target, strict=False)):
            scores = step(swap, torch.tensor([last, last])).log_softmax(1)
            assert abs(scores[(row + at + 1) % 2, token] - expected[at]) < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_biased_towards_special_tokens_still_writes_a_word(harness, family):
    plugin, folder = harness.trained(family)
    seq2seq = load(plugin, folder)
    tokenizer = seq2seq.tokenizer
    bias = torch.zeros(seq2seq.model.config.vocab_size)
    bias[[tokenizer.end_id, tokenizer.pad_id, tokenizer.mask_id]] = 100
    seq2seq.model.lm_head.register_forward_hook(lambda _, __, logits: logits + bias)
    drafts = ("", "肺", "ct ct")
    for caption in in_a_step(lambda context: list(generate(plugin, seq2seq, drafts, context))):
        assert any(map(str.isalnum, caption))


def test_a_sample_depends_on_its_own_draft_and_the_seed_alone(harness, monkeypatch):
    trained, sampling = harness.trained("t5"), {"top_p": 1.0, "temperature": 5.0, "max_tokens": 8}
    together = revise(*trained, [*FIXES], **sampling)
    assert revise(*trained, [*FIXES], **sampling, seed=1) != together
    monkeypatch.setattr("clefkit.nn.text.seq2seq._HYPOTHESES_PER_BATCH", 2)
    assert revise(*trained, [*reversed(FIXES)], **sampling) == together[::-1]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_decodes_at_its_precision_and_leaves_the_caller_out_of_it(harness, family, dtype):
    plugin, folder = harness.trained(family)
    seq2seq, seen = load(plugin, folder), set()
    seq2seq.model.lm_head.register_forward_hook(lambda _, __, logits: seen.add(logits.dtype))

    def decode(context):
        captions = generate(plugin, seq2seq, FIXES, context)
        return [(one, torch.is_autocast_enabled(best_device().type)) for one in captions]

    found = in_a_step(decode, precision="bf16" if dtype == torch.bfloat16 else "fp16")
    assert found == [(caption, False) for caption in FIXES.values()]
    assert seen == {dtype}


def test_t5_decodes_and_trains_in_fp16_with_activations_beyond_its_range(harness, monkeypatch):
    def overflowing():
        seq2seq = load(*harness.trained("t5"))
        seq2seq.model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 3e5
        return seq2seq

    def decode(precision):
        plugin, _ = harness.trained("t5")
        return in_a_step(
            lambda context: list(generate(plugin, overflowing(), FIXES, context)),
            precision=precision,
        )

    assert decode("fp16") == decode("fp32")
    with autocast(torch.float16):
        assert overflowing().log_likelihood([[5, 6]], [[7, 1]]).isfinite()
    monkeypatch.setattr("clefkit.nn.text.models.guard_against_overflow", lambda model: None)
    with pytest.raises(ClefkitError, match="precision=fp32"):
        decode("fp16")


def test_a_batch_that_does_not_fit_is_decoded_in_halves(harness, monkeypatch):
    sizes, step = [], Seq2Seq.decoder_step

    def small_device(seq2seq, sources):
        sizes.append(len(sources))
        if len(sources) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return step(seq2seq, sources)

    monkeypatch.setattr(Seq2Seq, "decoder_step", small_device)
    assert revise(*harness.trained("bart"), [*FIXES] * 2) == [*FIXES.values()] * 2
    assert sizes == [3, 1, 1, 1]


def test_the_parts_of_a_split_share_one_load(harness, monkeypatch):
    plugin, folder = harness.trained("t5")
    loads, read, loaded = [], TextModel.load, {}
    monkeypatch.setattr(TextModel, "load", lambda path: loads.append(path) or read(path))
    for draft, caption in FIXES.items():
        drafts = Predictions(images=EXAMPLES[:1], labels=[draft])
        part = partial(plugin.revise, drafts, folder)
        assert in_a_step(lambda context, part=part: [*part(context)], loaded=loaded) == [caption]
    assert len(loads) == 1


def test_a_draft_too_long_for_the_model_is_cut_with_a_warning(harness, reporter):
    assert all(revise(*harness.trained("bart"), ["ct " * 200, "9"], reporter))
    assert "1 of 2 images" in reporter.warnings[0]


def test_long_parts_of_a_source_share_the_room_and_drafts_come_first(harness, reporter):
    plugin, folder = harness.trained("bart")
    plugin, tokenizer = (
        plugin.model_copy(update={"source_tokens": 14}),
        load(plugin, folder).tokenizer,
    )

    def read(*source):
        return tokenizer.decode(*plugin._tokenize([Source(*source)], tokenizer, reporter))

    assert read(("dddd",), ("a" * 20, "bb", "c" * 9)) == "ddddaaabbccc"
    assert "less than half" in reporter.warnings.pop()
    assert read(("dddd",), ("a" * 10, "bb")) == "ddddaaaaaabb"
    assert not reporter.warnings
    assert read(("a" * 20, "b" * 20), ("hint",)) == "aaaaaabbbbbb"
    assert reporter.warnings


def test_clinical_bart_reads_fresh_noisy_references_and_then_drafts(harness, monkeypatch):
    read, likelihood = [], Seq2Seq.log_likelihood

    def spy(seq2seq, sources, targets):
        if seq2seq.training:
            read.append(sorted(map(tuple, sources)))
        return likelihood(seq2seq, sources, targets)

    monkeypatch.setattr(Seq2Seq, "log_likelihood", spy)
    options = {"pretrain_epochs": 2, "epochs": 1, "batch_size": 24}
    plugin = ClinicalBart(weights=harness.checkpoint("bart"), **options)
    tokenizer = load(plugin, harness.fit(plugin).folder).tokenizer
    first, second, last = read
    assert first != second
    assert any(tokenizer.mask_id in source for source in first)
    assert {*sum(first, ())} <= {tokenizer.mask_id, *tokenizer.encode(" ".join(FIXES.values()))}
    assert set(map(tokenizer.decode, last)) == set(FIXES)
    harness.fit(plugin)
    assert read[3:] == read[:3]


def as_run(plugin, folder):
    run = ToyRun()
    run.members = [FittedModel(plugin=plugin, folder=folder)]
    return run


def weights_in(folder):
    return load_file(folder / "rewriter/model.safetensors")


def test_init_starts_from_the_stored_weights_and_skips_the_noise(harness):
    first, folder = harness.trained("bart")
    step = harness.fit(ClinicalBart(init=as_run(first, folder), epochs=1, lr=1e-12))
    torch.testing.assert_close(weights_in(step.folder), weights_in(folder))
    assert "history_2" not in step.facts
    with pytest.raises(UsageError, match="no model like 'denoiser'"):
        harness.call(Denoiser(init=ToyRun()).prepare)


def test_stop_on_keeps_the_epoch_with_the_best_metric(harness):
    options = {"lr": 0.01, "epochs": 12, "patience": 12, "batch_size": 6, "train_tokens": 8}
    plugin = Denoiser(weights=harness.checkpoint("bart"), stop_on="rouge1", **options)
    facts = harness.fit(plugin).facts
    scores = [epoch["tune_score"] for epoch in facts["history"]]
    assert scores[0] < scores[facts["best_epoch"] - 1] == max(scores)


@pytest.mark.parametrize(("family", "loss"), [("bart", "scst"), ("t5", "grpo")])
def test_a_reward_teaches_a_caption_that_the_start_seldom_writes(harness, family, loss):
    def labelled(caption_of):
        examples = [replace(example, caption=caption_of(int(example.id))) for example in EXAMPLES]
        return TrainingData(train=examples[:24], tune=examples[24:])

    options = {"batch_size": 6, "train_tokens": 2, "patience": 9}
    first = Denoiser(weights=harness.checkpoint(family), epochs=6, lr=0.01, **options)
    start = harness.fit(first, labelled(lambda number: "l" if number < 9 else "s")).folder
    plugin = Denoiser(init=as_run(first, start), loss=loss, epochs=4, lr=0.003, **options)
    step = harness.fit(plugin, labelled(lambda _: "l"))
    assert revise(first, start, [*FIXES], beams=1) == ["s"] * 3
    assert revise(plugin, step.folder, [*FIXES], beams=1) == ["l"] * 3
    with pytest.raises(ValueError, match="refines a trained model"):
        Denoiser(loss=loss)


def test_blank_references_teach_nothing(harness):
    blank = replace(DATA, train=[replace(one, caption="\u202f") for one in DATA.train])
    with pytest.raises(ClefkitError, match="No image of the train split has a caption"):
        harness.fit(Denoiser(weights=harness.checkpoint("t5")), blank)


def test_clinical_t5_needs_a_folder_and_reads_one_in_the_old_format(harness, tmp_path):
    with pytest.raises(ValueError, match=r"PhysioNet.*weights=FOLDER"):
        ClinicalT5()
    assert ClinicalT5(init=ToyRun()).init  # That run brings the model.
    folder = shutil.copytree(harness.checkpoint("t5"), tmp_path / "Clinical-T5-Base")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    plugin = ClinicalT5(weights=folder, epochs=1, max_tokens=4)
    step = harness.fit(plugin)
    shutil.rmtree(folder)
    assert step.models == {"Clinical-T5": "local"}
    assert {path.suffix for path in step.folder.rglob("*.*")} == {".json", ".safetensors"}
    assert all(revise(plugin, step.folder, [*FIXES]))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {}, "is a gpt2 model"),
        ("bart", {"max_tokens": 500}, "max_tokens=500, but this model takes 158"),
    ],
)
def test_a_model_that_is_unsuitable_is_refused_before_training(harness, family, options, message):
    with pytest.raises(UsageError, match=message):
        harness.call(Denoiser(weights=harness.checkpoint(family), **options).prepare)


@pytest.mark.parametrize(
    ("lost", "message"),
    [("tokenizer.json", "no tokenizer files"), ("model.safetensors", "holds no weights")],
)
def test_an_incomplete_folder_is_refused(harness, tmp_path, lost, message):
    folder = shutil.copytree(harness.checkpoint("t5"), tmp_path / "model")
    (folder / lost).unlink()
    with pytest.raises(ClefkitError, match=message):
        harness.call(Denoiser(weights=folder).prepare)


def test_only_the_tensors_that_overrides_add_may_be_missing(harness, tmp_path):
    def fetch(kind, folder, **flags):
        return TextModel.load(
            harness.call(lambda context: fetch_text_model(kind, "tiny", folder, context, **flags))
        ).model

    folder = shutil.copytree(harness.checkpoint("bert"), tmp_path / "model")
    stored, key = load_file(folder / "model.safetensors"), "encoder.layer.0.output.dense.weight"
    flags = {"is_decoder": True, "add_cross_attention": True}
    decoder = fetch(AutoModelForCausalLM, folder, **flags).bert
    assert decoder.encoder.layer[0].crossattention
    for model in (decoder, fetch(AutoModel, folder)):
        assert torch.equal(model.get_parameter(key), stored[f"bert.{key}"])
    del stored[f"bert.{key}"]
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(ClefkitError, match=f"1 tensors are missing, such as bert.{key}"):
        fetch(AutoModelForCausalLM, folder, **flags)


def test_a_model_grows_to_hold_new_characters(harness, tmp_path):
    plugin, caption = Denoiser(weights=harness.checkpoint("t5")), "± µ ° < > = ²"
    started = harness.call(plugin._starting_model).text
    started.adapt_to([caption])
    started.save(tmp_path / "rewriter")
    seq2seq = load(plugin, tmp_path)
    tokens = seq2seq.tokenizer.encode(caption)
    assert seq2seq.tokenizer.decode(tokens) == caption
    assert seq2seq.log_likelihood([tokens], [tokens]).isfinite().all()


def test_a_build_runs_both_post_processors_and_new_beams_train_nothing(harness, cli, sample):
    def build(beams):
        spec = f"t5:weights={harness.checkpoint('t5')},epochs=1,max_tokens=6,beams={beams}"
        stages = ["--captioner", "constant", "--post", spec, "--post", "dedupe"]
        result = cli("run", "build", "--data", sample, "--name", f"beams{beams}", *stages)
        assert result.code == 0, result.err
        assert all(rows(f"runs/beams{beams}/submission.csv").values())
        return result.err

    assert "epoch 1/1" in build(1)
    assert "epoch 1/1" not in build(2)
