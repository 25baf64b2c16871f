"""The bundled taggers."""

from clefkit.api import Plugin, hookimpl
from clefkit_plugins.taggers.cnn import Cnn, DenseNet, EffNet, EffNetV2
from clefkit_plugins.taggers.contrastive import Contrastive
from clefkit_plugins.taggers.frequent import Frequent
from clefkit_plugins.taggers.knn import Knn
from clefkit_plugins.taggers.multitask import Multitask
from clefkit_plugins.taggers.per_modality import PerModality


@hookimpl
def clefkit_plugins() -> list[type[Plugin]]:
    return [Cnn, EffNet, EffNetV2, DenseNet, Multitask, Contrastive, PerModality, Knn, Frequent]
