"""The Makefile's launcher: in_venv.py EXTRAS [ARGUMENTS]

Installs what is missing into $VENV, then becomes its Python, with ARGUMENTS and the words of $ARGS.
EXTRAS are names from pyproject.toml, or `base` (none), `all` (what the tests need), `job` (what
the configs chosen in $ARGS need) or `own` (what a fork's backends and configs need).

Forks run this file too, from the checkout of their pin, so its arguments must stay as they are.
"""

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("This needs Python 3.11 or newer. Name one, as in: make train PYTHON=python3.12")

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import conf_files
from pin import SOURCE, read_pin

ROOT = Path.cwd()
VENV = Path(os.environ.get("VENV") or ".venv").absolute()
RECORD = VENV / "installed.json"
ONLY_ON_REQUEST = {"bench", "cuda", "cuda12", "timm", "tpu"}


def main() -> None:
    names, *command = sys.argv[1:]
    try:
        args = shlex.split(os.environ.get("ARGS", ""))
    except ValueError as error:
        sys.exit(f"Can't read ARGS: {error}.")
    install(extras_for(f"{names},{os.environ.get('EXTRAS', '')}", args))
    if command:
        python = str(VENV / "bin" / "python")
        os.environ["PATH"] = f"{VENV / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        for name in ("ARGS", "EXTRAS", "VENV", "MAKEFLAGS", "MAKELEVEL"):
            os.environ.pop(name, None)  # they aren't meant for a make that the command starts
        os.execv(python, [python, *command, *args])


def extras_for(names: str, args: list[str]) -> set[str]:
    known = extras_of(ROOT) | shipped_extras()
    wanted = set(names.replace(",", " ").split())
    if unknown := wanted - known - {"base", "all", "job", "own"}:
        sys.exit(f"Unknown extra {', '.join(sorted(unknown))}. Known: {', '.join(sorted(known))}.")
    if "all" in wanted:
        wanted |= known - ONLY_ON_REQUEST
    if "job" in wanted:
        confs = [ROOT / "conf", ROOT / "src" / "trainkeel" / "conf", SOURCE / "conf"]
        wanted |= conf_files.extras_of_job(confs, args)
    if "own" in wanted:
        wanted |= set(read_pyproject(ROOT)["tool"]["trainkeel"]["backends"])
        for path in ROOT.glob("conf/**/*.yaml"):
            wanted |= set(conf_files.needs(path).values())
    return wanted & known


def read_pyproject(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))


def extras_of(folder: Path) -> set[str]:
    return set(read_pyproject(folder)["project"].get("optional-dependencies", ()))


def shipped_extras() -> set[str]:
    """Those of the pinned trainkeel, which may have changed since the fork listed them."""
    return extras_of(SOURCE) - {"bench", "dev"} if read_pin(ROOT) else set()


def install(extras: set[str]) -> None:
    inputs = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    digest = hashlib.sha256(bytes(ROOT) + inputs).hexdigest()
    before = read_record()
    if before["digest"] == digest and extras <= set(before["extras"]):
        return
    extras = extras | set(before["extras"])  # so that pip keeps what is there consistent
    if not (VENV / "bin" / "pip").exists():
        run(sys.executable, "-m", "venv", str(VENV))
    pip, pin = (str(VENV / "bin" / "python"), "-m", "pip"), read_pin(ROOT)
    if not pin and installed_commit():  # it would hide the copy that make vendor has made
        run(*pip, "uninstall", "--yes", "trainkeel")
    shipped = extras & shipped_extras()
    pinned = [pin.requirement(_brackets(shipped))] if pin and shipped else []
    project = f".{_brackets(extras & extras_of(ROOT))}"
    run(*pip, "install", "-c", "constraints.txt", *pinned, "-e", project)
    if pin and installed_commit() != pin.commit:  # pip keeps another commit of the same version
        run(*pip, "install", "--force-reinstall", "--no-deps", pin.requirement())
    write_record(digest, extras)
    has_jax, has_cuda = (any(VENV.glob(f"lib/*/site-packages/{p}")) for p in ("jax", "jax_cuda*"))
    if has_jax and not has_cuda and shutil.which("nvidia-smi"):
        print("For JAX to use an NVIDIA GPU, run make once with EXTRAS=cuda or cuda12.", flush=True)


def _brackets(extras: set[str]) -> str:
    return f"[{','.join(sorted(extras))}]" if extras else ""


def read_record() -> dict[str, Any]:
    return json.loads(RECORD.read_text()) if RECORD.exists() else {"digest": "", "extras": []}


def write_record(digest: str, extras: Iterable[str]) -> None:
    RECORD.write_text(json.dumps({"digest": digest, "extras": sorted(extras)}))


def installed_commit() -> str | None:
    """The commit of trainkeel in the environment, if pip took it from git."""
    for path in VENV.glob("lib/*/site-packages/trainkeel-*.dist-info/direct_url.json"):
        return json.loads(path.read_bytes()).get("vcs_info", {}).get("commit_id")
    return None


def run(*command: str) -> None:
    print(shlex.join(command), flush=True)
    if subprocess.call(command, cwd=ROOT):
        sys.exit("Set-up failed; the cause is above. The same make command tries again.")


if __name__ == "__main__":
    main()
