"""Measures `run auto` and the estimate of a build. Each command is a process, with an empty cache.

python benchmarks/auto.py concepts DATA       in a quarter and twice 0.1.0's cpu-concepts time
python benchmarks/auto.py captions DATA TIME  against the baseline, on ROUGE-1 and the ranking
python benchmarks/auto.py scale TIME...       on 130,000 made-up images
python benchmarks/auto.py busy DATA TIME      another job takes half the cores, from a third of TIME
python benchmarks/auto.py kills DATA TIME     killed at ever later points, and repeated each time
python benchmarks/auto.py estimates DATA      four recipes' estimates against their real times

Fetch the models beforehand. `concepts` needs a clone, as it takes the release from git.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from builds import generate

import clefkit
from clefkit.auto.budget import seconds_of
from clefkit.distributed.launch import usable_cores

RELEASE = "77f6d07"
CLEFKIT = [sys.executable, "-m", "clefkit"]
RECIPES = {
    "frozen features": "--recipe cpu-concepts",
    "fine-tuning": "--tagger cnn:backbone=resnet18,image_size=128,epochs=2 --set split.final=true",
    "seeds": "--tagger effnet:freeze=true,image_size=128 --ensemble union",
    "captions": "--captioner cnn-rnn:backbone=resnet18,image_size=128,epochs=6,beams=3",
}
KILLS = 12


def timed(*arguments: object, **options: Any) -> tuple[float, Any]:
    """Return a command's seconds, and its JSON."""
    started = time.perf_counter()
    command = [*CLEFKIT, *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - started, json.loads(done.stdout)


def auto_arguments(task: str, data: object, runs: Path, budget: float) -> list[str]:
    flags = {"task": task, "time": f"{budget:.0f}s", "data": data, "runs": runs, "name": "auto"}
    return ["run", "auto", *(f"--{flag}={value}" for flag, value in flags.items())]


def auto(task: str, data: object, runs: Path, budget: float) -> clefkit.Run:
    seconds, result = timed(*auto_arguments(task, data, runs, budget))
    run = clefkit.open_run("auto", runs=runs)
    print(f"--time {budget:.0f}s took {seconds:.1f} s, {seconds / budget:.3f} of it")
    for attempt in result["attempts"]:
        if attempt["outcome"] != "unavailable":
            print("  ", *(f"{v:.4g}" if isinstance(v, float) else v for v in attempt.values()))
    is_final = clefkit.Recipe.load(run.folder).split.final
    print(f"   on valid {run.scores.scores}; final fit {is_final}; valid upload {is_valid(run)}")
    return run


def is_valid(run: clefkit.Run) -> bool:
    return bool(run.upload and clefkit.validate(run.upload, ids=run.manifest.data.path).valid)


def concepts(work: Path, data: str) -> None:
    archive, release = work / "release.tar", work / "release"
    clone = Path(__file__).parents[1]
    subprocess.run(["git", "archive", f"--output={archive}", RELEASE], cwd=clone, check=True)
    shutil.unpack_archive(archive, release, filter="data")
    environment = os.environ | {"PYTHONPATH": f"{release}{os.pathsep}{release / 'plugins'}"}
    build = ["run", "build", "--recipe", "cpu-concepts", "--data", Path(data).resolve()]
    seconds, built = timed(*build, "--runs", work / "old", env=environment, cwd=release)
    print(f"T = {seconds:.0f} s, for F1 {built['scores']['f1']:.4f}")
    for share in (1 / 4, 2):
        auto("concepts", data, work / str(share), round(share * seconds))


def captions(work: Path, data: str, budget: str) -> None:
    run = auto("captions", data, work, seconds_of(budget))
    recipe = clefkit.Recipe(data=Path(data), captioners=["constant"])
    for one in (clefkit.build_run(recipe, name="baseline", runs=work), run):
        scores = clefkit.score(one.folder, metrics=["ranking", "rouge1"], runs=work).scores
        print(one.name, {name: round(score, 4) for name, score in scores.items()})


def scale(work: Path, *budgets: str) -> None:
    generate(data := work / "data", 130_000)
    started = time.perf_counter()
    command = [*CLEFKIT, *auto_arguments("concepts", data, work / "refused", 10)]
    refusal = subprocess.run(command, capture_output=True, text=True).stderr.strip()
    print(f"After {time.perf_counter() - started:.0f} s: {refusal}")
    least = refusal.split("--time ")[-1].split()[0]
    for budget in (least, *budgets):
        auto("concepts", data, work / budget, seconds_of(budget))


def busy(work: Path, data: str, budget: str) -> None:
    jobs: list[subprocess.Popen[bytes]] = []

    def start() -> None:
        spin = [sys.executable, "-c", "while True: pass"]
        jobs.extend(subprocess.Popen(spin) for _ in range(max(1, usable_cores() // 2)))

    timer = threading.Timer(seconds_of(budget) / 3, start)
    timer.start()
    try:
        auto("concepts", data, work, seconds_of(budget))
    finally:
        timer.cancel()
        for job in jobs:
            job.kill()


def kills(work: Path, data: str, budget: str) -> None:
    command = [*CLEFKIT, *auto_arguments("concepts", data, work, seconds_of(budget))]
    for after in (3 * 1.3**number for number in range(KILLS)):
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        with suppress(psutil.TimeoutExpired):
            print(f"It ended by itself, with the code {process.wait(after)}.")
            break
        for member in [*process.children(recursive=True), process]:
            member.kill()
        process.wait()
        runs = clefkit.list_runs(runs=work)
        found = [(run.manifest.stages[-1].label, is_valid(run)) for run in runs]
        print(f"Killed after {after:.1f} s. The upload, and whether it is valid: {found or 'none'}")
    auto("concepts", data, work, seconds_of(budget))


def estimates(work: Path, data: str) -> None:
    for name, flags in RECIPES.items():
        build = ["run", "build", *flags.split(), "--data", data, "--runs", work / name]
        timing, preview = timed(*build, "--dry-run", "--download")
        before = shutil.disk_usage(work).used
        seconds, _ = timed(*build)
        added, estimate = shutil.disk_usage(work).used - before, preview["estimate"]
        print(
            f"{name}: estimated {estimate['seconds']:.0f} s, real {seconds:.0f} s; ratio "
            f"{estimate['seconds'] / seconds:.2f}. The dry run took {timing:.0f} s. Disk: "
            f"estimated {estimate['disk'] / 1e6:.0f} MB, kept {added / 1e6:.0f} MB."
        )
        print("  ", {part: round(took, 1) for part, took in estimate["parts"].items()})


if __name__ == "__main__":
    benchmarks = {one.__name__: one for one in (concepts, captions, scale, busy, kills, estimates)}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[sys.argv[1]](Path(folder), *sys.argv[2:])
