"""What `run auto` leaves, and what it refuses. Its worker's calls are made in this process."""

import re
import shutil
from pathlib import Path

import pytest

import clefkit
from clefkit.auto import builds
from clefkit.auto.budget import OverrunError
from clefkit.auto.builder import WorkerBuilder
from clefkit.auto.planner import Cost
from clefkit.auto.record import Record
from clefkit.pipeline import publish
from support import build, rows, write

pytestmark = pytest.mark.usefixtures("use_ladder", "no_worker")

RUN = Path("runs/auto-concepts")
GOOD = "seer:knows=012"


@pytest.fixture(autouse=True)
def _no_timing(monkeypatch):
    """The real estimate takes most of a toy's time, and the tests of the worker have it."""
    monkeypatch.setattr(WorkerBuilder, "estimate", lambda *_: Cost(1, 1))


@pytest.fixture
def auto(cli, sample):
    def run(*flags, data=sample, time="1h"):
        flags = ("--data", data, "--set", "split.tune=0.5", *flags)
        return cli("run", "auto", "--task", "concepts", "--time", time, *flags)

    return run


def outcomes(result):
    assert result.code == 0, result.err
    return {attempt["name"]: attempt["outcome"] for attempt in result.json["attempts"]}


def manifest():
    return (RUN / "manifest.json").read_bytes()


def test_valids_labels_do_not_change_the_choice(auto, data, use_ladder):
    use_ladder("frequent", "seer:knows=01", best := "seer:knows=0123,blind_on_valid=true")
    first = auto("--json")
    keys = rows(data / "valid_concepts.csv")
    label = next(iter(rows(data / "train_concepts.csv").values()))
    write(data / "valid_concepts.csv", "ID,CUIs\n" + "".join(f"{key},{label}\n" for key in keys))
    second = auto("--json", "--name", "other", data=data)
    assert outcomes(first)[best] == outcomes(second)[best] == "chosen"
    tunes = [[one["tune"] for one in result.json["attempts"]] for result in (first, second)]
    assert tunes[0] == tunes[1]


@pytest.mark.parametrize("flags", [[], ["--set", "split.folds=2"]])
def test_rungs_that_know_different_images_are_merged(auto, use_ladder, flags):
    use_ladder("frequent", "seer:knows=01", "seer:knows=23", merge="mean")
    merged = "mean over seer:knows=01, seer:knows=23"
    assert outcomes(auto("--json", *flags))[merged] == "chosen"
    assert len(clefkit.open_run(RUN).manifest.stages) == (5 if flags else 3)
    assert outcomes(auto("--json", *flags))[f"{merged}, from before"] == "chosen"


def test_a_recipe_keeps_its_folds(auto):
    write("mine.toml", 'taggers = ["seer:knows=0123"]\n[split]\nfolds = 2')
    assert outcomes(auto("--json", "--recipe", "mine.toml"))["mine.toml"] == "chosen"
    assert clefkit.Recipe.load(RUN).split.folds == 2
    assert outcomes(auto("--json"))["mine.toml, from before"] == "chosen"


def test_repeating_keeps_a_better_run_and_goes_further(auto, use_ladder, cli):
    auto()
    before = manifest()
    assert cli("run", "clean").code == 0
    use_ladder("frequent", "seer:knows=0")
    assert outcomes(auto("--json"))[f"{GOOD}, from before"] == "chosen"
    assert manifest() == before
    table = auto("--tagger", "seer:knows=0123").out
    assert re.search(r"seer:knows=0123 +0\.9\d+ .* chosen", table)
    assert "Chosen by f1 on tune" in table


def test_repeating_finishes_a_missing_final_fit(auto, monkeypatch):
    real = builds.publish

    def late(recipe, **arguments):
        if "seer" in str(recipe) and arguments["overrides"].get("split.final", True):
            raise OverrunError
        real(recipe, **arguments)

    with monkeypatch.context() as patch:
        patch.setattr(builds, "publish", late)
        patch.setattr(WorkerBuilder, "estimate", lambda *_: Cost(9999, 1))
        assert "is from its first fit" in auto().err
    assert not clefkit.open_run(RUN).manifest.first_fit
    assert "first fit" not in auto().err
    assert clefkit.open_run(RUN).manifest.training_images == {"seer": 66}


@pytest.mark.parametrize("change", ["another run", "other data", "an edit"])
def test_what_it_did_not_leave_is_replaced_only_by_force(auto, data, use_ladder, change):
    use_ladder("frequent")
    if change == "another run":
        build(data, "nearest", name=RUN.name)
    else:
        auto(data=data)
    if change == "other data":
        next((data / "test").iterdir()).unlink()
    elif change == "an edit":
        write(RUN / "run.csv", "ID,CUIs\n")
    before, result = manifest(), auto(data=data)
    assert (result.code, "--force" in result.err, manifest()) == (1, True, before)
    assert outcomes(auto("--force", "--json", data=data)) == {"frequent": "chosen"}
    assert manifest() != before


def test_an_upload_that_was_submitted_is_not_replaced(auto, use_ladder):
    use_ladder("frequent")
    auto()
    clefkit.record_submission(RUN, submission_id="7")
    use_ladder("frequent", GOOD)
    before, result = manifest(), auto()
    assert (result.code, "another --name" in result.err, manifest()) == (1, True, before)


def test_a_rung_that_is_stopped_just_after_publishing_is_the_chosen_one(auto, monkeypatch):
    real = builds.publish

    def late(recipe, **arguments):
        real(recipe, **arguments)
        raise OverrunError

    monkeypatch.setattr(builds, "publish", late)
    assert outcomes(auto("--json")) == {"frequent": "replaced", GOOD: "chosen"}


def test_a_kill_leaves_a_valid_upload_or_none(auto, cli, sample, monkeypatch):
    """A copy of the runs folder is what a kill at that moment would leave."""
    copies = []

    def copying(function, is_watched):
        def call(*arguments):
            if is_watched(arguments):
                copies.append(shutil.copytree("runs", f"killed-{len(copies)}"))
            return function(*arguments)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copying(Path.rename, lambda paths: RUN.absolute() in paths))
        watched = copying(publish.write_table, lambda given: given[0].suffix == ".zip")
        patch.setattr(publish, "write_table", watched)
        auto()
    found = []
    for copy in copies:
        found.append([run.manifest.stages[0].plugin for run in clefkit.list_runs(runs=copy)])
        upload = Path(copy, RUN.name, "submission.zip")
        assert upload.exists() == bool(found[-1])
        assert not found[-1] or cli("validate", upload, "--ids", sample / "test").code == 0
    assert found == [[], [], ["frequent"], ["frequent"], ["frequent"]]
    assert outcomes(auto("--json", "--runs", copies[-1]))[GOOD] == "chosen"


def test_two_commands_cannot_make_one_run(auto):
    with Record(RUN.absolute()).locked():
        assert "Another command is making" in auto().err


def test_the_time_that_a_refusal_names_is_accepted_on_a_slower_day(auto, monkeypatch):
    assert (auto(time="1s").code, RUN.exists()) == (2, False)
    readings = iter([1000, 1100])
    monkeypatch.setattr(WorkerBuilder, "seconds_to_first_upload", lambda *_: next(readings))
    least = re.search(r"--time (\w+) or\s+more", auto(time="1m").err)[1]
    assert auto(time=least).code == 0


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--tagger", "sear"], "seer"),
        (["--tagger", "seer:know=1"], "knows"),
        (["--tagger", "@nothing"], "nothing"),
        (["--captioner", "constant"], "does not predict concepts"),
        (["--recipe", "cpu-concept"], "cpu-concepts"),
        (["--set", "know=1"], "knows"),
        (["--set", "blind_on_valid=perhaps"], "blind_on_valid"),
        (["--set", "objective=rouge1"], "rouge1"),
        (["--set", "split.tune=0"], "tune"),
    ],
)
def test_a_slip_is_refused_before_any_build(auto, flags, said):
    result = auto(*flags)
    assert (result.code, said in result.err, RUN.exists()) == (2, True, False), result.err


def test_a_setting_reaches_the_rungs_that_have_it(auto):
    assert auto("--set", "knows=0123", "--json").json["attempts"][1]["tune"] > 0.9


def test_a_ladder_that_lacks_its_plugins_does_not_end_the_command(auto, use_ladder):
    use_ladder("frequent", "uninstalled", GOOD, "seer:knows=3", merge="missing")
    result = auto("--json")
    assert list(outcomes(result).values()) == ["replaced", "unavailable", "chosen", "no better"]
    assert "merge cannot be used" in result.err


def test_a_dry_run_writes_no_run(auto):
    result = auto("--dry-run", "--json")
    assert outcomes(result) == {"frequent": "would fit", GOOD: "would fit"}
    assert (result.json["run"], clefkit.list_runs()) == (None, [])


@pytest.mark.parametrize("flags", [[], ["--set", "split.folds=2"]])
def test_a_run_is_a_candidate(auto, sample, flags):
    build(sample, "seer:knows=0123", name="mine", split={"tune": 0.5})
    assert outcomes(auto("--tagger", "@mine", "--json", *flags))["@mine"] == "chosen"
    assert outcomes(auto("--json", *flags))["@mine, from before"] == "chosen"


def test_a_file_is_a_candidate_and_needs_no_final_fit(auto, sample, use_ladder):
    gold = {key: f"{cuis};C0000001" for key, cuis in rows(sample / "train_concepts.csv").items()}
    others = [*(sample / "valid").iterdir(), *(sample / "test").iterdir()]
    gold |= {image.stem: label for image, label in zip(others, gold.values(), strict=False)}
    write("mine.csv", "ID,CUIs\n" + "".join(f"{key},{label}\n" for key, label in gold.items()))
    use_ladder("frequent")
    for name in ("@mine.csv", "@mine.csv, from before"):
        result = auto("--tagger", "@mine.csv", "--json")
        assert outcomes(result)[name] == "chosen"
        assert "failed" not in result.err


@pytest.mark.parametrize("shape", ["zips", "valid", "test"])
def test_data_in_zips_or_without_a_split(auto, data, shape):
    for split in ("train", "valid", "test") if shape == "zips" else ():
        shutil.make_archive(data / split, "zip", data, split)
        shutil.rmtree(data / split)
    for path in data.glob(f"{shape}*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert outcomes(auto("--json", data=data))[GOOD] == "chosen"
    has = [(RUN / name).exists() for name in ("run.csv", "submission.zip")]
    assert has == [shape != "valid", shape != "test"]
