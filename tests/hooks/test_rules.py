"""When hooks are called, what they may do and how they fail. No backend has a part in these."""

import json

import pytest

from tests.harness import PLAIN, Run
from tests.hooks.samples import hook
from tests.samples.plain import Softmax
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
SCALABLE = (*PLAIN, f"task._target_={__name__}.Scalable")


class Scalable(Softmax):
    def train_step(self, state, batch, rng):
        self.lr = 30 * self.setup.optimizer() * self.setup.lr_scale()
        return super().train_step(state, batch, rng)


class WithEvents(Softmax):
    every = 16

    def after_step(self, run):
        run.log({"count": run.state["count"]})

    def on_finnish(self, run):
        pass


def diary(run, rank=0):
    return json.loads((run.dir / f"diary{rank}.json").read_text())


@pytest.mark.parametrize("processes", [pytest.param(1, marks=exhaustive), 2])
def test_no_call_is_lost_or_doubled_wherever_the_run_is_killed(processes, tmp_path):
    job = (*SCALABLE, *hook("Diary", save_at=33), f"cluster.processes={processes}")
    whole, run = Run(tmp_path / "whole", *job), Run(tmp_path / "run", *job)
    whole.train()
    killed, last = (-9, 0) if processes == 1 else (1, 1)
    for fault, code in [
        (Fault("SIGTERM", "step", 3, last), 75),
        (Fault("SIGKILL", "evaluation", 8, last), killed),  # before after_evaluation
        (Fault("SIGKILL", "step", 25), killed),  # after it, and before the next save
        (Fault("SIGKILL", "save", 30, last), killed),
        (Fault("SIGTERM", "evaluation", 2), 75),
    ]:
        run.train(code=code, fault=fault)
    run.train()
    run.assert_equals(whole)
    assert run.attempts[3]["from_step"] == 20 and 33 in run.checkpoints
    for rank in range(processes):
        calls = [["step", step, rank] for step in range(3, 41, 3)]
        calls += [["evaluation", step, 360] for step in (20, 40)]
        total = sum(range(3, 41, 3)) * (1 + rank)
        expected = {"calls": sorted(calls, key=lambda call: call[1]), "total": [total] * 2}
        assert diary(run, rank) == expected | {"exported": True}
    assert run.curve("diary/calls")[21] == 8


@pytest.mark.parametrize(
    ("when", "step"), [("stop_at", 27), pytest.param("stop_after", 20, marks=exhaustive)]
)
def test_a_stop_finishes_the_run_on_all_ranks_and_survives_a_kill(when, step, tmp_path):
    job = (*SCALABLE, "schedule=constant", *hook("Diary", **{when: step}), "cluster.processes=2")
    run = Run(tmp_path / "run", *job)
    run.train(code=75, fault=Fault("SIGTERM", "evaluation", 2))
    if when == "stop_at":
        run.train(code=1, fault=Fault("raise", "evaluation", 1))  # passes the one at step 20
    assert f"Finished at step {step}, as hooks.mine asked to stop" in run.train().output
    assert run.result["status"] == "finished" and run.checkpoints[-1] == step
    assert max(run.curve("eval/loss")) == max(run.curve("train/loss")) == step
    assert "already finished" in run.train().output
    run.train(f"hooks.mine.{when}=null", "run.allow_changes=[hooks]")
    assert run.result["step"] == 40 and diary(run)["total"][0] == sum(range(3, 41, 3))


def test_hooks_may_be_added_and_reordered_only_when_allowed(tmp_path):
    run = Run(tmp_path / "run", *SCALABLE)
    run.train("hooks=[ema]", code=75, fault=Fault("SIGTERM", "step", 13))
    refusal = run.train("hooks=[plateau,ema]", code=2).output
    assert "hooks: ['ema'] -> ['plateau', 'ema']" in refusal
    run.train(*hook("Diary"), "run.allow_changes=[hooks]")
    assert diary(run)["calls"][0] == ["step", 15, 0]


def test_a_task_may_have_a_hooks_methods(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, f"task._target_={__name__}.WithEvents")
    assert "on_finnish. Did you mean on_finish?" in run.train().output
    assert run.curve("count") == {16: 16, 32: 32}


@pytest.mark.parametrize(
    ("fault", "rank", "message"),
    [
        ("raise", 1, "KeyError: 'no such layer'"),
        pytest.param("hang", 0, "no progress for 2 s", marks=exhaustive),
        ("hang", 1, "no progress for 2 s"),
        ("disagree", None, "ranks set run.lr_scale to different values: [0.1, 0.2]"),
        ("misspell", 0, "no attribute 'lr_scael'"),
        ("add", 1, "added or dropped the state's average"),
        ("assign", 0, "does not support item assignment"),
        ("nest", 1, "run.log got a dict for mine"),
        ("evaluate", 0, "for after_evaluation and on_finish only"),
    ],
)
def test_a_fault_ends_every_rank_and_names_the_hook(fault, rank, message, tmp_path):
    run = Run(tmp_path / "run", *PLAIN, *hook("Faulty", fault=fault, rank=rank or 0))
    limit = ["cluster.stall_timeout=2"] if fault == "hang" else []
    processes = 1 if fault in ("misspell", "assign", "evaluate") else 2
    last_line = run.train(f"cluster.processes={processes}", *limit, code=1).output.splitlines()[-1]
    assert " in hooks.mine (Faulty.after_step), at step 5: " in last_line and message in last_line
    assert rank in (None, run.result["error"]["rank"])


@pytest.mark.parametrize(
    ("name", "message"),
    [("Usurper", "a hook has logged train/loss"), ("SpoilsTheEnd", "model is not finite")],
)
def test_a_hook_cant_spoil_the_records(name, message, tmp_path):
    run = Run(tmp_path / "run", *PLAIN, *hook(name))
    assert message in run.train(code=1).output
    assert not (run.dir / "model.safetensors").exists()


def test_the_last_rate_is_logged_by_a_resume_that_makes_no_step(tmp_path):
    job = (*SCALABLE, *hook("Diary", stop_after=20), "evaluator.every=10")
    whole, run = Run(tmp_path / "whole", *job), Run(tmp_path / "run", *job)
    whole.train()
    run.train(code=75, fault=Fault("SIGTERM", "step", 20))
    run.train()
    run.assert_equals(whole)
    assert 20 in run.curve("train/lr") and run.result["step"] == 20


def test_a_scale_that_the_task_ignores_and_state_that_cant_be_saved_end_the_run(tmp_path):
    ignored = Run(tmp_path / "ignored", *PLAIN, *hook("Faulty", fault="scale"))
    assert "at step 6: a hook has set run.lr_scale" in ignored.train(code=1).output
    unsavable = Run(tmp_path / "unsavable", *PLAIN, *hook("Unsavable"))
    assert "(Unsavable.state_dict), at step 0: its state" in unsavable.train(code=1).output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (hook("Misspelt"), "Did you mean after_evaluation?"),
        (hook("FromLightning"), "on_train_batch_end, which the loop never calls"),
        (hook("WrongArguments"), "must have after_evaluation(self, run, metrics)"),
        (hook("OnlySaves"), "needs both state_dict and load_state_dict"),
        (hook("Scale", at=0, to=1), "hooks.mine.every=0 must be a whole number"),
        (["hooks=ema", "hooks.ema.decay=1.5"], "hooks.ema.decay=1.5 isn't allowed"),
    ],
)
def test_a_hook_that_wouldnt_work_is_refused_before_anything_is_written(
    overrides, message, tmp_path
):
    assert message in Run(tmp_path / "run", *PLAIN, *overrides).train(code=2).output
    assert not list(tmp_path.iterdir())


def test_a_hooks_export_reaches_the_remote_and_comes_back(tmp_path):
    job = (*PLAIN, "hooks=ema", f"run.remote=file://{tmp_path}/remote")
    first, second = Run(tmp_path / "first", *job), Run(tmp_path / "second", *job)
    first.train(), second.train()
    assert len({(run.dir / "ema.safetensors").read_bytes() for run in (first, second)}) == 1
