"""Prints the estimate of a build, for `run build --dry-run` and `doctor`."""

from rich.filesize import decimal

import clefkit
from clefkit.cli.terminal import print_table, say
from clefkit.doctor.units import gibibytes
from clefkit.output import duration

_LEAST_SHARE_SHOWN = 0.01
_CLEAR_SAVING = 0.1


def print_estimate(estimate: "clefkit.Estimate") -> None:
    least = _LEAST_SHARE_SHOWN * estimate.seconds
    rows = ([part, duration(took)] for part, took in estimate.parts.items() if took >= least)
    print_table(["part", "time"], rows)
    time = f"\nTime:   about {duration(estimate.seconds)} on this machine, less what is cached"
    if estimate.least_seconds < (1 - _CLEAR_SAVING) * estimate.seconds:
        time += f". Early stopping may cut that to {duration(estimate.least_seconds)}"
    say(f"{time}.", "bold")
    if estimate.untimed:
        say(f"        Without {', '.join(estimate.untimed)}: timing would send requests.")
    say(f"Disk:   about {decimal(estimate.disk)} more")
    on_card = estimate.device_memory
    card = f", and {gibibytes(on_card)} on the GPU" if on_card else ""
    say(f"Memory: {gibibytes(estimate.memory)} of RAM{card}, at the peak of the timed steps")
