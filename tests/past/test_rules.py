"""Branching, replay and diff, in all that no backend has a part in."""

import errno
import shutil
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.data.sources import Counting, custom
from tests.harness import DEADLINE, PLAIN, ROOT, Run, environment, flip_a_bit, python, strict_json
from tests.past.samples import BAD, indices_of, rows, steps_with_the_bad_example
from tests.run.test_inputs_and_code import save_arrays
from trainkeel import UsageError
from trainkeel.base.faults import Fault
from trainkeel.cluster import Peers
from trainkeel.rewind.replay import Replay

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
JOB = (*PLAIN, *rows(), "checkpointer.keep_every=10")


def trainkeel(*args, code=0):
    return python("-m", "trainkeel", *args, code=code).output


def branch(parent, folder, *more):
    return Run(folder, *parent.overrides, f"run.branch_from={parent.dir}", *more)


@pytest.fixture
def trunk(shared_run):
    return shared_run(*JOB)


@pytest.fixture(scope="module")
def changed_on_resume(tmp_path_factory):
    """The rate changes after step 23, whose checkpoint is pruned later."""
    run = Run(tmp_path_factory.mktemp("changed") / "run", *JOB, "checkpointer.keep=1")
    run.train(fault=Fault("SIGTERM", "step", 23), code=75)
    run.train("optimizer.lr=0.01", "run.allow_changes=[optimizer.lr]")
    assert 23 not in run.checkpoints
    return run


@pytest.mark.parametrize(
    ("step", "processes"),
    [(7, 2), *(pytest.param(step, 1, marks=exhaustive) for step in (0, 20, 27, 40, "null"))],
)
def test_with_nothing_changed_a_branch_ends_on_the_parents_bits(
    step, processes, shared_run, tmp_path
):
    parent = shared_run(*JOB, *(["cluster.processes=2"] if processes > 1 else []))
    before, child = parent.files(), branch(parent, tmp_path / "child", f"run.branch_step={step}")
    assert "Warning" not in child.train().output
    child.assert_equals(parent)
    assert parent.files() == before
    step = 40 if step == "null" else step
    assert child.result["parent"] == {
        "id": parent.result["id"],
        "dir": str(parent.dir),
        "step": step,
    }
    assert child.result["id"] != parent.result["id"]
    assert child.attempts[0]["from_step"] == step
    assert not list(child.dir.glob(".branching"))


def test_a_change_applies_after_the_step_and_the_parent_may_then_go(
    trunk, changed_on_resume, tmp_path
):
    parent = trunk.copy(tmp_path / "parent")
    child = branch(parent, tmp_path / "child", "run.branch_step=23", "optimizer.lr=0.01")
    output = child.train(fault=Fault("SIGKILL", "step", 29), code=-9).output
    assert "Unlike in the parent: optimizer.lr" in output
    assert "Making steps 21 to 23 again" in output
    shutil.rmtree(parent.dir)
    child.train()
    child.assert_equals(changed_on_resume)
    assert "began at step 23" in trainkeel("replay", child.dir, "--step", 12, code=2)


def test_the_way_back_follows_the_settings_of_the_time(changed_on_resume, tmp_path):
    child = branch(changed_on_resume, tmp_path / "child", "run.branch_step=26", "optimizer.lr=0.01")
    assert "Warning" not in child.train().output
    child.assert_equals(changed_on_resume)
    assert "reproduced the logged curves exactly" in trainkeel("replay", child.dir, "--step", 25)


def test_going_back_follows_data_that_has_moved(tmp_path):
    job = (*PLAIN, *save_arrays(tmp_path / "old"), "train.monitor_mode=max", "checkpointer.keep=9")
    parent = Run(tmp_path / "parent", *job)
    parent.train(fault=Fault("SIGTERM", "step", 29), code=75)
    moved = f"data.path={(tmp_path / 'old').rename(tmp_path / 'new')}"
    child = branch(parent, tmp_path / "child", "run.branch_step=25", moved)
    child.train()
    parent.train(moved, "train.compile=false")  # which starts a segment of its own
    child.assert_equals(parent)
    assert child.result["best"]["step"] == 20
    assert "reproduced the logged curves exactly" in trainkeel("replay", parent.dir, "--step", 25)
    save_arrays(tmp_path / "new", eval_shift=1.0)
    other = branch(parent, tmp_path / "other", "run.branch_step=25", moved)
    assert "The eval set has changed" in other.train(code=2).output


def test_a_parent_that_is_still_running_and_pruning(tmp_path):
    parent = Run(tmp_path / "parent", *PLAIN, *rows(), "schedule=constant", "+task.pause=0.01")
    with parent.start("train.steps=100000", "checkpointer.every=2", "checkpointer.keep=1") as job:
        job.until(lambda: parent.checkpoints)
        child = branch(parent, tmp_path / "child", "train.steps=100000")
        with child.start() as own:
            own.until(lambda: "Resuming from step" in own.output)
            step = child.result["parent"]["step"]
            own.until(lambda: child.result["step"] > step + 20)
            job.until(lambda: parent.result["step"] > step + 20)
    early = {key: value for key, value in child.curves.items() if key[0] <= step + 14}
    assert early and early.items() <= parent.curves.items()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("run.branch_step=41", "has got only to step 40"),
        ("damaged", "checkpoints/20 is damaged"),
        ("train.steps=22", "already at step 25, past the 22"),
        pytest.param("train.skip_steps=[24]", "run.branch_step=23", marks=exhaustive),
        pytest.param(
            "optimizer._target_=tests.samples.plain.unused", "doesn't fit", marks=exhaustive
        ),
        pytest.param("run.branch_from=nowhere", "isn't a run folder", marks=exhaustive),
    ],
)
def test_a_refusal_changes_nothing(case, message, trunk, tmp_path):
    parent = trunk.copy(tmp_path / "parent")
    if case == "damaged":
        flip_a_bit(parent.dir / "checkpoints" / "20")
    before, more = parent.files(), [case] if "=" in case else ["data.workers=1"]
    child = branch(parent, tmp_path / "child", "run.branch_step=25", *more)
    output = child.train(code=2).output
    assert message in output and "Traceback" not in output
    assert not child.dir.exists() and parent.files() == before


def test_diff_narrows_a_stretch_between_rows_to_its_step(trunk, changed_on_resume):
    output = trainkeel("diff", trunk.dir, changed_on_resume.dir, code=1)
    assert "optimizer.lr: 0.003 in A, 0.01 in B" in output
    assert "B changed after step 23: optimizer.lr: 0.003 -> 0.01" in output
    assert "first differ at step 24: model differs" in output  # the momentum does a step later


def test_diff_passes_over_other_logging_and_sees_another_length(trunk, tmp_path):
    other = Run(tmp_path / "other", *JOB, "train.log_every=14")
    other.train(fault=Fault("SIGTERM", "step", 33), code=75)
    assert "first differ at step 34: A has got" in trainkeel("diff", trunk.dir, other.dir, code=1)
    other.train()
    assert "The runs are the same" in trainkeel("diff", trunk.dir, other.dir)


def test_what_cant_be_reproduced_is_said(trunk, tmp_path):
    edited = trunk.copy(tmp_path / "edited")
    file, loss = edited.dir / "metrics.jsonl", trunk.curve("train/loss")[28]
    file.write_text(file.read_text().replace(repr(loss), repr(loss * 1.0001)))
    assert "didn't reproduce the run: at step 28" in trainkeel(
        "replay", edited.dir, "--step", 25, code=1
    )
    child = branch(edited, tmp_path / "child", "run.branch_step=25")
    assert "run.branch_step=20" in child.train(code=2).output and not child.dir.exists()
    child.train("run.allow_changes=[step]")
    output = trainkeel("diff", trunk.dir, edited.dir, code=1)
    assert "first differ at step 28" in output and "agree at step 21" in output
    assert "doesn't reproduce" in output


def test_replay_lists_the_examples_of_all_ranks_and_writes_nothing(shared_run, tmp_path):
    run = shared_run(*JOB, "cluster.processes=2")
    before = run.files()
    trainkeel("replay", run.dir, "--step", 23, "--output", tmp_path / "step.json")
    found = strict_json((tmp_path / "step.json").read_text())
    assert found["step"] == 23 and found["checked_to"] == 28 and not found["departure"]
    assert sorted(example["index"] for example in found["examples"]) == sorted(indices_of(23))
    assert all(e["origin"] == f"line {e['index'] + 1}" for e in found["examples"])
    for own in ("result.json", "metrics.jsonl"):
        trainkeel("replay", run.dir, "--step", 23, "--output", run.dir / own, code=2)
    assert run.files() == before


def test_changed_code_is_named_and_refused_where_no_row_can_vouch_for_it(tmp_path):
    (file := tmp_path / "mine.py").write_text("from tests.past.samples import Rows\n")
    env = {"PYTHONPATH": f"{ROOT}/src:{ROOT}:{tmp_path}"}
    run = Run(tmp_path / "run", *JOB, "data.train._target_=mine.Rows")
    run.train(fault=Fault("SIGTERM", "step", 13), code=75, env=env)
    file.write_text(file.read_text() + "# edited\n")
    for step, code in ((6, 0), (11, 2)):  # the only row is that of step 7
        child = branch(run, tmp_path / str(step), f"run.branch_step={step}")
        assert "changed since the run: mine.py" in child.train(env=env, code=code).output


def test_a_branch_onto_other_data_has_its_own_best_even_after_a_kill(tmp_path):
    parent = Run(tmp_path / "parent", *JOB, "evaluator.every=10", "train.monitor_mode=max")
    parent.train()
    assert parent.result["best"]["step"] == 10
    child = branch(parent, tmp_path / "child", "run.branch_step=20", "data.eval.size=41")
    child.train(fault=Fault("SIGKILL", "step", 23), code=-9)
    child.train()
    own = {step: loss for step, loss in child.curve("eval/loss").items() if step >= 20}
    assert child.result["best"]["value"] == max(own.values()) and child.result["best"]["step"] == 20
    assert child.curve("eval/examples")[20] == 41


@pytest.mark.parametrize(
    "more", [pytest.param((), marks=exhaustive), ("hooks=ema", "train.monitor=eval/ema/loss")]
)
def test_a_best_step_that_the_parent_has_pruned_is_made_again(more, tmp_path):
    job = (*JOB, "evaluator.every=8", "checkpointer.keep=1", "schedule=constant", *more)
    parent, short = Run(tmp_path / "parent", *job), Run(tmp_path / "short", *job)
    parent.train(), short.train(fault=Fault("SIGTERM", "step", 20), code=75)
    assert short.result["best"]["step"] == 16 and 16 not in parent.checkpoints
    child = branch(parent, tmp_path / "child", "run.branch_step=20")
    child.train(fault=Fault("SIGTERM", "step", 21), code=75)
    assert child.result["best"] == short.result["best"]
    assert len({(run.dir / "best.safetensors").read_bytes() for run in (child, short)}) == 1


def test_a_full_disk_isnt_blamed_on_the_checkpoint(trunk, tmp_path, monkeypatch):
    def copy_no_checkpoint(source, target):
        if "checkpoints" in target.parts:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", copy_no_checkpoint)
    session = SimpleNamespace(peers=Peers(), on_failure=ExitStack())
    with pytest.raises(UsageError, match=r"No space left.*The checkpoint is whole"):
        Replay(session, trunk.dir, tmp_path, since=24, until=25)


def test_a_bad_input_is_named_and_can_be_skipped_on_resume(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, *rows(spoilt="nan"), "cluster.processes=2")
    first, second = steps_with_the_bad_example(40)
    run.train(code=1)
    assert (run.result["step"], run.result["error"]["phase"]) == (first, "step")
    assert f"input is bad: example {BAD} (line {BAD + 1})" in run.result["error"]["message"]
    assert not list(run.dir.glob(".searching"))
    at_it = branch(run, tmp_path / "child", f"run.branch_step={first}").train(code=2)
    assert f"with run.branch_step={first - 1}." in at_it.output
    run.train(f"train.skip_steps=[{first},{second}]")
    assert sum(run.curve("train/skipped_steps").values()) == 2
    late = run.train(f"train.skip_steps=[3,{first},{second}]", code=2)
    assert "run.branch_step=2" in late.output


class Forgetful(Counting):
    def load_state_dict(self, state):
        self.given = state["given"] // 2


def test_a_stream_goes_back_even_if_its_state_does_not(tmp_path):
    other = Run(
        tmp_path / "other",
        *PLAIN,
        *custom("Counting", 2000, 40),
        f"data.train._target_={__name__}.Forgetful",
    )
    other.train()
    child = branch(other, tmp_path / "its child", "run.branch_step=33")
    child.train()
    child.assert_equals(other)


def test_the_debugger_stops_just_before_the_step(trunk, tmp_path):
    commands = "p sorted(e.index for e in examples)\nc\n"
    done = subprocess.run(
        [sys.executable, "-m", "trainkeel", "replay", trunk.dir, "--step", "23", "--debug"],
        input=commands, text=True, capture_output=True, timeout=DEADLINE, cwd=ROOT,
        env=environment() | {"PYTHONPATH": str(ROOT / "src")},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert f"(Pdb) {sorted(indices_of(23))}" in done.stdout
