"""Telling a run folder from a copy of it, which gets its own id when it continues.

A run is itself at the path where it last ran, and after a rename. Anywhere else it is a copy.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from trainkeel.base.files import write_json

NAME = ".home"


@dataclass(frozen=True)
class Original:
    path: Path
    is_there: bool  # false after a move to another disk, too, which looks just the same


def mark_home(folder: Path) -> None:
    write_json(folder / NAME, {"path": str(folder), "inode": folder.stat().st_ino})


def find_original(folder: Path, run_id: str | None) -> Original | None:
    """None unless `folder` is a copy."""
    if not (run_id and (home := _home(folder))):
        return None
    path, inode = home
    if os.path.realpath(path) == os.path.realpath(folder):
        return None
    with suppress(OSError, ValueError, KeyError, TypeError):
        same_run = json.loads((path / "result.json").read_bytes())["id"] == run_id
        if same_run and not path.samefile(folder):
            return Original(path, is_there=True)
    return None if inode in (None, folder.stat().st_ino) else Original(path, is_there=False)


def _home(folder: Path) -> tuple[Path, int | None] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        home = json.loads((folder / NAME).read_bytes())
        return Path(home["path"]), home["inode"]
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):  # an older folder has only this
        return Path(yaml.safe_load((folder / "config.yaml").read_bytes())["run"]["dir"]), None
    return None
