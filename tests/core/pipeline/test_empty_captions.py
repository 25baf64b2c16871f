"""The baseline fills in a few empty captions, but never stands in for a whole captioner."""

from pathlib import Path

import pytest

from clefkit.api import Captioner, ClefkitError
from stored.weights_data import write_data
from support import build, rows


class Gaps(Captioner):
    silent_test_images: int

    def fit(self, data, folder, context):
        pass

    def caption(self, images, folder, context):
        silent = {f"test_{number}" for number in range(self.silent_test_images)}
        return [["" if image.id in silent else "Own words."] for image in images]


def test_a_few_get_the_baselines_caption_with_a_warning():
    run = build(write_data(Path("data")), captioners=[Gaps(silent_test_images=6)])
    captions = list(rows(run.folder / "submission.csv").values())
    assert captions[6:] == ["Own words."] * 6
    assert all(" shows " in caption for caption in captions[:6])
    assert any("6 of the test images got an empty caption" in one for one in run.manifest.warnings)


def test_most_fail_the_build():
    with pytest.raises(ClefkitError, match="empty caption for 7 of the 12 test images"):
        build(write_data(Path("data")), captioners=[Gaps(silent_test_images=7)], name="gaps")
    assert not Path("runs/gaps").exists()
