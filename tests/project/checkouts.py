"""Throwaway copies of this checkout, and commands run in them as a user would."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.harness import ROOT, started

ENVIRONMENT = {
    "PYTHONPATH": "",  # the copy's code, not this checkout's
    "PYTHON": sys.executable,
    "GIT_CONFIG_GLOBAL": os.devnull,
    **{f"GIT_{who}_NAME": "test" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "test@example.invalid" for who in ("AUTHOR", "COMMITTER")},
}


class Checkout:
    def __init__(self, path):
        self.path = Path(path)

    @classmethod
    def of_working_tree(cls, path):
        """A new repository with one commit, which has any uncommitted work too."""
        listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(listed, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file():
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, path / name)
        checkout = cls(path)
        checkout.run("git", "init", "--quiet", "--initial-branch=main")
        checkout.commit("Upstream")
        return checkout

    def clone(self, path):
        self.run("git", "clone", "--quiet", ".", path)
        return Checkout(path)

    def run(self, *command, code=0, env=None, deadline=600):
        with started(*command, env=ENVIRONMENT | (env or {}), cwd=self.path) as process:
            return process.wait(code, deadline).output

    def commit(self, message):
        self.run("git", "add", "--all")
        self.run("git", "commit", "--quiet", "--message", message)

    def fork(self, keep, name="myproject"):
        self.run("make", "fork", f"NAME={name}", f"KEEP={keep}")
        self.commit("Start")
        return self

    @property
    def url(self):
        return self.path.as_uri().replace("file://", "file://localhost")

    @property
    def head(self):
        return self.run("git", "rev-parse", "HEAD").strip()

    def append(self, name, text):
        self.write(name, self.read(name) + text)

    def read(self, name):
        return (self.path / name).read_text()

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def files(self, folder=""):
        paths = (self.path / folder).rglob("*")
        return {
            str(path.relative_to(self.path)): path.read_bytes()
            for path in paths
            if path.is_file() and {".git", ".venv", "__pycache__"}.isdisjoint(path.parts)
        }

    def borrow_packages(self):
        """A real .venv, whose pip finds the tests' packages installed already."""
        self.run(sys.executable, "-m", "venv", ".venv")
        (packages,) = self.path.glob(".venv/lib/*/site-packages")
        borrowed = (folder for folder in sys.path if folder.endswith("site-packages"))
        (packages / "borrowed.pth").write_text("\n".join(borrowed))

    def borrow_environment(self):
        """A .venv that uses the tests' own packages, and notes pip's calls in .venv/pip.log."""
        python, log = shlex.quote(sys.executable), shlex.quote(str(self.path / ".venv/pip.log"))
        path = shlex.quote(f"{self.path}/src:{self.path}/.venv/trainkeel/src")  # a fork's pin
        scripts = {
            "pip": f'echo "$*" >> {log}',
            "python": f'[ "$1 $2" = "-m pip" ] && exec "${{0%/*}}/pip" "$@"\n'
            f'PYTHONPATH={path} exec {python} "$@"',
            "trainkeel": 'exec "${0%/*}/python" -m trainkeel "$@"',
            "activate": f'PATH={shlex.quote(str(self.path / ".venv/bin"))}:"$PATH"',
        }
        for name, script in scripts.items():
            self.write(f".venv/bin/{name}", f"#!/bin/sh\n{script}\n")
            (self.path / ".venv/bin" / name).chmod(0o755)
