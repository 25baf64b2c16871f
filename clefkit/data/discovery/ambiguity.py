"""The error for a data folder that can be read in two ways."""

from clefkit.errors import ClefkitError


class AmbiguityError(ClefkitError):
    def __init__(self, readings: str, key: str) -> None:
        super().__init__(
            f"{readings} Move the wrong one out of the data folder, or name the right one in "
            f'clefkit.toml, under [files] as {key} = "PATH".'
        )
