"""`trainkeel drill`."""

import argparse
import signal
import tempfile
import textwrap
from collections import Counter
from contextlib import suppress
from pathlib import Path

from trainkeel.base.errors import FAILED, FINISHED
from trainkeel.drill.runs import Verdict
from trainkeel.drill.trials import STEPS, TRIALS, run_drill


def main(args: list[str]) -> int:
    options, overrides = _parser().parse_known_args(args)
    trials = [name for name in options.only.split(",") if name != "kills"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the runs are cleared away
    folder = Path(tempfile.mkdtemp(prefix="trainkeel-"))
    try:
        kills, steps = options.kills, options.steps
        verdicts = run_drill(
            overrides, trials=trials, kills=kills, steps=steps, folder=folder, show=_row
        )
    finally:
        with suppress(OSError):
            folder.rmdir()
    causes: dict[str, list[str]] = {}
    for verdict in verdicts:
        if verdict.cause:
            causes.setdefault(verdict.cause, []).append(verdict.trial)
    for cause, names in causes.items():
        text = cause if "\n" in cause else textwrap.fill(cause, 96)
        print(f"\n{', '.join(names)}:\n{textwrap.indent(text, '  ')}")
    count = Counter(verdict.status for verdict in verdicts)
    print(f"\n{count['pass']} passed, {count['fail']} failed, {count['skip']} skipped.")
    if count["fail"]:
        print(f"The runs are kept in {next(folder.iterdir())}")
    return FAILED if count["fail"] else FINISHED


def _row(verdict: Verdict) -> None:
    status = "FAIL" if verdict.status == "fail" else verdict.status
    print(f"{verdict.trial:<16} {status}  {verdict.detail}", flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trainkeel drill",
        usage="%(prog)s [options] [overrides]",
        description="Runs a short copy of the config that train.py makes of the overrides, and "
        "then again under kills and faults, to see that it ends with the same bits. It works in "
        "TMPDIR, and leaves run.dir, run.remote and the loggers alone.",
        allow_abbrev=False,
    )
    only = f"some of: {', '.join(TRIALS)}, kills"
    parser.add_argument("--only", default=",".join(TRIALS), metavar="A,B", help=only)
    kills = "also kill one longer run N times, at seeded random moments"
    parser.add_argument("--kills", type=int, default=0, metavar="N", help=kills)
    steps = f"the length of a run, rounded up to a multiple of 6 (at least {STEPS}, the default)"
    parser.add_argument("--steps", type=int, default=STEPS, metavar="N", help=steps)
    return parser
