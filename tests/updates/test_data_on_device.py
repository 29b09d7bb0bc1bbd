"""With the data on the device and steps joined, a run trains as it does without."""

import json
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import PLAIN, Run, backends, needs_backend, python, sampled_on, tiny
from tests.samples.sources import Blobs, blobs
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow
KILLED = -signal.SIGKILL
HELD = "train.data_on_device=true"
GRAPH = HELD, "backend.cuda_graph=true", "backend._target_=tests.samples.recording.Runtime"
# Spans longer and shorter than one of JAX's scans, which also cross the ends of epochs.
LONG = "train.steps=130", "train.log_every=60", "checkpointer.every=37", "evaluator.every=100"
JOINED = {"jax": (HELD,), "torch": GRAPH}


class Jittered(Blobs):
    def augment(self, example, rng):
        return example[0] + rng.random(dtype="f4"), example[1]


class Noisy(Blobs):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + (np.random.default_rng().random(dtype="f4") if index == 20 else 0), label


def assert_close(run, other):
    assert run.curves.keys() == other.curves.keys()
    for key, value in other.curves.items():
        np.testing.assert_allclose(run.curves[key], value, rtol=1e-4, err_msg=str(key))
    ours = load_file(run.dir / "model.safetensors")
    for name, array in load_file(other.dir / "model.safetensors").items():
        np.testing.assert_allclose(ours[name], array, atol=1e-5, err_msg=name)


@sampled_on("torch")
def test_steps_that_arent_joined_gather_the_same_batches(backend, shared_run):
    cnn = *tiny(backend), "model=cnn", "model.channels=[4]"
    assert_close(shared_run(*cnn, HELD), shared_run(*cnn))


@pytest.mark.parametrize("backend", backends())
def test_joined_steps_train_as_single_ones_wherever_a_kill_cuts(backend, tmp_path):
    more = *LONG, "hooks=ema", "hooks.ema.every=50", "train.skip_steps=[45,46]", "train.clip_norm=1"
    more += ("train.epochs=18.5",)  # as many steps, of which every seventh has a short batch
    plain, whole, cut = (Run(tmp_path / name, *tiny(backend), *more) for name in "abc")
    plain.train()
    whole.train(*JOINED[backend])
    assert_close(whole, plain)

    cut.train(*JOINED[backend], code=KILLED, fault=Fault("SIGKILL", "step", 90))
    cut.train(
        *JOINED[backend], "checkpointer.every=11", code=75, fault=Fault("SIGTERM", "step", 112)
    )
    cut.train(*JOINED[backend])
    assert len({attempt["from_step"] for attempt in cut.attempts}) == 3
    cut.assert_equals(whole)


def scaled(setup, by):
    from starter.torch.classify import Classify

    class Scaled(Classify):
        every, factor = 15, 1.0

        def loss(self, model, batch):
            if by == "loss":
                self.factor *= 0.9
            if by == "buffer":
                model.register_buffer("seen", getattr(model, "seen", 0) + batch["mask"].sum())
            factor = np.random.rand() if by == "chance" else self.factor
            return super().loss(model, batch | {"inputs": batch["inputs"] * factor})

        def after_step(self, run):
            self.factor = 1 / run.step

    return Scaled(setup)


def stock_adamw(params, lr, **_):
    import torch

    return torch.optim.AdamW(params, lr, fused=True)


SCALED = f"task._target_={__name__}.scaled"


@needs_backend("torch")
def test_one_graph_serves_every_rate_until_a_hook_changes_the_model_or_the_task(tmp_path):
    frozen = "+optimizer.groups.body.match=layers.*", "+optimizer.groups.body.frozen=true"
    thaw = "+hooks.thaw._target_=starter.torch.thaw.Thaw", "+hooks.thaw.after=25"
    more = *tiny("torch"), *frozen, *thaw, "+hooks.thaw.lr_scale=0.5", "train.microbatches=2"
    more += SCALED, "+task.by=hook", f"optimizer._target_={__name__}.stock_adamw"
    plain, run = Run(tmp_path / "plain", *more), Run(tmp_path / "run", *more, *GRAPH)
    plain.train()
    assert run.train().output.count("Recording a graph") == 4  # at steps 0, 15, 25 and 30
    assert_close(run, plain)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*PLAIN, HELD, "cluster.processes=2"), "for a job on one device"),
        *(
            pytest.param((*tiny("torch"), *overrides), message, marks=needs_backend("torch"))
            for overrides, message in {
                (HELD, "backend.cuda_graph=true"): "needs an NVIDIA GPU",
                (*GRAPH[1:], "train.remat=true"): "data_on_device=true and train.remat=false,",
                (*GRAPH, "task._target_=tests.samples.torch_tasks.Shifty"): "train_step of its own",
                (*GRAPH, SCALED, "+task.by=chance"): "draws random numbers on the CPU",
                (*GRAPH, SCALED, "+task.by=loss"): "each step changes task.factor",
                (*GRAPH, SCALED, "+task.by=buffer"): "each step changes model.seen",
                (HELD, *blobs(), f"data.train._target_={__name__}.Noisy"): "draws random numbers",
                (HELD, *blobs(), f"data.train._target_={__name__}.Jittered"): "augments them",
            }.items()
        ),
    ],
)
def test_what_would_train_differently_is_refused(overrides, message, tmp_path):
    process = Run(tmp_path / "run", *overrides).train(code=None)
    assert process.code in (1, 2) and message in process.output, process.output


@sampled_on("torch")
def test_a_bad_example_is_found_at_its_step_and_can_be_replayed(backend, tmp_path):
    inputs = np.random.default_rng(0).normal(size=(2000, 5)).astype("f4")
    inputs[1234, 2] = np.nan
    labels = np.arange(2000) % 3
    held_out = {"x_test": inputs[:9], "y_test": labels[:9]}
    np.savez(tmp_path / "data.npz", x_train=inputs, y_train=labels, **held_out)
    data = "data=arrays", f"data.path={tmp_path}/data.npz", "data.refuse_nan=false"
    more = *tiny(backend), *data, *LONG
    plain, joined = (
        Run(tmp_path / "plain", *more),
        Run(tmp_path / "joined", *more, *JOINED[backend]),
    )
    plain.train(code=1)
    joined.train(code=1)
    assert "The input is bad" in plain.result["error"]["message"]
    assert joined.result["error"]["message"] == plain.result["error"]["message"]

    def replayed(run):
        python("-m", "trainkeel", "replay", run.dir, "--step", 5, "--output", tmp_path / "5.json")
        return [
            example["index"]
            for example in json.loads((tmp_path / "5.json").read_text())["examples"]
        ]

    assert replayed(joined) == replayed(plain)
