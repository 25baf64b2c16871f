"""Output survives any encoding, and control characters never reach the terminal."""

import json

import pytest

from clefkit.cli.terminal import plain
from support import python, rows, write


def with_common_caption(data, caption):
    ids = rows(data / "train_captions.csv")
    write(
        data / "train_captions.csv", "ID,Caption\n" + "".join(f"{one},{caption}\n" for one in ids)
    )
    return data


def printed(encoding, *arguments):
    result = python("-m", "clefkit", *arguments, PYTHONIOENCODING=encoding)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    return result.stdout


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_a_letter_that_the_encoding_lacks_is_spelled_out(data, encoding):
    with_common_caption(data, "Nodule ≥ 5 mm")
    assert r"Nodule \u2265 5 mm" in printed(encoding, "data", "check", data)


def test_json_loses_no_letter(data):
    with_common_caption(data, "Nodule ≥ 5 mm")
    checked = json.loads(printed("cp1252", "data", "check", data, "--json"))
    assert "Nodule ≥ 5 mm" in str(checked)


@pytest.mark.parametrize("form", ["table", "csv", "markdown", "latex"])
def test_every_format_of_a_comparison_is_printed(form):
    files = [write(f"{name}.csv", "ID,CUIs\na,C0040405\nb,C0817096\n") for name in ("gold", "x≥5")]
    out = printed("cp1252", "compare", *files, "--gold", "gold.csv", "--format", form)
    assert (r"\geq" if form == "latex" else "2265") in out


@pytest.mark.parametrize("mark", "\u202e\u202a\u2067\u200f\u061c\u2028\u200b\ufeff\U000e0041")
def test_a_mark_that_turns_or_hides_text_is_shown(mark):
    assert plain(f"a{mark}b\n\tc").plain == f"a{ascii(mark)[1:-1]}b\n\tc"


def test_other_scripts_are_left_alone():
    text = "μm ≥ 肺 ریه\u200cها"  # noqa: RUF001
    assert plain(text).plain == text


def test_a_caption_cannot_turn_the_line_around(data, cli):
    out = cli("data", "check", with_common_caption(data, "Left \u202egnul")).out
    assert (r"Left \u202egnul" in out, "\u202e" in out) == (True, False)
