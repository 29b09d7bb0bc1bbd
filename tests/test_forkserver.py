"""A fork must do as a fresh interpreter does, or the other tests prove less than they say."""

import json
import signal
import sys

import psutil
import pytest

from tests import forkserver
from tests.harness import PLAIN, Run, backends, python, started
from tests.preloading import ENABLED

pytestmark = pytest.mark.skipif(not ENABLED, reason="the fork server is off")

DESCRIBES_ITSELF = """
import atexit, json, os, signal, sys
own = sorted(m for m in sys.modules if m.split(".")[0] in ("trainkeel", "tests"))
atexit.register(print, json.dumps({
    "argv": sys.argv, "path": sys.path, "cwd": os.getcwd(), "env": dict(os.environ), "own": own,
    "parent": os.getppid(), "group": os.getpgrp(), "stdin": sys.stdin.read(), "name": __name__,
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "handlers": [str(signal.getsignal(number)) for number in range(1, 32)],
}))
print("to stderr", file=sys.stderr)
sys.exit(7)
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(text)
        return tmp_path / "script.py"

    return write


def is_fork(process):
    return isinstance(process.popen, forkserver.Fork)


def test_a_fork_sees_what_a_fresh_interpreter_sees(script, tmp_path):
    command = script(DESCRIBES_ITSELF), "an argument"
    options = {"code": 7, "env": {"GIVEN": "é"}, "cwd": tmp_path.parent, "preload": "plain"}
    fork, fresh = python(*command, **options), python(*command, **options, fresh=True)
    assert is_fork(fork) and not is_fork(fresh)
    ours, theirs = (json.loads(p.output.removeprefix("to stderr\n")) for p in (fork, fresh))
    assert ours == theirs


def test_an_exception_and_a_signal_give_their_exit_codes(script):
    assert "ZeroDivisionError" in python(script("1 / 0"), code=1, preload="plain").output
    with started(sys.executable, script("import time; time.sleep(300)"), preload="plain") as fork:
        fork.popen.terminate()
        assert is_fork(fork) and fork.wait(None).code == -signal.SIGTERM


def test_a_variable_that_is_read_at_import_gets_a_fresh_interpreter(script):
    assert not is_fork(python(script(""), env={"OMP_NUM_THREADS": "3"}, preload="plain"))


def test_what_a_framework_sets_in_this_process_doesnt_reach_a_job(script, monkeypatch):
    shows = script("import os; print(os.environ.get('TF_CPP_MIN_LOG_LEVEL'))")
    before = python(shows).output
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "as importing JAX does")
    assert python(shows).output == before


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["plain", *backends("torch")])
def test_unseeded_draws_differ_between_forks(backend, script):
    draws = "import random, numpy; print(random.random(), numpy.random.rand())\n"
    draws += "import torch; print(torch.rand(1, dtype=float).item())" * (backend == "torch")
    first, second = (python(script(draws), preload=backend).output.split() for _ in range(2))
    assert first and set(first).isdisjoint(second)


@pytest.mark.slow
def test_ranks_are_forks_and_children_of_their_launcher_and_no_server_outlives_them(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, "+task.pause=0.05", "train.steps=100000")
    with run.start("cluster.processes=2") as launcher:
        launcher.until(lambda: run.checkpoints)
        ranks = launcher.descendants()
        assert [rank.ppid() for rank in ranks] == [launcher.popen.pid] * 2
        assert all(forkserver.__file__ in rank.cmdline() for rank in ranks)
        with_servers = psutil.Process(launcher.popen.pid).children(recursive=True)
    _, alive = psutil.wait_procs(with_servers, timeout=3)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
