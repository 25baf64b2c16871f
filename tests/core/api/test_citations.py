"""A citation is checked when it is made, and a model is cited only by its own papers."""

from typing import ClassVar

import pytest
from pydantic import TypeAdapter

from clefkit.api import Citation, DecisionRule, cite, model_citations
from clefkit.api.plugin import citations_of

TITLE = {"title": "A title"}


def keys(citations):
    return [citation.key for citation in citations]


def test_a_citation_survives_json():
    citation = Citation(key="a", authors=["Müller, H."], fields={"title": "100%", "year": 2024})
    adapter = TypeAdapter(Citation)
    assert {adapter.validate_json(adapter.dump_json(citation))} == {citation}
    assert (citation.authors, citation.fields["year"]) == (("Müller, H.",), "2024")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key": "a,b}"}, "needs a key"),
        ({"key": "a\n"}, "needs a key"),
        ({"entry_type": "artcle"}, "entry_type 'artcle'.*article"),
        ({"authors": "He, Kaiming"}, "authors as a tuple"),
        ({"fields": {"year": "2020"}}, "needs the field 'title'"),
        ({"fields": TITLE | {"jornal": "Nature"}}, "field 'jornal'.*journal"),
        ({"fields": TITLE | {"year": None}}, "needs text in its field 'year'"),
    ],
)
def test_a_bad_citation_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Citation(**{"key": "a", "fields": TITLE} | arguments)


def test_works_are_read_from_toml():
    text = '[ours]\nauthors = ["Doe, Jane"]\ntitle = "A title"\n'
    assert cite("ours", toml=text) == [Citation(key="ours", authors=("Doe, Jane",), fields=TITLE)]
    with pytest.raises(ValueError, match=r"'hu2021lora'.*hu2022lora"):
        cite("hu2021lora")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("timm/resnet50.a1_in1k", "he2016resnet"),
        ("efficientnet_b0", "tan2019efficientnet"),
        ("tf_efficientnetv2_b0.in1k", "tan2021efficientnetv2"),
        ("google/siglip-base-patch16-224", "zhai2023siglip"),
        ("google/siglip2-base-patch16-224@main", "tschannen2025siglip2"),
        ("vit_base_patch16_siglip_224.v2_webli", "tschannen2025siglip2"),
        ("vit_small_patch14_dinov2.lvd142m", "oquab2023dinov2"),
        (
            "open-clip:microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224",
            "zhang2023biomedclip",
        ),
        ("distilbert/distilgpt2", "radford2019gpt2 sanh2019distilbert"),
        ("resnetv2_50", ""),
        ("convnextv2_tiny", ""),
        ("microsoft/deberta-v3-base", ""),
        ("google/gemma-3n-E4B-it", ""),
        ("stranger/gpt2", ""),
        ("models/resnet18", ""),
    ],
)
def test_a_model_is_cited_by_its_whole_name(name, expected):
    assert keys(model_citations(name)) == expected.split()


def test_random_weights_cite_only_an_architecture():
    assert keys(model_citations("resnet18", pretrained=False)) == ["he2016resnet"]
    assert model_citations("facebook/dinov2-small", pretrained=False) == []


@pytest.mark.filterwarnings("error")
def test_a_plugin_may_use_the_name_for_something_else():
    class Option(DecisionRule):
        citations: bool = True

    class Inherited(Option):
        pass

    class Required(DecisionRule):
        citations: int

    class Constant(DecisionRule):
        citations: ClassVar[str] = "[1]"

    class Helper(DecisionRule):
        def citations(self, caption):
            return caption.count("[")

    plugins = [Option(), Inherited(), Inherited(citations=False), Required(citations=3), Constant()]
    assert [plugin.citations for plugin in plugins] == [True, True, False, 3, "[1]"]
    assert Required.model_fields["citations"].is_required()
    assert Helper().citations("[1] [2]") == 2
    for plugin in (*plugins, Helper()):
        assert keys(citations_of(plugin)) == ["ye2012fmeasure"]
