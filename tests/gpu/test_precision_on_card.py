"""A run keeps its precision from one card to another, or says why it cannot."""

import pytest
from torch.nn.modules.module import register_module_forward_pre_hook

import clefkit
from clefkit.api import UsageError
from support import build
from support.tiny_plugins import BACKBONE, TRAINING

TAGGER = f"cnn:{BACKBONE},{TRAINING}"


@pytest.fixture
def work(work):
    """Leave out the trial pass on the CPU, which checks a module before it moves to the card."""

    def forget_trial(module, inputs):
        is_on_card = any(weight.is_cuda for weight in module.parameters(recurse=False))
        if is_on_card and all(device == "cpu" for device, _ in work):
            work.clear()

    with register_module_forward_pre_hook(forget_trial):
        yield work


@pytest.mark.cards("ampere")
@pytest.mark.parametrize(
    ("kind", "name"), [("tagger", "effnet"), ("captioner", "cnn-rnn"), ("captioner", "vlm")]
)
def test_a_run_fitted_in_bf16_predicts_on_a_t4_with_a_warning(
    card, few, unseen, work, reporter, tiny_spec, kind, name
):
    run = clefkit.build_run(clefkit.Recipe(data=few, **{f"{kind}s": [tiny_spec(kind, name)]}))
    card.swap_for("t4")
    work.clear()
    assert len(clefkit.predict(run, unseen, reporter=reporter)) == 5
    assert any("fitted in bf16, which Pretend T4 lacks" in one for one in reporter.warnings)
    assert work == {("cuda", "fp32")}


@pytest.mark.cards("t4")
def test_a_run_fitted_in_fp16_predicts_in_fp16_on_a_newer_card(card, few, unseen, work, reporter):
    run = build(few, TAGGER)
    card.swap_for("ampere")
    work.clear()
    clefkit.predict(run, unseen, reporter=reporter)
    assert work - {("cuda", "fp32")} == {("cuda", "fp16")}
    assert not reporter.warnings


@pytest.mark.cards("t4")
@pytest.mark.parametrize("freeze", ["true", "false"])
def test_bf16_is_refused_on_a_t4_before_any_work(card, few, work, freeze):
    with pytest.raises(UsageError, match="Pretend T4 has no bf16"):
        build(few, f"{TAGGER},freeze={freeze},precision=bf16")
    assert not any(device == "cuda" for device, _ in work)


@pytest.mark.cards("ampere", "real")
def test_one_process_fits_at_each_stated_precision(card, few, work):
    for precision in ("fp16", "fp32"):
        work.clear()
        run = build(few, f"{TAGGER},precision={precision}")
        assert run.manifest.stages[0].precision == {"model": precision}
        assert {used for device, used in work if device == "cuda"} - {"fp32"} <= {precision}
        assert ("cuda", precision) in work
