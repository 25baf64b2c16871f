"""`consensus` in a build: its members, errors and warnings."""

from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError, UsageError
from clefkit.loader import registry
from support import build, rows, write
from support.consensus import choose

RETRIEVAL = "retrieval:backbone=test_resnet,weights=none,image_size=32"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("utility=rouge1+", "joined by"),
        ("utility=rouge1+rouge1", "more than one weight"),
        ("utility=rouge1:weight=nan", "number above 0"),
        ("utility=rogue1", "rouge1"),
        ("tune_for=f1", "does not score captions"),
        ("weighting=0,0", "above 0"),
        ("weighting=1,2,3", "3 weights for 2 members"),
        ("concept_weight=1", "needs a tagger"),
    ],
)
def test_a_mistake_stops_the_build_before_any_training(options, message, sample, toys):
    with pytest.raises(UsageError, match=message):
        build(sample, captioners=["parrot", "memory"], ensemble=f"consensus:{options}")
    assert not list(Path("runs/.cache").glob("fit/*/step.json"))


def test_a_pool_too_small_to_vote_is_warned_of(sample, toys, reporter):
    build(sample, captioners=["parrot"], members=2, ensemble="consensus", reporter=reporter)
    assert not any("too few" in warning for warning in reporter.warnings)
    build(sample, captioners=["parrot"], members=1, ensemble="consensus", reporter=reporter)
    assert any("too few" in warning for warning in reporter.warnings)


def test_members_that_all_agree_are_warned_of():
    choose("length=0", *[["ct", "mass"]] * 3)
    (step,) = Path("cache").glob("fit/*/step.json")
    assert "has no choice" in step.read_text()


def test_files_of_captions_are_pooled_without_rows_for_tune(sample, toys, reporter):
    ids = [*rows(sample / "valid_captions.csv"), *(one.stem for one in (sample / "test").iterdir())]
    files = [
        "@" + str(write(f"{at}.csv", "ID,Caption\n" + "".join(f"{one},{text}\n" for one in ids)))
        for at, text in enumerate(["Left knee", "Chest CT", "A chest CT"])
    ]
    with pytest.raises(ClefkitError, match="such as consensus:tune_for=none"):
        build(sample, captioners=files, ensemble="consensus")
    run = build(sample, captioners=files, ensemble="consensus:tune_for=none", reporter=reporter)
    assert set(rows(run.folder / "submission.csv").values()) == {"Chest CT"}
    mixed = [files[1], "parrot"]
    run = build(sample, captioners=mixed, ensemble="consensus:tune_for=none", reporter=reporter)
    assert clefkit.validate(run.upload).valid
    assert not any("too few" in warning for warning in reporter.warnings)


def test_by_default_a_fragment_loses_to_a_caption_that_is_nearly_as_typical(sample):
    ids = [*rows(sample / "valid_captions.csv"), *(one.stem for one in (sample / "test").iterdir())]
    texts = ["A scan of the", "A scan of the hip", "A scan of the knee"]
    row = ",".join(texts)
    write("c.csv", "ID,caption_1,caption_2,caption_3\n" + "".join(f"{one},{row}\n" for one in ids))
    for options, chosen in {"": texts[1], ",utility=rouge1": texts[0]}.items():
        run = build(sample, captioners=["@c.csv"], ensemble=f"consensus:tune_for=none{options}")
        assert set(rows(run.folder / "submission.csv").values()) == {chosen}


def test_a_taggers_concepts_improve_a_build(sample, toys):
    def score(ensemble, name):
        members = [f"parrot:seed={seed}" for seed in range(8)]
        run = build(sample, captioners=members, ensemble=ensemble, name=name)
        return run, clefkit.score(run.folder, metrics=["rouge1"]).scores["rouge1"]

    build(sample, "nearest", name="tagger")
    _, plain = score("consensus", "plain")
    run, guided = score("consensus:concepts=@tagger", "guided")
    assert guided > plain + 0.05
    assert "concepts" in run.manifest.stages[-1].facts["mix"]
    predicted = clefkit.predict(run, sample / "valid")
    assert predicted == {key: text.strip('"') for key, text in rows(run.folder / "run.csv").items()}
    with pytest.raises(UsageError, match="a run of taggers"):
        score("consensus:concepts=@plain", "wrong")


def test_retrieval_makes_the_same_choice_as_the_ensembler(sample):
    member = f"{RETRIEVAL},neighbours=9"
    own = build(sample, captioners=[f"{member},consensus=rouge1+cider"], name="own")
    nearest = build(sample, captioners=[f"{member},consensus=none"], name="nearest")
    ensemble = "consensus:utility=rouge1+cider,tune_for=none"
    pooled = build(sample, captioners=["@nearest"], ensemble=ensemble, members=1)
    assert rows(own.folder / "run.csv") == rows(pooled.folder / "run.csv")
    assert rows(own.folder / "run.csv") != rows(nearest.folder / "run.csv")
    with pytest.raises(UsageError, match="three neighbours or more"):
        registry.create("captioner", "retrieval:neighbours=2,consensus=rouge1")
