"""The splits of a build's data, over which image caches and frozen features are shared."""

from collections.abc import Sequence

from clefkit.api import ImageFile


class KnownSplits(list[Sequence[ImageFile]]):
    """Empty until the build has loaded its data."""

    def containing(self, images: Sequence[ImageFile]) -> Sequence[Sequence[ImageFile]]:
        """Return the splits that hold any of these images, then a list of those that none holds."""
        rest = {image.digest: image for image in images}
        found = []
        for split in self:
            if [image for image in split if rest.pop(image.digest, None)]:
                found.append(split)
        return [*found, list(rest.values())] if rest else found
