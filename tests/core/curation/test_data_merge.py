"""`data merge`: other sets' tables as they are shipped, made into one data folder."""

import csv
import shutil
from pathlib import Path

import pytest

import clefkit
from clefkit.api import ClefkitError
from support import build, rows, write


@pytest.fixture(autouse=True)
def _images():
    for name in "abc":
        write(f"set/{name}.png", f"image {name}")


def table(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


def merged(*sets, out="out", **options):
    """Merge, and return the names of each image's labels by the image's content."""
    folder = clefkit.merge_data(sets, out, **options).folder
    names = dict(table(folder / "cui_mapping.csv"))
    return {
        next(folder.glob(f"train/{image_id}.*")).read_text().removeprefix("image "): {
            names.get(code, code) for code in cell.split(";") if code
        }
        for image_id, cell in rows(folder / "train_concepts.csv").items()
    }


@pytest.mark.parametrize(
    "content",
    [
        "Image Index,Finding Labels,Follow-up #\na.png,Edema|Mass,0\nb.png,Mass,1\nc.png,,0\n",
        'file,what\na.png,"Edema, Mass"\nb.png,Mass\nc.png,NaN\n',
        "file;tags\r\na.png;Edema,Mass\r\nb.png;Mass\r\nc.png;\r\n",
        "a.png\tEdema;Mass\nb.png\tMass\nc.png\t\n",
        ",ImageID,Labels\n0,a.png,\"['Edema', ' Mass']\"\n1,b.png,['Mass']\n2,c.png,[]\n",
        "id,labels\na,['Edema' 'Mass']\nb,[['Mass']]\nc,[]\n",
        "Path,Sex,Age,Edema,Mass\nset/a.png,F,68,1.0,1.0\nset/b.png,M,7,0.0,1.0\nset/c.png,F,1,,\n",
        "Export,,\n\nEdema,Mass,file\nTRUE,TRUE,a.png\nFALSE,TRUE,b.png\nFALSE,FALSE,c.png\n,,\n",
        "file;Edema;Mass\na.png;1.000e+00;1,0\nb.png;0.000e+00;1,0\nc.png;0.000e+00;0,0\n",
        "file,label\na.png,Edema\nb.png,Mass\na.png,Mass\nc.png,\n",
    ],
)
def test_each_usual_form_of_table_means_the_same(content):
    assert merged(write("set/t.csv", content)) == {
        "a": {"Edema", "Mass"},
        "b": {"Mass"},
        "c": set(),
    }


def test_numbered_classes_are_read_as_the_error_advises():
    sheet = write("set/t.csv", "file,grade\na.png,0\nb.png,1\nc.png,4\n")
    with pytest.raises(ClefkitError, match=r"labels=grade,separator=\|"):
        merged(sheet)
    classes = merged(f"{sheet}:labels=grade,separator=|")
    assert classes == {"a": {"t 0"}, "b": {"t 1"}, "c": {"t 4"}}


@pytest.mark.parametrize(("first", "failed"), [("4", "#DIV/0!"), ("Edema", "#NAME?")])
def test_a_failed_formula_does_not_become_a_label(first, failed):
    sheet = write("set/t.csv", f"file,class\na.png,{first}\nb.png,{failed}\n")
    with pytest.raises(ClefkitError, match=r"line 3: 'class' holds #.*failed formula"):
        merged(sheet)


def test_a_tagger_learns_from_the_merged_folder_as_it_is(sample, toys, cli):
    names = dict(table(sample / "cui_mapping.csv"))
    lines = [
        f"{image_id}.jpg,{'|'.join(names[cui].upper() for cui in cell.split(';'))}|Other set"
        for image_id, cell in rows(sample / "valid_concepts.csv").items()
    ]
    write("other.csv", "\n".join(["file,labels", *lines]))
    result = cli("data", "merge", sample, f"other.csv:images={sample}", "--out", "out", "--json")
    counts = [result.json[key] for key in ("images", "concepts", "stand_ins", "copied")]
    assert counts == [600, len(names) + 1, 1, 0]
    assert clefkit.check_data("out").usable
    scores = build("out", "nearest").scores
    assert scores.stages[0].tune["f1"] > scores.baseline.tune["f1"] + 0.2


def test_equal_names_merge_and_equal_file_names_or_numbers_do_not():
    write("set/t.csv", "file,labels\na.png,Pleural Effusion|3|c0040405\n")
    write("two/a.png", "image other")
    write("two/t.csv", "file,labels\na.png,pleural_effusion|3|C0040405\n")
    merged("set/t.csv", "two/t.csv")
    first, second = (set(cell.split(";")) for cell in rows("out/train_concepts.csv").values())
    assert first & second == {"C0040405", "C9000000"}
    assert first ^ second == {"C9000001", "C9000002"}
    origins = [Path(row[2]).parent.name for row in table("out/sources.csv")]
    assert origins == ["set", "two"]


def test_merged_folders_merge_again_by_name():
    merged(write("set/one.csv", "file,labels\na.png,Edema\n"), out="one")
    merged(write("set/two.csv", "file,labels\nb.png,Mass\nc.png,edema\n"), out="two")
    assert merged("one", "two") == {"a": {"Edema"}, "b": {"Mass"}, "c": {"Edema"}}


def test_uncertain_is_a_label_of_its_own_and_names_stay_text():
    write("set/t.csv", 'file,"Ödem, ""akut"""\na.png,1\nb.png,-1.0\n')
    assert merged("set/t.csv") == {"a": {'Ödem, "akut"'}, "b": {'uncertain Ödem, "akut"'}}


def test_options_settle_what_cannot_be_told():
    write("t.csv", 'scan,mask,View Position,found\na.png,b.png,PA,"Foramen Ovale, Patent"\n')
    with pytest.raises(ClefkitError, match="files=COLUMN"):
        merged("t.csv")
    with pytest.raises(ClefkitError, match="labels=COLUMN"):
        merged("t.csv:files=scan")
    spec = "t.csv:files=scan,labels=view position,found,separator=|,images=set"
    assert merged(spec) == {"a": {"PA", "Foramen Ovale, Patent"}}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("file,Mass,Edema\na.png,1,0\nb.png,l,1\nc.png,0,0\n", "", "line 3: 'Mass' holds l"),
        ("file,labels\na.png,Mass\nb.png,Mass,Edema\nc.png,Mass\n", "", "line 3: 3 for 2"),
        ("file,Mass,Mass\na.png,1,0\n", "", "same name"),
        ("file,labels\na.png,[Mass]\n", "", "line 2"),
        ("file,Mass\na.png,0\n", "", "has a label"),
        ("a.png\nb.png\n", "", "two columns"),
        ("", "", "two columns"),
        ("file,labels\na.png,Mass\nlost.png,Mass\n", "", "line 3: 'lost.png'"),
        ("file,labels\ntwice.png,Mass\n", "", "could be"),
        ("file,labels\na.png,Mass\n", ":label=x", "Did you mean 'labels'"),
        ("file,labels\na.png,Mass\n", ":labels=lables", "Did you mean 'labels'"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(tmp_path, content, options, message):
    write("set/x/twice.png", "one")
    write("set/y/twice.png", "other")
    with pytest.raises(ClefkitError, match=message):
        merged(f"{write('set/t.csv', content)}{options}")
    assert [path.name for path in tmp_path.iterdir()] == ["set"]


def test_missing_images_can_be_left_out_and_a_full_folder_is_refused(reporter):
    write("set/t.csv", "file,labels\na.png,Mass\nlost.png,Edema\n")
    assert merged("set/t.csv", skip_bad_images=True, reporter=reporter) == {"a": {"Mass"}}
    assert "lost.png" in reporter.warnings[0]
    with pytest.raises(ClefkitError, match="not an empty folder"):
        merged("set/t.csv")


@pytest.mark.parametrize("refused", [(), ("hardlink_to",), ("hardlink_to", "symlink_to")])
def test_images_are_copied_only_where_no_link_can_be_made(monkeypatch, refused):
    def refuse(*_):
        raise OSError

    for method in refused:
        monkeypatch.setattr(Path, method, refuse)
    write("zipped/train/z.png", "image z")
    shutil.make_archive("zipped/train_images", "zip", "zipped", "train")
    shutil.rmtree("zipped/train")
    write("zipped/train_concepts.csv", "ID,CUIs\nz,C0040405\n")
    write("set/t.csv", "file,labels\na.png,Mass\n")
    assert merged("set/t.csv", "zipped") == {"a": {"Mass"}, "z": {"C0040405"}}
    assert table("out/sources.csv")[1][1:] == [str(Path("zipped").absolute()), "z.png"]
    assert min(Path("out/train").iterdir()).samefile("set/a.png") == (len(refused) < 2)
