"""A run keeps its citations, and their BibTeX compiles whatever their text."""

import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

import clefkit
import clefkit_plugins
from clefkit.analysis.paper.bibtex import as_bibtex
from clefkit.api import Citation, cite
from clefkit.errors import PluginError
from clefkit.loader import registry
from clefkit.store.citations import citations_of_scoring, citations_of_stage
from stored.record import write_data
from support import build
from support.tiny_text_models import write_text_model

THEIRS = """
from pathlib import Path
from clefkit.api import Captioner, Citation, cite

Path("ran").touch()

class Theirs(Captioner):
    name = "constant"

    def citations(self):
        return [*super().citations(), Citation(key="ours", fields={"title": "100% ours"})]

    def models(self):
        return ["google-t5/t5-small", "big/teacher"]

    def metrics(self):
        return ["rouge1"]

    def fit(self, data, folder, context):
        Path("fitted").touch()

    def caption(self, images, folder, context):
        return [f"Image {image.id}" for image in images]
"""
MARKS = '% & _ # $ { \\ ^ ~ @ , " é 王'
ODD = [
    Citation(
        key="odd:1",
        entry_type="article",
        authors=(
            "Research and Development",
            "Öz, Émile and Co",
            "王, 小明",
            f"{MARKS}, x",
            "others",
        ),
        fields=dict.fromkeys(["journal", "volume", "pages", "month", "note"], MARKS)
        | {"title": f"#1 BERT }} {MARKS}", "year": "2024", "doi": "10.1/a_b%c#{"},
    ),
    Citation(
        key="odd_2",
        entry_type="inproceedings",
        authors=("a$b, ~c {d",),
        fields={"title": "T", "booktitle": MARKS, "year": "2024", "doi": "10.1/a_b"}
        | {"url": "https://a.org/~b_c%20d?e=f&g#h{\\ é"},
    ),
    Citation(key="odd3", fields={"title": MARKS}),
]


def cited(name):
    run = clefkit.open_run(name)
    return [citation.key for citation in citations_of_stage(run, run.manifest.stages[0])]


def forget_citations(name):
    file = Path("runs", name, "manifest.json")
    manifest = json.loads(file.read_text())
    del manifest["stages"][0]["citations"]
    file.write_text(json.dumps(manifest))


@pytest.fixture
def data():
    write_data(Path("data"))
    return "data"


def test_a_users_citations_are_stored_and_read_without_its_code(data):
    Path("theirs.py").write_text(THEIRS)
    build(data, captioners=["theirs.py:Theirs"], name="a")
    Path("ran").unlink()
    assert cited("a") == ["ours", "raffel2020t5", "lin2004rouge"]
    forget_citations("a")
    assert cited("a") == []  # The bundled plugin of that name is another.
    assert (
        citations_of_scoring(clefkit.open_run("a"), ["theirs.py:Theirs"])["theirs.py:Theirs"] == []
    )
    assert not Path("ran").exists()


def test_a_bibliography_that_is_read_at_import_stays_with_the_run(data):
    Path("ours.toml").write_text('[ours]\ntitle = "Ours"\n')
    at_import = 'OURS = cite("ours", toml=Path(__file__).with_name("ours.toml").read_text())'
    code = THEIRS.replace('Path("ran").touch()', at_import)
    Path("theirs.py").write_text(re.sub(r"Citation\(key.*\)", "*OURS", code))
    run = build(data, captioners=["theirs.py:Theirs"], name="a")
    assert cited("a")[0] == "ours"
    assert [file.name for file in run.folder.glob("code/*/*.toml")] == ["ours.toml"]
    assert not run.manifest.stages[0].reads


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("[*super().citations(), ", "['@misc{a}', ", "must give a list of Citations"),
        ('key="ours"', 'key="our paper"', "'our paper' needs a key"),
    ],
)
def test_wrong_citations_stop_a_build_before_training(data, right, wrong, message):
    Path("theirs.py").write_text(THEIRS.replace(right, wrong))
    with pytest.raises(PluginError, match=message):
        build(data, captioners=["theirs.py:Theirs"])
    assert not Path("fitted").exists()


def test_models_are_cited_through_other_runs_and_for_older_ones(data):
    head = "cnn:freeze=true,epochs=1,decide=top-k"
    first = build(data, f"{head},backbone=resnet18,weights=none,image_size=32", name="a")
    build(data, f"{head},encoder=@a", name="on-a")
    build(data, "@a", name="of-a")
    expected = ["radenovic2018gem", "kaliosis2023aueb", "he2016resnet"]
    assert cited("a") == cited("on-a") == cited("of-a") == expected

    forget_citations("a")
    forget_citations("on-a")
    assert cited("a") == cited("of-a") == expected
    assert cited("on-a") == ["kaliosis2023aueb"]  # Not the default backbone, which it never used.
    assert clefkit.open_run("a").manifest.fingerprint == first.manifest.fingerprint


def test_a_default_name_does_not_speak_for_a_folder_of_weights(data):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    ViTModel(ViTConfig(**sizes, num_attention_heads=1, image_size=32)).save_pretrained("vit")
    options = "weights=vit,image_size=32,decoder_weights=gpt,epochs=1,max_tokens=4,beams=1"
    write_text_model("gpt2", Path("gpt").absolute())
    run = build(data, captioners=[f"encoder-decoder:{options}"], name="a")
    assert run.manifest.stages[0].options["backbone"] == "facebook/dinov2-small"
    assert cited("a") == ["rothe2020checkpoints"]


def test_metrics_are_cited_with_their_models_and_the_edition(data):
    run = build(data, captioners=["constant"], edition="2025")
    found = citations_of_scoring(run, ["bertscore", "factuality", "unknown"])
    assert {name: [work.key for work in works] for name, works in found.items()} == {
        "bertscore": ["zhang2020bertscore", "he2021deberta"],
        "factuality": ["zha2023alignscore", "liu2019roberta", "kraljevic2021medcat"],
        "unknown": [],
        "edition": ["damm2025overview", "ruckert2024rocov2"],
    }


def test_bibtex_keeps_names_capitals_and_links():
    citation = Citation(
        key="a",
        authors=("van der Müller, Émile", "Food and Drugs", "others"),
        fields={
            "title": "BERT & 5% {",
            "pages": "1-9",
            "doi": "10.1/a_b",
            "url": "http://a/b_%20{",
        },
    )
    assert as_bibtex(citation).splitlines() == [
        "@misc{a,",
        r"""  author = {{van der M\"{u}ller}, {\'{E}}mile and {Food and Drugs} and others},""",
        r"  title = {{BERT \& 5\% \textbraceleft{}}},",
        "  pages = {1--9},",
        "  doi = {10.1/a_b},",
        "  url = {http://a/b_%20%7B},",
        "}",
    ]


def listed_works():
    for package in (clefkit.api, clefkit_plugins):
        folder = Path(package.__file__).parent
        for file in (*folder.glob("bibliography.toml"), *folder.glob("bibliography/*.toml")):
            text = file.read_text(encoding="utf-8")
            yield from cite(*tomllib.loads(text), toml=text)


def test_listed_works_are_complete_and_hold_all_that_metrics_cite():
    works = list(listed_works())
    assert len({work.key for work in works}) == len(works) > 60
    assert all(work.authors and work.fields["year"] for work in works)
    assert "(U+" not in "".join(map(as_bibtex, works))
    for entry in (*registry.installed("metric"), *registry.installed("edition")):
        assert set(entry.cls().citations()) <= set(works)


@pytest.mark.parametrize("style", ["plainnat", "elsarticle-num-names"])
def test_any_text_compiles(style):
    def run(*command):
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )

    if not (shutil.which("bibtex") and run("kpsewhich", f"{style}.bst").stdout):
        pytest.skip(f"It needs LaTeX with {style}.bst.")
    works = [*ODD, *listed_works()]
    Path("a.bib").write_text("\n".join(map(as_bibtex, works)), encoding="ascii")
    Path("a.tex").write_text(
        r"\documentclass{article}\usepackage[numbers]{natbib}\usepackage{hyperref}\begin{document}"
        rf"\citet{{odd:1,odd_2,odd3}}\nocite{{*}}\bibliographystyle{{{style}}}\bibliography{{a}}"
        r"\end{document}"
    )
    latex = ("pdflatex", "-interaction=nonstopmode", "-halt-on-error", "a")
    for command in (latex, ("bibtex", "a"), latex, latex):
        done = run(*command)
        assert done.returncode == 0, done.stdout[-2000:]
    printed = " ".join(Path("a.bbl").read_text().split())
    assert printed.count(r"\bibitem") == len(works)
    assert r"\#1 BERT \textbraceright{}" in printed
    assert "{Research and Development}" in printed
