"""A metric's model counts in signatures and cached steps by its content or its revision."""

import json
import os
import shutil
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError, Reporter, UnavailableError
from clefkit.loader import registry
from clefkit.scoring.measure import MetricSuite
from clefkit_plugins.metrics.hub import fetch_model
from clefkit_plugins.metrics.model_files import fingerprint
from stored.record import write_data
from support import build, write
from support.cache import fit_ids, use_hub_cache
from support.tiny_metric_models.bertscore import write_model

JUDGE = "bertscore:model=judge:layer=2:idf=false"
LENGTH = """
from pathlib import Path
from clefkit.api import Metric, hookimpl

class Length(Metric):
    name = "length"
    task = "captions"
    table: Path

    def measure(self, evaluation, reporter):
        return [len(one) * float(self.table.read_text()) for one in evaluation.predicted]

@hookimpl
def clefkit_plugins():
    return [Length]
"""


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    return use_hub_cache(tmp_path, monkeypatch)


@pytest.fixture
def data():
    return write_data(Path("data"))


def signature(spec):
    suite = MetricSuite.choose(registry.create("edition", "2026"), "captions", [spec])
    return suite.signature(suite.metrics[0])


def consensus(data, utility=JUDGE, **more):
    ensemble = f"consensus:utility={utility},tune_for=none"
    return build(data, captioners=["constant"], members=2, ensemble=ensemble, **more)


@pytest.mark.parametrize(
    "spec",
    [
        *(f"{name}:model=" for name in ("bleurt", "alignscore", "similarity", "clipscore")),
        *("refclipscore:model=", "bertscore:layer=1,model=", "medcat:pack=", "length:table="),
    ],
)
def test_a_local_model_is_signed_by_its_content(spec, install):
    install("lengths", "length_metric", LENGTH, group="clefkit.scoring")
    for folder in ("here", "there"):
        write(f"{folder}/inner/weights", "1")
    first = signature(f"{spec}here")
    assert signature(f"{spec}there") == first
    write("here/inner/weights", "2")
    assert signature(f"{spec}here") != first


def test_a_hub_model_is_signed_by_its_revision(hub_cache):
    hub_cache("yzha/AlignScore", "a" * 40)
    hub_cache("FacebookAI/roberta-base", "b" * 40)
    assert signature("alignscore") == (
        f"alignscore|backbone:FacebookAI/roberta-base@{'b' * 12}|model:yzha/AlignScore@{'a' * 12}"
        "|revision:1|official"
    )


def test_offline_a_partial_download_serves_if_it_has_weights(hub_cache):
    folder = hub_cache("some/model", "a" * 40)
    # The client refuses a snapshot that lacks a file of this listing, unless told not to look.
    listing = {name: {"size": 1, "blob_id": "b" * 40} for name in ("model.safetensors", "README")}
    tree = json.dumps({"format_version": 1, "files": listing})
    write(folder.parents[1] / "trees" / f"{folder.name}.json", tree)
    for source in ("some/model", "never/fetched", "not/a/name"):
        with pytest.raises(UnavailableError, match="could not be fetched"):
            fetch_model(source, Reporter())
    write(folder / "model.safetensors", "1")
    assert fetch_model("some/model", Reporter()).samefile(folder)


def test_a_folder_with_the_official_models_name_is_not_official():
    assert signature("bleurt").endswith("|official")
    write("lucadiliello/BLEURT-20-D12/model.safetensors", "mine")
    assert signature("bleurt").endswith("|unofficial")


def test_other_files_in_the_folder_are_another_fit_and_another_run(data):
    write_model(Path("judge"))
    first = consensus(data)
    assert fit_ids(consensus(data)) == fit_ids(first)
    write_model(Path("judge"), seed=1)
    second = consensus(data)
    assert second.name != first.name
    assert fit_ids(second)[:2] == fit_ids(first)[:2]
    assert fit_ids(second)[2] != fit_ids(first)[2]
    with pytest.raises(ClefkitError, match="--force"):
        consensus(data, name=first.name)
    write_model(Path("judge"))
    assert fit_ids(consensus(data, name="third")) == fit_ids(first)


def test_a_new_revision_is_another_fit_and_a_deleted_one_is_not(data, hub_cache):
    spec = "bertscore:model=some/judge:layer=2:idf=false"
    write_model(hub_cache("some/judge", "a" * 40))
    first = consensus(data, spec, name="first")
    write_model(hub_cache("some/judge", "b" * 40), seed=1)
    second = consensus(data, spec, name="second")
    assert fit_ids(second)[2] != fit_ids(first)[2]
    assert second.manifest.stages[2].versions == {"some/judge": "b" * 40}
    shutil.rmtree("hub")
    assert fit_ids(consensus(data, spec, name="first")) == fit_ids(first)


def test_a_path_option_of_anyones_metric_counts_in_the_fit(data, install):
    install("lengths", "length_metric", LENGTH, group="clefkit.scoring")
    runs = []
    for factor in ("1", "2"):
        write("table", factor)
        runs.append(build(data, captioners=["constant:metric=length:table=table"]))
    assert fit_ids(runs[0]) != fit_ids(runs[1])


def test_a_prediction_with_a_changed_model_is_refused_until_that_is_put_back(data, reporter):
    write_model(Path("judge"))
    run = consensus(data)
    write_model(Path("judge"), seed=1)
    with pytest.raises(ClefkitError, match="judge has changed since consensus was built"):
        clefkit.predict(run, "data/train")
    write_model(Path("judge"))
    clefkit.predict(run, "data/train", reporter=reporter)
    assert not any("changed" in one for one in reporter.warnings)


def test_a_link_to_nothing_in_the_folder_does_no_harm():
    write("here/config.json", json.dumps({}))
    before = signature("bleurt:model=here")
    Path("here/gone").symlink_to("nowhere")
    assert signature("bleurt:model=here") == before
    assert "sha256" in before


def test_cached_image_vectors_go_with_weights_that_kept_their_size_and_date():
    file = write("model.safetensors", "old")
    status, before = file.stat(), fingerprint([file])
    while file.stat().st_ctime_ns == status.st_ctime_ns:  # The file system's clock is coarse.
        write(file, "new")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint([file]) != before
