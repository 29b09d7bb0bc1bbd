"""The run's step drives the schedule, random numbers have an address, and any metric may lead."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import PLAIN, Run, backends, tiny
from tests.resume import parts
from tests.samples.sources import Blobs, blobs
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow

PARTS = parts.__name__


class Numbered(Blobs):
    """An example's first input is its index."""

    def __init__(self, size, seed=0):
        super().__init__(size, seed)
        self.inputs[:, 0] = np.arange(size)


@pytest.mark.parametrize("backend", backends())
def test_a_task_gets_the_step_its_rows_and_new_noise(backend, tmp_path):
    own = f"tests.resume.on_{backend}"
    job = (*tiny(backend), *blobs(held_out=100), f"data.train._target_={__name__}.Numbered")
    job += (f"task._target_={own}.Addressed", f"model._target_={own}.fading", "train.steps=20")
    job += ("schedule=linear", "schedule.warmup_steps=0", "optimizer.lr=0.01", "train.log_every=5")
    run = Run(tmp_path, *job, "train.microbatches=2", f"+hooks.beta._target_={PARTS}.SetsBeta")
    run.train()
    steps = (5, 10, 15, 20)
    assert run.curve("train/step") == {step: step for step in steps}
    assert run.curve("train/lr") == pytest.approx({s: 0.01 * (21 - s) / 20 for s in steps})
    assert run.curve("train/misplaced") == dict.fromkeys(steps, 0)
    assert run.curve("train/dropping") == dict.fromkeys(steps, 1)
    assert run.curve("train/beta") == {5: 1, 10: 1, 15: 2, 20: 2}
    if backend == "jax":  # traced again for beta, but not for an attribute that it doesn't read
        assert run.curve("train/traces")[20] == 2
    metrics = run.result["metrics"]
    assert (metrics["eval/noises"], metrics["eval/indices"], metrics["eval/at"]) == (100, 100, 20)


def test_the_average_can_choose_the_best_step(tmp_path):
    job = (*PLAIN, *blobs(), "hooks=ema", "hooks.ema.decay=0.9", "train.monitor=eval/ema/loss")
    whole, run = Run(tmp_path / "whole", *job), Run(tmp_path / "run", *job)
    whole.train()
    losses, best = whole.curve("eval/ema/loss"), whole.result["best"]
    assert (best["step"], best["value"]) == min(losses.items(), key=lambda pair: pair[1])
    scored = whole.evaluated("checkpoint=best")["metrics"]["eval/loss"]
    assert scored == best["value"] != whole.curve("eval/loss")[best["step"]]
    run.train(code=1, fault=Fault("raise", "step", 27))
    run.train()
    run.assert_equals(whole)


def test_a_metric_that_a_hook_logs_can_choose_it(tmp_path):
    job = (*PLAIN, *blobs(), f"+hooks.mine._target_={PARTS}.LogsScore", "train.monitor=eval/score")
    run, short = Run(tmp_path / "run", *job), Run(tmp_path / "short", *job)
    assert "also set train.monitor_mode" in run.train(code=2).output
    run.train("train.monitor_mode=max", "schedule=constant")
    short.train("train.monitor_mode=max", "schedule=constant", "train.steps=20")
    best, last = load_file(run.dir / "best.safetensors"), load_file(short.dir / "model.safetensors")
    assert run.result["best"]["step"] == 20 and np.array_equal(best["kernel"], last["kernel"])


def test_an_average_of_narrow_weights_is_kept_wide():
    from types import SimpleNamespace

    from ml_dtypes import bfloat16

    from starter.hooks.ema import Ema

    ema, wanted = Ema(decay=0.999), np.ones(1)
    for weight in np.linspace(1, 2, 500).astype(bfloat16):
        ema.after_step(SimpleNamespace(weights={"w": np.full(1, weight)}))
        wanted = 0.999 * wanted + 0.001 * float(weight)
    assert ema.average["w"] == pytest.approx(wanted, rel=1e-4)


class Slow:
    def after_step(self, run):
        import time

        time.sleep(0.02)


def test_a_hooks_time_counts_in_the_speed(tmp_path):
    run = Run(tmp_path, *PLAIN, *blobs(), f"+hooks.slow._target_={__name__}.Slow", "train.steps=7")
    run.train()
    assert run.curve("perf/step_time")[7] >= 0.02  # a sleep is never shorter than asked
