"""The command line of `trainkeel diff`."""

import argparse
from pathlib import Path

from trainkeel.base.secrecy import printable
from trainkeel.diff.parting import find_parting
from trainkeel.diff.setups import describe_differences
from trainkeel.run.compare import read_curves
from trainkeel.run.folder import read_result
from trainkeel.run.route import last_step

SAME, DIFFERENT = 0, 1


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "trainkeel diff",
        description="Shows how two runs were set up differently, and the first step at which they "
        "differ. Exits with 0 if their results are the same, and with 1 if not.",
    )
    parser.add_argument("runs", type=Path, nargs=2, metavar="DIR", help="run folders A and B")
    a, b = (run.expanduser().absolute() for run in parser.parse_args(args).runs)
    ends = _last_whole_step(a), _last_whole_step(b)
    print(printable(f"A: {a}\nB: {b}\n\n{describe_differences(a, b)}\n"), flush=True)
    verdict = find_parting(a, b, ends)
    print(printable(verdict or f"The runs are the same, up to their end at step {ends[0]}."))
    return DIFFERENT if verdict else SAME


def _last_whole_step(run: Path) -> int:
    end = last_step(run)
    failed_in_it = read_result(run)["status"] == "failed" and end not in read_curves(run)
    return max(0, end - failed_in_it)
