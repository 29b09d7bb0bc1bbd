"""The promises on one NVIDIA GPU. With TRAINKEEL_TEST_DEVICE=cpu, most can be rehearsed without."""

import os
import signal
import subprocess

import numpy as np
import pytest

from tests.harness import Run, backends, needs_backend, tiny
from tests.updates.test_data_on_device import GRAPH, HELD, LONG, assert_close
from trainkeel.base.faults import Fault

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
DEVICE = os.environ.get("TRAINKEEL_TEST_DEVICE", "gpu")
not_rehearsed = pytest.mark.skipif(DEVICE == "cpu", reason="needs a real GPU")
KILLED, EXACT = -signal.SIGKILL, "train.deterministic=true"
GPU = os.environ["TRAINKEEL_TEST_GPUS"].split(",")[0]
SHARE = 0.04  # of the GPU's memory, for a job that is to run out of it while others go on
# Heads of 64 and bf16, so that fused attention runs.
SMALL_GPT2 = (
    *("experiment=gpt2", "model.depth=1", "model.width=128", "model.heads=2", "data.seq_len=128"),
    *("data.vocab_size=500", "model.num_classes=512", "model.dropout=0.1", "train.batch_size=4"),
    *("train.steps=30", "schedule.warmup_steps=5", "checkpointer.every=10", "evaluator.every=20"),
)


class OnDevice(Run):
    def start(self, *more, fault=None, env=None, fresh=True):
        if DEVICE == "gpu":
            sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            env = {"JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": GPU} | sharing | (env or {})
        return super().start(f"cluster.device={DEVICE}", *more, fault=fault, env=env, fresh=True)


@pytest.fixture(params=backends())
def backend(request):
    return request.param


def test_the_main_job_learns(backend, tmp_path):
    run = OnDevice(tmp_path / "run", "experiment=digits", f"backend={backend}")
    run.train()
    assert run.result["metrics"]["eval/accuracy"] >= 0.96
    assert bool(run.curve("perf/peak_device_memory")) == (DEVICE == "gpu")


@pytest.fixture
def gpt2(tmp_path):
    tokens = np.random.default_rng(0).zipf(1.3, 30_000) % 500
    np.save(tmp_path / "tokens.npy", tokens.astype(np.uint16))
    return *SMALL_GPT2, f"data.path={tmp_path}/tokens.npy"


def test_a_killed_gpt2_resumes_to_the_same_bits(backend, gpt2, tmp_path):
    job = *gpt2, f"backend={backend}", EXACT
    whole, cut = OnDevice(tmp_path / "whole", *job), OnDevice(tmp_path / "cut", *job)
    whole.train()
    cut.train(code=KILLED, fault=Fault("SIGKILL", "step", 27))
    cut.train()
    assert cut.attempts[-1]["from_step"] > 0
    cut.assert_equals(whole)
    assert whole.curve("train/loss")[30] < whole.curve("train/loss")[10]


def test_slices_repeat_their_bits_when_verified_and_when_resumed(backend, gpt2, tmp_path):
    job = *gpt2, f"backend={backend}", EXACT, "train.slices=2", "evaluator.batch_size=4"
    job += ("train.compile=false",) if backend == "torch" else ()
    whole, cut = OnDevice(tmp_path / "whole", *job), OnDevice(tmp_path / "cut", *job)
    whole.train()
    cut.train("train.verify_every=3", code=75, fault=Fault("SIGTERM", "step", 13))
    cut.train("train.verify_every=3")
    cut.assert_equals(whole)


class ForbidsWaiting:
    """From the step after the first row to the one before the second, a wait for the GPU raises."""

    def after_step(self, run):
        import torch

        torch.cuda.set_sync_debug_mode("error" if 10 < run.step < 19 else "default")


@not_rehearsed
@needs_backend("torch")
def test_torch_never_waits_for_the_gpu_between_two_rows(gpt2, tmp_path):
    hook = f"+hooks.strict._target_={__name__}.ForbidsWaiting"
    run = OnDevice(tmp_path / "run", *gpt2, "backend=torch", "train.compile=false", hook)
    run.train("checkpointer=none")
    assert run.result["step"] == 30


def test_joined_steps_train_as_single_ones_and_resume_exactly(backend, tmp_path):
    job, joined = (*tiny(backend), *LONG, EXACT), (HELD,)
    if backend == "torch":
        joined = GRAPH if DEVICE == "cpu" else (HELD, "backend.cuda_graph=true")
    plain, whole, cut = (OnDevice(tmp_path / name, *job) for name in "abc")
    full_precision = {"NVIDIA_TF32_OVERRIDE": "0", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    plain.train(env=full_precision)
    whole.train(*joined, env=full_precision)
    assert_close(whole, plain)
    cut.train(*joined, env=full_precision, code=KILLED, fault=Fault("SIGKILL", "step", 110))
    cut.train(*joined, env=full_precision)
    cut.assert_equals(whole)


def limited(setup):
    import torch

    from starter.torch.classify import Classify

    torch.cuda.set_per_process_memory_fraction(SHARE)
    return Classify(setup)


@not_rehearsed
def test_running_out_of_memory_doubles_the_microbatches(backend, tmp_path):
    query = ["nvidia-smi", "-i", GPU, "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    allowed = SHARE * int(subprocess.check_output(query)) * 2**20
    width = 2**15
    rows = int(1.2 * allowed / (4 * width))  # so that the hidden layer alone doesn't fit
    job = f"model.hidden=[{width}]", f"train.batch_size={rows}", "train.microbatches=auto"
    job += (f"task._target_={__name__}.limited",) if backend == "torch" else ()
    run = OnDevice(tmp_path / "run", f"backend={backend}", *job, "schedule=constant")
    output = run.train("train.steps=2", env={"XLA_PYTHON_CLIENT_MEM_FRACTION": SHARE}).output
    assert "Out of memory. Continuing with 2 microbatches." in output
    assert run.result["status"] == "finished" and "No checkpoint" not in output


def drawing(setup):
    import torch

    from starter.torch.classify import Classify

    class Drawing(Classify):
        def train_step(self, state, batch, rng):
            inputs = batch["inputs"]
            noise = torch.randn(inputs.shape, generator=rng, device=inputs.device)
            noise *= torch.rand((), generator=rng)  # on the host
            return super().train_step(state, batch | {"inputs": inputs + noise}, rng)

    return Drawing(setup)


@needs_backend("torch")
def test_a_task_draws_on_either_device_and_resumes_exactly(tmp_path):
    job = *tiny("torch"), f"task._target_={__name__}.drawing", EXACT
    whole, cut = OnDevice(tmp_path / "whole", *job), OnDevice(tmp_path / "cut", *job)
    whole.train()
    cut.train(code=75, fault=Fault("SIGTERM", "step", 13))
    cut.train()
    cut.assert_equals(whole)


@not_rehearsed
def test_two_processes_are_refused_and_an_inexact_resume_says_so(backend, tmp_path):
    run = OnDevice(tmp_path / "run", *tiny(backend))
    assert "cluster.device=cpu" in run.train("cluster.processes=2", code=2).output
    assert "train.deterministic" not in run.train().output
    more = "train.steps=45", "run.allow_changes=[train.steps]"
    assert "train.deterministic" in run.train(*more).output
