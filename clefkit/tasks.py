"""What differs between concept detection and caption prediction. Ask `TASKS[task]`."""

from dataclasses import dataclass

from clefkit.api import Label, Task


@dataclass(frozen=True, kw_only=True)
class TaskTraits:
    member_kind: str
    """The kind of plugin that predicts from images. With an `s`, its key in a recipe."""
    label_is_text: bool
    """True for a caption, which is one text. False for concepts, which are a set of CUIs."""
    extra_tables: tuple[str, ...]
    """The kinds of table that a data set may have for this task, besides its labels."""
    separator: str
    """Joins a label that is stored as a list."""
    unlabelled: str
    """How a message names the images with an empty label."""
    usual_ensembler: str
    untuned_ensembler: str
    """An ensembler that needs no predictions for the tune split."""
    images_per_part: int
    """Predictions are cached, and divided among processes, in parts of this many images."""

    @property
    def empty_label(self) -> Label:
        return "" if self.label_is_text else ()


TASKS: dict[Task, TaskTraits] = {
    "concepts": TaskTraits(
        member_kind="tagger",
        label_is_text=False,
        extra_tables=("manual_concepts", "concept_names", "attribution"),
        separator=";",
        unlabelled="Images with no concept",
        usual_ensembler="mean",
        untuned_ensembler="union",
        images_per_part=4096,
    ),
    "captions": TaskTraits(
        member_kind="captioner",
        label_is_text=True,
        extra_tables=("concept_names", "attribution"),
        separator=" ",
        unlabelled="Blank captions",
        usual_ensembler="consensus",
        untuned_ensembler="consensus:tune_for=none",
        images_per_part=512,
    ),
}
