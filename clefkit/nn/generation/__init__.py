"""Beam search and sampling, for any model that generates text token by token."""
