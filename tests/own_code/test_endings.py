"""A job ends and says how, whatever its source has started and whoever reads its output."""

import multiprocessing
import queue
import shlex
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.harness import PLAIN, Run, free_port, needs_backend, python, started, tiny
from tests.samples.plain import Softmax
from tests.samples.sources import Blobs, blobs
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow


class Busy(Blobs):
    def __init__(self, size, starts, notes):
        super().__init__(size)
        if starts == "thread":
            threading.Thread(target=queue.Queue().get).start()
        elif starts == "executor":
            ThreadPoolExecutor().submit(queue.Queue().get)
        elif starts == "pools":
            for _ in range(10):  # each ends its workers with SIGTERM
                with multiprocessing.Pool(3) as pool:
                    pool.map(abs, range(30))
            self.pool = multiprocessing.Pool(2)
        else:
            multiprocessing.Process(
                target=time.sleep, args=(1e6,), daemon=starts == "daemon"
            ).start()
        with open(notes, "a") as file:
            print(*(child.pid for child in multiprocessing.active_children()), file=file)


class Chatty(Softmax):
    def train_step(self, state, batch, rng):
        print("a step", flush=True)
        return super().train_step(state, batch, rng)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("starts", "code"),
    [("pools", 0), ("daemon", 0), ("child", 0), ("executor", 0), ("thread", 75), ("daemon", 1)],
)
def test_a_source_may_start_processes_and_threads(starts, code, tmp_path):
    source = *blobs(starts=starts, notes=tmp_path / "pids"), f"data.train._target_={__name__}.Busy"
    run = Run(tmp_path / "run", *PLAIN, *source)
    fault = {0: None, 75: Fault("SIGTERM", "step", 5), 1: Fault("raise", "step", 5)}[code]
    with run.start(fault=fault) as process:
        process.wait(code, deadline=90)
    assert run.result["status"] == {0: "finished", 75: "preempted", 1: "failed"}[code]
    children = [*map(int, (tmp_path / "pids").read_text().split())]
    assert bool(children) == (starts not in ("thread", "executor"))
    deadline = time.monotonic() + 10
    while alive := [*filter(is_alive, children)]:
        if time.monotonic() > deadline:
            [psutil.Process(pid).kill() for pid in alive]
            pytest.fail(f"{alive} outlived the job")
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("redirection", "fault", "more", "code", "status"),
    [
        ("| head -n 1", None, [], 0, "finished"),
        (">&- 2>&-", ("SIGTERM", "step", 22), [], 75, "preempted"),
        ("2>&1 | true", ("raise", "step", 22), [], 1, "failed"),
        ("2>&1 | true", ("SIGKILL", "step", 22), ["cluster.restarts=1"], 0, "finished"),
    ],
)
def test_closed_output_changes_nothing(redirection, fault, more, code, status, tmp_path):
    run = Run(tmp_path / "run", *PLAIN, f"task._target_={__name__}.Chatty", *more)
    env = Fault(*fault, marker=str(tmp_path / "fired")).environment() if fault else {}
    line = f"set -o pipefail; {shlex.join([sys.executable, *run.command()])} {redirection}"
    with started("bash", "-c", line, env=env) as process:
        process.wait(code)
    assert run.result["status"] == status and 21 in run.curve("train/loss")
    assert status != "failed" or "planted fault" in run.result["error"]["message"]


@needs_backend("torch")
@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_a_rank_killed_under_torchrun_is_recorded(rank, tmp_path):
    run = Run(tmp_path / "run", *tiny("torch"))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    fault = Fault("SIGKILL", "evaluation", 3, rank)
    python(
        *torchrun, f"--master-port={free_port()}", *run.command(), env=fault.environment(), code=1
    )
    assert (run.result["status"], run.result["error"]["rank"]) == ("failed", rank)
    assert "its process has gone" in run.result["error"]["message"]
