"""The MedCAT metric: its own logic over a stand-in, and the real package where it is installed."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from clefkit.api import Evaluation, Reporter, UnavailableError
from clefkit_plugins.metrics.medcat import PACK_VARIABLE, SEMANTIC_TYPES, MedCat
from support.tiny_metric_models.medcat import CONCEPTS, install_stand_in, make_pack

# The values are those of the organisers' scorer on MedCAT 1.16.12, with a pack of CONCEPTS. The
# last is their evaluator's rule for two empty texts.
CASES = [
    ("liver cyst", "cyst of the liver", 1),
    ("cyst and cyst", "pneumonia and cyst of the liver", 0.5),
    ("pneumonia arrow", "pneumonia", 1),
    ("pneumonia", "liver", 0),
    ("arrow", "arrow", 0),
    ("", "liver", 0),
    ("liver", "\u202f", 0),
    ("", "", 1),
]
PREDICTED, GOLD, EXPECTED = zip(*CASES, strict=True)


def measure(metric):
    return metric.measure(Evaluation(ids=GOLD, predicted=PREDICTED, gold=GOLD), Reporter())


def zipped(folder):
    return Path(shutil.make_archive(str(folder), "zip", folder))


@pytest.fixture
def stand_in(monkeypatch):
    install_stand_in(monkeypatch)


@pytest.fixture(autouse=True)
def no_pack_in_the_environment(monkeypatch):
    monkeypatch.delenv(PACK_VARIABLE, raising=False)


def test_the_real_package_gives_the_organisers_values(tmp_path):
    spacy = pytest.importorskip("spacy")
    pytest.importorskip("medcat")
    from medcat.cat import CAT
    from medcat.config import Config
    from medcat.model_creation.cdb_maker import CDBMaker
    from medcat.vocab import Vocab

    spacy.blank("en").to_disk(tmp_path / "en_blank")
    config = Config()
    config.general.nlp.provider = "spacy"
    config.general.nlp.modelname = str(tmp_path / "en_blank")
    config.preprocessing.min_len_normalize = 99  # A blank spaCy model has no lemmas.
    table = tmp_path / "concepts.csv"
    table.write_text("\n".join(["cui,name,type_ids", *map(",".join, CONCEPTS)]))
    cdb = CDBMaker(config).prepare_csvs([str(table)], full_build=True)
    pack = CAT(cdb, Vocab(), config).save_model_pack(str(tmp_path))
    assert measure(MedCat(pack=f"{pack}.zip")) == pytest.approx(EXPECTED)


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("form", [Path, zipped])
def test_scores_quietly_from_a_folder_or_a_zip(tmp_path, capsys, caplog, form):
    assert measure(MedCat(pack=form(make_pack(tmp_path / "pack")))) == pytest.approx(EXPECTED)
    assert capsys.readouterr().out == ""
    assert not caplog.records


@pytest.mark.usefixtures("stand_in")
def test_a_folder_is_read_without_the_right_to_make_symbolic_links(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError("A required privilege is not held by the client")  # As on Windows.

    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert measure(MedCat(pack=make_pack(tmp_path / "pack"))) == pytest.approx(EXPECTED)


@pytest.mark.usefixtures("stand_in")
def test_the_environment_names_the_pack_unless_the_option_does(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(PACK_VARIABLE, str(make_pack(tmp_path / "other", "abc123")))
    assert measure(MedCat()) == pytest.approx(EXPECTED)
    assert "not the organisers'" in caplog.text
    assert MedCat().settings() == {"pack": "abc123"}
    assert MedCat(pack=make_pack(tmp_path / "official")).settings() == {}


def test_the_signature_holds_no_path(tmp_path):
    official, other = make_pack(tmp_path / "official"), make_pack(tmp_path / "other", "abc123")
    for form in Path, zipped:
        assert MedCat(pack=form(official)).settings() == MedCat().settings() == {}
        assert MedCat(pack=form(other)).settings() == {"pack": "abc123"}
    assert MedCat(pack=tmp_path).settings() == {"pack": "unknown"}


def test_there_are_as_many_semantic_types_as_the_organisers_list():
    assert len(SEMANTIC_TYPES) == 127


def test_without_a_pack_it_names_the_licence_and_the_variable():
    with pytest.raises(UnavailableError, match=f"UMLS licence.*{PACK_VARIABLE}"):
        measure(MedCat())


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("package", "found"),
    [("medcat", None), ("spacy", None), ("medcat", SimpleNamespace(__version__="1.16.12"))],
)
def test_a_missing_or_old_package_names_the_extra(tmp_path, monkeypatch, package, found):
    monkeypatch.setitem(sys.modules, package, found)
    with pytest.raises(UnavailableError, match=r'pip install "\.\[medcat\]"'):
        measure(MedCat(pack=make_pack(tmp_path / "pack")))


@pytest.mark.usefixtures("stand_in")
def test_a_wrong_pack_is_unavailable(tmp_path):
    (tmp_path / "cut_off.zip").write_bytes(b"PK")
    make_pack(tmp_path / "snomed", concepts=[("10200004", "liver", "37552161")])
    for name, reason in [
        ("absent.zip", "no MedCAT pack at"),
        ("cut_off.zip", "could not be loaded"),
        ("snomed", "no UMLS semantic types"),
    ]:
        with pytest.raises(UnavailableError, match=reason):
            measure(MedCat(pack=tmp_path / name))
