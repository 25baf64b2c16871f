"""Times `served` with 1 and 16 requests at once, against a mock that replies in 100 ms.

It predicts for the built-in sample's training images. Run it with a core free: at 16, the client
needs most of one.
"""

import multiprocessing
import runpy
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import clefkit
from clefkit.output import SilentReporter

MOCK = Path(__file__).parents[1] / "tests/support/mock_server.py"
REPLY_SECONDS = 0.1


def serve(parent: Connection) -> None:
    """Like a real server, the mock has a process of its own."""
    with runpy.run_path(str(MOCK))["MockServer"]() as server:
        server.answer = lambda call: time.sleep(REPLY_SECONDS)
        parent.send(server.url)
        parent.recv()


def main(work: Path, url: str) -> None:
    data, quiet, seconds = clefkit.write_sample(work / "data"), SilentReporter(), {}
    for concurrency in (1, 16):
        spec = f"served:url={url},model=mock,concurrency={concurrency}"
        # A runs folder for each, or the second would find the first one's replies.
        runs = work / str(concurrency)
        run = clefkit.build_run(
            clefkit.Recipe(data=data, captioners=[spec]), runs=runs, reporter=quiet
        )
        before = count_replies(runs)
        started, cpu_started = time.perf_counter(), time.process_time()
        clefkit.predict(run, data / "train", reporter=quiet)
        seconds[concurrency], cpu = time.perf_counter() - started, time.process_time() - cpu_started
        print(
            f"{concurrency} at once: {count_replies(runs) - before} requests in "
            f"{seconds[concurrency]:.2f} s, with {cpu:.2f} s of CPU"
        )
    print(f"Ratio: {seconds[1] / seconds[16]:.1f}")


def count_replies(runs: Path) -> int:
    return len(list(runs.glob(".cache/durable/replies/*/*.json")))


if __name__ == "__main__":
    here, there = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=[there], daemon=True).start()
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), here.recv())
