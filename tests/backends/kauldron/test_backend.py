"""The template's task under Kauldron's loop: the contract tests, and agreement with JAX."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.contract import test_faults as faults
from tests.contract import test_processes as processes
from tests.contract import test_training as training
from tests.harness import TINY, Run, flip_a_bit, needs_backend
from tests.samples.sources import blobs
from trainkeel.base.faults import Fault

pytestmark = [pytest.mark.slow, needs_backend("kauldron")]
exhaustive = pytest.mark.exhaustive
KAULDRON = "backend=kauldron"
EXAMPLE = "backend.config=examples/kauldron/config.py"
SIZES = (1007, 1023, 1025)


def test_kills_in_an_evaluation_and_a_flipped_bit_leave_the_result_of_jax(tmp_path):
    job = (*TINY, "train.log_every=1")
    on_jax, run = Run(tmp_path / "jax", "backend=jax", *job), Run(tmp_path / "run", KAULDRON, *job)
    on_jax.train()
    # The first attempt goes through Kauldron's own step, and the second joins steps.
    held = Fault("hang", "evaluation", 8, marker=str(tmp_path / "held"))
    with run.start("backend.steps_per_call=1", fault=held) as process:
        # Step 20's checkpoint is committed in the background, so the kill waits for it.
        process.until(lambda: (tmp_path / "held").exists() and 20 in run.checkpoints)
        process.kill()
    flip_a_bit(run.dir / "checkpoints" / "20")
    output = run.train(fresh=True).output
    assert "checkpoints/20 is damaged" in output and "Continuing the evaluation" in output
    assert run.attempts[1]["from_step"] == 10
    assert run.curves == pytest.approx(on_jax.curves, abs=1e-5)
    ours, theirs = (load_file(r.dir / "model.safetensors") for r in (run, on_jax))
    assert max(np.abs(ours[name] - theirs[name]).max() for name in theirs) < 1e-5
    assert {p.name for p in run.dir.iterdir()} == {
        "set_aside",
        *(p.name for p in on_jax.dir.iterdir()),
    }
    assert run.evaluated() == {"step": 40, "metrics": run.result["metrics"]}


def test_two_processes_count_uneven_eval_sets_and_stop_together(tmp_path):
    sets = [f"+data.evals.n{n}._target_=tests.samples.sources.Blobs" for n in SIZES]
    sets += [f"+data.evals.n{n}.size={n}" for n in SIZES]
    run = Run(tmp_path / "run", KAULDRON, *TINY, *blobs(), *sets, "evaluator.batch_size=128")
    run.train("cluster.processes=2", code=1, fault=Fault("raise", "step", 25, rank=1))
    assert [run.curve(f"eval/n{n}/examples") for n in SIZES] == [{20: n} for n in SIZES]
    run.assert_failed(1, "step", "planted fault in step 25")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.compile=false", "Kauldron always compiles"),
        (f"{EXAMPLE} train.data_on_device=true", "can't honour train.data_on_device"),
        (f"{EXAMPLE} cluster.sharding=hybrid", "Give cfg.sharding a mesh"),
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
        assert "bf16" not in run.train(env={"JAX_NUM_CPU_DEVICES": "4"}).output
    assert runs[1].curve("train/loss") == pytest.approx(runs[0].curve("train/loss"), abs=1e-3)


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
