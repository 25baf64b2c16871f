"""Checks clefkit on this machine's CUDA card, times it, and prints one Markdown table.

Usage: python benchmarks/gpu.py [DATA_FOLDER]

It needs no network and no data. The checks are the tests in tests/gpu. The speeds are those of
training.py, features.py and decoding.py, from random weights, on generated images or on the
training images of a data folder in the ROCOv2 layout. What the time does not allow is skipped.
"""

import argparse
import multiprocessing
import os
import platform
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

TESTS = Path(__file__).resolve().parents[1] / "tests" / "gpu"
LIBRARIES = ("clefkit", "torch", "transformers", "timm", "peft", "bitsandbytes", "faiss-gpu")
SHARE_FOR_CHECKS = 0.6
PASS, FAIL, SKIPPED = "pass", "FAIL", "skipped"
NO_TIME = "out of time; raise --minutes"

Send = Callable[[Any], None]


class Row(NamedTuple):
    name: str
    result: str
    detail: str = ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--images", type=int, default=1600, help="for each speed; default: 1600")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit; default: 9.5")
    arguments = parser.parse_args()
    if arguments.data and not (arguments.data / "train_concepts.csv").is_file():
        parser.error(f"{arguments.data} has no train_concepts.csv. Leave it out to use no data.")
    started, seconds = time.monotonic(), 60 * arguments.minutes
    os.environ["HF_HUB_OFFLINE"] = "1"
    rows = describe_machine()
    rows += check_rows(TESTS, started + SHARE_FOR_CHECKS * seconds)
    with tempfile.TemporaryDirectory() as folder:
        data = arguments.data or write_data(Path(folder), arguments.images)
        rows.append(Row("Images", "generated" if arguments.data is None else "from a data folder"))
        for name, rates in SPEEDS.items():
            rows.append(speed_row(name, rates, (data, arguments.images), started + seconds))
    rows.append(Row("Time", f"{(time.monotonic() - started) / 60:.1f} minutes"))
    print(table(rows))
    sys.exit(any(row.result == FAIL for row in rows))


def describe_machine() -> list[Row]:
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"This needs a CUDA card, and torch {torch.__version__} sees none. `clefkit doctor` "
            "says why. `make test` runs these checks on pretend cards."
        )
    card = torch.cuda.get_device_properties(0)
    detail = f"{card.total_memory / 2**30:.0f} GiB, compute capability {card.major}.{card.minor}"
    versions = [f"Python {platform.python_version()}", f"CUDA {torch.version.cuda}"]
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{library} {metadata.version(library)}")
    return [
        Row("Card", f"{torch.cuda.device_count()} x {card.name}", detail),
        Row("Host", f"{os.cpu_count()} cores", ", ".join(versions)),
    ]


def table(rows: list[Row]) -> str:
    lines = ["| What | Result | Detail |", "|---|---|---|"]
    for row in rows:
        cells = (" ".join(cell.replace("|", r"\|").split()) for cell in row)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def messages(work: Callable[..., None], arguments: tuple, deadline: float) -> Iterator[Any]:
    """Run `work(send, *arguments)` in a new process, and yield what it sends.

    Raise `TimeoutError` at the deadline, and `ChildProcessError` if the process fails. A CUDA
    library that aborts, or a kernel that hangs, then costs one part of the table.
    """
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe(duplex=False)
    process = spawn.Process(target=in_own_group, args=(work, theirs, *arguments))
    process.start()
    theirs.close()
    try:
        while (left := deadline - time.monotonic()) > 0:
            if ours.poll(min(left, 1)):
                try:
                    yield ours.recv()
                except EOFError:
                    process.join(left)
                    break
            elif not process.is_alive():  # A process that it started holds the pipe open.
                break
        else:
            raise TimeoutError
        if process.exitcode:
            raise ChildProcessError(f"the process ended with code {process.exitcode}; see above")
    finally:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def in_own_group(work: Callable[..., None], pipe: Connection, *arguments: Any) -> None:
    os.setsid()  # So the processes that it starts can be stopped with it.
    os.dup2(2, 1)  # Standard output is for the table alone.
    work(pipe.send, *arguments)


class Outcomes:
    """A pytest plugin that sends each test's ID and state, whenever that changes."""

    def __init__(self, send: Send) -> None:
        self.send = send

    def pytest_collection_finish(self, session: Any) -> None:
        for item in session.items:
            self.send((item.nodeid, "waiting", ""))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.send((nodeid, "running", ""))

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self.send((report.nodeid, FAIL, ""))
        elif report.skipped:
            self.send((report.nodeid, SKIPPED, report.longrepr[2].removeprefix("Skipped: ")))
        elif report.when == "call":
            self.send((report.nodeid, PASS, ""))


def run_checks(send: Send, tests: Path) -> None:
    import pytest

    options = ["--real-card", "-m", "gpu", "-q", "--tb=short", "--show-capture=no"]
    code = pytest.main([str(tests), *options, "-p", "no:cacheprovider"], [Outcomes(send)])
    sys.exit(0 if code == pytest.ExitCode.TESTS_FAILED else code)


def check_rows(tests: Path, deadline: float) -> list[Row]:
    """Return a row for each test function."""
    states, problems = {}, []
    unfinished = {"running": (FAIL, "unfinished"), "waiting": (SKIPPED, NO_TIME)}
    try:
        for test, *state in messages(run_checks, (tests,), deadline):
            states[test] = state
    except TimeoutError:
        problems.append(Row("All checks ran", FAIL, NO_TIME))
    except ChildProcessError as error:
        problems.append(Row("All checks ran", FAIL, str(error)))
        unfinished["waiting"] = (SKIPPED, "not reached")
    cases = defaultdict(list)
    for test, (state, detail) in states.items():
        function, _, case = test.partition("::test_")[2].partition("[")
        case = case.removesuffix("]").removeprefix("real").lstrip("-")
        cases[function].append(Row(case, *unfinished.get(state, (state, detail))))
    return [*(summary(function, found) for function, found in cases.items()), *problems]


def summary(function: str, cases: list[Row]) -> Row:
    name = function.replace("_", " ").capitalize()
    passed = sum(case.result == PASS for case in cases)
    count = f"{passed} of {len(cases)} cases pass" if len(cases) > 1 else ""
    for result in (FAIL, SKIPPED):
        if found := [case for case in cases if case.result == result]:
            names = ", ".join(case.name for case in found if result == FAIL)
            details = dict.fromkeys([count, names, *(case.detail for case in found)])
            return Row(name, result, "; ".join(filter(None, details)))
    return Row(name, PASS, count)


def write_data(folder: Path, count: int) -> Path:
    """Write smooth random JPEG images of about the challenge's size, and random concepts."""

    def write(number: int) -> str:
        rng = np.random.default_rng(number)
        coarse = Image.fromarray(rng.integers(256, size=(64, 64), dtype=np.uint8))
        image = coarse.resize((680, 600), Image.Resampling.BICUBIC).convert("RGB")
        image.save(folder / "train" / f"image_{number}.jpg", quality=90)
        concepts = ";".join(f"C{cui:07}" for cui in rng.choice(2000, 3, replace=False))
        return f"image_{number},{concepts}\n"

    (folder / "train").mkdir()
    with ThreadPoolExecutor() as pool:
        rows = "".join(pool.map(write, range(count)))
    (folder / "train_concepts.csv").write_text(f"ID,CUIs\n{rows}")
    return folder


def fine_tuning_rates(send: Send, data: Path, count: int) -> None:
    import training

    examples = training.training_data(data, count)
    send((training.plain_rate(examples), training.clefkit_rate(examples)))


def feature_rates(send: Send, data: Path, count: int) -> None:
    import features

    send(features.rates(sorted((data / "train").iterdir())[:count], pretrained=False))


def decoding_rates(send: Send, data: Path, count: int) -> None:
    import decoding

    send(tuple(decoding.rates(batch=min(64, count))))


SPEEDS = {
    "Fine-tuning EfficientNet-B0": fine_tuning_rates,
    "Frozen DINOv2-small features": feature_rates,
    "Decoding captions with DistilGPT2": decoding_rates,
}


def speed_row(name: str, rates: Callable[..., None], arguments: tuple, deadline: float) -> Row:
    print(f"Timing: {name}", file=sys.stderr)
    try:
        [(plain, ours)] = messages(rates, arguments, deadline)
    except TimeoutError:
        return Row(name, SKIPPED, NO_TIME)
    except ChildProcessError as error:
        return Row(name, FAIL, str(error))
    detail = f"images a second: clefkit {ours:,.1f}, a plain fp32 script {plain:,.1f}"
    return Row(name, f"{ours / plain:.2f} times as fast", detail)


if __name__ == "__main__":
    main()
