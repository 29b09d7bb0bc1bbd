"""Where the user's project is, and where trainkeel's own configs are. See docs/forking.md."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# conf/ is inside the package in a wheel, and beside src/ in a checkout.
SHIPPED_CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"


def conf_folders(conf: Path) -> list[Path]:
    """Returns the folders that hold options. Of two options with one name, the first wins."""
    return list(dict.fromkeys([conf.resolve(), SHIPPED_CONF]))


def find_project() -> Path | None:
    """Returns the fork whose code is on the import path, or else the one that we are in."""
    imported = (Path(folder).parent for folder in sys.path if Path(folder).name == "src")
    return _first_project(imported) or enclosing_project()


def enclosing_project() -> Path | None:
    return _first_project([Path.cwd(), *Path.cwd().parents])


def _first_project(folders: Iterable[Path]) -> Path | None:
    for folder in folders:
        with suppress(OSError):
            if b"\n[tool.trainkeel]" in (folder / "pyproject.toml").read_bytes():
                return folder.resolve()
    return None
