"""trainkeel report DIR [--output FOLDER]"""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from trainkeel.base.errors import FINISHED, UsageError
from trainkeel.base.files import write_atomically
from trainkeel.loggers.csv import csv_line
from trainkeel.report import latex, tables
from trainkeel.report.runs import is_run, read_run, read_sweep


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "trainkeel report",
        description="Prints a table for a run or a sweep, and writes report.html and report.csv. "
        "A sweep also gets table.tex, and its curves as PDF files.",
    )
    parser.add_argument("dir", metavar="DIR", help="a run folder, or a folder of them")
    parser.add_argument("-o", "--output", metavar="FOLDER", help="where to write; by default DIR")
    chosen = parser.parse_args(args)
    report(_absolute(chosen.dir), _absolute(chosen.output or chosen.dir))
    return FINISHED


def report(folder: Path, output: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError(
            "A report needs matplotlib, which isn't installed. Run: pip install -e '.[report]'"
        )
    sweep = _read(folder)
    from trainkeel.report import page

    if is_run(folder):
        (run,) = sweep.runs
        content, files = page.run_page(run), {}
        facts = [{"run": key, folder.name: value} for key, value in tables.facts(run).items()]
        shown = {"": facts, "Where the time went, in seconds:\n": tables.time_table(run)}
    else:
        content = page.sweep_page(folder.name, sweep)
        shown = {"": tables.runs_table(sweep)}
        if len(sweep.groups) < len(sweep.runs):
            shown["Mean ± standard deviation across seeds and folds:\n"] = tables.seeds_table(sweep)
        shown[f"{tables.methods_caption(sweep)}\n"] = tables.methods_table(sweep)
        files = {f"curves/{name}": pdf for name, pdf in page.sweep_figures(sweep).items()}
        files["table.tex"] = latex.table(sweep).encode()

    rows = tables.csv_table(sweep)
    files["report.csv"] = b"".join([csv_line(rows[0]), *(csv_line(row.values()) for row in rows)])
    files["report.html"] = content.encode(errors="backslashreplace")
    try:
        for name, data in files.items():
            write_atomically(output / name, data)
    except OSError as error:
        raise UsageError(
            f"Can't write in {output}: {error.strerror}. Name another folder with --output."
        ) from None
    for title, table in shown.items():
        print(f"{title}{tables.as_text(table)}\n")
    for problem in sweep.problems:
        print(f"Warning: {problem}", file=sys.stderr)
    others = " and report.csv" if is_run(folder) else ", report.csv, table.tex and curves/"
    print(f"Wrote {output / 'report.html'}{others}")


def _read(folder: Path) -> tables.Sweep:
    """A run is read as a sweep of one."""
    try:
        runs = [read_run(folder)] if is_run(folder) else read_sweep(folder)
    except OSError as error:
        raise UsageError(f"Can't read {error.filename}: {error.strerror}.") from None
    if not runs:
        below = next(
            (p.parents[1] for p in folder.glob("*/*/result.json") if is_run(p.parent)), None
        )
        fix = f"Did you mean {below}?" if below else "Name a run folder, or a folder of them."
        raise UsageError(f"{folder} isn't a run, and holds none. {fix}")
    stored = runs[0].read(folder / "sweep.json")
    return tables.Sweep(runs, stored.get("methods"), stored.get("with_seed", ()))


def _absolute(path: str) -> Path:
    if "://" in path:
        raise UsageError("A report reads and writes local folders. Copy the run here first.")
    return Path(os.path.abspath(os.path.expanduser(path)))
