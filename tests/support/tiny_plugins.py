"""Options that make each bundled plugin tiny and offline."""

import sys
from functools import partial
from types import SimpleNamespace

import nltk

import clefkit
from support.mock_server import MockServer
from support.tiny_metric_models.bertscore import write_model as write_deberta
from support.tiny_metric_models.image_text import write_clip, write_insight
from support.tiny_metric_models.medcat import install_stand_in, make_pack
from support.tiny_metric_models.text_pairs import (
    write_alignscore,
    write_bleurt,
    write_nli,
    write_punkt,
)
from support.tiny_text_models import write_text_model
from support.tiny_vlms import write_vlm

BACKBONE = "backbone=test_resnet,weights=none,image_size=32"
TRAINING = "epochs=1,batch_size=16,lr=0.01,warmup_steps=0"
CNN = f"{BACKBONE},{TRAINING},hidden=8,freeze=true"
WRITING = f"{TRAINING},train_tokens=8,max_tokens=5"
CAPTIONING = f"{BACKBONE},{WRITING}"
DENOISING = f"{WRITING},source_tokens=12"

# A name in braces stands for a tiny model from MODELS.
OPTIONS = {
    "tagger": {
        "cnn": f"{BACKBONE},{TRAINING},hidden=8,rotate=10,crop=0.8,tta=zoom",
        "contrastive": CNN + ",text_weights={bert}",
        "densenet": f"{CNN},decide=per-label",
        "effnet": f"{CNN},decide=expected-f1",
        "effnet-v2": f"{CNN},decide=top-k",
        "frequent": "",
        "knn": f"{BACKBONE},neighbours=5",
        "multitask": CNN,
        "per-modality": CNN,
    },
    "captioner": {
        "cnn-rnn": f"{CAPTIONING},hidden=8,embedding=8,top_p=0.9,candidates=2",
        "constant": "",
        "encoder-decoder": CAPTIONING + ",decoder_weights={gpt2},freeze=true",
        "retrieval": f"{BACKBONE},neighbours=3",
        "served": "url={server},model=m,neighbours=2,backbone=test_resnet,backbone_weights=none",
        "vit-gpt2": CAPTIONING + ",decoder_weights={gpt2}",
        "vit-pubmedbert": CAPTIONING + ",decoder_weights={bert},short_side=40",
        "vlm": WRITING + ",weights={qwen},finetune=lora,prompt=?,top_p=0.9,candidates=2",
    },
    "ensembler": dict.fromkeys(
        ("at-least", "intersection", "majority", "mean", "select", "union"), ""
    )
    | {"consensus": "utility=rouge1+cider,splices=1,shortlist=5"}
    | {"fuser": DENOISING + ",weights={t5}"},
    "post-processor": {
        "bart": DENOISING + ",weights={bart}",
        "clinical-bart": DENOISING + ",weights={bart},pretrain_epochs=1",
        "clinical-t5": DENOISING + ",weights={t5}",
        "dedupe": "",
        "denoiser": DENOISING + ",weights={bart},beams=1,top_k=5",
        "synthesizer": DENOISING + ",weights={t5},backbone=test_resnet,backbone_weights=none",
        "t5": DENOISING + ",weights={t5}",
    },
    "metric": {
        **dict.fromkeys(("bleu", "bleu1", "cider", "f1", "f1_manual", "meteor", "rouge1"), ""),
        **dict.fromkeys(("precision", "recall", "concept_f1", "support", "well_formed"), ""),
        "alignscore": "model={alignscore}",
        "bertscore": "model={deberta},layer=2",
        "bleurt": "model={bleurt}",
        "clipscore": "model={clip}",
        "entailment": "model={nli}",
        "medbertscore": "model={deberta},layer=2,pack={medcat}",
        "medcat": "pack={medcat}",
        "refclipscore": "model={clip}",
        "similarity": "model={insight}",
    },
    "edition": dict.fromkeys([*map(str, range(2021, 2028)), "roco"], ""),
}
MODELS = {
    **{family: partial(write_text_model, family) for family in ("bart", "bert", "gpt2", "t5")},
    "alignscore": write_alignscore,
    "bleurt": write_bleurt,
    "clip": write_clip,
    "deberta": write_deberta,
    "insight": write_insight,
    "medcat": partial(make_pack, concepts=[("C1", "chest", "T023"), ("C2", "showing", "T047")]),
    "nli": write_nli,
    "qwen": partial(write_vlm, "qwen"),
    "server": lambda _: MockServer().url,
}
BUNDLED = [
    (one.cls.kind, one.cls.name)
    for one in clefkit.list_plugins().plugins
    if one.package == "clefkit"
]


class TinySpecs:
    """Gives each plugin's spec, and writes the models that it names into `folder` on first use."""

    def __init__(self, folder):
        self._folder = folder
        self._models = {}

    def __call__(self, kind, name):
        return f"{name}:{OPTIONS[kind][name].format_map(self)}"

    def __getitem__(self, model):
        if model not in self._models:
            (self._folder / model).mkdir(exist_ok=True)
            self._models[model] = MODELS[model](self._folder / model)
        return self._models[model]


def install_metric_resources(folder, monkeypatch):
    install_stand_in(monkeypatch)
    monkeypatch.setattr(nltk.data, "path", [str(write_punkt(folder))])
    wordnet = SimpleNamespace(ensure_loaded=lambda: None, synsets=lambda word: [])
    monkeypatch.setitem(vars(sys.modules["nltk.corpus"]), "wordnet", wordnet)
