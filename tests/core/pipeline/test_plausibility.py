"""A build refuses a member that has seen the labels, and warns of no honest result."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import clefkit
from clefkit.api import ClefkitError
from support import build, rows, write

LEAKY = """
import ast

from clefkit.api import Tagger, hookimpl


class Leaky(Tagger):
    name = "leaky"

    def fit(self, data, folder, context):
        seen = [*data.train, *data.tune]
        known = {one.id: row.tolist() for one, row in zip(seen, data.targets(seen) * 1.0)}
        (folder / "known").write_text(repr(known))

    def score(self, images, folder, context):
        known = ast.literal_eval((folder / "known").read_text())
        return [known.get(image.id, next(iter(known.values()))) for image in images]


@hookimpl
def clefkit_plugins():
    return [Leaky]
"""


def member(name, task, labels):
    header = "ID,CUIs" if task == "concepts" else "ID,Caption"
    lines = [header, *(f"{key},{label}" for key, label in labels.items())]
    return "@" + write(f"{name}.csv", "\n".join(lines) + "\n").name


def gold(data, split, task):
    return rows(data / f"{split}_{task}.csv")


def shuffled(labels, seed=0):
    return dict(
        zip(labels, random.Random(seed).sample([*labels.values()], len(labels)), strict=True)
    )


def about(run, words):
    return [warning for warning in run.manifest.warnings if words in warning]


def merged(data, task, members):
    if task == "concepts":
        return build(data, *members, "frequent", ensemble="mean")
    return build(data, captioners=[*members, "constant:sample=20"], ensemble="consensus")


def refused(message):
    return pytest.raises(ClefkitError, match=message)


@pytest.mark.parametrize("task", ["concepts", "captions"])
@pytest.mark.parametrize("has_valid", [True, False])
def test_a_file_with_the_gold_labels_of_the_training_rows(sample, task, has_valid):
    guesses = shuffled(gold(sample, "valid", task)) if has_valid else {}
    with refused("@own.csv has seen the labels of tune: it gives exactly.*clefkit data split"):
        merged(sample, task, [member("own", task, gold(sample, "train", task) | guesses)])
    assert not Path("runs/.cache/fit").exists()


@pytest.mark.parametrize("noise", [0, 0.01])
def test_gold_labels_as_scores(sample, noise):
    labels = gold(sample, "train", "concepts") | shuffled(gold(sample, "valid", "concepts"))
    concepts = sorted({cui for row in labels.values() for cui in row.split(";")})
    scores = np.array([[0.9 if cui in row else 0.1 for cui in concepts] for row in labels.values()])
    scores += noise * np.random.default_rng(0).random(scores.shape)
    clefkit.write_scores("own.npz", ids=list(labels), concepts=concepts, scores=scores)
    with refused("@own.npz has seen the labels of tune"):
        merged(sample, "concepts", ["@own.npz"])


def test_a_file_that_fits_the_training_rows_only_in_part(sample):
    train, valid = (gold(sample, split, "concepts") for split in ("train", "valid"))
    mostly = train | dict(list(shuffled(train).items())[::4])
    with refused("@own.csv has seen the labels of tune: its f1 is"):
        merged(sample, "concepts", [member("own", "concepts", mostly | shuffled(valid))])
    assert not clefkit.list_runs()


@pytest.mark.parametrize("task", ["concepts", "captions"])
def test_the_gold_table_of_valid_as_a_member(sample, task):
    members = [f"@{sample / f'valid_{task}.csv'}"]
    with refused("labels of valid: it gives exactly the gold label for 120 of"):
        build(sample, *members) if task == "concepts" else build(sample, captioners=members)


def test_a_plugin_that_trains_on_tune(sample, install):
    install("leaky", "leaky_plugin", LEAKY)
    with refused("leaky has seen the labels of tune.*`data.train` alone"):
        build(sample, "leaky")


def test_a_harder_valid_refuses_neither_a_trained_member_nor_an_honest_file(data, toys):
    member("data/valid_concepts", "concepts", shuffled(gold(data, "valid", "concepts")))
    first = build(data, "nearest:share=0.1", name="first")
    assert about(first, "nearest is implausibly good on tune")
    clefkit.predict(first, split=["tune", "valid"], out="own.csv")
    assert about(build(data, "@own.csv", "@first", ensemble="mean"), "@own.csv is implausibly good")


def right_but_for_a_few(data):
    """Return two members that agree because the data is easy."""
    labels = gold(data, "valid", "concepts")
    labels |= dict.fromkeys([*labels][:5], "C0013604")
    labels |= {path.stem: "C0013604" for path in (data / "test").iterdir()}
    return [member(name, "concepts", labels) for name in "ab"]


def test_honest_runs_get_no_warning(sample, toys):
    strong = build(sample, "nearest:share=1,k=1", name="strong")
    assert strong.scores.scores["f1"] > 0.9
    for run in (
        strong,
        build(sample, "@strong"),
        build(sample, *right_but_for_a_few(sample), ensemble="union"),
        build(sample, "nearest:decide=per-label,shrinkage=0"),
        build(sample, "nearest", ensemble="mean"),
        build(sample, "frequent"),
        build(sample, captioners=["constant"]),
    ):
        assert run.manifest.warnings == []


def test_an_ensemble_that_equals_a_member(sample, toys):
    run = build(
        sample, "frequent:decide=top-k,top_k=1", "frequent:decide=top-k,top_k=3", ensemble="union"
    )
    (warning,) = about(run, "adds nothing")
    assert warning.startswith(
        f"union predicts the same as {run.scores.stages[1].label} for all 168"
    )


@pytest.mark.parametrize("first", ["constant:sample=20", "@first"])
def test_consensus_over_two_captions_with_no_tune(sample, first):
    build(sample, captioners=["constant:sample=20"], name="first")
    other = member("other", "captions", shuffled(gold(sample, "valid", "captions")))
    run = build(sample, captioners=[first, other], ensemble="consensus:tune_for=none")
    assert len(about(run, "too few for a vote")) == 1


@pytest.mark.parametrize(("task", "wrong"), [("concepts", "C0013604"), ("captions", "A knee")])
@pytest.mark.parametrize(("table", "split"), [("valid", "valid"), ("train", "tune")])
def test_a_run_under_the_baseline(sample, task, wrong, table, split, cli):
    poor = member("poor", task, dict.fromkeys(gold(sample, table, task), wrong))
    flag, metric = ("--tagger", "f1") if task == "concepts" else ("--captioner", "rouge1")
    result = cli("run", "build", "--data", sample, flag, poor)
    assert f"The run is under the baseline: its {metric} on {split} is" in result.err
    assert result.code == 0


def test_a_learning_rate_that_ruins_the_model(sample):
    options = "backbone=test_resnet,weights=none,image_size=32,epochs=2,lr=30"
    run = build(sample, f"cnn:{options}")
    assert about(run, "such as the learning rate")


def test_a_member_that_ignores_the_images(sample, toys):
    run = build(sample, "nearest", "nearest:k=1000", ensemble="mean")
    (warning,) = about(run, "predicts the same for all 168 images")
    assert warning.startswith(run.scores.stages[1].label)


@pytest.mark.parametrize(
    ("caption", "warned"),
    [
        ("ray" * 40, True),
        ("肺" * 40, True),
        ("the " * 40, True),
        ("CT showing a mass " + "in the left lobe of " * 9, True),
        ("Axial CT of the chest.......... 10000000000 cells", False),
        ("Left lung; left lung; left lung", False),
    ],
)
def test_a_caption_that_repeats_one_token(sample, caption, warned):
    captions = shuffled(gold(sample, "valid", "captions")) | {"synthetic_valid_000007": caption}
    run = build(sample, captioners=[member("own", "captions", captions)])
    found = about(run, "over and over: synthetic_valid_000007")
    assert len(found) == warned


@pytest.mark.parametrize(
    ("rewrite", "warning"),
    [
        (lambda caption, _: caption.replace(" a ", " of the showing a "), "are ill-formed"),
        (lambda caption, _: caption.rstrip(".") + " and", "it ends in 'and'"),
        (lambda _, number: f"Image {number % 3}.", "nearly all alike"),
        (lambda caption, _: caption, None),
    ],
)
def test_captions_that_have_decayed(sample, rewrite, warning):
    fluent = shuffled(gold(sample, "valid", "captions"))
    captions = {key: rewrite(text, at) for at, (key, text) in enumerate(fluent.items())}
    run = build(sample, captioners=[member("own", "captions", captions)])
    found = about(run, "If the model was trained on a reward")
    assert [warning in one for one in found] == [True] * bool(warning)


def test_a_finding_that_is_named_for_every_image(sample, cli):
    captions = dict.fromkeys(gold(sample, "valid", "captions"), "Scintigram showing gallstones.")
    run = build(sample, captioners=[member("own", "captions", captions)])
    figures = '"gallstones": 100% of captions, 0% of references'
    [warning] = about(run, "probably invented")
    assert f": {figures}." in warning
    assert f"names too often: {figures}." in cli("run", "show", run.folder).out
    shown = json.loads(cli("run", "show", run.folder, "--json").out)
    assert shown["stages"][0]["overnamed"] == [
        {"word": "gallstones", "captions": 1, "references": 0}
    ]
    page = Path("report.html")
    assert cli("report", run.folder, "--out", page).code == 0
    assert "gallstones" in page.read_text().split("Findings named too often")[1][:600]


def test_a_member_that_has_decayed_is_named_although_the_ensemble_reads_well(sample):
    write(
        "decayed.py",
        "from clefkit.api import Captioner\n"
        "class Decayed(Captioner):\n"
        "    def fit(self, *_): pass\n"
        "    def caption(self, images, *_): return [f'{one.id} of the' for one in images]\n",
    )
    captioners = ["./decayed.py:Decayed", "constant:sample=20"]
    run = build(sample, captioners=captioners, ensemble="consensus:weighting=0,1,tune_for=none")
    [found] = about(run, "are ill-formed")
    assert found.lower().startswith("decayed: ")
