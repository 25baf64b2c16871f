"""The base of the denoiser, synthesizer and fuser, which differ only in the model's input."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from clefkit.api import Context, LoadedModel, PretrainedModel, TrainingData
from clefkit_plugins.seq2seq.options import Seq2SeqOptions, Source
from clefkit_plugins.text.pretrained import transformers_model


class Seq2SeqPlugin(Seq2SeqOptions):
    """List this base class before the plugin's kind, such as `PostProcessor`."""

    def models(self) -> list[str]:
        return [] if isinstance(self.weights, Path) else [self.model]

    def pretrained_models(self) -> list[PretrainedModel]:
        return [transformers_model(self.model, self.weights, "model", "weights")]

    def loaded_models(self) -> list[list[LoadedModel]]:
        own, *backbones = self.pretrained_models()
        trained = LoadedModel(own, auto_class="AutoModelForSeq2SeqLM", trained=True)
        return [[trained], *([LoadedModel(backbone)] for backbone in backbones)]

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

        return Seq2Seq.load(self, folder).to(best_device()).generate(sources, context)
