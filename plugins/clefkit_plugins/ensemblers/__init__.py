"""The bundled ensemblers."""

from clefkit.api import Plugin, hookimpl
from clefkit_plugins.ensemblers.consensus import Consensus
from clefkit_plugins.ensemblers.fuser import Fuser
from clefkit_plugins.ensemblers.mean import Mean
from clefkit_plugins.ensemblers.selection import Select
from clefkit_plugins.ensemblers.votes import AtLeast, Intersection, Majority, Union


@hookimpl
def clefkit_plugins() -> list[type[Plugin]]:
    return [Union, Intersection, Majority, AtLeast, Mean, Select, Consensus, Fuser]
