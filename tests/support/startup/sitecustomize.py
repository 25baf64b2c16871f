"""Runs at the start of each Python process of the tests. See `support.speedups`."""

import gc

# At the default of 700, a third of the time to import torch and timm goes to seeking garbage.
gc.set_threshold(100_000)
