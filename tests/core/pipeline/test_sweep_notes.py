"""What a sweep says once, and what it says for each run."""

import clefkit
from support.small_sample import small_sample


def test_the_data_is_listed_once_and_each_run_keeps_its_warnings(
    sample, tmp_path_factory, reporter
):
    data = small_sample(sample, tmp_path_factory.mktemp("small"))
    recipe = clefkit.Recipe(data=data, taggers=["frequent"])
    grid = {"threshold": [0.98, 0.99]}
    sweep = clefkit.build_sweep(recipe, name="s", grid=grid, seeds=2, reporter=reporter)

    def count(start, messages):
        return sum(message.startswith(start) for message in messages)

    assert [count(start, reporter.notes) for start in ("Data in", "Edition")] == [1, 1]
    assert count("frequent: ", reporter.notes) == 4
    assert count("The data has no test images", reporter.warnings) == 1
    assert count("The run is under the baseline", reporter.warnings) == 4
    for entry in sweep.runs:
        assert count("The data has no test images", entry.run.manifest.warnings) == 1
