"""Presets in `clefkit plugins list`."""

THEIRS = '''
from clefkit.api import hookimpl
from clefkit_plugins.taggers.cnn import EffNet


class Quick(EffNet):
    """Only other defaults."""

    name = "a-quick"
    epochs: int = 1


class Wider(EffNet):
    """A new option."""

    name = "wider"
    width: int = 1


class OwnHead(EffNet):
    """New behaviour."""

    name = "own-head"

    def make_head(self, width, concepts): ...


@hookimpl
def clefkit_plugins():
    return [Quick, Wider, OwnHead]
'''


def test_a_preset_of_any_package_is_listed_under_its_plugin(install, cli):
    install("theirs", "theirs", THEIRS)
    listed = cli("plugins", "list", "--json").json["plugins"]
    base_of = {plugin["name"]: plugin["preset_of"] for plugin in listed}
    assert {base_of[name] for name in ("a-quick", "effnet", "densenet")} == {"cnn"}
    assert {base_of[name] for name in ("clinical-bart", "clinical-t5")} == {"denoiser"}
    others = ("cnn", "wider", "own-head", "multitask", "refclipscore", "2026")
    assert {base_of[name] for name in others} == {None}
    lines = [line.split()[:2] for line in cli("plugins", "list").out.splitlines()]
    assert lines[2:5] == [["tagger", "cnn"], ["preset", "a-quick"], ["preset", "densenet"]]
