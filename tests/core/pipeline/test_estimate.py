"""The estimate of a build. On a fake clock, it can be compared with the build's true time."""

import shutil
import time
from pathlib import Path

import pytest

import clefkit
from clefkit.pipeline.estimate import READING, START_UP
from clefkit.pipeline.miniatures import Growth, Trial
from support import build
from support.costly_plugins import CLOCK
from support.mock_server import MockServer
from support.small_sample import small_sample
from support.tiny_plugins import BACKBONE, CAPTIONING, CNN

FINAL = {"split": {"final": True}}
TWO_SEEDS = {"taggers": ["probe:seed=1", "probe:seed=2"], "ensemble": "mean"}
LEARNER = "learner:epochs=4,batch_size=4,patience=1"


@pytest.fixture
def clock(install, monkeypatch):
    install("costly", "support.costly_plugins")
    CLOCK.now, CLOCK.imported = 0.0, False
    for name in ("perf_counter", "process_time"):
        monkeypatch.setattr(time, name, lambda: CLOCK.now)


@pytest.fixture(scope="module")
def sample(whole_sample, tmp_path_factory):
    """50 images of train, 16 of valid and 20 of test."""
    folder = small_sample(whole_sample, tmp_path_factory.mktemp("few"))
    (folder / "test").mkdir()
    for image in sorted((whole_sample / "test").iterdir())[:20]:
        shutil.copy(image, folder / "test")
    return folder


def estimate(data, *, trial=False, **recipe):
    recipe = clefkit.Recipe(data=data, **recipe)
    return clefkit.preview_run(recipe, download=True, trial=trial).estimate


def work(found):
    return set(found.parts) - {START_UP, READING}


def seconds_of(call, *arguments, **options):
    start = CLOCK.now
    call(*arguments, **options)
    return CLOCK.now - start


def check(data, recipe, parts, within=0.02):
    found = estimate(data, **recipe)
    assert work(found) == parts
    true = seconds_of(clefkit.build_run, clefkit.Recipe(data=data, **recipe))
    assert found.seconds - found.parts[START_UP] == pytest.approx(true, rel=within)
    return found


def test_the_estimate_is_the_builds_time_and_nothing_is_left_after_it(sample, clock):
    recipe = {"captioners": ["writer"], "post": ["editor:draft_folds=3"], **FINAL}
    writer = {"writer: fit", "writer: final fit", "writer: predicting"}
    found = check(sample, recipe, writer | {"editor: fit", "editor: drafts", "editor: predicting"})
    assert found.seconds == found.least_seconds == sum(found.parts.values())
    assert min(found.disk, found.memory) > 0
    after = estimate(sample, trial=True, **recipe)
    assert (after.parts, after.disk) == ({START_UP: 0, READING: 0}, 0)
    recipe["post"] = ["editor:draft_folds=3,cost=1"]
    check(sample, recipe, {"editor: fit", "editor: predicting"})


@pytest.mark.parametrize("drafts", ["cross-fitted", "in-sample"])
def test_a_cached_member_has_yet_to_write_its_drafts(sample, clock, drafts):
    build(sample, captioners=["writer"])
    recipe = {"captioners": ["writer"], "post": [f"editor:drafts={drafts}"]}
    check(sample, recipe, {"editor: fit", "editor: drafts", "editor: predicting"})


def test_features_count_once_and_only_until_they_are_cached(sample, clock):
    members = {f"probe #{seed}: {part}" for seed in (1, 2) for part in ("fit", "predicting")}
    found = check(sample, TWO_SEEDS, members | {"features"})
    assert found.parts["features"] == 0.5 * (50 + 16 + 20)
    check(sample, {"taggers": ["probe:seed=3"]}, {"probe: fit", "probe: predicting"})


def test_each_fold_is_a_fit(sample, clock):
    recipe = {"captioners": ["writer"], "ensemble": "consensus:utility=rouge1"}
    parts = {f"writer #{fold}: {part}" for fold in (1, 2) for part in ("fit", "predicting")}
    check(sample, recipe | {"split": {"folds": 2}}, parts)


def test_a_shared_fit_counts_once(sample, clock):
    recipe = {"captioners": ["writer", "writer:word=MRI"], "ensemble": "consensus:utility=rouge1"}
    check(sample, recipe, {"writer #1: fit", "writer #1: predicting", "writer #2: predicting"})


def test_another_decision_rule_costs_nothing(sample, clock):
    members = ["probe", "probe:decide=top-k"]
    found = estimate(sample, taggers=members, ensemble="union", **FINAL)
    assert not any(part.startswith("probe #2") for part in found.parts)
    build(sample, members[0], **FINAL)
    check(sample, {"taggers": members[1:], **FINAL}, set())


@pytest.mark.parametrize("member", ["writer", LEARNER])
def test_only_the_final_fit_is_missing(sample, clock, member):
    """A learner's last trial has all of train, and must not find the first fit in the cache."""
    build(sample, captioners=[member])
    name = member.partition(":")[0]
    parts = {f"{name}: final fit", f"{name}: predicting"}
    check(sample, {"captioners": [member], **FINAL}, parts)


def test_training_counts_its_epochs_and_evaluations(sample, clock):
    recipe = {"captioners": [f"{LEARNER},judging=0.5"]}
    found = check(sample, recipe, {"learner: fit", "learner: predicting"})
    fit = found.parts["learner: fit"]
    assert found.seconds - found.least_seconds == pytest.approx(fit / 2, rel=0.03)


def test_a_slow_evaluation_is_not_timed_on_all_of_tune(whole_sample, clock):
    estimate(whole_sample, captioners=[f"{LEARNER},judging=100"])
    assert CLOCK.now < 100 * (8 + 4 * 30)  # Of the 48, three trials evaluate 8, 28 and 28.


def test_a_few_images_give_the_cost_of_all_whatever_the_imports_take(whole_sample, clock):
    found = estimate(whole_sample, captioners=["writer:imports=3"])
    fit, predicting = 5 + 432, (48 + 120 + 80) / 4
    parts = {START_UP: 3, READING: 0, "writer: fit": fit, "writer: predicting": predicting}
    assert found.parts == pytest.approx(parts)
    assert CLOCK.now < 0.6 * found.seconds


@pytest.mark.trial
def test_the_builds_trial_is_a_part_of_its_start_up(sample, clock):
    found = estimate(sample, captioners=["writer"], trial=True)
    assert found.parts[START_UP] == 5 + 16 + 8 / 4
    assert found.seconds == pytest.approx(
        seconds_of(build, sample, captioners=["writer"]), rel=0.02
    )


def test_a_stage_that_needs_more_images_gets_them(sample, clock):
    check(sample, {"captioners": ["writer:fewest=20"]}, {"writer: fit", "writer: predicting"})
    with pytest.raises(AssertionError):
        estimate(sample, captioners=["writer:fewest=50"])


def test_a_run_costs_only_the_fits_and_predictions_that_it_lacks(sample, clock):
    build(sample, captioners=["writer"], name="first")
    member = {"captioners": ["@first"]}
    check(sample, member, set())
    # It scales the recorded first fit, with its fixed cost, to all labelled images.
    check(sample, member | FINAL, {"@first: final fit", "@first: predicting"}, within=0.05)
    check(sample, member | {"split": {"seed": 5}}, {"@first: fit", "@first: predicting"})


def test_a_file_can_be_a_member_with_rows_for_valid_alone(sample, clock):
    run = build(sample, "probe")
    recipe = {"taggers": [f"@{run.folder / 'run.csv'}", "probe"], "ensemble": "union"}
    check(sample, recipe, set())


def test_unreadable_images_leave_nothing_after_a_build(data, clock):
    for image in [next((data / "valid").iterdir()), *(data / "test").iterdir()]:
        image.write_bytes(b"no image")
    recipe = {"captioners": ["writer"], "skip_bad_images": True}
    check(data, recipe, {"writer: fit", "writer: predicting"})
    assert estimate(data, **recipe).disk == 0


def test_no_server_is_asked(sample, clock):
    with MockServer() as server:
        served = f"served:url={server.url},model=m"
        found = estimate(sample, captioners=[served], post=["editor"])
        assert (found.untimed, server.calls) == (["served", "editor"], [])
        build(sample, captioners=[served], name="paid")
        server.calls.clear()
        assert estimate(sample, captioners=[served], post=["dedupe"]).untimed == []
        assert estimate(sample, captioners=["@paid"], post=["editor"]).untimed == [
            "the drafts of @paid"
        ]
        for reply in Path("runs/.cache/durable").rglob("*.*"):
            reply.unlink()
        found = estimate(sample, captioners=["writer:hints=@paid"], post=["dedupe"])
        assert (found.untimed, server.calls) == (["writer", "dedupe"], [])


@pytest.mark.parametrize(
    "recipe",
    [
        {"taggers": [f"cnn:{CNN}", f"knn:{BACKBONE}"], "ensemble": "mean", **FINAL},
        {"captioners": [f"cnn-rnn:{CAPTIONING},hidden=8,embedding=8"], "post": ["dedupe"]},
    ],
)
def test_an_estimate_keeps_nothing_and_changes_no_result(sample, monkeypatch, recipe):
    monkeypatch.setattr("clefkit.nn.image_cache._MOST_TIMED", 8)
    monkeypatch.setattr("clefkit.nn.training.timing._FEWEST_SECONDS", 0)
    recipe = clefkit.Recipe(data=sample, **recipe)
    clefkit.preview_run(recipe, runs="timed")
    cache = Path("timed/.cache")
    before = set(cache.iterdir())
    assert clefkit.preview_run(recipe, runs="timed", download=True).estimate.disk
    assert {kind.name for kind in set(cache.iterdir()) - before} <= {"prepare", "shared-backbone"}
    timed, plain = (clefkit.build_run(recipe, runs=runs).folder for runs in ("timed", "plain"))
    for name in ("submission.csv", "run.csv"):
        assert (timed / name).read_bytes() == (plain / name).read_bytes()


def test_noise_never_makes_more_images_cheaper():
    growth = Growth([Trial(images=8, seconds=3, bytes=80), Trial(images=32, seconds=1, bytes=320)])
    assert (growth.seconds(1000), growth.bytes(1000), growth.warm_up) == (1, 10_000, 2)


def test_a_dry_run_prints_the_estimate(sample, clock, cli):
    dry_run = ("run", "build", "--data", sample, "--captioner", "writer:cost=10", "--dry-run")
    assert "add --download" in cli(*dry_run).out
    assert "add --dry-run" in cli(*dry_run[:-1], "--download").err
    stated = cli(*dry_run, "--download", "--json").json["estimate"]
    assert stated["parts"]["writer: fit"] == 5 + 10 * 45
    assert f"Time:   about {stated['seconds'] / 60:.0f}m" in cli(*dry_run, "--download").out
