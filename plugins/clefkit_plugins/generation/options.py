"""The default of the options that weight the guidance. This module loads no torch."""

DMMCS_WEIGHT = 0.15
