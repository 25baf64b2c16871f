"""What `TorchCaptioner` does with its module: checks, teacher forcing and decoding."""
