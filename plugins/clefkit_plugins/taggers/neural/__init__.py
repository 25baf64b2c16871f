"""The trained taggers: a backbone with a head. Only `options` and `plugins` load no torch."""
