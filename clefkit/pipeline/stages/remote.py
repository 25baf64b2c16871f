"""The stage of a captioner that sends images to a server, and the count of a build's requests."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from clefkit.api import Affects, Context, DraftOptions, ImageFile, RemoteCaptioner
from clefkit.distributed.group import current_group
from clefkit.local.origins import UntrustedError, origins_of, require_allowed
from clefkit.pipeline.stages.external_members import RunMember
from clefkit.pipeline.stages.kinds import CaptionerStage
from clefkit.pipeline.stages.stage import Output, Stage


class RemoteStage(CaptionerStage):
    """Lets images go only to a server that the user named or trusted, and names it first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._remote = plugin = cast(RemoteCaptioner, self.plugin)
        self._announced = False
        self._untrusted: UntrustedError | None = None
        """If set, the stage can use only its stored replies."""
        origin = next((one for one in origins_of(plugin) if "url" in one.options), None)
        subject = origin.server(plugin.url) if origin else plugin.url
        try:
            require_allowed(subject, f"the server {plugin.url} to caption your images", origin)
        except UntrustedError as error:
            if type(plugin).has_replies is RemoteCaptioner.has_replies:
                raise
            self._untrusted = error

    def prepare(self) -> None:
        self.announce()
        super().prepare()

    def predict(self, images: Sequence[ImageFile], inputs: Sequence[Output]) -> Output:
        self.announce()
        current_group().barrier()  # Only the main process reports, so the others wait for it.
        return super().predict(images, inputs)

    def announce(self) -> None:
        if self._announced:
            return
        self._announced = True
        plugin, reporter = self._remote, self.cache.reporter
        if self._untrusted:
            reporter.note(f"{plugin.name} can use only its stored replies. {self._untrusted}")
            return
        notice = f"{plugin.name} sends images and their prompts to {plugin.url}"
        if plugin.is_local:
            reporter.note(f"{notice}, on this machine.")
            return
        if plugin.url.startswith("http:"):
            notice += ", unencrypted"
        # A warning, since a Python call shows no notes unless logging is set up.
        reporter.warn(f"{notice}. Check that the data's licence lets you pass them on.")

    def _run_in_parts(
        self,
        kind: str,
        affects: Affects,
        images: Sequence[ImageFile],
        inputs: Sequence[Output],
        work: Callable[[Sequence[ImageFile], str, Path, Context], None],
    ) -> tuple[str, list[Path]]:
        def guarded(part: Sequence[ImageFile], title: str, folder: Path, step: Context) -> None:
            if self._untrusted and not self._remote.has_replies(part, self.model, step):
                raise self._untrusted
            work(part, title, folder, step)

        return super()._run_in_parts(kind, affects, images, inputs, guarded)


def count_requests(
    stages: Sequence[Stage[Any]], predicted: int, train: int, tune: int
) -> dict[str, int]:
    """Return the most requests to each url, in a build that predicts for so many images."""
    images = predicted + _drafted_images(stages, train, tune)
    requests: Counter[str] = Counter()
    for stage in stages:
        own = stage.plugin
        plugins = [one.plugin for one in own.run.members] if isinstance(own, RunMember) else [own]
        for plugin in plugins:
            if isinstance(plugin, RemoteCaptioner):
                requests[plugin.url] += images * plugin.requests_per_image()
    return dict(requests)


def _drafted_images(stages: Sequence[Stage[Any]], train: int, tune: int) -> int:
    """Count the images that `Chain.fit` has the members predict for, besides tune itself."""
    images = 0
    for at, stage in enumerate(stages):
        if stage.fits_on_predictions and isinstance(options := stage.plugin, DraftOptions):
            images += train
            earlier, folds = stages[:at], options.draft_folds
            if options.drafts == "cross-fitted" and any(one.fits_on_predictions for one in earlier):
                images += folds * (tune + _drafted_images(earlier, train - train // folds, tune))
    return images
