"""`vlm:weights=` a folder that peft saved."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file

import clefkit
from clefkit.api import ClefkitError, UsageError
from clefkit_plugins.captioners.vlm import loading
from clefkit_plugins.captioners.vlm.plugin import Vlm
from stored.record import write_data
from support import write
from support.vlm import VlmHarness

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return VlmHarness(tmp_path_factory.mktemp("adapters"))


def save_adapter(vlm, folder="adapter", seed=0, **options):
    """Save an adapter as a team's own training would, and beside it the merged model."""
    model, processor = vlm.model_and_processor("smolvlm")
    model.name_or_path = "some/base"
    torch.manual_seed(seed)
    targets = ["q_proj", "v_proj"]  # The image encoder has these too.
    config = LoraConfig(
        r=2, lora_alpha=64, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM"
    )
    adapted = get_peft_model(model, config)
    adapted.save_pretrained(folder, save_embedding_layers=False, **options)
    loading.save(adapted.merge_and_unload(), processor, Path("merged"))
    return Path(folder).absolute()


def captions(vlm, **options):
    plugin = Vlm(max_tokens=6, beams=1, **options)
    return vlm.caption(plugin, vlm.fit(plugin).folder)


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_it_captions_as_the_merged_model_does(vlm, safe):
    adapter, base = save_adapter(vlm, safe_serialization=safe), vlm.checkpoint("smolvlm")
    found = captions(vlm, model=str(base), weights=adapter)
    assert found == captions(vlm, weights="merged") != captions(vlm, weights=base)


def test_fine_tuning_goes_on_from_it(vlm):
    adapter, base = save_adapter(vlm), str(vlm.checkpoint("smolvlm"))
    for finetune, file, start in [
        ("lora", f"adapter/{WEIGHTS}", adapter / WEIGHTS),
        ("whole", "model/model.safetensors", "merged/model.safetensors"),
    ]:
        plugin = vlm.plugin("smolvlm", model=base, weights=adapter, finetune=finetune, lr=1e-5)
        trained, first = load_file(vlm.fit(plugin).folder / file), load_file(start)
        torch.testing.assert_close(trained, first, rtol=0, atol=1e-4)
        assert not all(trained[name].equal(first[name]) for name in first)


@pytest.mark.parametrize(
    ("family", "before"), [("qwen2.5", "model."), ("gemma", "language_model.model.")]
)
def test_the_layer_names_of_older_transformers_and_whole_modules_are_taken(vlm, family, before):
    model, _ = vlm.model_and_processor(family)
    config = LoraConfig(r=2, target_modules=r".*language.*q_proj", modules_to_save=["norm"])
    get_peft_model(model, config).save_pretrained("adapter", save_embedding_layers=False)
    today = load_file(f"adapter/{WEIGHTS}")
    old = {key.replace("model.language_model.", before): today[key] for key in today}
    assert old.keys() != today.keys()
    Path("adapter", WEIGHTS).unlink()
    save_file(old, f"adapter/{WEIGHTS}")
    base = vlm.checkpoint(family)
    plugin = vlm.plugin(family, model=base, weights="adapter", finetune="lora", lr=1e-5)
    folder = vlm.fit(plugin.model_copy(update={"precision": "fp16"})).folder
    torch.testing.assert_close(load_file(folder / "adapter" / WEIGHTS), today, rtol=0, atol=1e-3)


def test_a_run_follows_both_folders_and_then_needs_neither(vlm):
    def build(name):
        spec = "vlm:model=base,weights=adapter,max_tokens=4,beams=1,verbatim=true"
        return clefkit.build_run(clefkit.Recipe(data="data", captioners=[spec]), name=name)

    write_data(Path("data"))
    shutil.copytree(vlm.checkpoint("smolvlm"), "base")
    save_adapter(vlm)
    runs = [build("first"), build("same")]
    save_adapter(vlm, seed=1)
    runs.append(build("other-adapter"))
    write("base/README.md", "Another revision.")
    runs.append(build("other-base"))
    first, same, *others = (run.manifest.stages[0].fit_id for run in runs)
    assert first == same
    assert len({first, *others}) == 3

    further = "vlm:init=@first,finetune=lora,epochs=1,max_tokens=4,beams=1"
    clefkit.build_run(clefkit.Recipe(data="data", captioners=[further]), name="further")
    configs = Path("runs/.cache/fit").rglob("adapter_config.json")
    assert [json.loads(file.read_text())["r"] for file in configs] == 4 * [2]

    expected = clefkit.predict(runs[0], "data/train")
    clefkit.export_run(runs[0], "run.zip")
    for folder in ("base", "adapter", "runs"):
        shutil.rmtree(folder)
    assert clefkit.predict(clefkit.import_run("run.zip").run, "data/train") == expected


def test_the_adapters_own_base_and_rank_are_the_defaults(vlm):
    adapter = save_adapter(vlm)
    recipe = clefkit.Recipe(captioners=[f"vlm:weights={adapter},finetune=lora"])
    [resolved] = clefkit.preview_run(recipe).recipe.captioners
    assert (resolved["model"], resolved["lora_rank"]) == ("some/base", 2)
    with pytest.raises(UsageError, match=r"lora_rank=4 cannot be used .* lora_rank=2"):
        vlm.fit(Vlm(model=vlm.checkpoint("smolvlm"), weights=adapter, finetune="lora", lora_rank=4))


def test_an_adapter_that_does_not_fit_is_refused(vlm):
    def refuse(match, family="smolvlm"):
        with pytest.raises(ClefkitError, match=match):
            vlm.fit(Vlm(model=vlm.checkpoint(family), weights=adapter))

    adapter = save_adapter(vlm)
    refuse("(?s)cannot be applied .* trained on some/base", "qwen")
    save_file(dict(list(load_file(adapter / WEIGHTS).items())[2:]), "fewer")
    shutil.move("fewer", adapter / WEIGHTS)
    refuse("missing adapter keys")
    (adapter / WEIGHTS).unlink()
    refuse(f"has no {WEIGHTS}")
    PromptTuningConfig(num_virtual_tokens=2).save_pretrained(adapter)
    refuse("PROMPT_TUNING, and only LoRA")
    write(adapter / "adapter_config.json", json.dumps([1]))
    refuse("is not an adapter's config")
