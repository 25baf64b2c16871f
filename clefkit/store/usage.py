"""What a run's predictions took from servers, such as tokens."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from clefkit.store.step_files import read_record


def total_usage(cache: Path, steps: Iterable[str]) -> dict[str, dict[str, int]]:
    """Add up what these steps recorded, by service. A request that several used counts once."""
    requests: dict[str, dict[str, dict[str, int]]] = {}
    for name in steps:
        # A reused step lists those that it read, which may have been deleted since.
        if (cache / name).is_dir():
            for service, counts in read_record(cache / name).usage.items():
                requests.setdefault(service, {}).update(counts)
    totals = {}
    for service, by_request in requests.items():
        total = Counter(requests=len(by_request))
        for one in by_request.values():
            total.update(one)
        totals[service] = dict(total)
    return totals
