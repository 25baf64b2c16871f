"""`TorchCaptioner`, on images that are told apart by colour."""

import json
import runpy
import shutil
from dataclasses import replace
from importlib import import_module
from itertools import count

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import clefkit
from clefkit.api import (
    ClefkitError,
    FinishedRun,
    FittedModel,
    TrainingData,
    UnavailableError,
    UsageError,
)
from clefkit.api.plugin import Affects, options_affecting
from clefkit.nn.captioner import training
from clefkit.nn.images import load_pixels
from clefkit.store.steps import StepCache
from clefkit.testing import check_plugin
from support import REPOSITORY, Recorder, build, rows, write
from support.captioning import FakeTaggerRun, ToyRun, draw_examples, in_a_step
from support.own_captioners import Own, Recurrent, Split, Stepping, Transformer

CAPTIONS = {"red": "CT: 3.5 mass.", "green": "Chest X-ray", "blue": "Left lung (T2)"}


class Harness:
    def __init__(self, root):
        self.root, self.keys = root, count()
        self.images = draw_examples(root, CAPTIONS, [(20, 30)] * 18)
        self.data = TrainingData(train=self.images[:12], tune=self.images[12:])

    def fit(self, plugin, data=None, key=None, reporter=None):
        return StepCache(self.root, reporter or Recorder()).run(
            "fit",
            {"key": key or next(self.keys)},
            lambda folder, context: plugin.fit(data or self.data, folder, context),
        )

    def caption(self, plugin, folder, **depends):
        return in_a_step(lambda step: list(plugin.caption(self.data.tune, folder, step)), **depends)


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return Harness(tmp_path_factory.mktemp("own-captioner"))


@pytest.fixture(scope="module")
def trained(harness):
    return harness.fit(Own(epochs=40, patience=40, batch_size=6, lr_decay=0.5)).folder


@pytest.fixture(scope="module")
def untrained(harness):
    """Its distributions are flat, so that greedy decoding, beams and samples differ."""
    return harness.fit(Own(network="Recurrent", epochs=1, lr=1e-6)).folder


def captioner_of(make, **options):
    class Mine(Own):
        def make_network(self, vocabulary, pretrained):
            return make(len(vocabulary))

    return Mine(**{"epochs": 1} | options)


def altered(base, **methods):
    return type("Altered", (base,), methods)


def then(change):
    return altered(Recurrent, forward=lambda *inputs: change(Recurrent.forward(*inputs)))


@pytest.mark.parametrize("options", [{}, {"beams": 3}, {"top_k": 1}, {"network": "Transformer"}])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_learns_to_caption_by_colour(harness, trained, options, precision):
    found = harness.caption(Own(**options), trained, precision=precision)
    assert found == [[one.caption] for one in harness.data.tune]


def test_one_beam_is_greedy(harness, untrained):
    plugin = Own(network="Recurrent", beams=1)
    model, expected = plugin._load_model(untrained).decoder.eval(), []
    for image in harness.data.tune:
        pixels, tokens = load_pixels([image], 8), [0]
        while len(tokens) <= plugin.max_tokens and tokens[-1] != 1:
            logits = model(pixels, torch.tensor([tokens]))[0, -1].detach()
            has_word = any(map(str.isalnum, model.vocabulary.decode(tokens)))
            logits[[0, 2] if has_word else [0, 1, 2]] = -torch.inf
            tokens.append(int(logits.argmax()))
        expected.append([model.vocabulary.decode(tokens)])
    assert harness.caption(plugin, untrained) == expected


@pytest.mark.parametrize("options", [{"beams": 4}, {"top_p": 0.9}])
def test_candidates_differ_and_are_the_same_with_a_stepper(harness, untrained, options):
    plain, stepping = (
        harness.caption(Own(network=network, candidates=3, **options), untrained)
        for network in ("Recurrent", "Stepping")
    )
    assert plain == stepping
    assert {len(set(candidates)) for candidates in plain} == {3}


def test_more_candidates_than_beams_are_refused():
    with pytest.raises(ValueError, match="candidates=3 needs as many beams"):
        Own(candidates=3)


def test_with_encode_and_decode_each_image_is_encoded_once(harness, trained):
    encoded = []

    def spied(size):
        network = Split(size)
        network.backbone.register_forward_hook(lambda *call: encoded.append(len(call[-1])))
        return network

    harness.caption(captioner_of(spied, beams=3), trained)
    assert encoded == [2, len(harness.data.tune)]  # The first call is the trial on loading.


def test_training_gives_the_documented_inputs_and_leaves_out_empty_captions(harness):
    seen, reporter = [], Recorder()

    def forward(self, images, tokens):
        seen.extend([(images, tokens)] * self.training)
        return Recurrent.forward(self, images, tokens)

    first, second, third = harness.images[:3]
    train = [replace(first, caption="a a b c"), replace(second, caption="b")]
    data = TrainingData(train=[*train, replace(third, caption="\u202f")], tune=train)
    options = {"min_count": 2, "train_tokens": 4, "pixel_mean": (0.5,) * 3, "pixel_std": (2,) * 3}
    harness.fit(captioner_of(altered(Recurrent, forward=forward), **options), data, None, reporter)
    _trial, (images, tokens) = seen
    assert tokens.tolist() == [[0, 4, 1, 1, 1], [0, 3, 3, 4, 2]]
    torch.testing.assert_close(images, (load_pixels([second, first], 8) / 255 - 0.5) / 2)
    assert "Leaving out the train images that have no caption: 1." in reporter.notes


def test_a_timm_models_pixel_statistics_are_applied(harness):
    described = altered(Recurrent, pretrained_cfg={"mean": (0.5,) * 3, "std": (0.25,) * 3})
    auto, stated = (
        load_file(harness.fit(captioner_of(network, **options)).folder / "network.safetensors")
        for network, options in [
            (described, {}),
            (Recurrent, {"pixel_mean": (0.5,) * 3, "pixel_std": (0.25,) * 3}),
        ]
    )
    torch.testing.assert_close(auto, stated, rtol=0, atol=0)


def test_the_loss_is_the_cross_entropy_per_token_whatever_the_batches(harness):
    uniform = then(lambda logits: logits * 0)
    step = harness.fit(captioner_of(uniform, batch_size=5))
    size = len(json.loads((step.folder / "network.json").read_bytes())["vocabulary"])
    [epoch] = step.facts["history"]
    assert epoch["train_loss"] == pytest.approx(torch.tensor(size).log().item())


def test_an_interrupted_fit_resumes_to_the_same_weights(harness):
    steps, reporter, options = count(1), Recorder(), {"epochs": 3, "batch_size": 6}

    def forward(self, images, tokens):
        if self.training and next(steps) == 5:
            raise KeyboardInterrupt
        return Split.forward(self, images, tokens)

    plugin = captioner_of(altered(Split, forward=forward), **options)
    with pytest.raises(KeyboardInterrupt):
        harness.fit(plugin, key="resumed")
    fits = harness.fit(plugin, key="resumed", reporter=reporter), harness.fit(Own(**options))
    assert "Resuming after epoch 1." in reporter.notes
    resumed, whole = (load_file(step.folder / "network.safetensors") for step in fits)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert "head.weight" not in whole  # It is tied to the embeddings.


def sequence_first(size):
    network = Recurrent(size)
    network.gru.batch_first = False
    return network


def unmasked_from_zero(size):
    network = altered(Transformer, causal=False)(size)
    torch.nn.init.zeros_(network.layer.self_attn.out_proj.weight)
    return network


def ignoring_parents(self, images):
    step = Stepping.stepper(self, images)
    return lambda parents, tokens: step(parents.sort().values, tokens)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda size: None, "must give a torch.nn.Module"),
        (then(lambda logits: logits[:, -1]), r"here \(2, 9, 18\), and returns \(2, 18\)"),
        (lambda size: Recurrent(size + 1), r"returns \(2, 9, 19\)"),
        (then(lambda logits: (logits, None)), "returns a tuple"),
        (then(lambda logits: logits.softmax(2)), "Remove its last softmax"),
        (then(functional.dropout), "other logits each time"),
        (sequence_first, "batch_first=True"),
        (altered(Transformer, causal=False), "causal mask"),
        (unmasked_from_zero, "causal mask"),
        (then(lambda logits: logits * logits.shape[1]), "number of tokens"),
        (altered(Split, encode=lambda self, images: -self.backbone(images)), "must equal"),
        (altered(Split, encode=lambda self, images: {}), "from `encode` .* returns a dict"),
        (altered(Stepping, stepper=ignoring_parents), "follow `parents`"),
        (lambda size: Recurrent(size).requires_grad_(False), "no trainable weight"),
    ],
)
def test_a_faulty_network_gets_a_message(harness, make, message):
    with pytest.raises(ClefkitError, match=message):
        harness.fit(captioner_of(make))


@pytest.mark.parametrize(
    ("make", "warning"),
    [
        (altered(Recurrent, forward=lambda n, x, t: Recurrent.forward(n, x * 0, t)), "same logits"),
        (altered(Transformer, encode=Split.encode), "again for every token"),
    ],
)
def test_a_doubtful_network_gets_a_warning(harness, make, warning):
    [found] = harness.fit(captioner_of(make)).warnings
    assert warning in found


def test_too_few_positions_and_too_few_words_get_a_message(harness, trained):
    with pytest.raises(ClefkitError, match=r"tokens of shape \(2, 13\).* train_tokens=12"):
        harness.fit(Own(train_tokens=12))
    with pytest.raises(ClefkitError, match="max_tokens=13"):
        harness.caption(Own(max_tokens=13), trained)
    with pytest.raises(ClefkitError, match="Lower min_count"):
        harness.fit(Own(min_count=5))


def test_only_training_asks_for_pretrained_weights(harness, trained):
    class Offline(Own):
        def make_network(self, vocabulary, pretrained):
            if pretrained:
                raise OSError("no route")
            return Split(len(vocabulary))

    assert harness.caption(Offline(), trained) == harness.caption(Own(), trained)
    with pytest.raises(UnavailableError, match=r"pretrained weights .*no route"):
        harness.fit(Offline())


def test_another_network_or_a_newer_format_is_refused(harness, trained):
    with pytest.raises(ClefkitError, match="not the one that was trained"):
        harness.caption(Own(network="Recurrent"), trained)
    newer = write(shutil.copytree(trained, "model") + "/network.json", '{"format": 2}').parent
    with pytest.raises(ClefkitError, match="Upgrade clefkit"):
        harness.caption(Own(), newer)


def relabelled(harness, caption_of):
    images = [replace(image, caption=caption_of(int(image.id))) for image in harness.images]
    return TrainingData(train=images[:12], tune=images[12:])


def as_run(plugin, folder):
    run = ToyRun()
    run.members = [FittedModel(plugin=plugin, folder=folder)]
    return run


def test_it_trains_on_rewards_from_a_finished_run(harness):
    first = Own(network="Recurrent", epochs=12, batch_size=6)
    misled = harness.fit(first, relabelled(harness, lambda number: "ls"[number >= 4]))
    options = {"loss": "grpo", "group_size": 4, "train_tokens": 3, "epochs": 6, "patience": 6}
    second = first.model_copy(update=options | {"init": as_run(first, misled.folder)})
    step = harness.fit(second, relabelled(harness, lambda _: "l"))
    rewards = [epoch["tune_score"] for epoch in step.facts["history"]]
    assert (rewards[0], max(rewards)) == (0, 1)
    assert harness.caption(second, step.folder) == [["l"]] * 6


def test_rewards_need_a_trained_start():
    with pytest.raises(ValueError, match="name its run with init=@RUN"):
        Own(loss="grpo")


def test_init_carries_the_authors_options_and_adds_new_words(harness, trained):
    start = as_run(Own(min_count=3, lr=0.5), trained)
    carried = Own(init=start).carried_options()
    assert (carried["network"], carried["min_count"], "lr" in carried) == ("Split", 3, False)
    data = relabelled(harness, lambda number: "New " + [*CAPTIONS.values()][number % 3])
    grown = harness.fit(Own(init=start, epochs=1, lr=1e-12), data).folder
    before, after = (load_file(folder / "network.safetensors") for folder in (trained, grown))
    torch.testing.assert_close(after["words.weight"][:-1], before["words.weight"])
    torch.testing.assert_close(after["words.weight"][-1], before["words.weight"][2])
    assert after["head.bias"][-1] == pytest.approx(before["head.bias"].min().item())


def test_init_names_the_options_that_give_another_network(harness, trained):
    with pytest.raises(UsageError, match=r"another network .* That run has network=Split\."):
        harness.fit(Own(network="Recurrent", init=as_run(Own(), trained)))


def test_an_authors_own_field_wins_over_an_option_of_its_name(harness):
    class Clashing(Own):
        l2: bool = True
        crop: int = 28
        ema: bool = True
        loss: str = "smooth"
        concepts: FinishedRun | None = None
        lr: int = 1  # Only another default.

        def make_network(self, vocabulary, pretrained):
            assert (self.l2, self.crop) == (True, 28)
            return super().make_network(vocabulary, pretrained)

    plugins = Clashing(epochs=1, concepts=ToyRun()), Own(epochs=1, lr=1)
    folders = [harness.fit(plugin).folder for plugin in plugins]
    assert len({(folder / "network.safetensors").read_bytes() for folder in folders}) == 1
    assert harness.caption(plugins[0], folders[0]) == harness.caption(plugins[1], folders[1])
    assert "concepts" in options_affecting(plugins[0], Affects.FIT)


def test_concepts_guide_its_search(harness):
    data = relabelled(harness, lambda number: f"Chest {'mass' if number < 4 else 'scan'}.")
    folder = harness.fit(Own(network="Recurrent", epochs=12, batch_size=6), data).folder
    tags = FakeTaggerRun(data, [("C1",), ()] * 3, {"C1": "Mass"})
    plugin = Own(network="Recurrent", beams=3, concepts=tags, concept_weight=0.999)
    assert ["mass" in best for (best,) in harness.caption(plugin, folder)] == [True, False] * 3


def test_augmentation_changes_the_images_of_training_only(harness):
    seen = []

    def forward(self, images, tokens):
        seen.append((self.training, images))
        return Recurrent.forward(self, images, tokens)

    alike = TrainingData(train=harness.images[:1] * 4, tune=harness.images[:1] * 4)
    harness.fit(captioner_of(altered(Recurrent, forward=forward), brightness=0.5), alike)
    differ = {training: len(x.unique(dim=0)) > 1 for training, x in seen if len(x) == 4}
    assert differ == {True: True, False: False}


def test_a_phrase_gets_a_probability_and_a_map_from_gradients(harness):
    def make(size):
        network = Recurrent(size)
        network.backbone.insert(0, torch.nn.Conv2d(3, 3, 1))
        return network

    plugin = captioner_of(make, epochs=15, patience=15, batch_size=6)
    folder, (red, green), phrase = harness.fit(plugin).folder, harness.images[:2], [(0, 2)]

    def explain(step):
        likely = plugin.phrase_probabilities([red, green], CAPTIONS["red"], phrase, folder, step)
        return likely, plugin.phrase_maps(red, CAPTIONS["red"], phrase, folder, step)

    likely, maps = in_a_step(explain)
    assert likely[0, 0] > likely[1, 0]
    assert maps.shape == (1, 8, 8)


def test_rescoring_turns_off_a_recurrent_layers_own_dropout():
    gru, inputs = torch.nn.GRU(4, 4, num_layers=2, dropout=0.5).train(), torch.ones(3, 2, 4)
    with training._without_dropout(gru):
        torch.testing.assert_close(gru(inputs)[0], gru(inputs)[0])
    assert (gru.training, gru.dropout) == (True, 0.5)


def test_a_build_trains_once_for_every_way_of_decoding(sample, install, monkeypatch):
    install("own", "support.own_captioners")
    greedy = build(sample, captioners=["own:epochs=1"])
    monkeypatch.setattr(training, "fit", None)
    spec = "own:epochs=1,top_p=1,candidates=2"
    sampled = clefkit.build_run(clefkit.Recipe(data=sample, captioners=[spec]), name="sampled")
    first, second = (rows(run.folder / "run.csv") for run in (greedy, sampled))
    assert first.keys() == second.keys()
    assert first != second


def test_the_scaffold_keeps_the_contract(cli, monkeypatch):
    assert cli("plugins", "new", "scaffolded", "--kind", "captioner", "--torch").code == 0
    monkeypatch.syspath_prepend("clefkit-scaffolded")
    check_plugin(import_module("clefkit_scaffolded").ScaffoldedCaptioner(epochs=1, max_tokens=8))


def test_the_examples_faster_ways_give_the_captions_of_its_forward(harness):
    example = runpy.run_path(str(REPOSITORY / "examples/torch_captioner.py"))
    found = []
    for network in map(example.get, ("Network", "SplitNetwork", "SteppingNetwork")):
        plugin = captioner_of(lambda size, network=network: network(size, 8), beams=2)
        found.append(harness.caption(plugin, harness.fit(plugin).folder))
    assert found[0] == found[1] == found[2]
