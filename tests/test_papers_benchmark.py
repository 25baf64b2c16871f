"""`benchmarks/papers.py`: its rows can be built, and its tables say what the scores show."""

import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import clefkit
from support import REPOSITORY, rows


@pytest.fixture
def papers(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    return import_module("papers")


def test_the_command_prints_a_table_and_resumes(papers, sample, capsys):
    command = [str(sample), "work", "--small", "--only", "frequent", "task-constant"]
    papers.main(command)
    printed = capsys.readouterr().out
    f1 = clefkit.open_run("work/runs/frequent").scores.scores["f1"]
    assert f"| `frequent`, the baseline | {f1:.3f} (" in printed
    assert re.findall("^### (.*)", printed, re.M) == ["AUEB 2023, concepts", "CSIRO 2021"]
    fits = set(Path("work/runs/.cache/fit").iterdir())
    papers.main(command)
    assert (capsys.readouterr().out, set(Path("work/runs/.cache/fit").iterdir())) == (printed, fits)


def test_a_work_folder_of_other_data_is_refused(papers, sample, tmp_path):
    papers.write_parts(sample, tmp_path / "work")
    with pytest.raises(SystemExit, match="Name another work folder"):
        papers.main(["other", str(tmp_path / "work")])


def test_the_halves_of_train_share_no_image(papers, sample, tmp_path):
    parts = papers.write_parts(sample, tmp_path / "work")
    ids = {part: set(rows(folder / "train_captions.csv")) for part, folder in parts.items()}
    assert ids["outside"] | ids["task"] == ids["whole"] == set(rows(sample / "train_captions.csv"))
    assert not ids["outside"] & ids["task"]
    assert rows(parts["task"] / "valid_captions.csv") == rows(sample / "valid_captions.csv")


@pytest.mark.parametrize("small", [False, True])
def test_systems_follow_their_needs_or_have_valid_options(papers, sample, tmp_path, small):
    data, earlier = papers.write_parts(sample, tmp_path / "work")["whole"], set()
    for name, system in papers.SYSTEMS.items():
        assert set(system.needs) == set(re.findall(r"@([\w-]+)", str(system.recipe))) <= earlier
        earlier.add(name)
        if not system.needs:
            recipe = system.recipe.model_copy(update={"data": data})
            clefkit.preview_run(recipe, overrides=system.small if small else {})
    assert papers.with_needs(["scst"]) == {"scst", "pre-trained", "outside"}


def test_each_image_gets_the_caption_of_another(papers):
    table = [["ID", "Caption"], *([f"id{at}", f"caption {at}"] for at in range(50))]
    header, *moved = papers.given_to_other_images(table)
    assert [header, *([image] for image, _ in moved)] == [table[0], *(row[:1] for row in table[1:])]
    assert sorted(row[1] for row in moved) == sorted(row[1] for row in table[1:])
    assert not any(row in table for row in moved)
    assert papers.given_to_other_images(table[1:]) == moved


@pytest.mark.parametrize(
    ("gain", "side", "bound", "expected"),
    [
        (0.1, "above", 0, "Holds"),
        (-0.1, "above", 0, "Fails"),
        (0.001, "above", 0, "Within the noise"),
        (-0.1, "below", 0, "Holds"),
        (0.01, "below", 0.02, "Holds"),
        (0.1, "below", 0.02, "Fails"),
    ],
)
def test_a_conclusion_is_judged_by_the_paired_interval(papers, gain, side, bound, expected):
    other = np.linspace(0, 0.8, 100)
    values = {"a": {"f1": other + gain + np.tile([0.02, -0.02], 50)}, "b": {"f1": other}}
    table = papers.Table("", ("f1",), [], [papers.Claim("It is so", "a", "b", "f1", side, bound)])
    assert papers.claims_table(table, values).endswith(f") | {expected} |")


def test_the_votes_are_of_the_members_that_have_rows(papers):
    members = [papers.SYSTEMS[name].recipe for name in ("effnet", "effnet-v2", "densenet")]
    for vote in ("union", "intersection", "majority"):
        recipe = papers.SYSTEMS[vote].recipe
        assert list(recipe.taggers) == [spec for member in members for spec in member.taggers]
        assert all(member.settings == recipe.settings for member in members)
