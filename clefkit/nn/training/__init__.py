"""The training loop, its optimiser step and its checkpoints."""
