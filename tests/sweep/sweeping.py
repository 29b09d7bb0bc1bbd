"""A sweep's folder, and the command that fills it."""

import sys
from pathlib import Path

import psutil

from tests.harness import Run, started, strict_json


class Sweep:
    def __init__(self, folder, *overrides, script="train.py"):
        self.dir, self.overrides, self.script = Path(folder), overrides, script

    def start(self, *more, fault=None, env=None, **options):
        env = (env or {}) | (fault.environment() if fault else {})
        args = [self.script, "-m", *self.overrides, *more, f"hydra.sweep.dir={self.dir}"]
        return started(sys.executable, *args, env=env, **options)

    def run(self, *more, code=0, fault=None, env=None):
        with self.start(*more, fault=fault, env=env) as process:
            return process.wait(code)

    @property
    def records(self):
        return {path.stem: strict_json(path.read_text()) for path in self.dir.glob(".jobs/*.json")}

    @property
    def runs(self):
        return [Run(path.parent) for path in sorted(self.dir.glob("*/result.json"))]

    def record(self, *overrides):
        (found,) = [r for r in self.records.values() if set(overrides) <= set(r["overrides"])]
        return found

    def job(self, *overrides):
        return Run(self.dir / self.record(*overrides)["name"])


def frozen(processes):
    """Those that a SIGSTOP fault holds, so that a test can act at a known step."""
    return [process for process in processes if status(process) == psutil.STATUS_STOPPED]


def status(process):
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE
