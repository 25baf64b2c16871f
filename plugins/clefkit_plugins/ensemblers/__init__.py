"""The bundled ensemblers."""

from clefkit.api import Plugin, hookimpl
from clefkit_plugins.ensemblers.captions.consensus import Consensus
from clefkit_plugins.ensemblers.captions.fuser import Fuser
from clefkit_plugins.ensemblers.concepts.mean import Mean
from clefkit_plugins.ensemblers.concepts.selection import Select
from clefkit_plugins.ensemblers.concepts.votes import AtLeast, Intersection, Majority, Union


@hookimpl
def clefkit_plugins() -> list[type[Plugin]]:
    return [Union, Intersection, Majority, AtLeast, Mean, Select, Consensus, Fuser]
