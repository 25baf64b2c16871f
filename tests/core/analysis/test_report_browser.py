"""The report in a real browser: its layout, and the filters of its predictions."""

import csv

import pytest

from support import build, write
from support.browser import MARKUP, WIDTHS, shown
from support.reports import CT, LIVER, XRAY, report, table

HOSTILE = f"</script><!-- {MARKUP}"


def ids(page):
    return [int(text.removeprefix("im_")) for text in page.locator("#rows .id").all_inner_texts()]


def filtered(page, **fields):
    page.evaluate("document.getElementById('filters').reset()")
    for name, value in fields.items():
        field = page.locator(f"#filters [name={name}]")
        is_list = field.evaluate("one => one.tagName") == "SELECT"
        field.select_option(value) if is_list else field.fill(value)
    return ids(page)


@pytest.fixture
def few():
    table("few/valid_concepts.csv", "CUIs", [f"{CT};{LIVER}", f"{CT};{LIVER}", XRAY, CT])
    captions = ["CT of the liver", "A fracture", "Chest film", f"Liver {HOSTILE}"]
    table("few/valid_captions.csv", "Caption", captions)
    write("few/cui_mapping.csv", f"CUI,Name\n{CT},CT scan\n{XRAY},Plain film\n{LIVER},Liver\n")
    return "few"


def test_concepts_are_filtered_by_concept_word_and_score(browser, few):
    first = table("a.csv", "CUIs", [f"{CT};{LIVER}", CT, LIVER, CT])  # F1: 1, 2/3, 0, 1
    report(first, table("b.csv", "CUIs", [XRAY] * 4), data=few)
    with shown(browser, "report.html", 1280) as page:
        assert ids(page) == [2, 1, 0, 3]
        assert filtered(page, order="best first") == [0, 3, 1, 2]
        assert filtered(page, concept=LIVER) == [2, 1, 0]
        assert filtered(page, concept=LIVER, role="gold") == [1, 0]
        assert filtered(page, concept=LIVER, role="predicted") == [2, 0]
        assert filtered(page, concept=LIVER, role="missed") == [1]
        assert page.locator("#rows .gold mark").all_inner_texts() == ["CT scan"]
        assert filtered(page, concept=LIVER, role="added") == [2]
        assert filtered(page, word="plain FILM") == [2]
        assert filtered(page, word="x-ray") == [2]
        assert filtered(page, word="im_3") == [3]
        assert filtered(page, least="0.5", most="0.9") == [1]
        assert filtered(page, concept=CT, least="1") == [0, 3]
        assert filtered(page, system="b.csv", least="1") == [2]
        assert filtered(page, word="kidney") == []
        assert page.locator("#count").inner_text() == "0 images"


def test_captions_are_filtered_and_stay_text(browser, few):
    captions = ["ct of the lung", "the liver", "x" * 300, HOSTILE]
    report(table("a.csv", "Caption", captions), data=few)
    for width in WIDTHS:
        with shown(browser, "report.html", width) as page:
            assert filtered(page, word="ct") == [0]
            assert page.locator("#rows .gold mark").all_inner_texts() == ["CT", "of", "the"]
            assert filtered(page, word="liver", role="added") == [1]
            assert filtered(page, concept=LIVER, role="missed") == [0]
            assert filtered(page, word="onerror") == [3]
            assert page.locator("#rows .predicted p").inner_text() == HOSTILE
            assert page.title() == "Caption prediction: a.csv"


def test_a_run_is_shown_a_page_at_a_time_wide_and_narrow(browser, data):
    with (data / "cui_mapping.csv").open(newline="") as file:
        names = [(cui, f"{name} {HOSTILE}") for cui, name in csv.reader(file)]
    with (data / "cui_mapping.csv").open("w", newline="") as file:
        csv.writer(file).writerows(names)
    long = "a_long_name_with_nowhere_to_break_that_a_phone_must_still_show"
    build(data, "frequent", name="base")
    build(data, "frequent:threshold=0.9", name=long)
    images = report("base", long, suspects="suspects.csv").comparison.images
    for width in WIDTHS:
        with shown(browser, "report.html", width) as page:
            comparison = page.locator("#comparison .scrolls")
            assert comparison.evaluate("one => one.scrollWidth <= one.clientWidth")
            gold, ours = (page.locator(one).last.bounding_box() for one in (".gold", ".predicted"))
            assert gold["y"] == ours["y"]
            assert gold["x"] + gold["width"] <= ours["x"]
            assert HOSTILE in page.locator("#rows").inner_text()
            seen = page.locator("#rows .id").all_inner_texts()
            assert page.locator("#rows img").count() == len(seen) == 24
            while page.locator("#next").is_enabled():
                page.locator("#next").click()
                seen += page.locator("#rows .id").all_inner_texts()
            assert len(seen) == len(set(seen)) == images
