"""What one process does, the same on every backend."""

import json
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from sklearn import metrics

from tests.harness import Run, backends, flip_a_bit, needs_backend, sampled_on, tiny
from tests.samples.sources import SENTENCES
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow
KILLED = -signal.SIGKILL
CNN = ("model=cnn", "model.channels=[4]")  # with batch norm, and with TINY's dropout


@pytest.fixture(params=backends())
def backend(request):
    return request.param


def test_the_default_job_learns_digits_and_says_little(backend, tmp_path):
    run = Run(tmp_path / "run", "experiment=digits", f"backend={backend}")
    output = run.train(fresh=True).output  # what an import prints counts too
    assert run.result["metrics"]["eval/accuracy"] >= 0.96
    assert run.result["metrics"]["eval/examples"] == 360
    assert (run.result["status"], run.result["step"]) == ("finished", 1000)
    assert "50,826 parameters" in output
    ours = ("Run folder: ", "50,826", "step ", "Finished", "Last eval", "  eval/", "Best eval")
    assert all(line.startswith(ours) for line in output.splitlines()), output


def test_kills_in_a_step_a_save_and_an_evaluation_change_no_bit(backend, shared_run, tmp_path):
    reference = shared_run(*tiny(backend), *CNN)
    run = Run(tmp_path / "run", *reference.overrides)
    newest = []

    def kill(point, at):
        process = run.train(code=KILLED, fault=Fault("SIGKILL", point, at))
        newest.append(run.checkpoints[-1])
        return process

    kill("evaluation", 8)  # at step 20, which last saved after batch 6
    kill("save", 30)
    assert "after batch 6" in run.log()
    assert "is torn" in run.train(code=75, fault=Fault("SIGTERM", "step", 33)).output
    newest.append(run.checkpoints[-1])
    kill("evaluation", 6)  # at step 40
    # Batches 1 to 3 of step 40's evaluation were saved. To compute them again would raise.
    run.train(fault=Fault("raise", "evaluation", 3))
    assert [attempt["from_step"] for attempt in run.attempts] == [0, *newest]
    assert newest[0] >= 10 and newest[1] == 20 and newest[3] >= 33
    run.assert_equals(reference)


@sampled_on("jax")
def test_a_kill_mid_step_and_a_flipped_bit_change_no_bit(backend, shared_run, tmp_path):
    reference = shared_run(*tiny(backend))  # an MLP, so JAX runs several steps in a dispatch
    run = Run(tmp_path / "run", *reference.overrides)
    run.train(code=KILLED, fault=Fault("SIGKILL", "step", 35))
    *_, before, newest = run.checkpoints
    flipped = flip_a_bit(run.dir / "checkpoints" / str(newest))
    output = run.train().output
    assert f"checkpoints/{newest} is damaged" in output and flipped.name in output
    assert (run.dir / "set_aside" / f"{newest}-damaged-1" / "manifest.json").exists()
    assert run.attempts[-1]["from_step"] == before
    run.assert_equals(reference)


def test_a_state_that_a_resume_couldnt_restore_is_refused_in_the_first_step(backend, tmp_path):
    run = Run(tmp_path / "run", *tiny(backend))
    output = run.train(f"task._target_=tests.samples.{backend}_tasks.Shifty", code=1).output
    assert "the state's mean" in output and not run.checkpoints


@pytest.mark.parametrize("batch_size", [7, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_evaluation_equals_scikit_learn(backend, batch_size, shared_run, tmp_path):
    run = shared_run(*tiny(backend), *CNN).copy(tmp_path / "run")
    found = run.evaluated(f"evaluator.batch_size={batch_size}", "evaluator.predictions=true")
    (path,) = run.dir.glob("evals/eval/40-*/predictions.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    labels, predicted = [row["label"] for row in rows], [row["prediction"] for row in rows]

    from starter.data.digits import digits

    assert labels == digits().eval.arrays["label"].tolist()
    assert [row["index"] for row in rows] == list(range(360))
    assert found["step"] == 40
    assert found["metrics"] == pytest.approx(run.result["metrics"], abs=1e-6)
    assert found["metrics"]["eval/accuracy"] == metrics.accuracy_score(labels, predicted)
    f1 = metrics.f1_score(labels, predicted, average="macro")
    assert found["metrics"]["eval/macro_f1"] == pytest.approx(f1, abs=1e-12)
    confusion = json.loads(path.with_name("result.json").read_text())["metrics"]["confusion"]
    assert confusion == metrics.confusion_matrix(labels, predicted).tolist()


TWENTY_STEPS = ("train.steps=20", "train.log_every=1", "schedule.warmup_steps=3", "model.dropout=0")
PLAIN_SGD = ("model.batch_norm=false", "optimizer=sgd", "optimizer.weight_decay=0.01")
LANGUAGE = (*SENTENCES, *TWENTY_STEPS, "train.batch_size=14", "train.clip_norm=0.5")


def assert_close(run, other, tolerance=1e-4):
    for name in ("train/loss", "eval/loss"):
        assert run.curve(name) == pytest.approx(other.curve(name), abs=tolerance)
    assert len(run.curve("train/loss")) == 20


@sampled_on("torch")
def test_accumulation_equals_the_full_batch_under_uneven_masks(backend, shared_run, tmp_path):
    whole = shared_run(f"backend={backend}", *LANGUAGE)
    # 14 rows are padded to 24, so on torch five of the microbatches hold padding alone.
    parts = Run(tmp_path / "run", *whole.overrides, "train.microbatches=12")
    parts.train()
    assert_close(parts, whole, 1e-5)


def for_torch(weights):
    renamed = {}
    for name, array in weights.items():
        module, kind = name.rsplit(".", 1)
        if kind == "kernel":
            array = array.T if array.ndim == 2 else array.transpose(3, 2, 0, 1)
        kind = {"bias": "bias", "mean": "running_mean", "var": "running_var"}.get(kind, "weight")
        renamed[f"{module}.{kind}"] = np.ascontiguousarray(array)
    return renamed


@needs_backend("jax")
@needs_backend("torch")
@pytest.mark.parametrize(
    "job",
    [
        LANGUAGE,
        pytest.param((*TWENTY_STEPS, *CNN, *PLAIN_SGD), marks=pytest.mark.exhaustive),
        pytest.param(TWENTY_STEPS, marks=pytest.mark.exhaustive),
    ],
    ids=["transformer", "cnn", "mlp"],
)
def test_jax_and_torch_agree_from_the_same_weights(job, shared_run, tmp_path):
    start = shared_run("backend=jax", *job)
    save_file(for_torch(load_file(start.dir / "model.safetensors")), tmp_path / "start.safetensors")
    on_jax = Run(tmp_path / "jax", "backend=jax", *job, f"run.init_from={start.dir}")
    on_torch = Run(
        tmp_path / "torch", "backend=torch", *job, f"run.init_from={tmp_path}/start.safetensors"
    )
    assert "Warning" not in on_jax.train().output + on_torch.train().output
    assert_close(on_torch, on_jax)
    assert on_jax.curve("train/loss") != start.curve("train/loss")


@sampled_on("torch")
def test_bf16_changes_the_numbers_a_little_and_keeps_fp32_weights(backend, shared_run, tmp_path):
    reference = shared_run(*tiny(backend), *CNN)
    run = Run(tmp_path / "run", *reference.overrides, "train.precision=bf16", "train.profile=true")
    run.train()
    assert run.curve("train/loss") != reference.curve("train/loss")
    assert run.curve("train/loss") == pytest.approx(reference.curve("train/loss"), abs=0.15)
    floats = [a for a in load_file(run.dir / "model.safetensors").values() if a.dtype.kind != "i"]
    assert {array.dtype.name for array in floats} == {"float32"}
    assert list((run.dir / "profile").rglob("*trace.json*"))


@sampled_on("jax")
def test_an_allowed_change_of_the_learning_rate_takes_effect(backend, shared_run, tmp_path):
    run = shared_run(*tiny(backend), *CNN).copy(tmp_path / "run")
    before = load_file(run.dir / "model.safetensors")
    run.train("train.steps=45", "optimizer.lr=0", "run.allow_changes=[optimizer.lr,train.steps]")
    after = load_file(run.dir / "model.safetensors")
    assert run.result["step"] == 45
    assert np.array_equal(before["mlp.head.bias"], after["mlp.head.bias"])
    assert any(not np.array_equal(before[k], after[k]) for k in before)  # the batch statistics


@pytest.mark.exhaustive
def test_a_checkpoint_doesnt_depend_on_compilation(backend, shared_run, tmp_path):
    reference = shared_run(f"backend={backend}", *TWENTY_STEPS)
    run = Run(tmp_path / "run", *reference.overrides)
    run.train(f"train.compile={backend == 'torch'}", code=75, fault=Fault("SIGTERM", "step", 5))
    run.train()
    assert run.attempts[-1]["from_step"] in (5, 6)
    assert_close(run, reference)


@pytest.mark.exhaustive
def test_debug_presets(backend, tmp_path):
    overfit = Run(tmp_path / "overfit", f"backend={backend}", "debug=overfit")
    overfit.train()
    assert overfit.result["metrics"]["eval/loss"] < 0.01
    assert overfit.result["metrics"]["eval/examples"] == 128
    hunt = Run(tmp_path / "nans", f"backend={backend}", "debug=nans", "optimizer.lr=1e30")
    assert "Traceback" in hunt.train(code=1).output
    assert "nan" in hunt.result["error"]["message"].lower()
