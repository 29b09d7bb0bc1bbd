"""Measures rows of the table in docs/performance.md. Use an idle machine."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks import ROOT, datasets
from benchmarks.bench import Bench
from benchmarks.results import HEADER
from benchmarks.rows import (
    agreement,
    commands,
    faults,
    gpu,
    growth,
    large_model,
    large_state,
    link,
    loading,
    packing,
    scale,
    slices,
    speed,
)
from benchmarks.trace import BenchmarkError

TABLE = {
    "mlp-jax": speed.mlp_jax,
    "mlp-torch": speed.mlp_torch,
    "mlp-kauldron": speed.mlp_kauldron,
    "witness-jax": partial(speed.witness, "jax"),
    "witness-torch": partial(speed.witness, "torch"),
    "transformer-jax": partial(speed.transformer, "jax"),
    "transformer-torch": partial(speed.transformer, "torch"),
    "slices-jax": partial(slices.measure, "jax"),
    "slices-torch": partial(slices.measure, "torch"),
    "held-jax": partial(gpu.held, "jax"),
    "held-torch": partial(gpu.held, "torch"),
    "gpt2-torch": partial(gpu.gpt2, "torch"),
    "gpt2-jax": partial(gpu.gpt2, "jax"),
    "exact-torch": partial(gpu.exact, "torch"),
    "exact-jax": partial(gpu.exact, "jax"),
    "layers-jax": partial(speed.layers, "jax"),
    "layers-torch": partial(speed.layers, "torch"),
    "evaluator-jax": partial(speed.evaluator, "jax"),
    "state-jax": partial(large_state.measure, "jax"),
    "state-torch": partial(large_state.measure, "torch"),
    "save-jax": partial(gpu.save, "jax"),
    "save-torch": partial(gpu.save, "torch"),
    "remat-jax": partial(large_model.remat, "jax"),
    "remat-torch": partial(large_model.remat, "torch"),
    "fsdp-memory-jax": partial(large_model.fsdp_memory, "jax"),
    "fsdp-memory-torch": partial(large_model.fsdp_memory, "torch"),
    "link-torch": link.measure,
    "link-slices": link.with_slices,
    "pair-jax": link.on_loopback,
    "growth-jax": partial(growth.measure, "jax"),
    "loading": loading.measure,
    "packing-torch": packing.measure,
    "commands": commands.measure,
    "agreement": agreement.count_calls,
    "scale": scale.measure,
    "store-jax": partial(agreement.time_store, "jax"),
    "store-torch": partial(agreement.time_store, "torch"),
    "faults-jax": partial(faults.measure, "jax"),
    "faults-torch": partial(faults.measure, "torch"),
}
# These measure code that the backends share, so they run only when named.
ON_REQUEST = {
    "evaluator-torch": partial(speed.evaluator, "torch"),
    "growth-torch": partial(growth.measure, "torch"),
    "faults-kauldron": partial(faults.measure, "kauldron"),
}
NEED_NO_DATA = "remat", "fsdp", "faults", "loading", "packing", "held", "gpt2", "exact", "save"
PACKAGES = "jax", "flax", "orbax-checkpoint", "torch", "lightning", "kauldron", "grain", "numpy"


def main() -> int:
    rows, args = TABLE | ON_REQUEST, parse_arguments()
    folder = ROOT / "runs" / "benchmarks"  # on the disk that runs use: /tmp may be memory
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
    record = {"arguments": sys.argv[1:], "machine": describe_machine(), "rows": {}}
    print(*(f"- {key}: {value}" for key, value in record["machine"].items()), sep="\n")
    caveat = " (--quick: these figures mean nothing)" if args.quick else ""
    print(f"- Pairs: {args.pairs}{caveat}")
    print(f"\n{HEADER}", flush=True)

    gaps, failed, gpus = [], [], record["machine"]["GPUs"] != "none"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        bench = Bench(Path(scratch), args.data, args.pairs, args.quick, gpus, not args.no_turns)
        for name in args.rows:
            options = (args.faults, args.fault_ranks) if name.startswith("faults") else ()
            began, row = time.monotonic(), record["rows"].setdefault(name, {"results": []})
            try:
                for result in rows[name](bench, *options):
                    print(result.line(), flush=True)
                    row["results"].append(asdict(result) | {"line": result.line()})
                    gaps += [] if result.loss_gap is None else [result.loss_gap]
            except Exception as error:  # the other rows still run
                known = isinstance(error, BenchmarkError)
                row["error"] = str(error) if known else traceback.format_exc()
                print(f"{name} failed: {row['error']}", file=sys.stderr)
                failed.append(name)
            row["seconds"] = time.monotonic() - began
            path.write_text(json.dumps(record, indent=1))
    if gaps:
        print(f"\nLosses agreed within {max(gaps):.1e} of each other.")
    print(f"\nEvery figure is in {path}.")
    if failed:
        print(f"Failed: {' '.join(failed)}")
    return int(bool(failed))


def has_its_backend(row: str) -> bool:
    """A fork may have kept only some."""
    backend = row.rpartition("-")[2] if "-" in row else ""
    return not backend or (ROOT / "conf" / "backend" / f"{backend}.yaml").exists()


def expand(name: str) -> list[str]:
    """`faults` stands for `faults-jax` and `faults-torch`, and so on."""
    family = [row for row in TABLE if row.startswith(f"{name}-") and has_its_backend(row)]
    return family or [name]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    names = f"default: {' '.join(TABLE)}; also: {' '.join(ON_REQUEST)}"
    parser.add_argument(
        "rows", nargs="*", metavar="row", help=f"{names}. Leave out the backend to get each"
    )
    parser.add_argument("--pairs", type=int, metavar="N", help="default: 5, or 1 with --quick")
    parser.add_argument("--quick", action="store_true", help="only see that the rows run")
    parser.add_argument(
        "--no-turns", action="store_true", help="time each contender whole, one after the other"
    )
    parser.add_argument(
        "--data", type=Path, metavar="DIR", default=Path("/usr/share/datasets/fashion-mnist"),
        help="Fashion-MNIST's IDX files; default: %(default)s",
    )  # fmt: skip
    parser.add_argument(
        "--fault", dest="faults", action="append", choices=faults.CASES,
        help="plant only this one; may be repeated. default: all, or SIGKILL with --quick",
    )  # fmt: skip
    parser.add_argument(
        "--fault-rank", dest="fault_ranks", action="append", type=int, choices=(0, 1),
        help="plant faults only on this rank; default: on each in turn",
    )  # fmt: skip
    args = parser.parse_args()
    named = [row for name in args.rows for row in expand(name)]
    args.rows = named or list(filter(has_its_backend, TABLE))
    args.faults = args.faults or (["SIGKILL"] if args.quick else list(faults.CASES))
    args.fault_ranks = args.fault_ranks or [0, 1]
    if args.pairs is None:
        args.pairs = 1 if args.quick else 5
    if args.pairs < 1:
        parser.error("--pairs must be at least 1")
    if unknown := [name for name in args.rows if name not in TABLE | ON_REQUEST]:
        parser.error(f"there is no row {unknown[0]}. Rows by {names}")
    needs_data = not all(name.startswith(NEED_NO_DATA) for name in args.rows)
    if needs_data and len(datasets.find_idx(args.data)) < len(datasets.IDX_FILES):
        parser.error(
            f"Fashion-MNIST isn't in {args.data}. Give its folder with --data, or install "
            "Debian's dataset-fashion-mnist."
        )
    return args


def describe_machine() -> dict[str, str]:
    processor, versions = platform.machine(), [f"Python {platform.python_version()}"]
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    memory = psutil.virtual_memory().total / 2**30
    prefixes = "OMP_", "MKL_", "XLA_", "JAX_", "PJRT_", "CUDA_VISIBLE"
    return {
        "Machine": f"{os.cpu_count()} CPUs ({processor}), {memory:.0f} GiB, {platform.system()}",
        "GPUs": _output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader") or "none",
        "Versions": ", ".join(versions),
        "Commit": _output("git", "describe", "--always", "--dirty") or "unknown",
        "Settings": " ".join(f"{k}={v}" for k, v in os.environ.items() if k.startswith(prefixes))
        or "none",
        "Load before": f"{os.getloadavg()[0]:.2f}",
    }


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return ", ".join(done.stdout.splitlines())


if __name__ == "__main__":
    sys.exit(main())
