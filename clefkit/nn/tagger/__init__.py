"""What `TorchTagger` does with its module: checks, training and scoring."""
