"""Finds the config files of the hub's models, and gives up quickly where there is no network."""

from pathlib import Path
from tempfile import mkdtemp

import httpx2
from huggingface_hub import get_session, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from clefkit.errors import UnavailableError, brief_cause

_TIMEOUT_SECONDS = 5


class HubConfigs:
    """Reads the hub's local cache, and otherwise asks the hub once, with no retry.

    Nothing is written to that cache: a new revision there would make stored steps out of date.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._unreachable: str | None = None

    def folder_with(self, repository: str, file: str = "config.json") -> Path:
        if isinstance(cached := try_to_load_from_cache(repository, file), str):
            return Path(cached).parent
        content = self._fetch(hf_hub_url(repository, file))
        folder = Path(mkdtemp(dir=self._scratch))
        (folder / file).write_bytes(content)
        return folder

    def _fetch(self, url: str) -> bytes:
        if self._unreachable is None:
            try:
                response = get_session().get(
                    url, headers=build_hf_headers(), timeout=_TIMEOUT_SECONDS, follow_redirects=True
                )
                return response.raise_for_status().content
            except OfflineModeIsEnabled:
                self._unreachable = "the hub is turned off"
            except httpx2.TransportError as error:
                self._unreachable = f"the hub cannot be reached: {brief_cause(error)}"
        raise UnavailableError(self._unreachable)
