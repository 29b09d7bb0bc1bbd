import os
import signal

import psutil
import pytest

from tests.data.sources import custom
from tests.harness import PLAIN, Run

pytestmark = pytest.mark.slow

JOB = (*PLAIN, *custom("Noisy", 90, 30))


def assert_gone(pids):
    running = [psutil.Process(pid) for pid in map(int, os.listdir(pids)) if psutil.pid_exists(pid)]
    _, alive = psutil.wait_procs(running, timeout=2)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_their_number_changes_nothing_even_across_a_signal_to_all(shared_run, tmp_path):
    (pids := tmp_path / "pids").mkdir()
    run = Run(tmp_path / "run", *JOB, f"+data.train.pids={pids}", "+task.pause=0.05")
    with run.start("data.workers=2") as process:
        process.until(lambda: run.checkpoints and len(os.listdir(pids)) == 2)
        for pid in (*os.listdir(pids), process.popen.pid):  # as Slurm does
            os.kill(int(pid), signal.SIGTERM)
        process.wait(75)
    assert "Resuming from step" in run.train("data.workers=1").output
    run.assert_equals(shared_run(*JOB))
    assert len(os.listdir(pids)) == 3
    assert_gone(pids)


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("die", "was killed by SIGKILL"),
        ("fail", "example 40: OSError: the disk has gone"),
        ("hang", "didn't read step"),
        ("differ", "built another train set"),
    ],
)
def test_trouble_in_a_worker_ends_the_run_and_says_why(trouble, message, tmp_path):
    (pids := tmp_path / "pids").mkdir()
    run = Run(tmp_path / "run", *JOB, f"+data.train.pids={pids}", f"+data.train.trouble={trouble}")
    run.train("data.workers=1", f"data_readiness.timeout={5 if trouble == 'hang' else 200}", code=1)
    assert run.result["error"]["phase"] == "read" and message in run.result["error"]["message"]
    assert_gone(pids)


def test_a_busy_worker_dies_with_its_rank(tmp_path):
    (pids := tmp_path / "pids").mkdir()
    run = Run(tmp_path / "run", *JOB, f"+data.train.pids={pids}", "+data.train.trouble=hang")
    with run.start("data.workers=1") as process:
        process.until(lambda: os.listdir(pids))
        process.popen.kill()
        process.wait(None)
    assert_gone(pids)
