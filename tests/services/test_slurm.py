"""Two-task jobs on a real Slurm, against the same jobs run locally and never interrupted."""

import os
import pty
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.harness import DEADLINE, PLAIN, ROOT, TINY, Run, backends, needs, started, tiny
from tests.sweep.sweeping import Sweep, frozen
from trainkeel.base.faults import Fault

pytestmark = [pytest.mark.services, pytest.mark.slow]

PATIENT = "cluster.heartbeat_timeout=300"  # a rank is held until Slurm has sent its signal
TWO_TASKS = ("hydra/launcher=slurm", "hydra.launcher.tasks_per_node=2")


@pytest.fixture
def local(shared_run):
    return lambda backend="jax": shared_run(*tiny(backend), "cluster.processes=2")


@pytest.fixture
def hold(tmp_path):
    return Fault("SIGSTOP", "step", 12, marker=str(tmp_path / "held"))


def wait_for(condition):
    deadline = time.monotonic() + DEADLINE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return found


def held_rank(hold):
    """Slurm's tasks aren't our descendants, so the run's lock says which process is rank 0."""
    wait_for(Path(hold.marker).exists)
    (lock,) = Path(hold.marker).parent.rglob(".lock")
    return wait_for(lambda: frozen([psutil.Process(int(lock.read_text().split()[1]))]))[0]


def assert_resumed(run, reference):
    first, second = run.attempts
    assert (first["status"], first["processes"]) == ("preempted", 2)
    assert 12 <= first["step"] == second["from_step"] < 40
    run.assert_equals(reference)


@pytest.mark.parametrize("backend", backends())
def test_srun_makes_its_tasks_the_ranks(slurm, tmp_path, local, backend):
    run = Run(tmp_path / "run", *TINY, f"backend={backend}")
    with started("srun", "-n2", sys.executable, *run.command(), env=slurm.env) as process:
        process.wait()
    assert run.attempts[0]["processes"] == 2
    run.assert_equals(local(backend))


@needs("submitit")
def test_a_job_that_reaches_its_time_limit_requeues_and_ends_the_same(slurm, tmp_path, local, hold):
    sweep = Sweep(tmp_path / "sweep", *TINY, *TWO_TASKS, PATIENT)
    with sweep.start(fault=hold, env=slurm.env) as process:
        process.until(Path(hold.marker).exists)
        rank, job = held_rank(hold), slurm("squeue", "-h", "-o", "%A")
        run_id = sweep.runs[0].result["id"]
        # The preset asks for a warning two minutes ahead, so Slurm's next check sends it.
        minutes = int(slurm.job(job)["RunTime"].split(":")[1]) + 2
        slurm("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")
        wait_for(lambda: not frozen([rank]))  # the warning comes with a SIGCONT
        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
        process.wait()
    assert slurm.job(job)["Restarts"] == "1"
    (run,) = sweep.runs
    assert run.result["id"] == run_id
    assert_resumed(run, local())


@needs("submitit")
def test_a_preempted_job_saves_and_continues(slurm, tmp_path, local, hold):
    sweep = Sweep(tmp_path / "sweep", *TINY, *TWO_TASKS, PATIENT)
    with sweep.start(fault=hold, env=slurm.env) as process:
        process.until(Path(hold.marker).exists)
        held_rank(hold)
        # As a preemption does, this sends SIGCONT and SIGTERM, and later SIGKILL.
        slurm("scontrol", "requeue", slurm("squeue", "-h", "-o", "%A"))
        process.wait()
    assert_resumed(*sweep.runs, local())


@needs("submitit")
def test_a_failure_on_rank_1_fails_the_job_and_the_array_goes_on(slurm, tmp_path):
    sweep = Sweep(tmp_path, *TINY, *TWO_TASKS, "train.steps=20,10")
    output = sweep.run(fault=Fault("raise", "step", 15, rank=1), env=slurm.env, code=1).output
    assert "Failed on rank 1 in step, at step 15: OSError: planted fault" in output
    error = sweep.job("train.steps=20").result["error"]
    assert (error["rank"], error["message"]) == (1, "OSError: planted fault in step 15")
    assert sweep.job("train.steps=10").result["status"] == "finished"
    wait_for(lambda: not slurm("squeue", "-h"))
    logs = sorted(tmp_path.glob(".submitit/*_?/*_0_log.out"))
    assert [slurm.job(log.parent.name)["JobState"] for log in logs] == ["FAILED", "COMPLETED"]


@needs("submitit")
def test_a_pruned_sweep_submits_an_array_for_each_round(slurm, tmp_path, shared_run):
    sweep = Sweep(tmp_path, *TINY, *TWO_TASKS, "optimizer.lr=0.001,0.01", "sweep.prune_at=[13]")
    sweep.run(env=slurm.env)
    loser, winner = (sweep.job(f"optimizer.lr={lr}") for lr in (0.001, 0.01))
    assert (loser.result["status"], loser.checkpoints[-1]) == ("pruned", 13)
    assert [attempt["from_step"] for attempt in winner.attempts] == [0, 13]
    winner.assert_equals(shared_run(*tiny("jax"), "optimizer.lr=0.01", "cluster.processes=2"))
    assert "Submitit" not in sweep.run(env=slurm.env).output


def sbatch(slurm, tmp_path, hold, *flags, overrides):
    flags = ("--parsable", "--nodes=1", f"--output={tmp_path}/slurm.out", *flags)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = slurm.env | hold.environment() | {"PATH": path}
    with started("sbatch", *flags, "examples/slurm/train.sbatch", *overrides, env=env) as process:
        return process.wait().output.split()[-1]


def test_the_sbatch_example_requeues_itself(slurm, tmp_path, local, hold):
    run = Run(tmp_path / "run", *PLAIN, PATIENT)
    job = sbatch(slurm, tmp_path, hold, "--ntasks-per-node=2", overrides=run.command()[1:])
    held_rank(hold)
    slurm("scancel", "--signal=USR1", job)  # as the time limit's warning does
    slurm("scancel", "--signal=CONT", job)
    wait_for(lambda: not slurm("squeue", "-h"))
    assert slurm.job(job)["JobState"] == "COMPLETED", (tmp_path / "slurm.out").read_text()
    assert_resumed(run, local("plain"))


def test_the_sbatch_example_requeues_one_task_of_an_array(slurm, tmp_path):
    """The last task to start has the id of the whole array, and only it gets to step 12."""
    task = "${oc.env:SLURM_ARRAY_TASK_ID}"
    overrides = [*PLAIN, f"run.dir={tmp_path}/{task}", f"train.steps='${{oc.decode:{task}}}'"]
    stop = Fault("SIGUSR1", "step", 12, marker=str(tmp_path / "stopped"))
    job = sbatch(slurm, tmp_path, stop, "--array=10,20%1", overrides=overrides)
    wait_for(lambda: not slurm("squeue", "-h"))
    assert [slurm.job(f"{job}_{task}")["Restarts"] for task in (10, 20)] == ["0", "1"]
    assert [attempt["status"] for attempt in Run(tmp_path / "20").attempts] == [
        "preempted",
        "finished",
    ]


@pytest.mark.parametrize(
    ("shell", "before", "processes"),
    [
        ("srun --pty -n2", "", 1),
        ("salloc -n2", "", 1),
        ("srun --pty -n2", "srun --overlap -n2", 2),
    ],
)
def test_a_command_typed_in_an_allocation(shell, before, processes, slurm, tmp_path):
    run = Run(tmp_path / "run", *PLAIN, "cluster.startup_timeout=60", "cluster.stall_timeout=20")
    typed = f"{before} {shlex.join([sys.executable, *run.command()])} &> {tmp_path}/out; exit\n"
    login = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", login, *shell.split(), "bash", "--norc", "--noediting"]
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal):
        keys.write(typed.encode())
        subprocess.run(command, env=os.environ | slurm.env, cwd=ROOT, stdin=terminal, timeout=200)
    assert run.result["status"] == "finished", (tmp_path / "out").read_text()
    assert run.attempts[0]["processes"] == processes
