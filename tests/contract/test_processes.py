"""Several real processes give the numbers of one, on every backend."""

import json
import shutil
import sys

import psutil
import pytest

from tests.harness import (
    Run,
    backends,
    free_port,
    needs_backend,
    python,
    ranks,
    sampled_on,
    started,
    tiny,
)
from tests.samples.loggers import logger
from tests.samples.sources import blobs
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive


@pytest.fixture(params=backends())
def backend(request):
    return request.param


def job(backend):
    """Neither the batch of 25 nor the 1,001 and 2 eval examples divide among the ranks."""
    return (
        *(f"backend={backend}", f"task._target_=tests.samples.{backend}_tasks.Observed"),
        *blobs(held_out=1001),
        *("+data.evals.few._target_=tests.samples.sources.Blobs", "+data.evals.few.size=2"),
        *("model.hidden=[48,24]", "model.dropout=0", "train.clip_norm=1", "train.batch_size=25"),
        *("train.steps=20", "train.log_every=1", "schedule.warmup_steps=3"),
        *("checkpointer.every=5", "evaluator.batch_size=100", "evaluator.save_every=2"),
    )


def assert_same_numbers(run, reference):
    assert len(run.curve("train/loss")) == 20
    assert run.curve("train/loss") == pytest.approx(reference.curve("train/loss"), abs=1e-4)
    assert run.result["metrics"] == pytest.approx(reference.result["metrics"], abs=1e-5)
    assert run.result["metrics"]["eval/examples"] == 1001
    assert run.result["metrics"]["eval/few/examples"] == 2


@pytest.mark.parametrize(
    ("processes", "sharding"),
    [
        (3, "fsdp"),
        pytest.param(3, "replicated", marks=exhaustive),
        pytest.param(2, "fsdp", marks=exhaustive),
        pytest.param(2, "replicated", marks=exhaustive),
    ],
)
@sampled_on("torch")
def test_process_count_and_sharding_change_only_rounding(
    backend, processes, sharding, shared_run, tmp_path
):
    run = Run(tmp_path / "run", *job(backend), f"cluster.processes={processes}")
    listening = set()

    def has_ended():
        for worker in process.descendants():
            try:
                listening.update(
                    c.laddr.ip for c in worker.net_connections() if c.status == "LISTEN"
                )
            except psutil.Error:
                continue
        return process.code is not None or (listening and (run.dir / "checkpoints").exists())

    with run.start(f"cluster.sharding={sharding}", "train.microbatches=2") as process:
        process.until(has_ended)
        process.wait()
    assert_same_numbers(run, shared_run(*job(backend)))
    share = 1 / processes if sharding == "fsdp" else 1
    assert run.curve("perf/held")[20] == pytest.approx(share, rel=0.1)
    assert listening and all(address.endswith("127.0.0.1") for address in listening)
    assert "Gloo" not in process.output


@sampled_on("torch")
def test_a_run_and_half_an_evaluation_move_between_process_counts(backend, shared_run, tmp_path):
    run = Run(tmp_path / "run", *job(backend))
    run.train(code=75, fault=Fault("SIGTERM", "step", 7))
    two = ("cluster.processes=2", "cluster.sharding=fsdp")
    run.train(*two, code=75, fault=Fault("SIGTERM", "evaluation", 3, rank=1))
    assert "Continuing the evaluation of eval after batch" in run.train().output
    assert [attempt["from_step"] for attempt in run.attempts] in ([0, 7, 20], [0, 8, 20])
    assert_same_numbers(run, shared_run(*job(backend)))


@pytest.mark.parametrize(
    "cluster",
    [
        ("cluster.processes=2",),
        pytest.param(("cluster.processes=2", "cluster.sharding=fsdp"), marks=exhaustive),
        pytest.param(("cluster.processes=3",), marks=exhaustive),
    ],
    ids=["2", "2-fsdp", "3"],
)
@sampled_on("torch")
def test_a_killed_job_restarts_to_the_same_bits(backend, cluster, shared_run, tmp_path):
    reference = shared_run(*tiny(backend), "model=cnn", "model.channels=[4]", *cluster)
    run = Run(tmp_path / "run", *reference.overrides, "cluster.restarts=1")
    fault = Fault("SIGKILL", "step", 26, rank=1, marker=str(tmp_path / "fired"))
    output = run.train(fault=fault, fresh=True).output  # so each rank has a hash seed of its own
    assert "Failed on rank 1 in step, at step 26: killed by SIGKILL" in output
    assert run.attempts[1]["from_step"] in (10, 20)
    run.assert_equals(reference)


@pytest.mark.parametrize("writer", ["safe", pytest.param("plain", marks=exhaustive)])
def test_logging_an_array_that_is_sharded_across_processes(backend, writer, tmp_path):
    run = Run(tmp_path / "run", *job(backend), "cluster.processes=2", "train.batch_size=8")
    more = (f"metric_writer={writer}", "+task.sharded_summary=true", logger("Histograms"))
    if writer == "safe":
        run.train(*more, "train.steps=2")
        found = json.loads((run.dir / "histograms.json").read_text())
        assert found == {"train/rows": [1, 2, 3, 4, 5, 6, 7, 8]}
    else:  # JAX refuses. On torch, rank 0 starts a collective that rank 1 never joins.
        run.train(*more, "cluster.stall_timeout=5", code=1)
        cause = {"jax": "spans non-addressable", "torch": "no progress for 5 s"}[backend]
        run.assert_failed(0, "log", cause)
        assert run.result["step"] <= 2
        assert not (run.dir / "histograms.json").exists()


def test_two_nodes_started_separately(backend, shared_run, tmp_path):
    run = Run(tmp_path / "run", *job(backend))
    if backend == "torch":
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        commands = [[*torchrun, f"--node-rank={node}", *run.command()] for node in (0, 1)]
        with (
            started(sys.executable, *commands[0]) as first,
            started(sys.executable, *commands[1]) as second,
        ):
            first.wait(), second.wait()
    else:
        with ranks([run.command()] * 2) as nodes:
            [node.wait() for node in nodes]
    assert run.attempts[0]["processes"] == 2
    assert_same_numbers(run, shared_run(*job(backend)))


@exhaustive
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun(backend, shared_run, tmp_path):
    run = Run(tmp_path / "run", *job(backend))
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
    with started("mpirun", *options, "-n", "2", sys.executable, *run.command()) as process:
        process.wait()
    assert run.attempts[0]["processes"] == 2
    assert_same_numbers(run, shared_run(*job(backend)))


@exhaustive
def test_a_torchrun_restart_continues_the_default_folder(backend, shared_run, tmp_path):
    fault = Fault("SIGKILL", "step", 13, rank=1, marker=str(tmp_path / "fired"))
    pytest.importorskip("torch")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    from tests.harness import ROOT

    python(*torchrun, ROOT / "train.py", *job(backend), env=fault.environment(), cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    assert Run(folder).attempts[1]["from_step"] in (5, 10)
    assert_same_numbers(Run(folder), shared_run(*job(backend)))


@needs_backend("jax")
def test_jax_spreads_a_batch_over_local_devices(shared_run, tmp_path):
    run = Run(tmp_path / "run", *job("jax"), "cluster.sharding=fsdp")
    options = (
        "checkpointer.store.replica_parallel=true",
        "checkpointer.store.pinned_host_transfer=true",
    )
    assert "4 x cpu" in run.train(*options, env={"JAX_NUM_CPU_DEVICES": "4"}).output
    assert_same_numbers(run, shared_run(*job("jax")))


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_running_out_of_memory_doubles_the_microbatches(backend, tmp_path):
    processes = 2 if backend == "torch" else 1
    run = Run(tmp_path / "run", f"backend={backend}", *blobs(held_out=1), "evaluator=none")
    more = [f"task._target_=tests.samples.{backend}_tasks.Greedy", "schedule=constant"]
    more += [f"cluster.processes={processes}", f"train.batch_size={4 * processes}"]
    output = run.train(*more, "train.steps=2", "train.microbatches=auto").output
    assert "Out of memory. Continuing with 2 microbatches." in output
    assert run.result["status"] == "finished"
    assert run.result["microbatches"] in (2, 4)  # XLA may keep two copies of the rows


@exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_out_of_memory_says_what_to_change_and_auto_is_remembered(backend, tmp_path):
    run = Run(tmp_path / "run", f"backend={backend}", *blobs(held_out=1), "evaluator=none")
    more = [f"task._target_=tests.samples.{backend}_tasks.Greedy", "schedule=constant"]
    processes = 2 if backend == "torch" else 1  # on JAX, every rank would hold all of Greedy's rows
    more += [f"cluster.processes={processes}"]
    run.train(*more, f"train.batch_size={processes}", "train.steps=2")
    more += [f"train.batch_size={4 * processes}", "run.allow_changes=[train.batch_size]"]
    assert "Raise train.microbatches" in run.train(*more, "train.steps=4", code=1).output
    run.train(*more, "train.steps=4", "train.microbatches=auto")
    assert (
        "Out of memory" not in run.train(*more, "train.steps=5", "train.microbatches=auto").output
    )
    first, *retries, last = [attempt["from_step"] for attempt in run.attempts]
    assert (first, set(retries), last) == (0, {2}, 4)


@exhaustive
def test_a_long_compile_on_one_rank_is_no_stall(backend, tmp_path):
    run = Run(tmp_path / "run", *tiny(backend), "cluster.processes=2", "cluster.stall_timeout=3")
    run.train(f"task._target_=tests.samples.{backend}_tasks.SlowToCompile", "checkpointer=none")
    assert run.attempts[0]["seconds"]["compile"] + run.attempts[0]["seconds"]["step"] > 4
