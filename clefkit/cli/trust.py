"""`clefkit run trust`."""

import clefkit
from clefkit.cli import options
from clefkit.cli.terminal import handling_errors, print_json, say, short_path


def trust(run: options.RunName, runs: options.Runs = None, as_json: options.AsJson = False) -> None:
    """Allow a run to predict with the Python files that came with it.

    They are in its `code` folder, and can do all that you can. Read them first.
    """
    with handling_errors(as_json):
        files = clefkit.trust_run(run, runs=runs)
    if as_json:
        print_json({"files": files})
    elif files:
        say("\n  ".join(["Trusted, as they are now:", *(str(short_path(one)) for one in files)]))
    else:
        say("No code came with this run.")
