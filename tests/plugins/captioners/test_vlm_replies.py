"""`vlm` with models that think, or that wrap their captions."""

import shutil

import pytest
import torch

from clefkit.api import ClefkitError, UsageError
from clefkit.nn.rewards.scorers import Scorers
from clefkit_plugins.captioners.vlm import decoding
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat
from support.vlm import VlmHarness

SWITCHED = (
    "{% if enable_thinking is defined and enable_thinking is false %}"
    "{{ '<think>\\n\\n</think>\\n\\n' }}{% else %}{{ '<think>\\n' }}{% endif %}"
)
ALWAYS = "{{ '<think>\\n' }}"
MARKS = ["<think>", "</think>", "<unused94>", "<unused95>", "<channel|>"]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return VlmHarness(tmp_path_factory.mktemp("vlm"))


def thinking_model(harness, opening):
    """Return a model whose prompt ends in `opening`, and whose marks are special tokens."""
    model, processor = harness.model_and_processor("qwen")
    processor.tokenizer.add_tokens(MARKS, special_tokens=True)
    processor.chat_template += f"{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    return model, processor


def saved(harness, opening, folder):
    shutil.copytree(harness.checkpoint("qwen"), folder)
    thinking_model(harness, opening)[1].save_pretrained(folder)
    return folder


@pytest.fixture
def scripted(harness, monkeypatch, tmp_path):
    """Return a function that makes a plugin whose model means to write a given reply."""
    tokenizer = thinking_model(harness, "")[1].tokenizer

    def make(reply, **options):
        script = tokenizer(f"{reply}<|im_end|>")["input_ids"]
        marks = tokenizer.convert_tokens_to_ids(MARKS)

        def step(self, parents, tokens):
            """A banned mark gives way to the token after it."""
            at = getattr(self, "at", 0)
            logits = torch.full((len(parents), len(tokenizer)), -50.0)
            logits[:, script[min(at, len(script) - 1)]] = 10
            if at < len(script) and script[at] in marks:
                logits[:, script[at := at + 1]] = 0
            self.at = at + 1
            return logits

        monkeypatch.setattr(decoding._Stepper, "__call__", step)
        folder = saved(harness, "", tmp_path / "model")
        return harness.plugin("qwen", weights=folder, max_tokens=60, no_repeat_ngram=0, **options)

    return make


@pytest.mark.parametrize(
    ("opening", "ending"),
    [
        (SWITCHED, "assistant\n<think>\n\n</think>\n\n"),
        (ALWAYS, "assistant\n<think>\n\n</think>\n\n"),
        ("{{ '<|channel>thought\\n' }}", "assistant\n<|channel>thought\n<channel|>"),
        ("<unused94>thought", "assistant\n<unused94>thought<unused95>"),
        ("<think></think>", "assistant\n<think></think>"),
    ],
)
def test_a_prompt_never_ends_inside_thinking_in_training_or_decoding(harness, opening, ending):
    model, processor = thinking_model(harness, opening)
    prompt_format, picture = PromptFormat(processor, model), harness.pictures[:1]
    [prompt] = prompt_format.generation_inputs(picture, ["What do you think"], 5)["input_ids"]
    assert processor.tokenizer.decode(prompt).endswith(ending)
    reply = [*prompt_format.encode("CT")[0], prompt_format.end]
    [example] = prompt_format.training_inputs(picture, ["What do you think"], [reply])["input_ids"]
    assert example.tolist() == prompt.tolist() + reply[:-1]


def test_verbatim_leaves_the_template_as_it_is(harness):
    model, processor = thinking_model(harness, SWITCHED)
    prompt_format = PromptFormat(processor, model, verbatim=True)
    [prompt] = prompt_format.generation_inputs(harness.pictures[:1], ["?"], 5)["input_ids"]
    assert processor.tokenizer.decode(prompt).endswith("assistant\n<think>\n")


def test_a_model_that_always_thinks_must_be_fine_tuned(harness, tmp_path):
    harness.fit(harness.plugin("qwen", weights=saved(harness, SWITCHED, tmp_path / "switched")))
    always = saved(harness, ALWAYS, tmp_path / "always")
    with pytest.raises(UsageError, match=r"always thinks.*finetune=lora"):
        harness.fit(harness.plugin("qwen", weights=always))


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        ("# Description\n\n**Chest CT.**\n\nLet me know!", {}, ["Chest CT."]),
        ("Caption:\n\nChest CT.", {"verbatim": True}, ["Caption: Chest CT."]),
        ("[THINK]It is round.[/THINK]Chest CT.", {}, ["Chest CT."]),
        ("> 50% stenosis.", {}, ["> 50% stenosis."]),
        ("<think>It is round.", {}, []),
        ("It is round.</think>Chest CT.", {"top_k": 1, "candidates": 2}, []),
        ("<unused94>It is round.<unused95>Chest CT.", {}, []),
    ],
)
def test_only_the_caption_is_offered_and_failures_are_counted(
    harness, scripted, reply, options, expected
):
    plugin, warnings = scripted(reply, **options), harness.cache.reporter.warnings
    warnings.clear()
    assert harness.caption(plugin, harness.fit(plugin).folder) == [expected] * 3
    count = 3 * plugin.candidates
    warned = f"{count} of {count} replies of the model had no clear caption ({count} thinking)"
    assert any(warned in warning for warning in warnings) == (not expected)


def test_a_model_that_only_thinks_stops_after_the_first_images(harness, scripted):
    plugin = scripted("<think>Hm.")
    with pytest.raises(ClefkitError, match=r"20 of 20 replies .* thinks before it answers"):
        harness.caption(plugin, harness.fit(plugin).folder, harness.images * 2)


def test_thinking_earns_no_reward(harness, scripted, monkeypatch):
    scored, score = [], Scorers.score

    def record(self, weights, examples, texts, *dtype):
        scored.extend(texts)
        return score(self, weights, examples, texts, *dtype)

    monkeypatch.setattr(Scorers, "score", record)
    harness.fit(scripted("<think>CT", finetune="lora", loss="scst", reward="rouge1"))
    assert set(scored) == {""}
    assert any("replies in training had no" in one for one in harness.cache.reporter.warnings)
