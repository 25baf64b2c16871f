"""The page, the figures and the data files of `clefkit explain`, and the input that it refuses."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import clefkit
from clefkit.analysis.explaining.drawing import image_figure
from clefkit.store.keys import digest
from support import build, write
from support.browser import MARKUP, WIDTHS, shown
from support.squares import (
    CYST,
    NAMES,
    NODULE,
    PLACES,
    SCAN,
    SIZE,
    Inventor,
    holds,
    picture,
    write_data,
    write_rows,
)

BOTH = "data/test/test_3.png"


@pytest.fixture
def run(squares):
    return build(squares, "places:threshold=0.5", name="run")


def test_maps_boxes_and_figures_are_of_the_upright_image_and_can_be_made_again(run, cli):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture([NODULE]).transpose(Image.Transpose.ROTATE_90).save("=turned.png", exif=exif)
    line = ["explain", "run", "=turned.png", BOTH, "--out", "a/page.html", "--json"]
    line += [
        "--concept",
        CYST,
        "--maps",
        "maps.npz",
        "--boxes",
        "data/boxes.csv",
        "--figures",
        "data/figures",
    ]
    result, page = cli(*line).json, Path("a/page.html").read_bytes()
    with np.load("maps.npz") as maps:
        assert set(maps) == {f"{key}/{cui}" for key in ("=turned", "test_3") for cui in NAMES}
        values = maps[f"=turned/{NODULE}"]
    assert values.shape == SIZE[::-1]
    y, x = np.unravel_index(values.argmax(), values.shape)
    assert holds((0, 0, 36, 24), (x, y, x, y))
    with Path("data/boxes.csv").open(newline="") as file:
        row = next(one for one in csv.DictReader(file) if one["target"] == NODULE)
    box = [int(row[edge]) for edge in ("left", "top", "right", "bottom")]
    assert (row["ID"], row["name"], row["better_than_chance"]) == ("'=turned", "Nodule", "True")
    assert holds(box, PLACES[NODULE])
    assert box in [one["heat_map"]["box"] for one in result["images"][0]["concepts"]]
    starts = {Path(one).name: Path(one).read_bytes()[:4] for one in result["figures"]}
    assert starts == {
        f"{stem}-explained.{form}": start
        for stem in (f"turned-{digest('=turned')[:6]}", "test-3")
        for form, start in {"pdf": b"%PDF", "png": b"\x89PNG"}.items()
    }
    assert cli(*line).json == result
    assert Path("a/page.html").read_bytes() == page


def test_a_figure_has_the_attribution_and_the_notice(run):
    [image] = clefkit.explain(run, BOTH, out="page.html").images
    text = " ".join(one.get_text() for one in image_figure(image).texts)
    assert all(part in text for part in ("CC BY [Author of test_3]", "not a diagnosis", "Nodule"))


def test_attributions_follow_a_renamed_copy_extra_data_and_another_data_set(squares):
    extra = write_data(Path("extra").resolve())
    for seed, file in enumerate(sorted(extra.glob("*/*.png")), start=500):
        picture([], seed).save(file)
    write(
        extra / "license_information.csv",
        "ID,Attribution\n"
        + "".join(f"{file.stem},Extra {file.stem}\n" for file in extra.glob("*/*.png")),
    )
    write("other/license_information.csv", "ID,Attribution\nfig_1,Someone else\n")
    write("other/test/fig_1.png", (extra / "test/test_0.png").read_bytes())
    shutil.copy(BOTH, "renamed.png")
    picture([CYST], 900).save("mine.png")
    run = build(squares, "places", extra_train=[extra])
    files = ["renamed.png", "other/test", "mine.png"]
    images = clefkit.explain(run, files, out="page.html", neighbours=200, heat_maps=False).images
    assert [one.attribution for one in images] == ["CC BY [Author of test_3]", "Someone else", ""]
    credits = {one.id: one.attribution for one in images[0].neighbours}
    assert credits["extra1_train_train_7"] == "Extra train_7"
    assert all(credits.values())


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--out", "page.pdf"], 2, "ends in .html"),
        (["--maps", "maps.csv"], 2, "Name an .npz file"),
        (["--maps", "scores.npz"], 2, "would overwrite"),
        (["--maps", "maps.npz", "--no-heat-maps"], 2, "leave --no-heat-maps out"),
        (["--boxes", "data/train_concepts.csv"], 2, "a file of a data set"),
        (["test-3-explained.png", "--figures", "."], 2, "an input"),
        (["--figures", "data/valid"], 2, "holds the images themselves"),
        (["--concept", "C0000009"], 2, "no score to 'C0000009'"),
        (["--data", "nowhere"], 1, "nowhere does not exist"),
        (["absent.png"], 1, "does not exist"),
        (["broken.png"], 1, "--skip-bad-images"),
        (["test_3.png"], 2, "both have the ID test_3"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(run, cli, arguments, code, message):
    clefkit.write_scores("scores.npz", ids=["a"], concepts=[SCAN], scores=[[0.5]])
    write("broken.png", "no image")
    for name in ("test_3.png", "test-3-explained.png"):
        picture([]).save(name)
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    result = cli("explain", "run", BOTH, "--out", "page.html", *arguments)
    assert (result.code, message in result.err) == (code, True), result.err
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_a_bad_image_can_be_skipped_and_a_tiny_one_is_explained(run, reporter):
    write("given/broken.png", "no image")
    Image.new("L", (1, 3), 200).save("given/tiny.png")
    options = {"skip_bad_images": True, "reporter": reporter, "figures": "figures", "maps": "m.npz"}
    result = clefkit.explain(run, ["given", "given/tiny.png"], out="page.html", **options)
    assert [(one.id, one.size) for one in result.images] == [("tiny", (1, 3))]
    assert any("left out: broken" in warning for warning in reporter.warnings)


def assert_reads_well(browser, cards):
    for width in WIDTHS:
        with shown(browser, "page.html", width) as page:
            assert "not a diagnosis" in page.locator("header").inner_text()
            assert MARKUP in page.locator("#image-1").inner_text()
            assert page.locator("figure .attribution").count() == page.locator("img").count() > 9
            assert page.locator(f"{cards} .faithfulness").count() == page.locator(cards).count()
            assert page.locator(f"{cards} .members").count() == page.locator(cards).count()
            spilling = "all => all.filter(one => one.scrollWidth > one.clientWidth).length"
            assert page.locator("article").evaluate_all(spilling) == 0
            first, second = (page.locator(cards).nth(at).bounding_box() for at in (0, 1))
            assert (first["y"] == second["y"]) == (width > 1000)
            assert page.locator(f"{cards} img").first.bounding_box()["width"] > 200


def test_a_browser_shows_explained_concepts_wide_and_narrow(browser, squares):
    names = [(cui, f"{name} {MARKUP} {'x' * 80}") for cui, name in NAMES.items()]
    write_rows(squares / "cui_mapping.csv", ("CUI", "Name"), *names)
    run = build(squares, "places", "frequent", ensemble="mean:weighting=equal")
    clefkit.explain(run, BOTH, out="page.html", figures="figures")
    assert_reads_well(browser, ".concept")


def test_a_browser_shows_an_explained_caption_wide_and_narrow(browser, squares):
    post = [Inventor(text=f"{MARKUP} {'x' * 200}")]
    members = ["describer", "describer:also=Cysts"]
    run = build(squares, captioners=members, ensemble="consensus:tune_for=none", post=post)
    clefkit.explain(run, BOTH, out="page.html", figures="figures")
    assert_reads_well(browser, ".phrase")
    with shown(browser, "page.html", 1280) as page:
        assert page.locator(".caption mark.supported").all_inner_texts()[1:] == ["nodule", "cyst"]
        assert page.locator(".caption mark.unsupported").last.inner_text().endswith("x" * 200)
