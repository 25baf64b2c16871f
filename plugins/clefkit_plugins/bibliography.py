"""Looks up what the bundled plugins cite, in `bibliography.toml`."""

from pathlib import Path

from clefkit.api import Citation, cite

AUEB_2023 = "kaliosis2023aueb"


def works(*keys: str) -> list[Citation]:
    return cite(*keys, toml=Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
