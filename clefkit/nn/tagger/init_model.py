"""`init=@RUN`: starts a tagger from the weights of another, whose concepts may differ."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from clefkit.api import Concepts, Context, FinishedRun, Plugin, Tagger, UsageError, require_init
from clefkit.api.returns import returned
from clefkit.data.ids import first_few
from clefkit.nn.tagger.network import TaggerNetwork
from clefkit.nn.training.checkpoint import distinct_weights, restore_weights

CONCEPTS_FILE = "concepts.json"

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
        """Return the run's model that `suits` accepts, as `clefkit.api.require_init` picks it."""
        model = require_init(tagger.model_copy(update={"init": run}), suits, context)
        assert model is not None
        concepts = fitted_concepts(model.folder)
        return cls(run=run, plugin=model.plugin, folder=model.folder, concepts=concepts)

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


def fitted_concepts(folder: Path) -> Concepts:
    """Return the columns of the model in `folder`: its own list, or else that of its fit's step."""
    files = (place / CONCEPTS_FILE for place in (folder, *folder.parents))
    return tuple(json.loads(next(filter(Path.is_file, files)).read_bytes()))


def load_init(network: TaggerNetwork, start: InitModel, context: Context) -> None:
    """Copy the weights of `start` into a new network, matching the rows of concepts by CUI."""
    head, own, stored = network.head, network.module.state_dict(), network.take_over(start.folder)
    axes: dict[str, ConceptAxis] = {}
    if (rows := head.concept_rows(own, network.concepts)) is not None:
        returned(head, "concept_rows", rows, Mapping, "a dict of CUIs by tensor, or None")
        stored_rows = head.concept_rows(stored, start.concepts) or {}
        axes = {name: (0, rows[name], stored_rows[name]) for name in rows.keys() & stored_rows}
    elif start.concepts != network.concepts:
        axes, stored = _find_concept_axes(network, start.concepts, stored)
    stored = {name: tensor for name, tensor in stored.items() if not name.startswith(head.per_fit)}
    stored |= {name: tensor for name, tensor in own.items() if name.startswith(head.per_fit)}
    axes = {name: axis for name, axis in axes.items() if not name.startswith(head.per_fit)}
    start.load_into(network.module, stored, axes, context)


def _find_concept_axes(
    network: TaggerNetwork, stored_concepts: Concepts, stored: Mapping[str, Tensor]
) -> tuple[dict[str, ConceptAxis], dict[str, Tensor]]:
    """Return the axes that have a row for each concept, and the stored tensors that can be used.

    What belongs to the concepts is what changes in a network with one more.
    """
    concepts, count = network.concepts, len(network.concepts)
    tensors = network.module.state_dict()
    wider = network.widened().module.state_dict()
    # A list with a module for each concept cannot be matched.
    lists = tuple(re.split(rf"\b{count}\b", name)[0] for name in wider.keys() - tensors.keys())
    usable = {name: tensor for name, tensor in stored.items() if not name.startswith(lists)}
    axes: dict[str, ConceptAxis] = {}
    for name in tensors.keys() & wider.keys() & usable.keys():
        sizes = list(zip(tensors[name].shape, wider[name].shape, strict=True))
        grown = [axis for axis, (size, wider_size) in enumerate(sizes) if size != wider_size]
        if [sizes[axis] for axis in grown] == [(count, count + 1)]:
            axes[name] = grown[0], concepts, stored_concepts
        elif grown:
            del usable[name]
    return axes, usable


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
