"""The sequence-to-sequence model that the denoiser, synthesizer and fuser share."""
