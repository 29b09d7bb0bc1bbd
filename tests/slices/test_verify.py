"""train.verify_every names a device that has computed wrongly, and changes nothing otherwise."""

import os
import socket

import numpy as np
import pytest

from tests.harness import PLAIN, Run, needs_backend, tiny
from tests.samples.plain import Softmax
from tests.slices.test_slices import job

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
calls = []


class Counted(Softmax):
    """`once` happens the first time that step `at` is made, and `unseeded` at every step."""

    def __init__(self, setup, marker=None, at=0, once=None, unseeded=False):
        super().__init__(setup)
        self.marker, self.at, self.once, self.unseeded = marker, at, once, unseeded

    def train_step(self, state, batch, rng, step):
        calls.append(step)
        state, stats = super().train_step(state, batch, rng)
        if self.unseeded:
            state["momentum"] += np.random.default_rng().normal() * 1e-9
        if step == self.at and not os.path.exists(self.marker):
            open(self.marker, "w").close()
            state["model"][0, 0] = np.nan if self.once == "bad" else state["model"][0, 0] + 1e-12
        return state, stats

    def on_finish(self, run):
        print("calls:", len(calls))


COUNTED = *PLAIN, f"task._target_={__name__}.Counted"


def test_each_nth_step_is_made_once_more(shared_run, tmp_path):
    run = Run(tmp_path / "run", *COUNTED, "train.verify_every=8")
    assert "calls: 45" in run.train().output
    run.assert_equals(shared_run(*PLAIN))


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param((*tiny("torch"), "optimizer=muon"), marks=needs_backend("torch"), id="torch"),
        pytest.param(
            job("torch", "OwnState", "train.slices=null"), marks=needs_backend("torch"), id="own"
        ),
        pytest.param(tiny("jax"), marks=needs_backend("jax"), id="jax"),
        *(
            pytest.param((*tiny(backend), *more.split()), marks=exhaustive, id=f"{backend} {more}")
            for backend in ("jax", "torch")
            for more in ("train.data_on_device=true", "cluster.processes=2 cluster.sharding=fsdp")
        ),
        pytest.param((*tiny("torch"), "model=cnn"), marks=exhaustive, id="cnn"),
        pytest.param(tiny("kauldron"), marks=exhaustive, id="kauldron"),
    ],
)
def test_the_bits_stay_as_they_are(keys, shared_run, tmp_path):
    run = Run(tmp_path / "run", *keys)
    run.train(f"train.verify_every={1 if 'optimizer=muon' in keys else 2}")
    run.assert_equals(shared_run(*keys))


@pytest.mark.parametrize(
    ("backend", "keys"),
    [
        pytest.param("torch", "train.slices=null", marks=needs_backend("torch")),
        pytest.param(
            "torch", "train.slices=null cluster.sharding=fsdp", marks=needs_backend("torch")
        ),
        pytest.param("torch", "train.slices=4", marks=exhaustive),
        pytest.param("jax", "train.slices=4", marks=needs_backend("jax")),
        pytest.param("jax", "cluster.sharding=fsdp", marks=exhaustive),
    ],
)
def test_one_flipped_bit_of_one_ranks_gradient_is_named(backend, keys, tmp_path):
    fault = f"+task.marker={tmp_path}/flipped", "+task.at=10", "+task.rank=1"
    run = Run(tmp_path / "run", *job(backend, "Faulty", *fault, *keys.split()))
    run.train("cluster.processes=2", "train.verify_every=5", code=1)
    run.assert_failed(1, "step", f"first on rank 1, host {socket.gethostname()}, device cpu")
    message = run.result["error"]["message"]
    assert message.startswith("step 10 ") and "gradient" in message and "rank 0" not in message
    assert run.checkpoints == [4]


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(("at", "good"), [(30, 10), (15, 0)])
def test_checkpoints_after_the_last_verified_step_are_not_trusted(
    at, good, remote, shared_run, tmp_path
):
    fault = f"+task.marker={tmp_path}/flipped", f"+task.at={at}"
    keys = "train.verify_every=15", "checkpointer.keep=1"
    copy = [f"run.remote=file://{tmp_path}/remote"] * remote
    run = Run(tmp_path / "run", *COUNTED, *fault, *keys, *copy)
    run.train(code=1)
    run.assert_failed(0, "step", f"continues from step {good}")
    assert run.checkpoints == [good] * bool(good)
    again = Run(tmp_path / "elsewhere", *run.overrides) if remote else run
    again.train()
    assert again.attempts[-1]["from_step"] == good
    again.assert_equals(shared_run(*PLAIN))


def test_a_step_that_never_repeats_is_refused(tmp_path):
    run = Run(tmp_path / "run", *COUNTED, "+task.unseeded=true", "train.verify_every=2")
    assert "train.deterministic" in run.train(code=2).output


def test_a_nan_is_said_to_repeat_or_not(tmp_path):
    once = Run(tmp_path / "once", *COUNTED, f"+task.marker={tmp_path}/nan", "+task.at=12")
    once.train("+task.once=bad", code=1)
    once.assert_failed(0, "step", "the fault didn't repeat")
    always = Run(tmp_path / "always", *PLAIN, "+task.nan_loss_at=12")
    always.train(code=1)
    always.assert_failed(0, "step", "Made again, the step fails in the same way")
