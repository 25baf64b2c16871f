"""`TorchTagger` and `TorchCaptioner`: base classes that train an author's own torch module."""
