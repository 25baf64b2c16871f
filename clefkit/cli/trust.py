"""`clefkit run trust`."""

import clefkit
from clefkit.cli import options
from clefkit.cli.terminal import handling_errors, print_json, say, short_path


def trust(run: options.RunName, runs: options.Runs = None, as_json: options.AsJson = False) -> None:
    """Allow a run to execute the code, and send images to the servers, that it names.

    Its Python files, in its `code` folder, can do all that you can. Read them first.
    """
    from clefkit.pipeline.trusting import claims_within  # Too slow for --help.

    with handling_errors(as_json):
        files = clefkit.trust_run(run, runs=runs)
        claims = claims_within(clefkit.open_run(run, runs=runs))
    servers = sorted({url for one in claims for url in one.servers})
    if as_json:
        print_json({"files": files, "servers": servers})
        return
    if files:
        say("\n  ".join(["Trusted, as they are now:", *(str(short_path(one)) for one in files)]))
    if servers:
        say("\n  ".join(["Trusted to get your images, and your key for that host:", *servers]))
    if not (files or servers):
        say("This run names no code and no server.")
