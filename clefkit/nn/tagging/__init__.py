"""What the trained taggers share: losses, early stopping, `tta` and `init`."""
