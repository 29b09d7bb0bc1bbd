"""The three train steps of one's own, each against an oracle."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.harness import ROOT, Run, needs, needs_backend, python
from trainkeel.drill import run_drill
from trainkeel.loggers import Logger
from trainkeel.schedules import Schedule
from trainkeel.stats import Image

pytestmark = pytest.mark.slow
SHORT_TEXT = "data.seq_len=16", "train.batch_size=2", "evaluator.batch_size=4"


def example(name, *marks):
    kept = (ROOT / "conf" / "experiment" / f"{name}.yaml").exists()
    return [*marks, pytest.mark.skipif(not kept, reason=f"needs experiment={name}")]


EMA = example("ema_teacher", needs_backend("jax"))
GAN = example("gan", needs_backend("torch"))
FINETUNE = example("finetune", needs_backend("torch"), needs("transformers"))


def marked(marks):
    def apply(test):
        for mark in marks:
            test = mark(test)
        return test

    return apply


@marked(EMA)
def test_the_teacher_is_the_moving_average_of_the_student(tmp_path):
    """From zeros, only the head's bias has a gradient, so the whole run can be done by hand."""
    from starter.data.digits import digits

    start = {"head.kernel": np.zeros((4, 10)), "head.bias": np.linspace(-1, 1, 10)}
    start |= {"layers.0.kernel": np.zeros((64, 4)), "layers.0.bias": np.zeros(4)}
    save_file(start, tmp_path / "start.safetensors")
    labels = digits().train.arrays["label"]
    run = Run(
        tmp_path / "run",
        *("experiment=ema_teacher", "task.decay=0.7", "task.consistency=3", "model.hidden=[4]"),
        *("optimizer=sgd", "optimizer.lr=2", "optimizer.momentum=0", "schedule=constant"),
        *("train.steps=5", f"train.batch_size={len(labels)}", "train.microbatches=3"),
    )
    run.train(f"run.init_from={tmp_path}/start.safetensors")

    student = teacher = start["head.bias"]
    for _ in range(5):
        p, taught = (np.exp(bias) / np.exp(bias).sum() for bias in (student, teacher))
        pull = (np.diag(p) - np.outer(p, p)) @ (2 * (p - taught))
        student = student - 2 * (p - np.bincount(labels) / len(labels) + 3 * pull)
        teacher = 0.7 * teacher + 0.3 * student
    exported = load_file(run.dir / "model.safetensors")["head.bias"]
    np.testing.assert_allclose(exported, teacher, atol=1e-5)


class KeepsImages(Logger):
    def start(self, run):
        self.folder = run.folder

    def write(self, step, values):
        if isinstance(samples := values.get("train/samples"), Image):
            np.save(self.folder / f"samples{step}.npy", samples.value)


@marked(GAN)
def test_the_gan_learns_and_logs_images(tmp_path):
    from starter.data.digits import digits

    logger = "+logger.images._target_=tests.starter.test_examples.KeepsImages"
    run = Run(tmp_path / "run", "experiment=gan", "train.steps=1200", logger)
    run.train()
    assert (
        list(run.curve("train/critic_loss"))
        == list(run.curve("train/loss"))
        == [*range(200, 1201, 200)]
    )
    samples, real = np.load(run.dir / "samples1200.npy"), digits().eval.arrays["inputs"]
    assert samples.shape == (16, 8, 8, 1)
    assert np.corrcoef(samples.mean(0).ravel(), real.mean(0).ravel())[0, 1] > 0.8
    grey = np.square(real.mean(0) - 0.5).sum() + real.var(0).sum()  # where a new generator starts
    assert run.result["metrics"]["eval/distance"] < grey / 4


class FirstStepIdle(Schedule):
    """So that the evaluation after step 1 is of the weights that the run started from."""

    def __call__(self, done, xp=np):
        return float(done > 0)


# Prints the loss that transformers computes itself on the text, with the model as published and
# as exported.
ORACLE = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
name, run, text = "distilbert/distilgpt2", *sys.argv[1:]
tokens = AutoTokenizer.from_pretrained(name)(open(text).read(), return_tensors="pt").input_ids
windows = [tokens[:, at : at + 17] for at in range(0, tokens.shape[1] - 1, 16)]
for source in name, f"{run}/exports/hf":
    model, report = AutoModelForCausalLM.from_pretrained(source, output_loading_info=True)
    assert not report["missing_keys"] and model.lm_head.weight is model.transformer.wte.weight
    with torch.no_grad():
        total = sum(model(w, labels=w).loss.item() * (w.shape[1] - 1) for w in windows)
    print("loss", total / (tokens.shape[1] - 1))
"""


@pytest.mark.exhaustive
@marked(FINETUNE)
def test_fine_tuning_starts_at_the_published_loss_and_transformers_loads_the_export(tmp_path):
    lines = [f"Ship {n} left the yard with a keel of {n * 7 % 40} metres.\n" for n in range(46)]
    (tmp_path / "train.txt").write_text("".join(lines[:40]))
    (tmp_path / "eval.txt").write_text("".join(lines[40:]))
    data = f"data.path={tmp_path}/train.txt", f"data.eval_path={tmp_path}/eval.txt"
    run = Run(
        tmp_path / "run",
        *("experiment=finetune", *data, *SHORT_TEXT, "checkpointer=none", "evaluator.every=1"),
        *("train.steps=3", "schedule._target_=tests.starter.test_examples.FirstStepIdle"),
    )
    run.train()
    output = python("-c", ORACLE, run.dir, tmp_path / "eval.txt").output
    published, exported = (float(x[5:]) for x in output.splitlines() if x.startswith("loss "))
    curve = run.curve("eval/loss")
    print(f"{published=} {exported=} {curve=}")
    assert curve[1] == pytest.approx(published, abs=1e-4)
    assert curve[3] == pytest.approx(exported, abs=1e-4)
    assert curve[3] < published - 0.1


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(["experiment=ema_teacher"], marks=EMA, id="ema_teacher"),
        pytest.param(["experiment=gan"], marks=GAN, id="gan"),
        pytest.param(["experiment=finetune", *SHORT_TEXT], marks=FINETUNE, id="finetune"),
    ],
)
def test_the_example_passes_the_drill(tmp_path, overrides):
    verdicts = run_drill(overrides, folder=tmp_path, show=print)
    assert {verdict.status for verdict in verdicts} == {"pass"}, verdicts
