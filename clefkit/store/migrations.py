"""Gives what earlier releases stored the defaults of its day, where those have since changed.

A manifest or a run's recipe needs an entry here only for an option that it may omit.
"""

from typing import Any

_RULE_OF_SCORES_FORMAT_1 = {
    "decide": "threshold",
    "threshold_range": [0.1, 0.7],
    "min_concepts": 0,
}


def migrated_decision_rule(stored: dict[str, Any], scores_format: int) -> dict[str, Any]:
    """Return a scores file's decision options. Format 1 omitted those at their defaults."""
    return _RULE_OF_SCORES_FORMAT_1 | stored if scores_format == 1 else stored
