"""`TorchTagger` and `BackboneTagger`, and how their networks are checked, trained and run."""
