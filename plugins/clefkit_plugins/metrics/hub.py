"""Gets a metric's model from a folder or the Hugging Face hub, and its data from NLTK."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from clefkit.api import Reporter, UnavailableError, access_advice, brief_cause

_CONFIG_FILES = ("*.json", "*.txt", "*.model")
"""The configuration and tokenizer of a transformers model."""
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


def fetch_model(
    source: str,
    reporter: Reporter,
    *,
    weights: Sequence[str] = _WEIGHT_FILES,
    settings: Sequence[str] = _CONFIG_FILES,
) -> Path:
    """Return the folder of `source`, which is a local folder or a name on the hub.

    From the hub come the files that match `settings`, and those of the first pattern in `weights`
    that matches any. If the hub cannot be reached, an earlier download is used.
    """
    if (local := Path(source).expanduser()).is_dir():
        return local
    try:
        return _download(source, reporter, weights, settings)
    except Exception as error:  # The hub's client and its HTTP library raise many kinds.
        if cached := _already_downloaded(source, weights):
            return cached
        advice = access_advice(error) or "Score once where huggingface.co can be reached."
        raise UnavailableError(
            f"The model '{source}' could not be fetched ({brief_cause(error)}). {advice} Or give "
            "the metric a local copy as model=FOLDER."
        ) from error


def fetch_nltk_data(package: str, reporter: Reporter) -> None:
    """Download one of NLTK's data packages, such as `corpora/wordnet`, unless it is here."""
    import nltk

    for place in (package, f"{package}.zip"):
        with suppress(LookupError):
            nltk.data.find(place)
            return
    name = package.rpartition("/")[2]
    reporter.note(f"Downloading NLTK's {name}.")
    try:
        nltk.download(name, quiet=True, raise_on_error=True)
    except (OSError, ValueError) as error:
        raise UnavailableError(
            f"NLTK's {name} could not be fetched ({brief_cause(error)}). Run `python -m "
            f"nltk.downloader -d DIR {name}` elsewhere, and set NLTK_DATA to a copy of DIR."
        ) from error


def _download(
    source: str, reporter: Reporter, weights: Sequence[str], settings: Sequence[str]
) -> Path:
    from huggingface_hub import HfApi, hf_hub_download

    names = [file.rfilename for file in HfApi().model_info(source, timeout=30).siblings or ()]
    formats = ([name for name in names if _matches(name, pattern)] for pattern in weights)
    if not (chosen := next(filter(None, formats), [])):
        raise FileNotFoundError(f"it has no {' or '.join(weights)}")
    wanted = chosen + [name for name in names if any(_matches(name, glob) for glob in settings)]
    files = [hf_hub_download(source, name, dry_run=True) for name in wanted]
    if megabytes := sum(file.file_size or 0 for file in files if file.will_download) / 1e6:
        reporter.note(f"Downloading {source}: {megabytes:,.0f} MB.")
    # The weights come last, so that a folder which has them is complete.
    paths = [Path(hf_hub_download(source, name)) for name in reversed(wanted)]
    return paths[-1].parents[wanted[0].count("/")]


def _matches(name: str, pattern: str) -> bool:
    return name.count("/") == pattern.count("/") and fnmatch(name, pattern)


def _already_downloaded(source: str, weights: Sequence[str]) -> Path | None:
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):  # Never downloaded, or not a valid name.
        # Asking for no file keeps the client from refusing a snapshot that holds only some.
        folder = Path(snapshot_download(source, local_files_only=True, ignore_patterns="*"))
        if any(any(folder.glob(pattern)) for pattern in weights):
            return folder
    return None
