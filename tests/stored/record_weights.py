"""Stores a run of each plugin that has weights, for `test_stored_weights.py`.

Usage, in `tests`: python -m stored.record_weights stored/weights-VERSION [RUN ...]

Run it with the code of a release. For a plugin that is new in it, or whose `revision` rose, add a
recipe and name that run, after any that it uses. Never change a folder that was recorded earlier.
Training differs between machines, so check each new run's margins: its tests must still pass with
ATEN_CPU_CAPABILITY=default and ATEN_CPU_CAPABILITY=avx2.
"""

import json
import shutil
import sys
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import torch
import transformers as hf
from safetensors.torch import save_file

import clefkit
from clefkit.store.step_files import seal_step
from stored.record import build_portable, keep_fitted
from stored.weights_data import MODALITIES, SIDE, write_data
from support.tiny_text_models import write_text_model
from support.tiny_vlms import write_vlm

VIT = "backbone=tiny/vit,weights=models/vit"
DINO = "backbone=tiny/dino,weights=models/dino"
RESNET = "backbone=tiny/resnet,weights=models/resnet"
CLIP_VIT = "backbone=open-clip:tiny/vit,weights=models/clip-vit"
CLIP_RESNET = "backbone=open-clip:tiny/resnet,weights=models/clip-resnet"
TIMM = f"backbone=test_efficientnet,weights=none,image_size={SIDE}"
NEIGHBOURS = "neighbours=1,backbone=tiny/dino,backbone_weights=models/dino"

# Taggers stop before their scores reach 0 and 1, where rounding would decide the concepts' order.
TAGGING = "epochs=15,patience=15,batch_size=8,lr=0.01,dropout=0.1"
MODAL = f"{TAGGING},hidden=8,modalities={','.join(MODALITIES)}"
# Writers go on until the caption depends on the input, and no two tokens are nearly tied.
WRITING = "epochs=60,patience=60,batch_size=8,lr=0.005,warmup_steps=0,max_tokens=32"
WRITING += ",no_repeat_ngram=0,repetition_penalty=1"
REWRITING = f"{WRITING},drafts=in-sample"
GRU = f"cnn-rnn:{DINO},{WRITING},hidden=16,embedding=16,dropout=0,clean_text=true"


def _tagger(spec):
    return {"taggers": [spec]}


def _captioner(spec):
    return {"captioners": [spec]}


def _post(spec):
    """The drafts lack capitals and stops, so a rewriter that did nothing would be noticed."""
    return {"captioners": [GRU], "post": [spec]}


RECIPES = {
    "cnn": _tagger(f"cnn:{RESNET},{TAGGING},hidden=12,8,learn_gem_power=true"),
    "cnn-frozen": _tagger(f"cnn:{VIT},{TAGGING},hidden=8,freeze=true,gem_power=2"),
    "cnn-borrowed": _tagger(f"cnn:encoder=@cnn,{TAGGING},hidden=none,freeze=true,pooling=max"),
    "effnet": _tagger(f"effnet:{TIMM},{TAGGING},hidden=8"),
    "effnet-v2": _tagger(f"effnet-v2:{CLIP_VIT},{TAGGING},hidden=8,decide=per-label"),
    "densenet": _tagger(f"densenet:{CLIP_RESNET},{TAGGING},hidden=8,pooling=mean"),
    "contrastive": _tagger(
        f"contrastive:{DINO},{TAGGING},hidden=8,freeze=true,text_weights=models/bert,"
        "temperature=0.5,mixed=true,learn_k=true"
    ),
    "knn": _tagger(f"knn:{DINO},neighbours=20,similarity_power=2"),
    "multitask": _tagger(f"multitask:{RESNET},{MODAL},warmup_steps=0,weight_step=0.1"),
    "per-modality": _tagger(f"per-modality:{VIT},{MODAL},freeze=true"),
    "cnn-rnn": _captioner(GRU),
    "cnn-rnn-guided": _captioner(f"{GRU},concepts=@cnn,concept_weight=0.9"),
    "encoder-decoder": _captioner(
        f"encoder-decoder:{DINO},{WRITING},decoder_weights=models/bert,freeze=true,pool_to=2"
    ),
    "vit-gpt2": _captioner(f"vit-gpt2:{VIT},{WRITING},decoder_weights=models/gpt2"),
    "vit-pubmedbert": _captioner(
        f"vit-pubmedbert:{VIT},{WRITING},decoder_weights=models/bert,"
        f"short_side={SIDE},image_size=24,stop_on=loss,lr_decay=0.05"
    ),
    "retrieval": _captioner(f"retrieval:{RESNET}"),
    "vlm-lora": _captioner(
        f"vlm:weights=models/smolvlm,{WRITING},finetune=lora,lora_rank=4,prompt=?,{NEIGHBOURS}"
    ),
    "denoiser": _post(f"denoiser:{WRITING},weights=models/bart"),
    "bart": _post(f"bart:{REWRITING},weights=models/bart"),
    "clinical-bart": _post(f"clinical-bart:{REWRITING},weights=models/bart,pretrain_epochs=1"),
    "t5": _post(f"t5:{REWRITING},weights=models/t5"),
    "clinical-t5": _post(f"clinical-t5:{REWRITING},weights=models/t5"),
    "synthesizer": _post(f"synthesizer:{REWRITING},weights=models/t5,{NEIGHBOURS},concepts=@cnn"),
    "fuser": {
        "captioners": [GRU, f"retrieval:{RESNET}"],
        "ensemble": f"fuser:{REWRITING},weights=models/t5",
    },
}


def _write_transformers(config, folder):
    hf.AutoModel.from_config(config).save_pretrained(folder)
    settings = {"size": SIDE, "image_mean": [0.2, 0.3, 0.4], "image_std": [0.3, 0.2, 0.25]}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def _write_open_clip(vision, folder):
    config = {"embed_dim": 4, "vision_cfg": {"image_size": SIDE, "head_width": 4, **vision}}
    tower = open_clip.CLIP(**config, text_cfg={"width": 4, "heads": 1, "layers": 1}).visual
    folder.mkdir(parents=True)
    save_file(tower.state_dict(prefix="visual."), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))


def _write_gpt2(folder):
    """Most of its size is the table of 1,024 positions."""
    short = {"n_positions": 96, "ignore_mismatched_sizes": True}
    model = hf.GPT2LMHeadModel.from_pretrained(write_text_model("gpt2", folder), **short)
    model.save_pretrained(folder)


def _write_smolvlm(folder):
    """As it comes, it would double each image's size and then halve it."""
    processor = hf.AutoProcessor.from_pretrained(write_vlm("smolvlm", folder))
    processor.image_processor.size = {"longest_edge": SIDE}
    processor.save_pretrained(folder)


_SHAPE = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_SHAPE |= {"image_size": SIDE, "patch_size": 8, "initializer_range": 0.2}
MODELS = {
    "vit": partial(_write_transformers, hf.ViTConfig(**_SHAPE, intermediate_size=16)),
    "dino": partial(_write_transformers, hf.Dinov2Config(**_SHAPE)),
    "resnet": partial(
        _write_transformers,
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 12], depths=[1, 1], layer_type="basic"),
    ),
    "clip-vit": partial(_write_open_clip, {"patch_size": 8, "width": 8, "layers": 1}),
    "clip-resnet": partial(_write_open_clip, {"width": 2, "layers": [1, 1, 1, 1]}),
    "gpt2": _write_gpt2,
    "smolvlm": _write_smolvlm,
    **{family: partial(write_text_model, family) for family in ("bart", "bert", "t5")},
}


def record(folder, names):
    folder.mkdir()
    data, runs = write_data(folder / "data"), folder / "runs"
    # They are stored too, as their bytes are in the keys of the models fitted from them.
    for model, write in MODELS.items():
        if any(f"models/{model}" in str(RECIPES[name]) for name in names):
            torch.manual_seed(0)
            write(folder / "models" / model)
    with chdir(folder):
        built = [
            build_portable(name, RECIPES[name] | {"split": {"tune": 0.2}}, folder) for name in names
        ]
    drafts = [step for run in built for step in _drafts_of(run)]
    keep_fitted(runs, drafts)
    forget_base_of_adapters(folder)
    for run in built:
        if run.manifest.task == "concepts":
            scores = clefkit.predict_scores(run.folder, data / "test").scores
            (folder / "scores").mkdir(exist_ok=True)
            np.save(folder / "scores" / f"{run.folder.name}.npy", scores)
            keep_fitted(runs, drafts)
    shutil.rmtree(data)


def _drafts_of(run):
    """A stage that learns from drafts has the random IDs of their steps in its key."""
    steps, last = run.manifest.steps, run.manifest.stages[-1]
    earlier = steps[: steps.index(f"fit/{last.fit_key}")]
    return [step for step in earlier if step.startswith("predict/") and run.manifest.stages[1:]]


def forget_base_of_adapters(folder):
    """peft and `init` note the full path of the adapted model, which loading does not need."""
    for adapter in folder.glob("runs/.cache/fit/*/files/model/adapter"):
        origin = adapter.parent.glob("origin.json")
        for file in (adapter / "adapter_config.json", adapter / "README.md", *origin):
            file.write_text(file.read_text().replace(f"{folder}/", ""))
        step = adapter.parents[2]
        seal_step(step, json.loads((step / "step.json").read_text())["step"])


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve(), sys.argv[2:] or list(RECIPES))
