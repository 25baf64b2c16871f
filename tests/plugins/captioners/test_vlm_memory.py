"""What fits `vlm` on a small GPU: 16-bit and quantised weights, recomputing, sized batches."""

import gc
import json
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from transformers import GenerationMixin

import clefkit
from clefkit.api import ClefkitError, UnavailableError, UsageError
from clefkit.loader import registry
from clefkit.nn import batching
from clefkit.nn.rewards import training
from clefkit.nn.training import loop
from clefkit.tasks import TASKS
from clefkit_plugins.captioners.vlm import decoding, loading
from clefkit_plugins.captioners.vlm import plugin as vlm
from clefkit_plugins.captioners.vlm.decoding import VlmGenerator
from clefkit_plugins.captioners.vlm.losses import ReplyLoss
from clefkit_plugins.captioners.vlm.plugin import Vlm
from clefkit_plugins.captioners.vlm.prompt_format import PromptFormat
from clefkit_plugins.captioners.vlm.training import check_causal
from support import python
from support.tiny_vlms import FAMILIES
from support.vlm import VlmHarness

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
STORED_AS = {"4bit": torch.uint8, "8bit": torch.int8}
BRIEF = {"prompt": "?", "max_tokens": 3}


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return VlmHarness(tmp_path_factory.mktemp("vlm"))


@pytest.fixture
def loads(monkeypatch):
    """The dtype and `quantize` of each load of a model."""
    seen, load = [], loading.load_model

    def spy(folder, dtype, quantize="none"):
        seen.append((dtype, quantize))
        return load(folder, dtype, quantize)

    monkeypatch.setattr(loading, "load_model", spy)
    return seen


@pytest.fixture
def trained(monkeypatch):
    """The dtypes of the trained weights, and those of the frozen ones."""
    dtypes, train = {True: set(), False: set()}, training.train

    def spy(loss, **arguments):
        for weight in loss.parameters():
            dtypes[weight.requires_grad].add(weight.dtype)
        train(loss, **arguments)

    monkeypatch.setattr(training, "train", spy)
    return dtypes[True], dtypes[False]


def loss_on_an_image(harness, model, processor):
    prompt_format = PromptFormat(processor, model)
    reply = [*prompt_format.encode("Chest X-ray")[0], prompt_format.end]
    inputs = prompt_format.training_inputs(harness.pictures[:1], ["?"], [reply])
    loss = ReplyLoss(model, len(reply)).eval()
    return loss(**{key: value.to(model.device) for key, value in inputs.items()})


@pytest.mark.parametrize(
    ("family", "precision", "quantize"),
    [
        ("blip", "bf16", "none"),
        ("qwen3", "fp16", "none"),
        ("qwen3", "fp16", "4bit"),
        ("qwen2.5", "bf16", "8bit"),
    ],
)
def test_adapters_train_in_fp32_on_a_smaller_base_and_it_is_never_loaded_larger(
    harness, loads, trained, family, precision, quantize
):
    options = {"precision": precision, "quantize": quantize, "recompute": True, **BRIEF}
    plugin = harness.plugin(family, finetune="lora", epochs=2, **options)
    step = harness.fit(plugin)
    first, second = (epoch["tune_loss"] for epoch in step.facts["history"])
    assert second < first
    assert trained == ({torch.float32}, {DTYPES[precision], STORED_AS.get(quantize)} - {None})
    assert all(caption for (caption,) in harness.caption(plugin, step.folder))
    assert loads == [(DTYPES[precision], quantize)] * 2


def test_a_whole_model_trains_from_fp32_weights_after_its_trial_copy_is_freed(
    harness, trained, monkeypatch
):
    models, load = [], loading.load_model

    def spy(*arguments):
        assert all(one() is None for one in models)
        model = load(*arguments)
        models.append(weakref.ref(model.get_input_embeddings().weight))
        return model

    monkeypatch.setattr(loading, "load_model", spy)
    step = harness.fit(harness.plugin("smolvlm", finetune="whole", precision="bf16", **BRIEF))
    assert len(models) == 2
    assert trained == ({torch.float32}, set())
    assert step.precision == {"model": "bf16"}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_prompted_in_fp16_and_4_bits(harness, family):
    plugin = harness.plugin(family, precision="fp16", quantize="4bit", beams=2, **BRIEF)
    step = harness.fit(plugin)
    assert step.precision == {"model": "fp16"}
    assert all(caption for (caption,) in harness.caption(plugin, step.folder))


def test_an_overflow_in_fp16_is_refused_before_training_and_in_prediction(
    harness, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "train", None)
    source = shutil.copytree(harness.checkpoint("gemma"), tmp_path / "large")
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if "post_feedforward_layernorm" in name]:
        tensors[name] = torch.full_like(tensors[name], 6e4)  # It fits in fp16; its output does not.
    save_file(tensors, source / "model.safetensors")
    plugin = harness.plugin("gemma", weights=source, precision="bf16", **BRIEF)
    folder, in_fp16 = harness.fit(plugin).folder, plugin.model_copy(update={"precision": "fp16"})
    assert len(harness.caption(plugin, folder)) == 3
    with pytest.raises(ClefkitError, match=r"^The model's logits .* precision=fp32"):
        harness.fit(in_fp16.model_copy(update={"finetune": "whole"}))
    with pytest.raises(ClefkitError, match="precision=fp32"):
        harness.caption(in_fp16, folder)


@pytest.mark.parametrize("quantize", STORED_AS)
@pytest.mark.parametrize("family", ["smolvlm", "qwen3", "gemma"])
def test_all_but_the_image_encoder_and_the_head_is_quantised_and_passes_gradients_on(
    harness, family, quantize
):
    def gradient(model, processor):
        embeddings = model.get_input_embeddings().weight
        return torch.autograd.grad(loss_on_an_image(harness, model, processor), embeddings)[0]

    model, processor = harness.model_and_processor(family, quantize=quantize)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            kept = "vision" in name or "visual" in name or name == "lm_head"
            assert layer.weight.dtype == (torch.float32 if kept else STORED_AS[quantize]), name
    with torch.no_grad():  # As in a trial caption, after which the model must still train.
        loss_on_an_image(harness, model, processor)
    exact = gradient(*harness.model_and_processor(family))
    error = (gradient(model, processor) - exact).norm() / exact.norm()
    assert 0 < error < {"4bit": 0.5, "8bit": 0.05}[quantize]


@pytest.mark.parametrize("quantize", STORED_AS)
def test_quantised_lora_checkpoints_only_its_adapters_and_resumes_exactly(
    harness, quantize, monkeypatch
):
    plugin = harness.plugin("smolvlm", finetune="lora", quantize=quantize, epochs=2, **BRIEF)
    whole, saved = harness.fit(plugin), []

    def save_and_crash(path, *state, save=loop.save_checkpoint):
        save(path, *state)
        saved.extend(name for name in load_file(path) if name.startswith(("model/", "best/")))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "save_checkpoint", save_and_crash)
        with pytest.raises(KeyboardInterrupt):
            harness.fit(plugin, key=quantize)
    assert {"lora_" in name for name in saved} == {True}
    assert harness.fit(plugin, key=quantize).facts["history"] == whole.facts["history"]


def test_quantize_is_refused_where_it_cannot_work(harness, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="use finetune=lora"):
        registry.create("captioner", "vlm:finetune=whole,quantize=4bit")
    loading.save(*harness.model_and_processor("smolvlm", quantize="8bit"), tmp_path / "int8")
    with pytest.raises(ClefkitError, match="quantised already"):
        loading.load_model(tmp_path / "int8", torch.float32, "4bit")
    monkeypatch.setattr(vlm, "find_spec", lambda name: None)
    monkeypatch.setattr(loading, "download", None)
    with pytest.raises(UnavailableError, match="pip install bitsandbytes"):
        harness.fit(Vlm(quantize="4bit"))


def test_importing_bitsandbytes_asks_the_hub_for_no_kernel(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/kernels.py").write_text("print('imported')")
    script = (
        "from clefkit_plugins.captioners.vlm.loading import import_bitsandbytes\n"
        "import sys; assert 'bitsandbytes' not in sys.modules; sys.path.insert(0, 'site')\n"
        "sys.modules.pop('kernels', None)  # transformers has imported the real one.\n"
        "import_bitsandbytes(); print('bitsandbytes' in sys.modules); import kernels"
    )
    result = python("-c", script)
    assert (result.stdout.split(), result.stderr) == (["True", "imported"], "")


def test_weights_too_large_for_the_gpu_get_the_remedy(harness, monkeypatch):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(loading, "from_pretrained", run_out)
    with pytest.raises(ClefkitError, match="Use quantize=4bit"):
        harness.model_and_processor("blip")


@pytest.mark.parametrize("family", ["smolvlm", "qwen2.5"])
def test_recompute_keeps_no_activation_of_a_frozen_image_encoder(harness, family):
    kept = set()

    def record(layer, _, output):
        if "Vision" in type(layer).__name__ and isinstance(output, torch.Tensor):
            kept.add(output.requires_grad)

    with register_module_forward_hook(record):
        step = harness.fit(harness.plugin(family, finetune="lora", recompute=True, **BRIEF))
    assert kept == {False}
    tensors = load_file(step.folder / "adapter/adapter_model.safetensors")
    assert all(tensor.any() for tensor in tensors.values())


@pytest.fixture(scope="module")
def fitted(harness):
    return harness.fit(harness.plugin("smolvlm", finetune="lora", **BRIEF)).folder


def adapted(harness, adapter, *how):
    model, processor = harness.model_and_processor("smolvlm", *how)
    return loading.apply_adapters(model, adapter), processor


@pytest.mark.parametrize("dtype", [torch.float32, *DTYPES.values()])
def test_adapters_are_merged_with_one_rounding(harness, fitted, dtype):
    model, _ = adapted(harness, fitted / "adapter", dtype)
    base, _ = harness.model_and_processor("smolvlm", dtype)
    assert model.state_dict().keys() == base.state_dict().keys()
    tensors, name = load_file(fitted / "adapter/adapter_model.safetensors"), "mlp.up_proj"
    name = f"model.text_model.layers.0.{name}"
    a, b = (tensors[f"base_model.model.{name}.lora_{one}.weight"] for one in "AB")
    expected = (base.get_submodule(name).weight.cpu().float() + b @ a * 2).to(dtype)
    assert torch.equal(model.get_submodule(name).weight.cpu(), expected)


def test_adapters_on_quantised_weights_stay_unmerged_in_fp32(harness, fitted):
    model, processor = adapted(harness, fitted / "adapter", torch.bfloat16, "4bit")
    types = {weight.dtype for name, weight in model.named_parameters() if "lora_" in name}
    assert types == {torch.float32}
    base, _ = harness.model_and_processor("smolvlm", torch.bfloat16, "4bit")
    assert loss_on_an_image(harness, model, processor) < loss_on_an_image(harness, base, processor)


def test_a_fitted_folder_holds_no_path_of_this_machine(harness, fitted):
    config = json.loads((fitted / "adapter/adapter_config.json").read_text())
    assert (fitted / "adapter" / config["base_model_name_or_path"]).samefile(fitted / "model")
    for file in fitted.rglob("*.*"):
        assert bytes(harness.root) not in file.read_bytes(), file


def test_batches_grow_only_on_a_gpu_by_default_and_shrink_on_failure(harness, fitted, monkeypatch):
    def sizes(fits=999, **options):
        tried = []

        def generate(_, images, *__):
            tried.append(len(images))
            if len(images) > fits:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return [[]] * len(images)

        monkeypatch.setattr(VlmGenerator, "generate", generate)
        assert len(harness.caption(harness.plugin("smolvlm", **options), fitted, images)) == 30
        return tried

    images = harness.images * 2
    monkeypatch.setattr(batching, "best_device", lambda: torch.device("cpu"))
    assert sizes() == [8, 8, 8, 6]
    assert sizes(predict_batch=20, fits=10) == [20, 10, 10, 10]
    monkeypatch.setattr(batching, "best_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(batching, "_items_that_fit", lambda last: 999)
    monkeypatch.setattr(decoding, "_LARGEST_BATCH", 16)
    assert sizes() == [8, 16, 6]
    assert sizes(predict_batch=10) == [10, 10, 10]


def test_each_process_loads_onto_its_own_card(monkeypatch):
    asked = {}
    monkeypatch.setattr(loading, "best_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(
        loading, "_read_model", lambda *_, **options: asked.update(options) or torch.nn.Module()
    )
    loading.load_model("model", torch.bfloat16)
    assert asked["device_map"] == {"": torch.device("cuda", 3)}


def test_a_model_in_4_bits_is_freed_without_the_garbage_collector(harness):
    def load():
        return loading.load_model(harness.checkpoint("smolvlm"), torch.float32, "4bit")

    load()  # A library's first import can leave a cycle of its own.
    gc.disable()
    try:
        weights = [weakref.ref(one) for one in load().parameters() if one.dtype == torch.uint8]
        assert weights
        assert all(weight() is None for weight in weights)
    finally:
        gc.enable()


def test_outliers_in_8_bits_are_not_taken_for_a_model_that_sees_ahead(harness):
    source = harness.checkpoint("smolvlm")
    model = loading.load_model(source, torch.float32, "8bit")
    states = [layer.state for layer in model.modules() if hasattr(layer, "state")]
    for state in states:
        state.threshold = 2.5  # A tiny model has no activations as large as the usual 6.
    prompt_format = PromptFormat(loading.load_processor(source), model)
    check_causal(ReplyLoss(model, 1), prompt_format)
    assert {state.threshold for state in states} == {2.5}


def test_the_parts_of_a_split_share_one_load_of_the_model(harness, sample, loads, monkeypatch):
    spec = f"vlm:weights={harness.checkpoint('blip')},max_tokens=1,precision=bf16"
    run = clefkit.build_run(clefkit.Recipe(data=sample, captioners=[spec]))
    monkeypatch.setitem(TASKS, "captions", replace(TASKS["captions"], images_per_part=5))
    parts, caption = [], Vlm.caption
    monkeypatch.setattr(Vlm, "caption", lambda *given: parts.append(1) or caption(*given))
    loads.clear()
    clefkit.predict(run, sample / "test", out="again.csv")
    assert len(parts) > 1
    assert loads == [(torch.bfloat16, "none")]


def test_decoding_advances_the_inputs_without_a_private_method(harness, fitted, monkeypatch):
    monkeypatch.delattr(GenerationMixin, "_update_model_kwargs_for_generation", raising=False)
    assert len(harness.caption(harness.plugin("smolvlm", beams=2, **BRIEF), fitted)) == 3
