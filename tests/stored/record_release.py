"""Stores what release 77f6d07 added, at its default options, for `test_stored_weights.py`.

Usage, in `tests`: python -m stored.record_release stored/release-COMMIT

Run it with the code of a release, and check the margins as `record_weights.py` says. Never change a
folder that was recorded earlier.
"""

import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch

import clefkit
from stored.record import build_portable, keep_fitted, make_portable
from stored.record_weights import MODELS, forget_base_of_adapters
from stored.weights_data import NAMES, SIDE, write_data
from support.mock_server import MockServer

OWN = f'''\
import timm
import torch
from torch import nn

from clefkit import TorchCaptioner, TorchTagger


def tiny_vit(outputs):
    """timm gives this model a pixel mean and deviation of 0.5, which are not ImageNet's."""
    shape = {{"img_size": {SIDE}, "patch_size": 8, "embed_dim": 8, "depth": 1, "num_heads": 2}}
    return timm.create_model("vit_tiny_patch16_224", num_classes=outputs, **shape)


class Plain(TorchTagger):
    image_size: int = {SIDE}

    def make_network(self, concepts, pretrained):
        layers = [nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(16, len(concepts)))


class Weighted(Plain):
    def make_loss(self, data):
        return nn.BCEWithLogitsLoss(pos_weight=torch.tensor(1.5))


class OnTimm(Plain):
    def make_network(self, concepts, pretrained):
        return tiny_vit(len(concepts))


class Network(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.backbone = tiny_vit(16)
        self.words = nn.Embedding(words, 16)
        self.gru = nn.GRU(16, 16, batch_first=True)
        self.head = nn.Linear(16, words)

    def forward(self, images, tokens):
        return self.head(self.gru(self.words(tokens) + self.backbone(images)[:, None])[0])


class Writer(TorchCaptioner):
    image_size: int = {SIDE}

    def make_network(self, vocabulary, pretrained):
        return Network(len(vocabulary))
'''
# A run keeps the class of a script or a notebook without the code around it.
SCRIPT = f"""\
from torch import nn

import clefkit


class InScript(clefkit.TorchTagger):
    image_size: int = {SIDE}

    def make_network(self, concepts, pretrained):
        return nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(12, len(concepts)))


tagger = InScript(epochs=8, batch_size=8, lr=0.02)
recipe = clefkit.Recipe(data="data", taggers=[tagger], split={{"tune": 0.2}})
clefkit.build_run(recipe, name="own-script")
"""

TAGGING = "epochs=8,batch_size=8,lr=0.01"
WRITING = "epochs=60,patience=60,batch_size=8,lr=0.01"
DINO = "backbone=tiny/dino,weights=models/tiny/dino"
RESNET = "backbone=tiny/resnet,weights=models/tiny/resnet"
PAIR = "backbone=tiny/dino+tiny/resnet,weights=models"
HEAD = f"cnn:{DINO},{TAGGING},hidden=8,freeze=true"
GRU = f"cnn-rnn:{RESNET},hidden=16,embedding=16,batch_size=8,patience=12,train_tokens=12"
VLM = "vlm:finetune=lora,lora_rank=4,prompt=?,max_tokens=32,batch_size=8"
SPLIT = {"split": {"tune": 0.2}}


def recipes(url):
    served = f"served:url={url},model=some/model"
    return {
        "own-tagger": {"taggers": [f"./own.py:Plain:{TAGGING}"]},
        "own-loss": {"taggers": [f"./own.py:Weighted:{TAGGING}"]},
        "own-timm": {"taggers": ["./own.py:OnTimm:epochs=25,batch_size=8,lr=0.01"]},
        "cnn": {"taggers": [HEAD]},
        "cnn-init": {"taggers": [f"{HEAD},init=@cnn,tta=mirror"]},
        "cnn-pair": {"taggers": [f"cnn:{PAIR},{TAGGING},hidden=8,freeze=true"]},
        "cnn-embeddings": {"taggers": [f"cnn:embeddings=embeddings.npz,{TAGGING},hidden=8"]},
        "knn": {"taggers": [f"knn:{PAIR}"]},
        "contrastive": {
            "taggers": [
                f"contrastive:{DINO},{TAGGING},hidden=8,freeze=true,text_weights=models/tiny/bert"
            ]
        },
        "scores": {"taggers": ["@theirs.npz"]},
        "mean": {"taggers": ["@cnn", "@own-tagger", "@theirs.npz"], "ensemble": "mean"},
        "select": {"taggers": ["@cnn-pair", HEAD], "ensemble": "select"},
        "final": {"taggers": [HEAD], "settings": {"split.final": True}},
        "nested": {"taggers": ["@mean", "@select"], "ensemble": "mean"},
        "nested-final": {
            "taggers": ["@final", "@cnn-pair", HEAD],
            "ensemble": "majority",
            "settings": {"split.final": True},
        },
        "own-captioner": {"captioners": [f"./own.py:Writer:{WRITING}"]},
        "retrieval": {"captioners": [f"retrieval:{RESNET}"]},
        "grpo": {"captioners": [f"{GRU},loss=grpo,sft_epochs=12,sft_lr=0.02,epochs=12,lr=0.005"]},
        "vlm": {"captioners": [f"{VLM},weights=models/tiny/smolvlm,epochs=60,lr=0.005"]},
        "vlm-init": {"captioners": [f"{VLM},init=@vlm,epochs=2,lr=0.001"]},
        "served": {"captioners": [served]},
        "served-samples": {
            "captioners": [f"{served},temperature=0.7,candidates=3"],
            "ensemble": "consensus",
        },
        "consensus": {
            "captioners": [f"retrieval:{PAIR},neighbours=5", "@own-captioner"],
            "ensemble": "consensus",
        },
    }


def _write_outside_model(data):
    """Write scores and embeddings that are partly right, as another model's would be."""
    ids = sorted(file.stem for file in data.glob("*/*.png"))
    numbers = np.array([int(name.partition("_")[2]) for name in ids])
    groups = ((numbers % 2, 2), (numbers % 3, 3), (numbers // 6 % 2, 2))
    truth = np.hstack([np.eye(size)[case] for case, size in groups])
    values = 0.25 * truth + 0.75 * np.random.default_rng(0).random(truth.shape)
    np.savez("theirs.npz", ids=ids, concepts=list(NAMES), scores=values.astype(np.float32))
    np.savez("embeddings.npz", ids=ids, embeddings=values.astype(np.float32))


def _build_all(folder):
    Path("own.py").write_text(OWN)
    Path("script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], check=True)
    make_portable(clefkit.open_run("own-script"), folder)
    with MockServer() as server:
        for name, recipe in recipes(server.url).items():
            build_portable(name, recipe | SPLIT, folder)
    recipe = clefkit.Recipe(data="data", taggers=[HEAD], **SPLIT)
    sweep = clefkit.build_sweep(recipe, name="sweep", grid={"dropout": [0.1, 0.3]}, seeds=2)
    for one in sweep.runs:
        make_portable(one.run, folder)


def record(folder):
    folder.mkdir()
    data, runs = write_data(folder / "data"), folder / "runs"
    for model in ("dino", "resnet", "bert", "smolvlm"):
        torch.manual_seed(0)
        MODELS[model](folder / "models" / "tiny" / model)
    with chdir(folder):
        _write_outside_model(data)
        _build_all(folder)
        forget_base_of_adapters(folder)
        for kind in ("exports", "scores"):
            Path(kind).mkdir()
        for name in ("nested", "consensus"):
            clefkit.export_run(name, f"exports/{name}.zip")
        built = [clefkit.open_run(path.parent) for path in runs.glob("*/manifest.json")]
        for run in built:
            if run.manifest.task == "concepts" and run.name != "nested-final":  # It only votes.
                np.save(f"scores/{run.name}.npy", clefkit.predict_scores(run, data / "test").scores)
    keep_fitted(runs, ["durable"])
    shutil.rmtree(data)


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
