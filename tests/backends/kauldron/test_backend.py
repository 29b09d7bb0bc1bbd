"""The template's tasks on Kauldron: agreement with JAX and with plain Optax, and the contract."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.contract import test_faults as faults
from tests.contract import test_processes as processes
from tests.contract import test_training as training
from tests.harness import Run, needs_backend, python
from trainkeel.base.faults import Fault

pytestmark = [pytest.mark.slow, needs_backend("kauldron")]
exhaustive = pytest.mark.exhaustive
KAULDRON = "backend=kauldron"
EXAMPLE = "backend.config=examples/kauldron/config.py"
SHORT = ("model.hidden=[8]", "train.steps=9", "train.batch_size=16", "schedule.warmup_steps=2")


def on_both_backends(task, folder, *more):
    """Returns a finished JAX run that logged every step, and a Kauldron run to train."""
    job = (*SHORT, f"task._target_=tests.backends.kauldron.tasks.{task}", *more)
    on_jax = Run(folder / "jax", "backend=jax", *job, "train.log_every=1")
    on_jax.train()
    return on_jax, Run(folder / "run", KAULDRON, *job, "train.log_every=4")


def assert_agree(run, on_jax):
    """A Kauldron run's rows have the values of the logged step alone."""
    assert list(run.curve("train/loss")) == [4, 8, 9]
    curves = {key: value for key, value in run.curves.items() if key[1] != "train/by_kauldron"}
    assert curves == pytest.approx({key: on_jax.curves[key] for key in curves}, abs=1e-5)
    ours, theirs = (load_file(r.dir / "model.safetensors") for r in (run, on_jax))
    assert max(np.abs(ours[name] - theirs[name]).max() for name in theirs) < 1e-5


def test_kauldrons_step_trains_a_loss_task_as_jax_does_and_resumes_and_branches(tmp_path):
    on_jax, run = on_both_backends("Noisy", tmp_path, "train.clip_norm=0.5", "evaluator=none")
    run.train(code=75, fault=Fault("SIGTERM", "step", 7))  # after the task's noise has changed
    run.train()
    assert_agree(run, on_jax)
    assert run.curve("train/by_kauldron")[9] == 1 and on_jax.curve("train/by_kauldron")[9] == 0
    branch = Run(tmp_path / "branch", *run.overrides, f"run.branch_from={run.dir}")
    branch.train("run.branch_step=8")
    assert branch.curves == run.curves


def test_a_task_with_its_own_step_and_data_on_the_device_trains_as_on_jax(tmp_path):
    more = ("train.data_on_device=true", "evaluator=none")
    on_jax, run = on_both_backends("TwoUpdates", tmp_path, *more)
    run.train()
    assert_agree(run, on_jax)
    assert run.curve("train/number") == {4: 4, 8: 8, 9: 9}


# Program 25 clamps a parameter and needs the loss's value, and 33 has microbatches and FSDP.
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("programs", [[25, 33], pytest.param(range(40), marks=exhaustive)])
def test_drawn_updates_equal_those_of_plain_nnx_and_optax(programs, tmp_path):
    script, env = Path(__file__).with_name("differential.py"), {"JAX_NUM_CPU_DEVICES": "4"}
    output = python(script, tmp_path, *programs, env=env, deadline=3500, preload="kauldron").output
    assert output.count("5 cases agree") == len(programs)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.compile=false", "Kauldron always compiles"),
        (f"{EXAMPLE} train.data_on_device=true", "can't honour train.data_on_device"),
        pytest.param(f"{EXAMPLE} cluster.sharding=hybrid", "a mesh", marks=exhaustive),
        pytest.param(f"{EXAMPLE} train.remat=true", "Change cfg.model", marks=exhaustive),
        pytest.param("backend.config=nowhere.py", "isn't a file", marks=exhaustive),
        pytest.param("+backend.cfg.seed=1", "Name it in backend.config", marks=exhaustive),
    ],
)
def test_what_kauldron_cant_honour_is_refused(override, message, tmp_path):
    run = Run(tmp_path / "run", KAULDRON, *override.split())
    assert message in run.train(code=2).output
    assert not run.dir.exists()


@exhaustive
def test_remat_bf16_and_hybrid_sharding_train_as_on_jax(tmp_path):
    job = ("experiment=text", "data.seq_len=8", "model.width=16", "model.dropout=0.1")
    job += ("train.steps=4", "train.log_every=1", "evaluator=none", "train.precision=bf16")
    job += ("train.remat=true", "cluster.sharding=hybrid", "cluster.shard_size=2")
    runs = [Run(tmp_path / name, f"backend={name}", *job) for name in ("jax", "kauldron")]
    for run in runs:
        assert "in bf16" not in run.train(env={"JAX_NUM_CPU_DEVICES": "4"}).output
    assert runs[1].curve("train/loss") == pytest.approx(runs[0].curve("train/loss"), abs=1e-3)


@exhaustive
def test_a_run_skips_a_step_and_is_replayed(tmp_path):
    run = Run(tmp_path / "run", KAULDRON, *SHORT, "train.skip_steps=[2]", "train.log_every=4")
    run.train()
    assert run.curve("train/skipped_steps") == {4: 1}
    shown = python("-m", "trainkeel", "replay", run.dir, "--step", 6, preload="kauldron").output
    assert "Step 6 has 16 examples" in shown and "reproduced the logged curves exactly" in shown


@exhaustive
def test_the_default_job_learns_digits_and_says_little(tmp_path):
    training.test_the_default_job_learns_digits_and_says_little("kauldron", tmp_path)


@exhaustive
@pytest.mark.parametrize(
    "test",
    [
        training.test_kills_in_a_step_a_save_and_an_evaluation_change_no_bit,
        training.test_a_kill_mid_step_and_a_flipped_bit_change_no_bit,
    ],
)
def test_one_process_resumes_to_the_same_bits(test, shared_run, tmp_path):
    test("kauldron", shared_run, tmp_path)


@exhaustive
def test_two_processes_resume_to_the_same_bits(shared_run, tmp_path):
    cluster = ("cluster.processes=2", "cluster.sharding=fsdp")
    processes.test_a_killed_job_restarts_to_the_same_bits("kauldron", cluster, shared_run, tmp_path)


@exhaustive
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("name", faults.TABLE)
def test_fault_table(name, rank, tmp_path):
    faults.test_fault_table("kauldron", name, rank, tmp_path)
