from pathlib import Path

import pytest

from support.squares import write_data


@pytest.fixture
def squares(install):
    """The data folder of `support.squares`, with its plugins installed."""
    install("squares", "support.squares")
    return write_data(Path("data").resolve())
