"""Loading a CSV file with data=table: against pandas, and as the rows or the columns grow."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import ROOT
from benchmarks.bench import Bench
from benchmarks.results import Result
from benchmarks.trace import BenchmarkError


def measure(bench: Bench) -> Iterator[Result]:
    share = 100 if bench.quick else 1
    shapes = {
        "long": (420_000 // share, 50),
        "short": (42_000 // share, 50),
        "wide": (250, 20_000 // share),
        "narrow": (250, 5_000 // share),
    }
    files = {name: _written(bench.scratch / f"{name}.csv", *shapes[name]) for name in shapes}
    jobs = {name: partial(_in_a_process, bench, "ours", file) for name, file in files.items()}
    runs = bench.interleave(
        {"pandas": partial(_in_a_process, bench, "pandas", files["long"])} | jobs
    )

    def of(name: str, figure: str = "seconds") -> list[float]:
        return [run[figure] for run in runs[name]]

    name = f"Loading {files['long'].stat().st_size / 1e6:.0f} MB of CSV"
    yield Result(f"{name}, against `pandas.read_csv`", "s", of("long"), of("pandas"), ("≤", 2))
    memory = of("long", "peak"), of("long", "arrays")
    yield Result(f"{name}: peak memory, against its arrays", "MB", *memory, ("≤", 3))
    yield Result("Loading ten times the rows", "s", of("long"), of("short"), ("≤", 11))
    yield Result("Loading four times the columns", "s", of("wide"), of("narrow"), ("≤", 4.4))


def _written(path: Path, rows: int, columns: int) -> Path:
    """Numbers with six decimals, and one of three words for a label."""
    import pyarrow as pa
    import pyarrow.csv

    rng = np.random.default_rng(0)
    cells = {f"x{i}": rng.normal(size=rows).round(6) for i in range(columns)}
    pa.csv.write_csv(pa.table(cells | {"label": rng.choice(["cat", "dog", "fox"], rows)}), path)
    return path


def _in_a_process(bench: Bench, reader: str, path: Path) -> dict[str, float]:
    command = [sys.executable, "-m", __name__, reader, str(path)]
    done = subprocess.run(command, cwd=ROOT, env=bench.env(), capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"{reader} couldn't load {path}:\n{done.stderr}")
    return json.loads(done.stdout)


def _load(reader: str, path: str) -> dict[str, float]:
    """Imports don't count, in time or in memory. Hashing the file and the arrays does."""
    import pandas as pd
    import psutil

    from trainkeel.data.readers.table import table

    before, began, arrays = psutil.Process().memory_info().rss, time.perf_counter(), 0
    if reader == "pandas":
        pd.read_csv(path)
    else:
        for source in table(path).sets.values():
            source.fingerprint()
            arrays += sum(array.nbytes for array in source.arrays.values())
    seconds = time.perf_counter() - began
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return {"seconds": seconds, "peak": (peak - before) / 1e6, "arrays": arrays / 1e6}


if __name__ == "__main__":
    print(json.dumps(_load(*sys.argv[1:])))
