"""Quick plugins of each kind of system, for tests of the pipeline."""

from typing import Annotated, Literal

import numpy as np

from clefkit.api import (
    Affects,
    Captioner,
    DraftOptions,
    Ensembler,
    FinishedRun,
    PostProcessor,
    Tagger,
    hookimpl,
)

CALLS = []
INTERRUPTED_SEEDS = set()


def thumbnail(image):
    return np.asarray(image.open().convert("L").resize((6, 6)), dtype=float).ravel()


class Nearest(Tagger):
    name = "nearest"
    share: float = 0.5
    k: Annotated[int, Affects.PREDICTION] = 5

    def fit(self, data, folder, context):
        CALLS.append(f"fit {self.seed}")
        if self.seed in INTERRUPTED_SEEDS:
            (folder / "half").write_text("written")
            raise KeyboardInterrupt
        rng = np.random.default_rng(self.seed)
        kept = [example for example in data.train if rng.random() < self.share]
        np.savez(folder / "m.npz", x=list(map(thumbnail, kept)), y=data.targets(kept))

    def score(self, images, folder, context):
        CALLS.append("score")
        model = dict(np.load(folder / "m.npz"))
        for image in images:
            if hasattr(image, "concepts"):
                raise AssertionError("a prediction was shown the labels")
            distances = np.square(model["x"] - thumbnail(image)).sum(axis=1)
            yield model["y"][np.argsort(distances)[: self.k]].mean(axis=0)


class Faulty(Tagger):
    name = "faulty"
    fault: Literal["few", "many", "width", "nan", "names", "verbose", "prints"]

    def fit(self, data, folder, context):
        print("chatter")  # noqa: T201
        np.save(folder / "row.npy", np.ones(len(data.concepts) + (self.fault == "width")))

    def score(self, images, folder, context):
        row = np.load(folder / "row.npy") * (np.nan if self.fault == "nan" else 1)
        return [row] * (len(images) + {"few": -1, "many": 1}.get(self.fault, 0))

    def assign(self, scores, tuned):
        label = ["liver"] if self.fault == "names" else [f"C{n:07}" for n in range(150, 0, -1)]
        return [label] * len(scores.values)


class Parrot(Captioner):
    name = "parrot"

    def fit(self, data, folder, context):
        (folder / "caption").write_text(data.train[self.seed].caption)

    def caption(self, images, folder, context):
        first = (folder / "caption").read_text()
        return [[first, f'Second, "choice"\n| {self.seed}']] * len(images)


class LastCandidate(Ensembler):
    name = "last"
    tasks = ("captions",)

    def combine(self, members, folder, context):
        return [candidates[-1] for candidates in members[-1].candidates]


class Shout(PostProcessor):
    name = "shout"
    tasks = ("captions",)

    def fit(self, data, drafts, folder, context):
        context.record(drafts=[image.id for image in drafts.images] == [e.id for e in data.tune])

    def revise(self, drafts, folder, context):
        return map(str.upper, drafts.labels)


class Memory(Captioner):
    """Each caption says whether this model, or its `init` run, was trained on the image."""

    name = "memory"
    init: FinishedRun | None = None

    def fit(self, data, folder, context):
        seen = [example.digest for example in data.train]
        if self.init:
            seen += (self.init.members[0].folder / "seen").read_text().split()
        (folder / "seen").write_text(" ".join(seen))
        context.record(tune=[example.id for example in data.tune], trained=len(data.train))

    def caption(self, images, folder, context):
        seen = set((folder / "seen").read_text().split())
        return [f"{'seen' if image.digest in seen else 'new'} {image.id}" for image in images]


class DraftReader(DraftOptions, PostProcessor):
    name = "reader"
    tasks = ("captions",)

    def fit(self, data, drafts, folder, context):
        pairs = [draft.split() for draft in drafts.of(data.train).labels]
        assert [image_id for _, image_id in pairs] == [example.id for example in data.train]
        context.record(drafts=sorted({word for word, _ in pairs}))

    def revise(self, drafts, folder, context):
        return drafts.labels


@hookimpl
def clefkit_plugins():
    return [Nearest, Faulty, Parrot, LastCandidate, Shout, Memory, DraftReader]
