"""Batches follow the card's memory, after out-of-memory errors that the card itself raises."""

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

import clefkit
from clefkit.api import ClefkitError
from clefkit.nn import map_in_batches
from support import build
from support.tiny_plugins import BACKBONE

MIB = 2**20

pytestmark = pytest.mark.cards("t4", "real")


@pytest.fixture
def tight(card):
    """Leave 256 MiB free, and make each row that enters a layer need 32 MiB more.

    So four rows at a time fit, and eight do not, whatever the card adds for itself. Call it with
    the layer's type. It returns the list of the numbers of rows that were tried.
    """
    tried, hooks = [], []

    def tighten(layer):
        def allocate(module, inputs):
            if isinstance(module, layer) and inputs[0].dim() > 2:  # Not a flat list of patches.
                tried.append(len(inputs[0]))
                torch.empty(tried[-1], 32 * MIB, dtype=torch.uint8, device="cuda")

        card.leave_free(256 * MIB)
        hooks.append(register_module_forward_pre_hook(allocate))
        return tried

    yield tighten
    for hook in hooks:
        hook.remove()


def test_a_training_batch_that_does_not_fit_is_split(card, tight, few, reporter):
    before = card.allocated()
    tried = tight(torch.nn.Conv2d)
    run = build(few, f"cnn:{BACKBONE},epochs=1,batch_size=16", reporter=reporter)
    assert {16, 8, 4} <= set(tried)
    assert any("do not fit in memory" in warning for warning in reporter.warnings)
    assert clefkit.validate(run.upload).valid
    assert card.allocated() == before


@pytest.mark.parametrize(
    ("kind", "name"), [("captioner", "vit-gpt2"), ("captioner", "vlm"), ("post-processor", "bart")]
)
def test_a_decoding_batch_that_does_not_fit_is_split(
    card, tight, few, unseen, tiny_spec, kind, name
):
    spec = tiny_spec(kind, name) + ("" if name == "vlm" else ",beams=2")  # Two rows an image.
    stages = [f"retrieval:{BACKBONE}", spec] if kind == "post-processor" else [spec]
    run = build(few, captioners=stages[:1], post=stages[1:])
    before = card.allocated()
    tried = tight(torch.nn.Linear)
    assert clefkit.predict(run, unseen).keys() == {file.stem for file in unseen.iterdir()}
    assert max(tried) >= 8
    assert card.allocated() == before


def test_batches_grow_to_fit_the_card(card):
    if not card.is_real:
        card.set_total_memory(card.allocated() + 100 * MIB)
    torch.cuda.empty_cache()
    sizes, item_bytes = [], torch.cuda.mem_get_info()[0] // 1000

    def work(batch):
        sizes.append(len(batch))
        torch.empty(len(batch), item_bytes, dtype=torch.uint8, device="cuda")
        return batch

    assert list(map_in_batches(work, range(3000), 4)) == list(range(3000))
    assert sum(sizes) == 3000  # None ran out of memory.
    assert 300 < max(sizes) < 1000


def test_a_model_that_cannot_fit_gets_a_clear_error(card, few, unseen):
    tagger = "cnn:backbone=resnet18,weights=none,image_size=32,epochs=1"
    run = build(few, f"{tagger},freeze=true")
    card.leave_free(8 * MIB)
    with pytest.raises(ClefkitError, match="GPU ran out of memory"):
        clefkit.predict(run, unseen)
    with pytest.raises(ClefkitError, match="memory"):
        build(few, tagger)
