"""Every prediction beside its image and gold label, as data for the page's script to filter."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from clefkit.analysis.pages import flatten
from clefkit.analysis.reporting.modalities import MODALITY_OF
from clefkit.analysis.reporting.report_data import ReportData
from clefkit.analysis.reporting.sections import Section
from clefkit.api import Concepts
from clefkit.api.records import Label
from clefkit.data.ids import first_few
from clefkit.errors import ClefkitError


def all_predictions(data: ReportData) -> Section:
    pictures, (count, thumbnails) = {}, data.thumbnails
    with data.reporter.progress("Making thumbnails", count) as advance:
        for key, picture in thumbnails:
            pictures[key] = picture
            advance(1)
    concepts: Mapping[str, Concepts] = {}
    with suppress(ClefkitError):  # Captions can be browsed without them.
        concepts = data.concepts
    cuis = {cui for some in concepts.values() for cui in some}
    cuis |= set() if data.is_text else data.concept_counts.keys()

    def as_json(label: Label) -> Any:
        return flatten(label) if isinstance(label, str) else label

    rows = [
        {
            "id": flatten(key),
            "picture": pictures.get(key),
            "credit": flatten(data.attributions.get(key, "")),
            "gold": as_json(gold),
            "concepts": concepts.get(key, ()) if data.is_text else (),
            "predicted": [as_json(labels[key]) for labels in data.predictions.values()],
            "scores": [values.get(key) for values in data.values.values()],
        }
        for key, gold in data.gold.items()
    ]
    names = {cui: flatten(data.name_of(cui)) for cui in cuis}
    left_out = ""
    if data.folder is None:
        left_out = f"The pictures are left out. {data.why_no_data}"
    elif missing := [key for key in data.gold if not pictures.get(key)]:
        left_out = f"These images are missing or cannot be decoded: {first_few(missing)}."
    return Section(
        text=f"Each image's {data.metric}, with what gold and prediction share marked. For a "
        "closer look, run `clefkit explain RUN ID --out FILE.html`",
        browser={
            "names": sorted(names.items(), key=lambda pair: (pair[1].lower(), pair)),
            "modalities": MODALITY_OF,
            "rows": rows,
        },
        left_out=left_out,
    )
