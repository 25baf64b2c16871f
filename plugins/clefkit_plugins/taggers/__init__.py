"""The bundled taggers."""

from clefkit.api import Plugin, hookimpl
from clefkit_plugins.taggers.frequent import Frequent
from clefkit_plugins.taggers.knn import Knn
from clefkit_plugins.taggers.neural.plugins import (
    Cnn,
    Contrastive,
    DenseNet,
    EffNet,
    EffNetV2,
    Multitask,
    PerModality,
)


@hookimpl
def clefkit_plugins() -> list[type[Plugin]]:
    return [Cnn, EffNet, EffNetV2, DenseNet, Multitask, Contrastive, PerModality, Knn, Frequent]
