"""A stand-in for the MedCAT package, and model packs that it reads."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

from clefkit_plugins.metrics.medcat import OFFICIAL_PACK_ID

CONCEPTS = [
    ("C1", "liver", "T023"),
    ("C2", "cyst", "T047"),
    ("C3", "pneumonia", "T047"),
    ("C4", "arrow", "T999"),
    ("C5", "liver cyst", "T999"),
]


def make_pack(folder, model_id=OFFICIAL_PACK_ID, concepts=CONCEPTS):
    (folder / "meta_Status").mkdir(parents=True)
    (folder / "model_card.json").write_text(json.dumps({"Model ID": model_id}))
    (folder / "concepts.json").write_text(json.dumps(concepts))
    return folder


class StandInCat:
    """Finds the one-word names of the concepts that pass its filter."""

    def __init__(self, folder):
        print("MedCAT prints as it converts a pack.")  # noqa: T201
        assert not Path(folder, "meta_Status").exists()
        self.concepts = json.loads(Path(folder, "concepts.json").read_text())
        types = {}
        for cui, _, type_id in self.concepts:
            types.setdefault(type_id, set()).add(cui)
        self.cdb = SimpleNamespace(addl_info={"type_id2cuis": types})
        self.filters = SimpleNamespace(cuis=set())
        linking = SimpleNamespace(filters=self.filters)
        self.config = SimpleNamespace(components=SimpleNamespace(linking=linking))

    def get_entities(self, text, only_cui):
        allowed = self.filters.cuis or {cui for cui, _, _ in self.concepts}
        cuis = {name: cui for cui, name, _ in self.concepts if cui in allowed}
        found = [
            {"cui": cuis[word[0]], "start": word.start(), "end": word.end()}
            for word in re.finditer(r"\w+", text)
            if word[0] in cuis
        ]
        found = [entity["cui"] for entity in found] if only_cui else found
        return {"entities": dict(enumerate(found))} if text else {}


def install_stand_in(monkeypatch):
    cat = SimpleNamespace(CAT=SimpleNamespace(load_model_pack=StandInCat))
    monkeypatch.setitem(sys.modules, "spacy", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "medcat", SimpleNamespace(__version__="2.9.0"))
    monkeypatch.setitem(sys.modules, "medcat.cat", cat)
