"""The trained taggers: a backbone with a head."""
