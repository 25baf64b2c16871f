"""`clefkit run trust`: allow the code and the servers that a run names to be used."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clefkit.api import Metric
from clefkit.errors import ClefkitError
from clefkit.loader import registry
from clefkit.loader.classes import Subject, stored_source, trust
from clefkit.loader.origins import Origin, source_in, texts_in
from clefkit.loader.source import Source
from clefkit.pipeline.recipe.recipe import Recipe, origin_of_run, spec_of
from clefkit.pipeline.stored_run import with_upstream_runs
from clefkit.store.runs import PathLike, Run, open_run

# A plugin's own syntax may surround these. What they miss is not trusted, and so does not run.
_PYTHON_FILE = re.compile(r"(?:^|(?<=[+,=]))\s*([^+,=]*?\.py\b(?::\w+\b(?!=))?)")
_VALUE = r"\b{}=\s*(.+?)\s*(?=[:,]\s*[\w-]+=|\+|$)"


@dataclass(frozen=True, kw_only=True)
class Claims:
    """What a run names that needs trust."""

    origin: Origin
    sources: list[Source]
    pickles: list[Path]
    servers: list[str]

    @property
    def files(self) -> list[Path]:
        code = [
            source.root / file for source in self.sources if source.root for file in source.files
        ]
        return list(dict.fromkeys([*code, *self.pickles]))


def trust_run(run: PathLike, *, runs: PathLike | None = None) -> list[Path]:
    """Let a run, and the runs that it uses, execute their code and send images to their servers.

    Return the files that are now trusted. They can do all that you can, so read them first.

    A Python file is trusted until it changes, and a MedCAT pack by its path. An imported run's
    server needs this call even if another run's is trusted. On Linux, the record is kept in
    `~/.local/state/clefkit/trusted`. Without trust, a `served` run still predicts from its stored
    replies, but `report` cannot check next steps on tune.
    """
    return trust_claims(claims_within(open_run(run, runs=runs)))


def trust_claims(runs_claims: Sequence[Claims]) -> list[Path]:
    """Trust all that these claims name, and return their files."""
    for claims in runs_claims:
        scoped = map(claims.origin.server, claims.servers)
        subjects: list[Subject] = [*claims.sources, *claims.pickles, *claims.servers, *scoped]
        for subject in subjects:
            trust(subject)
    return list(dict.fromkeys(file for claims in runs_claims for file in claims.files))


def claims_within(run: Run) -> list[Claims]:
    """Return the claims of a run and of the runs that it uses. Nothing is executed."""
    return [_claims_of(open_run(folder)) for folder in sorted(with_upstream_runs([run.folder]))]


def _claims_of(run: Run) -> Claims:
    records, origin = run.manifest.records, origin_of_run(run, {}, [])
    stated = [*(record.options for record in records), *_options_in_recipe(run)]
    texts = list(dict.fromkeys(texts_in(stated)))
    names = {name for text in texts if ".py" in text for name in _PYTHON_FILE.findall(text)}
    uncopied = sorted(names.difference(*(record.metric_sources for record in records)))
    return Claims(
        origin=origin,
        sources=[
            *(stored_source(run.folder, stored) for stored in run.manifest.sources),
            *filter(None, (source_in(name, origin) for name in uncopied)),
        ],
        pickles=sorted({path for text in texts for path in _pickles_in(text)}),
        servers=sorted({url for options in stated for url in _urls_in(options)}),
    )


def _options_in_recipe(run: Run) -> Iterator[Mapping[str, Any]]:
    """Yield what `--recipe RUN` would use, which need not agree with the manifest."""
    with suppress(ClefkitError):
        recipe = Recipe.load(run.folder)
        yield recipe.settings
        entries = [*recipe.taggers, *recipe.captioners, recipe.ensemble, *recipe.post]
        for entry in filter(None, [*entries, recipe.edition]):
            if not (isinstance(entry, str) and entry.startswith("@")):
                spec = spec_of(entry)
                yield {"plugin": spec.name, **spec.options}


def _pickles_in(text: str) -> Iterator[Path]:
    for plugin in registry.installed("metric") if "=" in text else ():
        for option in plugin.cls.pickle_options if issubclass(plugin.cls, Metric) else ():
            for name in re.findall(_VALUE.format(option), text):
                with suppress(OSError, ValueError, RuntimeError):
                    yield Path(name).expanduser().resolve(strict=True)


def _urls_in(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _urls_in(value)
        elif key.rpartition(".")[2] == "url" and isinstance(value, str):
            yield value.rstrip("/")
