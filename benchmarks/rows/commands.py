"""The commands that should answer at once."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

from benchmarks import ROOT
from benchmarks.bench import Bench
from benchmarks.results import Result
from benchmarks.trace import BenchmarkError


def measure(bench: Bench) -> Iterator[Result]:
    commands = {
        "`train.py --help`": partial(_seconds, "--help", 0),
        "A config error": partial(_seconds, "train.steps=-1", 2),
    }
    for name, seconds in bench.interleave(commands).items():
        yield Result(name, "s", seconds, target=("<", 1))


def _seconds(argument: str, exit_code: int) -> float:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "train.py", argument], cwd=ROOT, capture_output=True)
    if done.returncode != exit_code:
        raise BenchmarkError(f"{argument} ended with {done.returncode}:\n{done.stderr.decode()}")
    return time.perf_counter() - began
