"""Reads `clefkit.toml`, and works out which data folder, files and settings it configures."""

import os
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from clefkit.data.discovery.candidates import Files, with_absolute_paths
from clefkit.data.discovery.names import mentions_training
from clefkit.data.ids import is_image_name
from clefkit.errors import ClefkitError, did_you_mean
from clefkit.loader.origins import Origin
from clefkit.store.migrations import CONFIG_FORMAT, Format, read_toml
from clefkit.store.runs import PathLike

M = TypeVar("M", bound=BaseModel)

CONFIG_FILE = "clefkit.toml"
_MOST_FAULTS = 100


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    data: Path | None = None
    files: Files = {}
    settings: dict[str, Any] = {}


def read_config(folder: Path) -> Config:
    path = folder / CONFIG_FILE
    return load_toml(path, Config, CONFIG_FORMAT) if path.is_file() else Config()


def chosen_data() -> PathLike | None:
    """Return the data folder that `CLEFKIT_DATA` or `./clefkit.toml` names. It may not exist."""
    if variable := os.environ.get("CLEFKIT_DATA"):
        return variable
    config = read_config(Path.cwd())
    return config.data or (Path.cwd() if config.files else None)


def configured_data(data: PathLike | None) -> Path | None:
    """Return the data folder from the argument, `CLEFKIT_DATA` or `./clefkit.toml`."""
    if not (chosen := data or chosen_data()):
        return None
    folder = Path(chosen).expanduser().resolve()
    if not folder.is_dir():
        source = "the command or its recipe" if data else "CLEFKIT_DATA or ./clefkit.toml"
        raise ClefkitError(
            f"The data folder {folder} does not exist, or is not a folder. Correct it in {source}. "
            "Where a command has --data DIR, that wins."
        )
    return folder


def configured_files(data: Path, *, own_only: bool = False) -> Files:
    """Merge the `[files]` of `clefkit.toml` in the data folder and in the working directory.

    The working directory's win, but are ignored with `own_only` or if its `data` is another folder.
    """
    files = with_absolute_paths(read_config(data).files, data)
    config = Config() if own_only else _working_config(data)
    if config.data is None or config.data.expanduser().resolve() == data:
        files |= with_absolute_paths(config.files, Path.cwd(), data)
    return files


def configured_settings(data: Path | None) -> dict[Path, tuple[dict[str, Any], Origin | None]]:
    """Return by file the `[settings]` that apply to this data, with their origin. The last wins.

    A file inside the data folder came with the data. Only one outside it is the user's own.
    """
    here = Path.cwd().resolve()
    configs = {data.resolve(): read_config(data)} if data else {}
    found = {}
    for folder, config in ({**configs, here: _working_config(data)}).items():
        origin = Origin(path=folder / CONFIG_FILE, options=config.settings)
        came_with_data = any(folder.is_relative_to(root) for root in configs)
        found[origin.path] = config.settings, origin if came_with_data else None
    return found


def _working_config(data: Path | None) -> Config:
    """Return the working directory's file, or an empty one if that directory is other data."""
    here = Path.cwd().resolve()
    config = read_config(here)
    if config == Config() or (data and data.resolve() == here):
        return config
    if config.data:
        is_other_data = config.data.expanduser().resolve() == here
    else:
        folders = (path for path in here.iterdir() if not (data and data.is_relative_to(path)))
        is_other_data = any(map(_holds_training_images, folders))
    return Config() if is_other_data else config


def _holds_training_images(folder: Path) -> bool:
    if not mentions_training(folder.name):
        return False
    return any(is_image_name(path.name) for depth in ("*", "*/*") for path in folder.glob(depth))


def load_toml(path: Path, model: type[M], form: Format) -> M:
    """Read a TOML file in any of its formats, and validate it."""
    content = read_toml(path, form)
    del content["format"]
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise ClefkitError(f"{path}: {describe_errors(error, model)}") from None


def describe_errors(error: ValidationError, model: type[BaseModel]) -> str:
    faults: dict[str, str] = {}
    for detail in error.errors()[:_MOST_FAULTS]:
        key = str(detail["loc"][0]) if detail["loc"] else ""
        if key and key not in model.model_fields:
            faults[key] = f"There is no key '{key}'. {did_you_mean(key, model.model_fields)}"
        else:
            faults.setdefault(key, f"'{key}': {detail['msg'].removeprefix('Value error, ')}.")
    return " ".join(faults.values())
