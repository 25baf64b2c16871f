"""The bundled plugins cite what their options use, and nothing else."""

import pytest

from clefkit.api.plugin import citations_of
from clefkit.loader import registry

AUEB, GEM, EXPECTED_F1 = "kaliosis2023aueb", "radenovic2018gem", "ye2012fmeasure"
GRU, LORA = "cho2014gru", "hu2022lora"
PLAIN = "cnn:decide=top-k,pooling=mean"


@pytest.mark.parametrize(
    ("kind", "spec", "expected"),
    [
        ("tagger", "frequent:decide=top-k", []),
        ("tagger", "knn", [EXPECTED_F1]),
        ("tagger", "knn:decide=top-k,pooling=gem", [GEM]),
        ("tagger", "effnet", [AUEB, GEM, EXPECTED_F1]),
        ("tagger", "cnn:decide=top-k,backbone=google/siglip2-base-patch16-224", [AUEB]),
        ("tagger", "cnn:decide=top-k,backbone=unknown/model", [AUEB]),
        ("tagger", "cnn:decide=top-k,embeddings=vectors.npz", [AUEB]),
        ("tagger", f"{PLAIN},loss=focal", [AUEB, "lin2017focal"]),
        ("tagger", f"{PLAIN},loss=asymmetric", [AUEB, "benbaruch2020asymmetric"]),
        ("tagger", f"{PLAIN},finetune=lora", [AUEB, LORA]),
        ("tagger", f"{PLAIN},weight_decay=0.1", [AUEB, "loshchilov2019adamw"]),
        ("captioner", "cnn-rnn", [AUEB, GRU]),
        ("captioner", "cnn-rnn:loss=scst,sft_epochs=1", [AUEB, GRU, "rennie2017scst"]),
        ("captioner", "cnn-rnn:loss=grpo,sft_epochs=1", [AUEB, GRU, "shao2024grpo"]),
        ("captioner", "vlm", []),
        ("captioner", "vlm:top_p=0.9", ["holtzman2020nucleus"]),
        ("captioner", "vlm:concepts=@tags", ["kaliosis2024dmmcs"]),
        ("captioner", "vlm:concepts=@tags,concept_weight=0", []),
        ("captioner", "vlm:finetune=lora,quantize=4bit", [LORA, "dettmers2023qlora"]),
        (
            "captioner",
            "vlm:finetune=whole,loss=grpo,reward=rouge1+support",
            ["shao2024grpo", "liu2026gdpo"],
        ),
        ("ensembler", "consensus", ["kumar2004mbr"]),
        ("ensembler", "union", []),
        ("metric", "f1", []),
        ("metric", "refclipscore", ["hessel2021clipscore"]),
        ("edition", "2025", ["damm2025overview", "ruckert2024rocov2"]),
        ("edition", "2027", []),
    ],
)
def test_only_what_is_used_is_cited(kind, spec, expected):
    cited = citations_of(registry.create(kind, spec))
    assert {citation.key for citation in cited} == set(expected)
