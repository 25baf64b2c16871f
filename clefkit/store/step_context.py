"""The context that a plugin gets for one step, which notes all that the work rests on."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from clefkit import registry
from clefkit.api import Context, ImageFile, Metric
from clefkit.store.reuse import Basis
from clefkit.store.scratch import open_scratch
from clefkit.store.versions import local_path, version_of

if TYPE_CHECKING:
    from clefkit.store.steps import StepCache

Work = Callable[[Path, Context], None]


class StillUnavailable(BaseException):
    """Ends a second try at a step when the hub fails as before. No plugin should catch it."""


class StepContext(Context):
    def __init__(
        self,
        cache: "StepCache",
        scratch: Path,
        rehearsal: Mapping[str, Any],
        basis: Basis,
        lacking: set[str],
    ) -> None:
        """`lacking` are the models that an earlier step with this key went without."""
        self._cache = cache
        self._rehearsal = rehearsal
        self._scratch = scratch
        self._basis = basis
        self._lacking = lacking
        self.facts: dict[str, Any] = {}
        self.warnings: dict[str, None] = {}
        self.uses: dict[str, None] = {}
        self._models: dict[str, str] = {}
        self._versions: dict[str, str | None] = {}
        self._reusable = True
        self._depend_on(() if basis.fitted else basis.metric_models)

    def outcome(self, seconds: float) -> dict[str, Any]:
        return {
            "id": uuid.uuid4().hex,
            "seconds": round(seconds, 2),
            "facts": self.facts,
            "warnings": list(self.warnings),
            "uses": list(self.uses),
        }

    def basis(self) -> dict[str, Any]:
        # A hub model's revision is that of what the work has fetched.
        fetched = {one: version_of(one) for one in self._versions if not local_path(one)}
        return {
            "code": self._basis.code and self._basis.code.digest,
            "models": self._models,
            "versions": self._versions | {one: new for one, new in fetched.items() if new},
            "refit": self._cache.refit,
            "reusable": self._reusable,
        }

    def note_changes(self, files: Iterable[Path]) -> None:
        """Keep the step from reuse if these files of its key, or a metric's, have changed."""
        local = (one for one in self._versions if local_path(one))
        for source in [*files, *(one for one in local if version_of(one) != self._versions[one])]:
            self._reusable = False
            self.warn(
                f"{source} changed while this command ran, so a result may come from either "
                "version. The next build makes it again."
            )

    @property
    def scratch(self) -> Path:
        models = {f"weights of {name}": weights for name, weights in self._models.items()}
        models |= {source: version for source, version in self._versions.items() if version}
        return open_scratch(self._scratch, models, self._basis.code, bool(self._cache.refit), self)

    @property
    def rehearsal(self) -> Mapping[str, Any]:
        return self._rehearsal

    def metric(self, spec: str) -> Metric:
        metric: Metric = registry.create("metric", spec)
        self._depend_on(map(str, metric.model_sources().values()))
        return metric

    def whole_splits(self, images: Sequence[ImageFile]) -> Sequence[Sequence[ImageFile]]:
        rest = {image.digest: image for image in images}
        splits = []
        for split in self._cache.splits:
            if [image for image in split if rest.pop(image.digest, None)]:
                splits.append(split)
        return [*splits, list(rest.values())] if rest else splits

    def note(self, message: str) -> None:
        self._cache.note(message)

    def warn(self, message: str) -> None:
        self.warnings[message] = None
        self._cache.warn(message)

    def progress(
        self, description: str, total: int
    ) -> AbstractContextManager[Callable[[int], None]]:
        return self._cache.progress(description, total)

    def record(self, **facts: Any) -> None:
        self.facts.update(to_jsonable_python(facts, fallback=lambda array: array.tolist()))

    def record_model(self, name: str, weights: str, *, repository: str | None = None) -> None:
        self._models[name] = weights
        if repository and not local_path(repository):
            self._versions[repository] = version_of(repository)
        if weights == "fallback" and not self._basis.fitted:
            self._cache.unavailable.add(name)
            if self._lacking and self._lacking <= self._cache.unavailable:
                raise StillUnavailable(self)

    def shared(self, kind: str, key: Mapping[str, Any], work: Work) -> Path:
        # clefkit's own shared work follows from its key, and reads images by `ImageFile.open`.
        code = self._cache.code.of_function(work)
        basis = Basis(
            code=code,
            images=self._basis.images if code else (),
            refits=code is not None,
            fitted=self._basis.fitted,
        )
        step = self._cache.run(f"shared-{kind}", key, work, basis=basis)
        if code and not code.made(step):
            self.warn(code.warning)  # So that it is repeated with the step that rests on it.
        self.facts.update(step.facts)
        self.warnings.update(dict.fromkeys(step.warnings))
        self.uses.update(dict.fromkeys([*step.uses, step.name]))
        self._reusable &= step.reusable
        if not (basis.fitted and step.name in basis.fitted.uses):
            self._versions |= step.versions
        for name, weights in step.models.items():
            self.record_model(name, weights)
        return step.folder

    def has_shared(self, kind: str, key: Mapping[str, Any]) -> bool:
        return self._cache.reusable(f"shared-{kind}", key) is not None

    def _depend_on(self, sources: Iterable[str]) -> None:
        for source in sources:
            self._versions.setdefault(source, version_of(source))
