"""Any fault on any rank ends all ranks, with one message that names it.

Tests share their cores, so these only rule out a hang. `python -m benchmarks.run faults` holds the
promise that it takes at most 5 s.
"""

import re

import pytest

from tests.harness import Run, backends, needs_backend, ranks, tiny
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow

TIMEOUT = 4  # each configured one
HUNG_AFTER = 30  # seconds: less than any limit that a job keeps by default

# The fault; its timeout key; the phase; what the message says.
TABLE = {
    "read": (("raise", "read", 25), None, "read", "step 25: OSError: planted fault"),
    "step": (("raise", "step", 25), None, "step", "OSError: planted fault"),
    "save": (("raise", "save", 20), None, "save", "OSError: planted fault"),
    "evaluation": (("raise", "evaluation", 5), None, "evaluation", "OSError: planted fault"),
    "SIGKILL": (("SIGKILL", "step", 25), None, "step", "killed by SIGKILL"),
    "SIGSTOP": (("SIGSTOP", "step", 25), "cluster.heartbeat_timeout", None, "no heartbeat"),
    "stuck": (("hang", "step", 25), "cluster.stall_timeout", "step", "no progress"),
    "stuck save": (("hang", "save", 20), "cluster.stall_timeout", "save", "no progress"),
    "endless": (("hang", "read", 25), "data_readiness.timeout", "read", "didn't read step 25"),
    "SIGTERM": (("SIGTERM", "step", 15), None, None, None),
}
SAMPLE = {  # each fault runs on the plain backend, and those that involve a framework on that too
    "plain": {(name, number % 2) for number, name in enumerate(TABLE)} | {("SIGKILL", 1)},
    "jax": {("step", 1), ("SIGKILL", 0), ("SIGSTOP", 0), ("save", 1)},
    "torch": {("step", 1), ("SIGKILL", 0), ("SIGSTOP", 0)},
}


def cases():
    for backend in SAMPLE:
        for name in TABLE:
            for rank in (0, 1):
                marks = [] if backend == "plain" else [needs_backend(backend)]
                if (name, rank) not in SAMPLE[backend]:
                    marks.append(pytest.mark.exhaustive)
                yield pytest.param(backend, name, rank, marks=marks)


@pytest.mark.parametrize(("backend", "name", "rank"), list(cases()))
def test_fault_table(backend, name, rank, tmp_path):
    planted, timeout_key, phase, message = TABLE[name]
    marker = tmp_path / "fired"
    run = Run(tmp_path / "run", *tiny(backend), "cluster.processes=2")
    more = [f"{timeout_key}={TIMEOUT}"] if timeout_key else []
    with run.start(*more, fault=Fault(*planted, rank, marker=str(marker))) as process:
        process.until(marker.exists)
        workers = process.descendants()
        process.wait(75 if name == "SIGTERM" else 1, HUNG_AFTER + (TIMEOUT if timeout_key else 0))
    assert not any(worker.is_running() for worker in workers)
    if name == "SIGTERM":
        assert run.result["status"] == "preempted"
        assert run.checkpoints[-1] == run.result["step"] >= 15
        return
    error = run.result["error"]
    assert (run.result["status"], error["rank"]) == ("failed", rank)
    assert phase in (None, error["phase"]) and message in error["message"]
    last_line = process.output.splitlines()[-1]
    assert (
        last_line.startswith(f"Failed on rank {rank} in {error['phase']}") and message in last_line
    )
    assert process.output.count("Failed on rank") == 1
    if name == "stuck":
        assert "in trip" in run.log(rank)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("backend", backends())
@pytest.mark.exhaustive
def test_a_killed_rank_is_recorded_without_our_launcher(backend, rank, tmp_path):
    run = Run(tmp_path / "run", *tiny(backend), "cluster.heartbeat_timeout=10")
    with ranks([run.command()] * 2, Fault("SIGKILL", "step", 25, rank).environment()) as nodes:
        assert all(node.wait(None, deadline=120).code != 0 for node in nodes)
    if run.result["status"] == "running":  # JAX aborts a rank that loses rank 0
        assert (backend, rank) == ("jax", 0)
        assert "Attempt 1 was killed" in run.train().output
        assert run.attempts[0]["status"] == "killed"
    else:
        assert run.result["error"]["rank"] == rank
        assert re.search("its process has gone|no heartbeat", run.result["error"]["message"])
