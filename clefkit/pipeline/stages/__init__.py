"""The stages of a run. Each fits and applies one plugin, as cached steps."""
