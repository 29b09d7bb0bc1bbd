"""A resume makes the step that the run made after its checkpoint, or it is refused."""

import re
import shutil

import pytest

from tests.harness import PLAIN, ROOT, Run, python
from tests.resume import parts
from tests.samples.sources import blobs
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow

PARTS = parts.__name__
LOSES_STATE = (*PLAIN, *blobs(), f"task._target_={PARTS}.CountsInAGlobal")
STOPS = {
    "between saves": Fault("SIGTERM", "step", 13),
    "before an evaluation": Fault("SIGTERM", "step", 20),
    "within an evaluation": Fault("SIGTERM", "evaluation", 1),
    "killed after an evaluation": Fault("sleep", "step", 23, seconds=100),
}


def stop(run, fault, *more):
    if fault.action == "SIGTERM":
        return run.train(*more, code=75, fault=fault)
    with run.start(*more, fault=fault) as process:
        process.until((run.dir / "checkpoints/20/witness.msgpack").exists)


@pytest.mark.parametrize("when", STOPS)
def test_state_that_was_lost_is_refused_and_leaves_the_run_as_it_was(when, tmp_path):
    run = Run(tmp_path, *LOSES_STATE, "hooks=[ema,plateau]")
    stop(run, STOPS[when])
    before = run.files()
    output = run.train(code=2).output
    assert "the step differs, in its loss" in output and "global variable" in output
    assert "'run.allow_changes=[step]'" in output
    assert run.files() == before


@pytest.mark.parametrize(("job", "code"), [(LOSES_STATE, 2), ((*PLAIN, *blobs()), 0)])
def test_a_stop_within_a_hooks_evaluation_has_a_witness_too(job, code, tmp_path):
    run = Run(tmp_path, *job, f"+hooks.mine._target_={PARTS}.StoppedHalfway")
    run.train(code=75, env={"STOP": 1})
    assert ("Step 21 isn't the one" in run.train(code=code).output) == bool(code)


def test_a_difference_that_is_accepted_is_recorded_and_not_refused_again(tmp_path):
    run = Run(
        tmp_path,
        *LOSES_STATE,
        "cluster.processes=2",
        "train.steps=99",
        "checkpointer.every=99",
        "evaluator.every=99",
    )
    stop(run, STOPS["between saves"])
    assert "the step differs" in run.train(code=2).output
    step = run.result["step"]  # the ranks agree on a stop some steps later
    later = Fault("sleep", "step", step + 2, seconds=100)
    witness = run.dir / f"checkpoints/{step}/witness.msgpack"
    old = witness.read_bytes()
    with run.start("run.allow_changes=[step]", fault=later) as process:
        process.until(lambda: witness.read_bytes() != old)
    assert run.attempts[-1]["accepted_difference"].startswith(f"Step {step + 1} isn't the one")
    run.train()
    assert "accepted_difference" not in run.attempts[-1]


def test_an_update_that_differs_is_refused_though_the_loss_is_the_same(tmp_path):
    run = Run(tmp_path, *PLAIN, *blobs(), f"task._target_={PARTS}.MomentumInAGlobal")
    stop(run, STOPS["between saves"])
    assert "in its update of the weights" in run.train(code=2).output


def test_other_data_is_refused_on_any_number_of_processes(tmp_path):
    run = Run(tmp_path, *PLAIN, *blobs(), f"data.train._target_={PARTS}.Drifting")
    stop(run, STOPS["between saves"])
    output = run.train("cluster.processes=2", code=2, env={"DRIFT": 1}).output
    assert re.search("the data differs|data.contents: the train set", output)
    assert "run.allow_changes=[data.contents]" in output
    run.train("cluster.processes=2")


def test_a_branch_and_a_replay_are_checked_too(tmp_path):
    parent = Run(tmp_path / "parent", *LOSES_STATE, "checkpointer.keep=9")
    parent.train()
    for step in (30, 33):  # at a checkpoint, and on the way from one
        branch = Run(tmp_path / f"at{step}", *LOSES_STATE, f"run.branch_from={parent.dir}")
        assert "Step 31 isn't the one" in branch.train(f"run.branch_step={step}", code=2).output
        assert not branch.dir.exists()
    replay = python("-m", "trainkeel", "replay", parent.dir, "--step", 33, code=None)
    assert replay.code and "Step 31 isn't the one" in replay.output


def test_changed_code_is_recorded_and_extending_keeps_the_last_evaluation(tmp_path):
    code = tmp_path / "mine.py"
    code.write_text(
        "from tests.samples.plain import Softmax\n"
        "class Mine(Softmax):\n"
        "    def forward(self, kernel, x, labels): return super().forward(kernel * 1, x, labels)\n"
    )
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}/src:{ROOT}", "PYTHONDONTWRITEBYTECODE": 1}
    run = Run(tmp_path / "run", *PLAIN, *blobs(), "task._target_=mine.Mine", "schedule=constant")
    run.train(code=75, fault=STOPS["between saves"], env=env)
    code.write_text(code.read_text().replace("* 1", "* 2"))
    assert "That follows from the change to mine.py" in run.train(env=env).output
    assert "mine.py" in run.attempts[-1]["accepted_difference"]
    before, best = run.curves, run.result["best"]
    code.write_text(code.read_text().replace("* 2", "* -3"))
    run.train("train.steps=50", env=env)
    assert before.items() <= run.curves.items() and run.result["best"] == best


def test_a_longer_run_under_a_constant_schedule_is_checked_all_the_same(tmp_path):
    run = Run(tmp_path, *LOSES_STATE, "schedule=constant")
    stop(run, STOPS["between saves"])
    assert "the step differs" in run.train("train.steps=50", code=2).output


def test_a_checkpoint_with_no_witness_resumes_unchecked(tmp_path):
    run = Run(tmp_path, *LOSES_STATE)
    stop(run, STOPS["between saves"])
    (run.dir / "checkpoints/13/witness.msgpack").unlink()
    run.train()


def test_the_witness_follows_its_checkpoint_to_the_remote(tmp_path):
    run = Run(tmp_path / "run", *LOSES_STATE, f"run.remote=file://{tmp_path}/remote")
    stop(run, STOPS["between saves"])
    shutil.rmtree(run.dir)
    assert "the step differs" in run.train(code=2).output
