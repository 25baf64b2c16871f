"""Decoding, for any model that generates text token by token."""
