"""Running one build in several processes, under torchrun."""
