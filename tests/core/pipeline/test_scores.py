"""Scores out of a run, and into one as a member."""

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import clefkit
from clefkit.api import ClefkitError, UsageError
from clefkit.store.runs import ids_fitted_on
from support import build, rows, write

pytestmark = pytest.mark.usefixtures("toys")

SPLITS = ("tune", "valid", "test")


@pytest.fixture(scope="module")
def small(sample, tmp_path_factory):
    """The sample's first 100 training images, 20 of valid and 10 of test."""
    folder = tmp_path_factory.mktemp("small")
    for split, count in {"train": 100, "valid": 20, "test": 10}.items():
        (folder / split).mkdir()
        for image in sorted((sample / split).iterdir())[:count]:
            shutil.copy(image, folder / split)
        for table in [*sample.glob(f"{split}_concepts.csv"), *sample.glob(f"{split}_captions.csv")]:
            write(folder / table.name, "".join(table.read_text().splitlines(True)[: count + 1]))
    return folder


@pytest.fixture
def source(small, toys):
    return build(small, "nearest", name="source")


@pytest.fixture
def scores(source):
    return clefkit.predict_scores(source, split=SPLITS)


def save(name, scores, keep=lambda key: True):
    at = [row for row, key in enumerate(scores.ids) if keep(key)]
    np.savez(name, ids=np.array(scores.ids)[at], concepts=scores.concepts, scores=scores.scores[at])


def files(run):
    return [(run.folder / name).read_bytes() for name in ("submission.zip", "run.csv")]


@pytest.mark.parametrize("rule", ["threshold", "per-label", "top-k", "expected-f1"])
def test_scores_read_back_give_the_same_submission(small, cli, toys, rule):
    command = ("run", "build", "--data", small, "--set", f"decide={rule}", "--name")
    assert cli(*command, "a", "--tagger", "nearest").code == 0
    toys.clear()
    assert cli("run", "predict", "a", "--split", "tune,valid", "--scores", "a.npz").code == 0
    written = cli("run", "predict", "a", small, "--out", "p.zip", "--scores", "b.npz", "--json")
    assert (written.json, toys) == ({"out": "p.zip", "images": 10, "scores": "b.npz"}, [])
    assert cli(*command, "b", "--tagger", "@a.npz,b.npz").code == 0
    first, second = map(clefkit.open_run, "ab")
    assert files(first) == files(second)
    assert first.manifest.stages[0].tuned == second.manifest.stages[0].tuned
    assert first.manifest.warnings == second.manifest.warnings


def test_one_image_gets_its_row_of_the_folders_scores(small, source, cli):
    whole = clefkit.predict_scores(source, small / "test")
    image = shutil.copy(small / "test" / f"{whole.ids[3]}.jpg", "scan.JPG")
    assert (
        "1 row "
        in cli("run", "predict", "source", image, "--out", "p.csv", "--scores", "s.npz").out
    )
    assert rows("p.csv") == {"scan": rows(source.folder / "submission.csv")[whole.ids[3]]}
    with np.load("s.npz") as one:
        assert (list(one["ids"]), tuple(one["concepts"])) == (["scan"], whole.concepts)
        np.testing.assert_array_equal(one["scores"], whole.scores[3:4])
    assert "does not exist" in cli("run", "predict", "source", "no.jpg", "--out", "p.csv").err


def test_an_unreadable_image_has_a_label_but_no_scores(small, source, reporter):
    write(shutil.copytree(small / "test", "new") + "/broken.jpg", "text")
    labels = clefkit.predict(source, "new", scores="s.npz", skip_bad_images=True, reporter=reporter)
    assert set(labels) - set(clefkit.read_scores("s.npz").ids) == {"broken"}
    assert "have no scores: broken" in reporter.warnings[-1]


def test_a_run_without_scores_is_refused_before_any_work(small, cli):
    build(small, "nearest", "frequent", ensemble="union", name="votes")
    build(small, "@votes", name="nested")
    build(small, captioners=["parrot"], name="words")
    for name, message in (("votes", "ends in union"), ("nested", "union"), ("words", "captions")):
        result = cli("run", "predict", name, "absent", "--out", "p.csv", "--scores", "s.npz")
        assert (result.code, message in result.err) == (2, True)
    assert not [*Path().glob("*.csv"), *Path().glob("*.npz")]


def test_scores_never_replace_a_users_file_or_a_members(small, scores, cli):
    clefkit.write_scores("own.npz", **vars(scores))
    np.savez("theirs.npz", embeddings=[1])
    build(small, "@own.npz", name="b")
    before = [Path(name).read_bytes() for name in ("own.npz", "theirs.npz")]
    command = ("run", "predict", "b", "--split", "test")
    names = ("own.npz", "theirs.npz", "s.csv", "s.npz", "s.npz")
    assert [cli(*command, "--scores", name).code for name in names] == [2, 2, 2, 0, 0]
    assert [Path(name).read_bytes() for name in ("own.npz", "theirs.npz")] == before
    assert cli(*command, "--split", "dev", "--out", "p.csv").code == 2


def test_splits_are_found_in_moved_data_but_not_in_changed_data(small, reporter):
    run = build(shutil.copytree(small, "d"), "nearest", settings={"split.final": True})
    shutil.move("d", "moved")
    with pytest.raises(ClefkitError, match="is not at"):
        clefkit.predict_scores(run, split="tune")
    tune = clefkit.predict_scores(run, "moved", split="tune", reporter=reporter)
    assert list(tune.ids) == clefkit.split_data(small).tune
    assert (tune.trained_on, reporter.warnings) == ((), [])
    table = Path("moved/train_concepts.csv")
    write(
        table, "".join(one for one in table.read_text().splitlines(True) if tune.ids[0] not in one)
    )
    with pytest.raises(ClefkitError, match="cannot be drawn again"):
        clefkit.predict_scores(run, "moved", split="train")
    assert len(clefkit.predict(run, "moved", split="test")) == 10


@pytest.mark.parametrize("ensembler", ["mean", "select", "union"])
def test_a_shuffled_table_stands_for_its_tagger_in_an_ensemble(small, scores, ensembler):
    lines = [("ID", *scores.concepts[::-1])]
    lines += sorted(
        (key, *map(str, row[::-1])) for key, row in zip(scores.ids, scores.scores, strict=True)
    )
    write("s.csv", "\n".join(map(",".join, lines)))
    own, read = (build(small, one, "frequent", ensemble=ensembler) for one in ("nearest", "@s.csv"))
    assert files(own) == files(read)


def test_a_run_outlives_its_files_and_its_recipe_follows_an_edit(small, scores):
    Path("a,b").mkdir()
    save("a,b/tune.npz", scores, lambda key: "train" in key)
    save("a,b/rest.npz", scores, lambda key: "train" not in key)
    run = build(small, "@a,b/tune.npz,a,b/rest.npz:threshold_range=0.2,0.3,min_concepts=2")
    assert 0.2 <= run.manifest.stages[0].tuned["threshold"] <= 0.3
    recipe = clefkit.Recipe.load(run.folder)
    assert clefkit.build_run(recipe).folder == run.folder
    strict = clefkit.build_run(recipe, overrides={"threshold": 1})
    assert {len(row) for row in clefkit.predict(strict, split="test").values()} == {2}
    save("a,b/rest.npz", replace(scores, scores=1 - scores.scores), lambda key: "train" not in key)
    assert files(clefkit.build_run(recipe)) != files(run)
    shutil.rmtree("a,b")
    clefkit.predict(run, small / "test", out="again.zip")
    assert Path("again.zip").read_bytes() == run.upload.read_bytes()
    np.testing.assert_array_equal(clefkit.predict_scores(run, split=SPLITS).scores, scores.scores)


def test_scores_without_tune_need_a_fixed_rule(small, scores, toys):
    save("s.npz", scores, lambda key: "train" not in key)
    build(small, "@source", "frequent", ensemble="mean", name="inner")
    toys.clear()
    with pytest.raises(ClefkitError, match=r"clefkit data split.*threshold=0\.5"):
        build(small, "nearest:seed=1", "@s.npz", ensemble="union")
    with pytest.raises(ClefkitError, match=r"mean learns on the tune split.*data split"):
        build(small, "nearest:seed=1", "@s.npz:threshold=0.5", ensemble="mean:weighting=equal")
    assert toys == []
    fixed = {"ensemble": "mean:weighting=equal", "settings": {"decide": "top-k", "top_k": 2}}
    own, read = (build(small, one, "frequent", "@inner", **fixed) for one in ("nearest", "@s.npz"))
    assert files(own) == files(read)


def test_missing_and_extra_concepts_are_named(small, scores):
    other = replace(scores, concepts=("C9999999", *scores.concepts[1:]))
    save("a.npz", other, lambda key: "test" not in key)
    fewer = replace(other, concepts=other.concepts[:-1], scores=other.scores[:, :-1])
    save("b.npz", fewer, lambda key: "test" in key)
    warnings = " ".join(build(small, "@a.npz,b.npz", "frequent", ensemble="mean").manifest.warnings)
    assert f"never assigns them: {scores.concepts[0]}." in warnings
    assert "may assign them: C9999999." in warnings
    assert f"score 0 for its images: {scores.concepts[-1]}." in warnings


def test_a_gold_matrix_is_refused(small):
    gold = rows(small / "train_concepts.csv") | rows(small / "valid_concepts.csv")
    cuis = sorted({cui for cell in gold.values() for cui in cell.split(";")})
    matrix = [[cui in cell for cui in cuis] for cell in gold.values()]
    np.savez("gold.npz", ids=list(gold), concepts=cuis, scores=matrix)
    with pytest.raises(ClefkitError, match="has seen the labels of tune"):
        build(small, "@gold.npz")


def test_a_member_that_cannot_be_used_is_refused(small, source, scores):
    save("s.npz", scores)
    save("part.npz", scores, lambda key: key != scores.ids[0])
    save("other.npz", replace(scores, scores=1 - scores.scores))
    save("strange.npz", replace(scores, concepts=[f"C{n}" for n in range(len(scores.concepts))]))
    np.save("s.npy", scores.scores)
    shutil.copy(source.folder / "run.csv", "labels.csv")
    for member, error, message in (
        ("@part.npz", ClefkitError, f"no row for these images: {scores.ids[0]}.*data split"),
        ("@s.npz,other.npz", ClefkitError, "make two members"),
        ("@strange.npz", ClefkitError, "none of the data's concepts"),
        ("@s.npy", UsageError, "ids, concepts and scores"),
        ("@s.npz:treshold=0.3", UsageError, "member @s.npz has no option.*'threshold'"),
        ("@s.npz,labels.csv", UsageError, "Give one kind"),
        ("@labels.csv:threshold=0.3", UsageError, "takes no options"),
    ):
        with pytest.raises(error, match=message):
            build(small, member)
    with pytest.raises(UsageError, match="cannot be a member for captions"):
        build(small, captioners=["@s.npz"])


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--set", "split.seed=3", "--set", "split.scheme=merged"],
        ["--recipe", "captions.toml"],
    ],
)
def test_data_split_writes_the_ids_of_a_build(small, cli, flags):
    data = Path(shutil.copytree(small, "d"))
    lines = (data / "train_captions.csv").read_text().splitlines(True)
    write(data / "train_captions.csv", "".join(lines[:-20]))
    write(data / "clefkit.toml", "[settings]\nsplit.tune = 0.2")
    write("captions.toml", 'captioners = ["memory"]\nsplit.seed = 1')
    member = [] if "--recipe" in flags else ["--tagger", "frequent"]
    assert cli("run", "build", "--data", data, "--name", "a", *member, *flags).code == 0
    run, made = clefkit.open_run("a"), cli("data", "split", data, "--out", "ids", "--json", *flags)
    assert made.json["task"] == run.manifest.task
    assert made.json["sizes"].items() <= run.manifest.data.sizes.items()
    listed = {name: Path(file).read_text().split()[1:] for name, file in made.json["files"].items()}
    assert {*listed["train"], *listed["tune"]} == set(ids_fitted_on(run))
    assert listed == {name: list(clefkit.predict(run, split=name)) for name in listed}
    if "--recipe" in flags:
        assert listed["tune"] == run.manifest.stages[0].facts["tune"]
    assert ("valid" in listed) == ("split.scheme=merged" in flags)


def test_data_split_repeats_but_replaces_no_other_list(small, cli):
    command = ("data", "split", small, "--out", "ids")
    assert [cli(*command).code, cli(*command).code] == [0, 0]
    before = Path("ids/tune_ids.csv").read_bytes()
    assert [cli(*command, "--set", one).code for one in ("split.seed=1", "seed=1")] == [1, 2]
    assert Path("ids/tune_ids.csv").read_bytes() == before


def test_lists_inside_the_data_folder_do_not_change_a_build(small):
    data = Path(shutil.copytree(small, "d"))
    before = build(data, "frequent").manifest.identity
    for out in (data, data / "lists"):
        clefkit.split_data(data, out, settings={"split.scheme": "merged"})
        assert build(data, "frequent").manifest.identity == before


CANDIDATES = {
    "rows": ("ID,Caption", "{0},First {0}\n{0},A chest film\n{0},\n{0},A chest film"),
    "columns": (
        ",ID,caption_10,caption_1,caption_2,caption_3",
        "0,{0},A chest film,First {0},,A chest film",
    ),
    "pandas": ("ID,Caption,Caption.1,Caption.2", '{0}.jpg,"First {0}",A chest film,A chest film'),
}


@pytest.mark.parametrize(("header", "row"), CANDIDATES.values(), ids=CANDIDATES)
def test_a_files_candidates_reach_consensus(small, header, row):
    ids = [image.stem for image in (small / "test").iterdir()]
    file = write("c.csv", "\n".join([header, *map(row.format, ids)]))
    alone = build(small, captioners=["@c.csv"])
    assert rows(alone.folder / "submission.csv") == {key: f"First {key}" for key in ids}
    pooled = build(small, captioners=["@c.csv"], ensemble="consensus:tune_for=none")
    assert not clefkit.validate(file).valid
    file.unlink()
    assert clefkit.predict(pooled, small / "test") == dict.fromkeys(ids, "A chest film")


def test_a_column_of_gold_captions_is_no_candidate(small):
    write("c.csv", "ID,Caption,reference\na_1,A chest film,An X-ray of the chest\n")
    with pytest.raises(ClefkitError, match="name them caption_1, caption_2"):
        build(small, captioners=["@c.csv"])


def test_an_ensembles_scores_bring_its_decision_rule_unless_another_is_stated(small):
    first = build(small, "nearest", "frequent", ensemble="mean:min_concepts=2")
    clefkit.predict(first, split=SPLITS, scores="a.npz")
    assert files(build(small, "@a.npz")) == files(first)
    options = build(small, "@a.npz:threshold=0.5").manifest.stages[0].options
    assert (options["decide"], options["min_concepts"]) == ("threshold", "auto")

    scores = clefkit.read_scores("a.npz")
    assert scores.decision_rule == {"decide": "expected-f1", "min_concepts": 2}
    clefkit.write_scores("b.npz", **vars(replace(scores, decision_rule={"decide": "top-k"})))
    with pytest.raises(UsageError, match="different decision rules"):
        build(small, "@a.npz,b.npz")


def test_the_scores_of_select_bring_the_rule_that_it_chose(small):
    first = build(small, "nearest", "frequent", ensemble="select")
    clefkit.predict(first, split=SPLITS, scores="a.npz")
    assert files(build(small, "@a.npz")) == files(first)


def test_a_scores_file_of_format_1_keeps_the_default_rule_of_its_day(small):
    first = build(small, "nearest:threshold_range=0.1,0.7,min_concepts=0")
    clefkit.predict(first, split=SPLITS, scores="a.npz")
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.comment = b"clefkit scores, format 1\n{}"
    again = build(small, "@a.npz")
    assert files(again) == files(first)
    assert again.manifest.stages[0].tuned == first.manifest.stages[0].tuned


def test_scores_from_elsewhere_get_the_default_rule_which_a_setting_can_replace(small, scores):
    save("s.npz", scores)
    run = build(small, "@s.npz")
    assert list(run.manifest.stages[0].tuned) == ["calibration"]
    changed = clefkit.build_run(clefkit.Recipe.load(run.folder), overrides={"top_k": 2})
    assert changed.manifest.stages[0].tuned == {"top_k": 2}


def test_with_no_file_to_write_the_predictions_are_shown(small, source, cli):
    image = min((small / "test").iterdir())
    expected = rows(source.folder / "submission.csv")[image.stem]
    assert cli("run", "predict", "source", image).out.split() == [image.stem, expected]
    shown = cli("run", "predict", "source", image, "--json").json["predictions"]
    assert shown == {image.stem: expected.split(";")}
