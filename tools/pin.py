"""A fork's pin, which is the line `trainkeel @ git+URL@COMMIT` in its pyproject.toml."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# The checkout that these tools belong to. A fork's Makefile keeps one in .venv, at the pin.
SOURCE = Path(__file__).resolve().parents[1]
LINE = re.compile(r'trainkeel *@ *git\+([^"]+)@([^"@]+)(?=")')


class Refusal(Exception):
    """Its message gives the cause and the fix."""


class Pin(NamedTuple):
    url: str
    commit: str

    def requirement(self, extras: str = "") -> str:
        return f"trainkeel{extras} @ git+{self.url}@{self.commit}"


def read_pin(project: Path) -> Pin | None:
    """Returns None for trainkeel's own checkout, and for a fork that has vendored it."""
    found = LINE.search((project / "pyproject.toml").read_text("utf-8"))
    return Pin(*found.groups()) if found else None


def as_url(place: str) -> str:
    """Turns a path or one of git's addresses into a URL that pip takes, with no password."""
    if "://" not in place:
        if not os.path.exists(place) and (ssh := re.fullmatch(r"([^/:]+):/?(.+)", place)):
            return f"ssh://{ssh[1]}/{ssh[2]}"
        place = Path(place).expanduser().resolve().as_uri()
    place = place.replace("file:///", "file://localhost/")  # pip 23 refuses a URL with no host
    return re.sub(r"^(https?://)[^/]*@", r"\1", place).replace(" ", "%20")


def git(folder: Path, *args: str) -> str:
    done = subprocess.run(["git", *args], cwd=folder, capture_output=True)
    if done.returncode:
        raise Refusal(f"git {args[0]} failed: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def run_command(command: Callable[[], None]) -> None:
    try:
        command()
    except Refusal as refusal:
        print(f"Error: {refusal}\nNothing was changed.", file=sys.stderr)
        sys.exit(2)
