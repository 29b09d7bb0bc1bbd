"""The output of trainkeel predict, as CSV or JSONL."""

import csv
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

from trainkeel.base.errors import UsageError
from trainkeel.base.files import replacing
from trainkeel.base.tree import leaves
from trainkeel.loggers.csv import csv_line

log = logging.getLogger(__name__)


def is_predicted(column: str) -> bool:
    return column.startswith(("prediction", "probability"))


def check(output: Path, input: Path) -> None:
    if not input.exists():
        raise UsageError(f"input={input} doesn't exist.")
    if output.suffix.lower() not in (".csv", ".jsonl"):
        raise UsageError(f"output={output} must end in .csv or .jsonl.")
    folder = next(parent for parent in output.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"Can't write in {folder}. Name another output.")
    if output.exists() and (output.samefile(input) or not _is_ours(output)):
        raise UsageError(f"output={output} holds more than predictions. Name a new file.")


def write(evaluated: Path | None, output: Path) -> int:
    """From the predictions.jsonl in the folder `evaluated`. Returns the number of rows."""
    assert evaluated
    if output.exists():
        log.info(f"Replacing the earlier predictions in {output}.")
    lines, header, undefined = (evaluated / "predictions.jsonl").open("rb"), None, 0
    with lines, replacing(output) as draft, draft.open("wb") as file:
        for number, found in enumerate(map(json.loads, lines), 1):
            row = {"file": found["file"]} if "file" in found else {"row": number}
            row |= {k: found[k] for k in sorted(found, key=is_predicted) if k != "index"}
            cells = {"_".join(map(str, path)): value for path, value in leaves(row)}
            undefined += None in cells.values()
            if output.suffix.lower() == ".jsonl":
                file.write(f"{json.dumps(row)}\n".encode())
                continue
            if header is None:
                file.write(csv_line(header := list(cells)))
            if header != list(cells):
                raise UsageError("The predictions vary in length. Name an output in .jsonl.")
            file.write(csv_line(cells.values()))
    if undefined:
        log.warning(f"{undefined:,} of the predictions aren't finite. Check the input for NaN.")
    return number


def _is_ours(output: Path) -> bool:
    """By its first and last columns, so that a file to which someone has added one is kept."""
    with suppress(OSError, ValueError, TypeError, csv.Error), output.open("rb") as file:
        if not (line := file.readline(2**20).decode()):
            return True
        first, *_, last = json.loads(line) if line[0] == "{" else next(csv.reader([line]))
        return first in ("row", "file") and is_predicted(last)
    return False
