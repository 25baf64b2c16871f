"""The base of the denoiser, synthesizer and fuser, which differ only in the model's input."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from clefkit.api import Context, PretrainedModel, TrainingData
from clefkit_plugins.seq2seq.options import Seq2SeqOptions, Source


class Seq2SeqPlugin(Seq2SeqOptions):
    """List this base class before the plugin's kind, such as `PostProcessor`."""

    def models(self) -> list[PretrainedModel]:
        auto_class = "AutoModelForSeq2SeqLM"
        return [
            PretrainedModel(
                name=self.model, weights=self.weights, auto_class=auto_class, trained=True
            )
        ]

    def prepare(self, context: Context) -> None:
        from clefkit_plugins.seq2seq import training

        training.prepare(self, context)

    def _train(
        self, data: TrainingData, sources: Sequence[Source], folder: Path, context: Context
    ) -> None:
        """`sources` holds one source for each example of `data.train`, and then of `data.tune`."""
        from clefkit_plugins.seq2seq import training

        training.fit(self, data, sources, context).save(folder)

    def _generate(self, sources: Sequence[Source], folder: Path, context: Context) -> Iterable[str]:
        from clefkit.nn import best_device
        from clefkit_plugins.seq2seq.model import Seq2Seq

        model = context.load_once("model", lambda: Seq2Seq.load(self, folder).to(best_device()))
        return model.generate(sources, context)
