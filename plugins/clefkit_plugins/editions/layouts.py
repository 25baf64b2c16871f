"""The usual file names of each year. Any other layout is found by searching the data folder."""

from clefkit.api import Layout

_CONCEPT_NAMES = ("cui_mapping.csv", "*/cui_mapping.csv", "*_cui_mapping.csv")

YEAR_2021 = Layout(
    split_names={"train": "Training", "valid": "Validation", "test": "TestSet"},
    images=("*{split}*/{split}-Images", "{split}-Images", "*{split}*_Images", "*{split}*/*_Images"),
    concepts=("{split}_Set_Concepts.csv", "*/{split}_Set_Concepts.csv"),
    captions=("{split}_Set_Caption*.csv", "*/{split}_Set_Caption*.csv"),
    concept_names=_CONCEPT_NAMES,
)

YEARS_2022_AND_2023 = Layout(
    images=("{split}", "{split}/*", "*/{split}"),
    concepts=("*_concept_detection_{split}.csv", "*_concept_detection_{split}_labels.csv"),
    captions=("*_caption_prediction_{split}.csv", "*_caption_prediction_{split}_labels.csv"),
    concept_names=_CONCEPT_NAMES,
)

# ROCOv2 and 2024 keep their tables at the top; from 2025 they may lie in each split's folder.
SINCE_2024 = Layout(
    images=("{split}/images", "{split}", "{split}_images/{split}", "{split}_images"),
    concepts=("{split}_concepts.csv", "{split}/concepts.csv"),
    manual_concepts=("{split}_concepts_manual.csv", "{split}/concepts_manual.csv"),
    captions=("{split}_captions.csv", "{split}/captions.csv"),
    ids=("{split}/ids.csv", "{split}_ids.csv"),
    concept_names=_CONCEPT_NAMES,
)


def _in_roco(name: str) -> tuple[str, ...]:
    return (f"data/{{split}}/radiology/{name}", f"{{split}}/radiology/{name}")


ROCO = Layout(
    split_names={"valid": "validation"},
    images=_in_roco("images"),
    concepts=_in_roco("cuis.txt"),
    captions=_in_roco("captions.txt"),
    file_names=_in_roco("licences.txt"),
    concept_names=_CONCEPT_NAMES,
)
