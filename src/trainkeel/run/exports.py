"""Keeping each NAME.safetensors to what result.json says of it: its step and its checksum.

A file that the run has left behind, or gone back before, is renamed to NAME.safetensors.stale.
"""

import logging
from pathlib import Path
from typing import Any

from trainkeel.base.files import check_guards, checksum
from trainkeel.run import migrate

log = logging.getLogger(__name__)

Recorded = dict[str, dict[str, Any]]  # "exports" in result.json, by name


def path_of(folder: Path, name: str) -> Path:
    return folder / f"{name}.safetensors"


def describe(file: Path, step: int) -> dict[str, Any]:
    return {"step": step, "xxh3_128": checksum(file)}


def recorded(folder: Path, result: dict[str, Any]) -> Recorded:
    return result["exports"] if "exports" in result else migrate.exports(folder, result)


def is_as_recorded(folder: Path, name: str, exports: Recorded) -> bool:
    file = path_of(folder, name)
    return name in exports and file.exists() and checksum(file) == exports[name]["xxh3_128"]


def retire(folder: Path, name: str) -> None:
    file = path_of(folder, name)
    check_guards(file)
    if file.exists():
        file.replace(f"{file}.stale")
        log.info(f"{file.name} belongs to another step, and is now {file.name}.stale.")


def retire_for_start(folder: Path, result: dict[str, Any], step: int) -> Recorded:
    """Returns the exports that still hold from `step` on. The final weights never do."""
    exports = recorded(folder, result)
    kept = {
        name: export
        for name, export in exports.items()
        if name != "model" and export["step"] <= step and is_as_recorded(folder, name, exports)
    }
    for name in sorted({"model", "best", *exports} - kept.keys()):
        retire(folder, name)
    return kept
