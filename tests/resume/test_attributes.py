"""Plain attributes are checkpointed, and a traced step never goes on with a stale one."""

import collections
import random
from types import SimpleNamespace

import numpy as np
import pytest

from tests.harness import PLAIN, Run, needs_backend, tiny
from tests.resume import parts
from tests.samples.sources import blobs
from trainkeel.base import attributes, wire
from trainkeel.base.errors import UsageError
from trainkeel.base.faults import Fault
from trainkeel.task import check_arguments

PARTS = parts.__name__


@pytest.mark.parametrize(
    "value",
    [
        *(1.5, "text", None, (1, [2, {"a": {3}}]), collections.Counter("aab")),
        *(collections.deque([1, 2], maxlen=2), collections.defaultdict(list, a=[1])),
        *(np.arange(3.0), random.Random(1), np.random.default_rng(1), np.random.RandomState(1)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_it_was(value):
    back = attributes.unpack(wire.decode(wire.encode(attributes.pack(value, bool))))
    assert type(back) is type(value)
    assert attributes.fingerprint(back) == attributes.fingerprint(value)
    for extra in ("maxlen", "default_factory"):
        assert getattr(back, extra, None) == getattr(value, extra, None)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "processes"), [("KeepsAttributes", 2), ("CountsEvaluations", 1)])
def test_a_task_and_a_hook_need_no_state_dict(task, processes, tmp_path):
    job = (*PLAIN, *blobs(), f"task._target_={PARTS}.{task}", f"cluster.processes={processes}")
    job += (f"+hooks.mine._target_={PARTS}.Counter",)
    whole, run = Run(tmp_path / "whole", *job), Run(tmp_path / "run", *job)
    whole.train()
    for step in (13, 20):  # the second makes its next step before the evaluation, and undoes it
        run.train(code=75, fault=Fault("SIGTERM", "step", step))
    run.train(code=1, fault=Fault("raise", "step", 27))
    run.train()
    run.assert_equals(whole)


@pytest.mark.slow
@needs_backend("torch")
def test_modules_attributes_a_hooks_model_and_an_optimizer_on_the_task_are_kept(tmp_path):
    own = "tests.resume.on_torch"
    job = (*tiny("torch"), *blobs(), f"model._target_={own}.fading")
    job += (f"task._target_={own}.OptimizerOnTheTask", f"+hooks.mine._target_={own}.Averages")
    whole, run = Run(tmp_path / "whole", *job), Run(tmp_path / "run", *job)
    whole.train()
    run.train(code=75, fault=Fault("SIGTERM", "step", 20))
    run.train()
    run.assert_equals(whole)


@pytest.mark.slow
@needs_backend("torch")
def test_each_steps_weights_are_scored_with_that_steps_attributes(tmp_path):
    job = (*tiny("torch"), "model._target_=tests.resume.on_torch.fading", "hooks=ema")
    job += (
        "data=none",
        "~data.eval_examples",
        f"data._target_={PARTS}.same_test_set",
        "evaluator.final_sets=[test]",
    )
    run = Run(tmp_path, *job, "train.monitor_mode=max")  # so that the best step is an early one
    run.train()
    best, losses = run.result["best"]["step"], run.curve("eval/loss")
    assert best < max(losses)
    assert run.result["final"]["metrics"]["eval/test/loss"] == losses[best]
    assert run.evaluated("checkpoint=best")["metrics"]["eval/loss"] == losses[best]
    averaged = run.evaluated("checkpoint=ema")["metrics"]["eval/loss"]
    assert averaged == run.result["metrics"]["eval/ema/loss"]


@pytest.mark.slow
def test_a_new_hook_leaves_the_attributes_of_another_alone(tmp_path):
    run = Run(tmp_path, *PLAIN, f"+hooks.mine._target_={PARTS}.KeepsTheFirstStep")
    run.train(code=75, fault=Fault("SIGTERM", "step", 16))
    run.train(f"+hooks.other._target_={PARTS}.Counter", "run.allow_changes=[hooks]")
    assert set(run.curve("first").values()) == {1}


def test_an_argument_whose_default_shows_another_meaning_is_refused():
    check_arguments(SimpleNamespace(loss=lambda model, batch, step=0, rng=None: None))
    with pytest.raises(UsageError, match=r"step=0\.01"):
        check_arguments(SimpleNamespace(loss=lambda model, batch, step=0.01: None))


@pytest.mark.slow
@needs_backend("torch")
def test_a_model_that_a_hook_makes_too_late_to_be_restored_is_refused(tmp_path):
    run = Run(tmp_path, *tiny("torch"), "+hooks.mine._target_=tests.resume.on_torch.AveragesLate")
    run.train(code=75, fault=Fault("SIGTERM", "step", 5))
    assert "state of hooks.mine.average, which is made only" in run.train(code=2).output


@pytest.mark.slow
def test_a_flag_is_kept_but_not_a_secret_or_what_follows_from_a_changed_key(tmp_path):
    hook = f"+hooks.mine._target_={PARTS}.DropsOnce", "+hooks.mine.token=${oc.env:MY_TOKEN}"
    run = Run(tmp_path, *PLAIN, *blobs(), *hook, f"task._target_={PARTS}.Lazy", "schedule=constant")
    env, drop = {"MY_TOKEN": "made-up-token-0123"}, "run.allow_changes=[task]"
    run.train(code=75, fault=Fault("SIGTERM", "step", 16), env=env)
    assert not any(env["MY_TOKEN"].encode() in content for content in run.files().values())
    run.train("+task.factor=2.0", drop, env=env)
    assert (run.curve("train/factor")[14], run.curve("train/factor")[28]) == (1, 2)
    assert run.curve("train/lr")[40] == run.curve("train/lr")[14]


def jax_run(folder, task, *more):
    target = f"task._target_=tests.resume.on_jax.{task}"
    return Run(
        folder, *tiny("jax"), *blobs(), target, "evaluator.max_examples=8", "train.steps=4", *more
    )


@pytest.mark.slow
@needs_backend("jax")
def test_a_counter_counts_every_step_under_jit(tmp_path):
    run = jax_run(tmp_path, "Counts", "train.log_every=1")
    run.train(code=75, fault=Fault("SIGTERM", "step", 2))
    run.train()
    assert run.curve("train/calls") == {1: 1, 2: 2, 3: 3, 4: 4}


@pytest.mark.slow
@needs_backend("jax")
@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("MixesUp", "draws from a Python or NumPy generator"),
        pytest.param("DrawsFromItsModule", "NumPy generator", marks=pytest.mark.exhaustive),
        pytest.param("KeepsATracer", "updates task.average", marks=pytest.mark.exhaustive),
        ("CountsOnALayer", "updates model.calls"),
    ],
)
def test_what_jit_would_freeze_is_refused(task, message, tmp_path):
    run = jax_run(tmp_path, task)
    run.train(code=1)
    run.assert_failed(0, "compile", message)
