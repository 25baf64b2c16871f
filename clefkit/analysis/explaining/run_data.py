"""What an explanation takes from the data: labelled images, concept names and attributions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from clefkit.api import Example, ImageFile
from clefkit.data.discovery.folder import DataFolder
from clefkit.data.discovery.listing import open_table
from clefkit.data.discovery.names import ATTRIBUTION_WORDS, words
from clefkit.data.discovery.table_file import TableFile
from clefkit.data.extra import extra_id
from clefkit.data.tables.lookups import attributions
from clefkit.errors import ClefkitError, UnavailableError
from clefkit.pipeline.images import reopen_data
from clefkit.pipeline.loading import LoadedData, open_extra
from clefkit.pipeline.recipe.recipe import Recipe
from clefkit.pipeline.results import Curve, calibration_curve
from clefkit.pipeline.stages.chain import Predictor
from clefkit.pipeline.stored_run import predict_within, reload_data, runs_within
from clefkit.store.runs import Run
from clefkit.store.seen_images import SeenImages

_MOST_COPIES = 0.05  # A few images of tune may have exact copies in train.


@dataclass(frozen=True)
class RunData:
    """A run's data, read as it is needed.

    The data may have gone. What needs it then raises `UnavailableError` with the reason.
    """

    run: Run
    predictor: Predictor
    root: Path
    given: Sequence[Path]
    """The files and folders to explain."""

    @property
    def loaded(self) -> LoadedData:
        if isinstance(self._loaded, str):
            raise UnavailableError(self._loaded)
        return self._loaded

    @property
    def absence(self) -> str:
        """What to say if there is no `folder`."""
        return f"The run's data is not at {self.root}. Pass --data DIR."

    @cached_property
    def names(self) -> dict[str, str]:
        """Each concept's name, by CUI. The data's own table wins over the fits' copies."""
        chains = [*(run.chain for run in runs_within(self.predictor.chain)), self.predictor.chain]
        stages = [stage for chain in chains for stage in chain.stages]
        stored = {cui: name for stage in stages for cui, name in stage.concept_names.items()}
        return stored | (self.folder.concept_names() if self.folder else {})

    @cached_property
    def examples(self) -> dict[str, list[Example]]:
        """Every labelled image, by its digest. Of exact copies, those of train come first."""
        data, found = self.loaded.fit_data.training, defaultdict(list)
        for example in (*data.train, *data.tune, *self.loaded.dataset.valid.examples()):
            found[example.digest].append(example)
        return dict(found)

    @cached_property
    def seen_images(self) -> SeenImages:
        return SeenImages.read(self.run.folder)

    def calibration(self) -> Curve:
        """Return the run's stored calibration curve. For an older run, compute one on tune."""
        tuned = self.seen_images.tuned
        for member in (
            () if self.run.manifest.checked_for_leaks else runs_within(self.predictor.chain)
        ):
            if len(member.seen_images.trained & tuned) > _MOST_COPIES * len(tuned):
                raise UnavailableError(f"{member} was trained on this run's tune split.")
        if curve := self.run.scores.calibration:
            return curve
        if Recipe.load(self.run.folder).split.final:
            raise UnavailableError(
                "The run's final fit was trained on the tune split. Build it again with --force, "
                "to store a calibration."
            )
        chain, data = self.predictor.chain, self.loaded.fit_data
        if missing := chain.missing_members(data.tune_images):
            raise UnavailableError(f"{missing[0]} has no rows for the tune split.")
        if not (curve := calibration_curve(chain, predict_within(chain, data.tune_images), data)):
            raise UnavailableError("The run predicts no concept on the tune split.")
        return curve

    def attribution(self, image: ImageFile) -> str:
        """Return an image's credit, by its ID or, for a renamed copy, by its pixels."""
        credits = self._attributions
        return credits.get(image.id) or credits.get(self._id_of.get(image.digest, ""), "")

    @cached_property
    def folder(self) -> DataFolder | None:
        """The data folder, or None if it has gone."""
        if not self.root.is_dir():
            return None
        return reopen_data(self.run, self.root, self.predictor.cache, self.predictor.edition)

    @cached_property
    def _loaded(self) -> LoadedData | str:
        if self.folder is None:
            return self.absence
        try:
            loaded = reload_data(self.run, self.folder, f"the run '{self.run.name}'")
        except ClefkitError as error:
            return str(error)
        self.predictor.cache.splits += loaded.splits  # The build cached features by split.
        return loaded

    @cached_property
    def _id_of(self) -> dict[str, str]:
        splits = [] if isinstance(self._loaded, str) else self._loaded.splits
        return {image.digest: image.id for split in splits for image in split}

    @cached_property
    def _attributions(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for table in self._tables_near_given():
            try:
                found |= attributions(table.cells())
            except ClefkitError as error:
                self.predictor.cache.reporter.warn(f"A table of attribution is left out. {error}")
        if self.folder is None:
            return found
        found |= self.folder.attributions()
        paths = [Path(source.path) for source in self.run.manifest.data.extra]
        if not isinstance(self._loaded, str):
            for number, extra in enumerate(open_extra(paths, self.folder), start=1):
                for key, text in extra.attributions().items():
                    found |= {extra_id(number, split, key): text for split in ("train", "valid")}
        return found

    def _tables_near_given(self) -> Iterator[TableFile]:
        """Yield the tables of attribution beside or above the images, for other data sets."""
        folders = [path if path.is_dir() else path.parent for path in self.given]
        for root in dict.fromkeys(place for folder in folders for place in (folder.parent, folder)):
            for path in sorted(root.glob("*.csv")):
                if words(path.stem) & ATTRIBUTION_WORDS:
                    yield open_table(path, self.predictor.cache, None)
