"""Times whole builds, each as its own process. Linux only, as it reads memory from /proc.

python benchmarks/builds.py members DATA_FOLDER    three members on a frozen backbone, against one
python benchmarks/builds.py heads DATA_FOLDER      twelve on the default backbone, against one
python benchmarks/builds.py precision DATA_FOLDER  cpu-concepts from an empty cache, against fp32
python benchmarks/builds.py scale [IMAGES]         a generated data set, against a tenth of its size
"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

import clefkit

FROZEN = "cnn:backbone=resnet18,freeze=true"
TINY = "cnn:backbone=test_resnet,weights=none,image_size=32,hidden=none,epochs=1,batch_size=256"
CONCEPTS = 2600
SHARES = {"train": 0.72, "valid": 0.14, "test": 0.14}


def build(data: Path, runs: Path, *arguments: str) -> tuple[float, float]:
    """Return the build's seconds, and its peak memory in GB, not counting mapped files."""
    command = [sys.executable, "-m", "clefkit", "run", "build", "--data", data, "--runs", runs]
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, *arguments], stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(OSError, TypeError):  # The process has just ended.
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(re.search(r"RssAnon:\s*(\d+)", status)[1]))
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read())
    return time.perf_counter() - started, peak * 1024 / 1e9


def generate(folder: Path, images: int) -> None:
    """Write small images, all different, with four concepts each from a long tail."""
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(20, CONCEPTS + 20)
    for split, share in SHARES.items():
        (folder / split).mkdir(parents=True)
        lines = ["ID,CUIs"]
        drawn = rng.choice(CONCEPTS, (round(share * images), 4), p=weights / weights.sum())
        for number, concepts in enumerate(drawn):
            pixels = rng.integers(256, size=(32, 32), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / split / f"{split}_{number}.jpg")
            cuis = {f"C{concept:07}" for concept in (*concepts[1:], number % CONCEPTS)}
            lines.append(f"{split}_{number},{';'.join(sorted(cuis))}")
        if split != "test":
            (folder / f"{split}_concepts.csv").write_text("\n".join(lines) + "\n")


def members(work: Path, data: str) -> None:
    one, _ = build(Path(data), work / "one", "--tagger", FROZEN)
    three, _ = build(Path(data), work / "three", "--tagger", FROZEN, "--ensemble", "union")
    print(f"one member {one:.0f} s, three {three:.0f} s; ratio {three / one:.2f}")


def heads(work: Path, data: str, tagger: str = "cnn:freeze=true") -> None:
    """Each build has an empty cache. Fetch the backbone beforehand, or the first pays for it."""
    one, _ = build(Path(data), work / "one", "--tagger", tagger)
    ensemble = ["--members", "12", "--ensemble", "mean"]
    twelve, _ = build(Path(data), work / "twelve", "--tagger", tagger, *ensemble)
    print(f"one head {one:.0f} s, twelve {twelve:.0f} s; ratio {twelve / one:.2f}")


def precision(work: Path, data: str) -> None:
    results = {}
    for name in ("auto", "fp32"):
        options = ["--recipe", "cpu-concepts", "--set", f"precision={name}", "--name", name]
        seconds, _ = build(Path(data), work / name, *options)
        run = clefkit.open_run(name, runs=work / name)
        results[name] = seconds, run.scores.scores["f1"]
        used = {
            " in ".join(one) for stage in run.manifest.stages for one in stage.precision.items()
        }
        f1 = results[name][1]
        print(f"precision={name} ({', '.join(sorted(used))}): {seconds:.0f} s, F1 {f1:.4f}")
    (fast, fast_f1), (exact, exact_f1) = results.values()
    print(f"ratio of times {fast / exact:.2f}; difference in F1 {fast_f1 - exact_f1:+.4f}")


def scale(work: Path, images: str = "130000") -> None:
    seconds = []
    for count in (int(images) // 10, int(images)):
        data, runs = work / f"data-{count}", work / f"runs-{count}"
        generate(data, count)
        (first, memory), (again, _) = (build(data, runs, "--tagger", TINY) for _ in range(2))
        print(f"{count:,} images: {first:.0f} s, {memory:.2f} GB; repeated {again:.1f} s")
        seconds.append(first)
    print(f"ratio {seconds[1] / seconds[0]:.1f}")


if __name__ == "__main__":
    benchmarks = {"members": members, "heads": heads, "precision": precision, "scale": scale}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[sys.argv[1]](Path(folder), *sys.argv[2:])
