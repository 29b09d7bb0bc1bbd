"""Running train.py and eval.py as real processes, each with a deadline, and reading their files."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests import forkserver
from tests.preloading import environment, server_for

ROOT = Path(__file__).resolve().parents[1]
DEADLINE = 300

# A short run with dropout, and with logging, saving and evaluation out of step with each other.
TINY = (
    *("model.hidden=[24,12]", "model.dropout=0.2", "train.steps=40", "train.batch_size=32"),
    *("train.log_every=7", "checkpointer.every=10", "schedule.warmup_steps=5"),
    *("evaluator.every=20", "evaluator.batch_size=32", "evaluator.save_every=3"),
)


def needs(*modules):
    """A mark that skips unless these are installed."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def needs_backend(name):
    missing = importlib.util.find_spec(name) is None
    return pytest.mark.skipif(missing, reason=f"needs backend={name}")


def backends(*names):
    return [pytest.param(name, marks=needs_backend(name)) for name in names or ("jax", "torch")]


def sampled_on(name):
    """Marks a test of both backends, so that `make test` runs it on this one alone."""
    (other,) = {"jax", "torch"} - {name}
    rest = pytest.param(other, marks=[needs_backend(other), pytest.mark.exhaustive])
    return pytest.mark.parametrize("backend", [*backends(name), rest])


class Process:
    """train.py, eval.py and `-m trainkeel` start as forks, unless `fresh`: see forkserver.py.

    So does another script, if `preload` names the backend whose libraries it imports.
    """

    def __init__(self, command, env=None, cwd=ROOT, fresh=False, preload=None, own_session=False):
        self._file = file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        command = [str(part) for part in command]
        path = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
        env = environment() | {"PYTHONPATH": path} | {k: str(v) for k, v in (env or {}).items()}
        if not fresh and (server := server_for(command, env, cwd, preload)):
            self.popen = server.fork(command[1:], env, cwd, file, file, own_session)
        else:
            self.popen = subprocess.Popen(
                command, env=env, cwd=cwd, start_new_session=own_session,
                stdin=subprocess.DEVNULL, stdout=file, stderr=file,
            )  # fmt: skip

    @property
    def output(self):
        return os.pread(self._file.fileno(), 10**7, 0).decode(errors="replace")

    @property
    def code(self):
        return self.popen.poll()

    def descendants(self):
        found = []
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.popen.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if child.name() != forkserver.NAME:
                        found.append(child)
        return found

    def until(self, condition, deadline=DEADLINE):
        end = time.monotonic() + deadline
        while not condition():
            assert self.code is None or condition(), f"ended too early:\n{self.output}"
            assert time.monotonic() < end, f"timed out:\n{self.output}"
            time.sleep(0.02)

    def wait(self, code=0, deadline=DEADLINE):
        """`code` is the exit code expected, or None for any."""
        try:
            self.popen.wait(deadline)
        except subprocess.TimeoutExpired:
            pytest.fail(f"still running after {deadline} s:\n{self.output}")
        assert code is None or self.code == code, f"exit code {self.code}:\n{self.output}"
        return self

    def kill(self):
        if self.code is None:
            for process in [*self.descendants(), self.popen]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.popen.wait()


@contextmanager
def started(*command, **options):
    process = Process(command, **options)
    try:
        yield process
    finally:
        process.kill()


def python(*args, code=0, deadline=DEADLINE, **options):
    with started(sys.executable, *args, **options) as process:
        return process.wait(code, deadline)


class Run:
    """A run folder, and the overrides that train it."""

    def __init__(self, folder, *overrides):
        self.dir, self.overrides = Path(folder), overrides

    def command(self, *more):
        return ["train.py", *self.overrides, *more, f"run.dir={self.dir}"]

    def start(self, *more, fault=None, env=None, fresh=False):
        env = (env or {}) | (fault.environment() if fault else {})
        return started(sys.executable, *self.command(*more), env=env, fresh=fresh)

    def train(self, *more, code=0, fault=None, env=None, fresh=False):
        with self.start(*more, fault=fault, env=env, fresh=fresh) as process:
            return process.wait(code)

    def eval(self, *more, code=0, fault=None, env=None):
        env = (env or {}) | (fault.environment() if fault else {})
        return python("eval.py", f"run.dir={self.dir}", *more, code=code, env=env)

    def predict(self, input, output, *more, code=0, fault=None):
        paths = f"run.dir={self.dir}", f"input={input}", f"output={output}"
        env = fault.environment() if fault else {}
        return python("-m", "trainkeel", "predict", *paths, *more, code=code, env=env)

    def evaluated(self, *more, env=None):
        """What eval.py writes to its output file."""
        with tempfile.TemporaryDirectory() as folder:
            self.eval(*more, f"output={folder}/out.json", env=env)
            return strict_json(Path(folder, "out.json").read_text())

    def copy(self, folder):
        return Run(shutil.copytree(self.dir, folder), *self.overrides)

    @property
    def result(self):
        return strict_json((self.dir / "result.json").read_text())

    @property
    def attempts(self):
        paths = sorted((self.dir / "attempts").glob("*.json"), key=lambda path: int(path.stem))
        return [strict_json(path.read_text()) for path in paths]

    @property
    def checkpoints(self):
        return sorted(int(p.parent.name) for p in self.dir.glob("checkpoints/*/manifest.json"))

    @property
    def rows(self):
        return [strict_json(row) for row in (self.dir / "metrics.jsonl").read_text().splitlines()]

    @property
    def curves(self):
        """Every value outside perf/, by (step, key). Fails if one appears twice."""
        pairs = [((row["step"], k), v) for row in self.rows for k, v in row.items() if k != "step"]
        assert len(dict(pairs)) == len(pairs)
        return {key: value for key, value in pairs if not key[1].startswith("perf/")}

    def curve(self, name):
        return {row["step"]: row[name] for row in self.rows if name in row}

    def log(self, rank=0):
        return (self.dir / "logs" / f"rank{rank}.log").read_text()

    def files(self):
        return {path: path.read_bytes() for path in self.dir.rglob("*") if path.is_file()}

    def assert_failed(self, rank, phase, message):
        """Any crash exits with 1, so a test of a failure names its cause."""
        error = self.result["error"]
        assert self.result["status"] == "failed"
        assert (error["rank"], error["phase"]) == (rank, phase), error
        assert message in error["message"], error

    def assert_equals(self, other):
        """Bit for bit."""
        assert self.curves == other.curves
        for name in ("model.safetensors", "best.safetensors"):
            assert (self.dir / name).read_bytes() == (other.dir / name).read_bytes(), name
        for key in ("status", "step", "metrics", "best"):
            assert self.result[key] == other.result[key]


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} isn't JSON"))


# The same run on the framework-free backend of tests/samples/plain.py.
PLAIN = (f"--config-dir={ROOT}/tests/samples/conf", "experiment=plain", *TINY)


def tiny(backend):
    return PLAIN if backend == "plain" else (f"backend={backend}", *TINY)


def flip_a_bit(checkpoint):
    """In the middle of its largest file."""
    path = max((p for p in (checkpoint / "state").rglob("*") if p.is_file()), key=os.path.getsize)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def ranks(commands, env=None, preload=None):
    """One process a command, started separately, with the variables that a launcher would set."""
    shared = {"WORLD_SIZE": str(len(commands)), "MASTER_ADDR": "127.0.0.1"}
    shared |= {"MASTER_PORT": str(free_port()), **(env or {})}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                started(sys.executable, *command, env=shared | {"RANK": rank}, preload=preload)
            )
            for rank, command in enumerate(commands)
        ]
