"""The captioners that join an image encoder to a text decoder."""
