"""`init=@RUN`: starts a tagger from the weights of another, whose concepts may differ."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from clefkit.api import Concepts, Context, FinishedRun, Plugin, Tagger, UsageError
from clefkit.data.ids import first_few
from clefkit.nn.training.checkpoint import distinct_weights, restore_weights

ConceptAxis = tuple[int, Sequence[str], Sequence[str]]
"""A tensor's axis with a row for each concept, then its CUIs in the module and as stored."""


@dataclass(frozen=True, kw_only=True)
class InitModel:
    """The fitted tagger from which `init=@RUN` starts, with the columns of its scores."""

    run: FinishedRun
    plugin: Plugin
    folder: Path
    concepts: Concepts

    @classmethod
    def find(
        cls, run: FinishedRun, tagger: Tagger, suits: Callable[[Plugin], bool], context: Context
    ) -> Self:
        """Choose among the run's members that `suits` accepts: by `tagger`'s name, then its seed.

        Folds have consecutive seeds too, so each starts from the model of the same fold.
        """
        members = [member for member in run.members if suits(member.plugin)]
        if not members:
            raise UsageError(
                f"init={run} cannot be used: that run has no model like '{tagger.name}'. It has "
                f"{', '.join(dict.fromkeys(one.plugin.name for one in run.members)) or 'none'}."
            )
        members = [one for one in members if one.plugin.name == tagger.name] or members
        members = [one for one in members if dict(one.plugin)["seed"] == tagger.seed] or members
        if len(members) > 1:
            context.warn(f"init={run} has {len(members)} such models, and its first is used.")
        context.record(weights=str(run))
        plugin, folder = members[0].plugin, members[0].folder
        # The step of a fit holds its columns beside the model's folder.
        concepts = tuple(json.loads((folder.parent / "concepts.json").read_bytes()))
        return cls(run=run, plugin=plugin, folder=folder, concepts=concepts)

    def load_into(
        self,
        module: nn.Module,
        stored: Mapping[str, Tensor],
        concept_axes: Mapping[str, ConceptAxis],
        context: Context,
    ) -> None:
        """Copy the stored tensors that fit by name and shape, and warn of what is left.

        In the tensors that `concept_axes` names, rows are matched by CUI.
        """
        weights, loaded = distinct_weights(module), set()
        new_concepts: set[str] = set()
        for name in weights.keys() & stored.keys():
            if name in concept_axes:
                axis, concepts, stored_concepts = concept_axes[name]
                if _copy_rows(stored[name], weights[name], axis, stored_concepts, concepts):
                    new_concepts |= set(concepts).difference(stored_concepts)
                    loaded.add(name)
            elif weights[name].shape == stored[name].shape:
                weights[name] = stored[name]
                loaded.add(name)
        if not loaded:
            raise UsageError(
                f"init={self.run} cannot be used: none of its tensors, such as {min(stored)}, "
                "has the name and shape of one in this network."
            )
        restore_weights(module, weights)
        if left := [name for name in weights if name not in loaded]:
            context.warn(
                f"init={self.run} has nothing that fits {len(left):,} of the {len(weights):,} "
                f"tensors, which start untrained: {first_few(left)}."
            )
        if unused := [name for name in stored if name not in weights]:
            context.warn(f"init={self.run} has tensors that are not used: {first_few(unused)}.")
        if new_concepts:
            context.note(
                f"init={self.run} did not learn {len(new_concepts):,} of the concepts, whose rows "
                f"start untrained: {first_few(sorted(new_concepts))}."
            )


def _copy_rows(
    source: Tensor, target: Tensor, axis: int, source_cuis: Sequence[str], cuis: Sequence[str]
) -> bool:
    """Copy the rows of the shared concepts. Return False if the shapes do not allow it."""
    shape = list(target.shape)
    shape[axis] = len(source_cuis)
    if list(source.shape) != shape:
        return False
    row_of = {cui: row for row, cui in enumerate(source_cuis)}
    shared = [row for row, cui in enumerate(cuis) if cui in row_of]
    rows = source.movedim(axis, 0)[[row_of[cuis[row]] for row in shared]]
    target.movedim(axis, 0)[torch.tensor(shared, dtype=torch.int64)] = rows.to(target.dtype)
    return True
