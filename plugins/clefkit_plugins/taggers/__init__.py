"""The bundled taggers."""

from clefkit.api import Plugin, hookimpl
from clefkit_plugins.taggers.frequent import Frequent
from clefkit_plugins.taggers.knn import Knn
from clefkit_plugins.taggers.neural.contrastive_plugin import Contrastive
from clefkit_plugins.taggers.neural.modality_plugins import Multitask, PerModality
from clefkit_plugins.taggers.neural.plugins import Cnn, DenseNet, EffNet, EffNetV2


@hookimpl
def clefkit_plugins() -> list[type[Plugin]]:
    return [Cnn, EffNet, EffNetV2, DenseNet, Multitask, Contrastive, PerModality, Knn, Frequent]
