"""Logs a build's curves and scores: to `metrics.jsonl`, and to the trackers of `--log-to`."""
