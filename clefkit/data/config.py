"""Reads `clefkit.toml`, and works out which data folder and files it configures."""

import os
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from clefkit.data.discovery.stated import Files, with_absolute_paths
from clefkit.errors import ClefkitError, did_you_mean
from clefkit.store.files import check_format
from clefkit.store.runs import PathLike

M = TypeVar("M", bound=BaseModel)

CONFIG_FILE = "clefkit.toml"
CONFIG_FORMAT = 1


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    data: Path | None = None
    files: Files = {}
    settings: dict[str, Any] = {}


def read_config(folder: Path) -> Config:
    path = folder / CONFIG_FILE
    return read_toml(path, Config, CONFIG_FORMAT) if path.is_file() else Config()


def configured_data(data: PathLike | None) -> Path | None:
    """Return the data folder from the argument, `CLEFKIT_DATA` or `./clefkit.toml`."""
    chosen = data or os.environ.get("CLEFKIT_DATA")
    if not chosen:
        config = read_config(Path.cwd())
        if not (chosen := config.data):
            return Path.cwd().resolve() if config.files else None
    folder = Path(chosen).expanduser().resolve()
    if not folder.is_dir():
        raise ClefkitError(f"The data folder {folder} does not exist, or is not a folder.")
    return folder


def configured_files(data: Path, *, own_only: bool = False) -> Files:
    """Merge the `[files]` of `clefkit.toml` in the data folder and in the working directory.

    The working directory's win, but are ignored with `own_only` or if its `data` is another folder.
    """
    files = with_absolute_paths(read_config(data).files, data)
    config = Config() if own_only else read_config(Path.cwd())
    if config.data is None or config.data.expanduser().resolve() == data:
        files |= with_absolute_paths(config.files, Path.cwd(), data)
    return files


def read_toml(path: Path, model: type[M], supported_format: int) -> M:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ClefkitError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise ClefkitError(f"{path} is not valid TOML in UTF-8: {error}.") from error
    check_format(path, content.pop("format", 1), supported_format)
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise ClefkitError(f"{path}: {describe_errors(error, model)}") from None


def describe_errors(error: ValidationError, model: type[BaseModel]) -> str:
    faults: dict[str, str] = {}
    for detail in error.errors():
        key = str(detail["loc"][0]) if detail["loc"] else ""
        if key and key not in model.model_fields:
            faults[key] = f"There is no key '{key}'. {did_you_mean(key, model.model_fields)}"
        else:
            faults.setdefault(key, f"'{key}': {detail['msg'].removeprefix('Value error, ')}.")
    return " ".join(faults.values())
