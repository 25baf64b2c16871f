"""Times `served` with 1 and 16 requests at once, against a mock that replies in 100 ms.

Usage: served.py [IMAGES]. The default is the built-in sample's training images.
"""

import runpy
import sys
import tempfile
import time
from pathlib import Path

import clefkit
from clefkit.reporters import SilentReporter

MOCK = runpy.run_path(str(Path(__file__).parents[1] / "tests/support/mock_server.py"))
REPLY_SECONDS = 0.1


def main(work: Path, images: Path | None) -> None:
    data, seconds = clefkit.write_sample(work / "data"), {}
    with MOCK["MockServer"]() as server:
        for concurrency in (1, 16):
            server.answer = lambda call: None
            spec = f"served:url={server.url},model=mock,concurrency={concurrency}"
            # A runs folder for each, or the second would find the first one's replies.
            run = clefkit.build_run(
                clefkit.Recipe(data=data, captioners=[spec]),
                runs=work / str(concurrency),
                reporter=SilentReporter(),
            )
            server.calls.clear()
            server.answer = lambda call: time.sleep(REPLY_SECONDS)
            started = time.perf_counter()
            clefkit.predict(run, images or data / "train", reporter=SilentReporter())
            seconds[concurrency] = time.perf_counter() - started
            print(f"{concurrency} at once: {len(server.calls)} in {seconds[concurrency]:.2f} s")
    print(f"Ratio: {seconds[1] / seconds[16]:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), Path(sys.argv[1]) if sys.argv[1:] else None)
