"""Torch tools for plugins. Import all but its base classes inside methods, as they load torch.

- Training: `train`, `Batches`, `concept_loss`, `tune_criterion` and `CaptionTrainer`.
- Images and features: `fetch_encoder`, `frozen_features`, `pixel_loader`, `image_batches`,
  `image_rows` and `find_neighbours`.
- Text: `search`, `WordVocabulary`, `ConceptGuide`, `TextModel` and `TextToText`.
- Weights: `pretrained_or_none`, `from_pretrained` and `load_weights`.
- Devices: `best_device`, `map_in_batches`, `choose_precision` and `autocast`. `train` and
  `frozen_features` apply the option `precision` for you; apply it yourself when you predict.
"""

import lazy_loader

# The names are listed in `__init__.pyi`. Each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
