"""What the trained taggers share, and the training and prediction of a `TorchTagger`."""
