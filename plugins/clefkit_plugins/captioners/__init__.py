"""The bundled captioners."""

from clefkit.api import Plugin, hookimpl
from clefkit_plugins.captioners.cnn_rnn import CnnRnn
from clefkit_plugins.captioners.constant import Constant
from clefkit_plugins.captioners.encoder_decoder import EncoderDecoder, VitGpt2, VitPubMedBert
from clefkit_plugins.captioners.retrieval import Retrieval
from clefkit_plugins.captioners.served.plugin import Served
from clefkit_plugins.captioners.vlm.plugin import Vlm


@hookimpl
def clefkit_plugins() -> list[type[Plugin]]:
    return [CnnRnn, EncoderDecoder, VitGpt2, VitPubMedBert, Vlm, Served, Retrieval, Constant]
