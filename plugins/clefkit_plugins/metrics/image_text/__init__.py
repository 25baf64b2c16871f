"""The metrics that compare a caption with its image."""
