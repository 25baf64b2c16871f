"""To go, once its last use has."""
