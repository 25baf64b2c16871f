"""What a run needs in order to predict, besides its models. No plugin is made to find out."""

from collections.abc import Iterator

from clefkit import registry
from clefkit.api import EmbeddingOptions, Metric, RemoteCaptioner
from clefkit.errors import ClefkitError
from clefkit.registry import InstalledPlugin
from clefkit.store.manifest import Manifest, StageRecord


def outside_needs(manifest: Manifest) -> Iterator[str]:
    """Yield what any machine needs."""
    edition = None if manifest.edition_source else _installed("edition", manifest.edition)
    if edition and edition.package != "clefkit":
        yield f"the package {edition.package} {edition.version}, for edition {manifest.edition}"
    for record in manifest.records:
        if record.kind == "file" or _has_embeddings(record):
            yield f"rows for new images: the member {record.label} has only those of its files"
        if record.source and record.package != "local":
            yield f"the libraries and large files that the {record.kind} '{record.plugin}' uses"
        elif _is_packaged(record) and record.package != "clefkit":
            yield (
                f"the package {record.package} {record.version}, for the {record.kind} "
                f"'{record.plugin}', and anything that it reads from outside its model's folder"
            )
        yield from _of_metrics(record)
        found = _installed(record.kind, record.plugin)
        if found and issubclass(found.cls, RemoteCaptioner):
            yield f"the server {record.options.get('url')}, to which it sends your images"


def not_installed(manifest: Manifest) -> Iterator[str]:
    """Yield what this machine lacks."""
    if not manifest.edition_source and not _installed("edition", manifest.edition):
        yield f"edition {manifest.edition}, which is not installed here"
    for record in filter(_is_packaged, manifest.records):
        found = _installed(record.kind, record.plugin)
        if found is None or found.cls.revision != record.revision:
            fault = "has another revision" if found else "is not installed"
            yield (
                f"the {record.kind} '{record.plugin}' of {record.package} {record.version}, "
                f"which {fault} here"
            )


def _of_metrics(record: StageRecord) -> Iterator[str]:
    for name, settings in record.metrics:
        found = _installed("metric", name)
        if found.package != "clefkit" if found else not record.metric_sources:
            package = f" of the package {found.package} {found.version}" if found else ""
            yield f"the metric '{name}'{package}, which {record.label} uses"
        if found and issubclass(found.cls, Metric) and not found.cls.cheap:
            stated = record.models.items()
            models = [value for key, value in stated if key.startswith(f"{name}.")]
            model = ", ".join(models) or settings.get("model")
            which = f" ({model})" if model else ""
            yield f"the model of the metric '{name}'{which}, which {record.label} uses"


def _has_embeddings(record: StageRecord) -> bool:
    found = _installed(record.kind, record.plugin)
    takes_them = found is not None and issubclass(found.cls, EmbeddingOptions)
    return takes_them and bool(record.options.get("embeddings"))


def _is_packaged(record: StageRecord) -> bool:
    """Runs and files as members are not, nor is a class of which the run has a copy."""
    return record.kind not in ("run", "file") and not record.source


def _installed(kind: str, name: str) -> InstalledPlugin | None:
    try:
        return registry.find(kind, name) if kind in registry.GROUP_OF_KIND else None
    except ClefkitError:
        return None
