"""Which changes to its config a run accepts when it continues."""

import json
import shlex
from pathlib import Path

import pytest

from trainkeel import UsageError
from trainkeel.config.job import Job
from trainkeel.run.changes import changes_scores, check_changes, checkpoints_to_keep, keys_left_out

DATA = {"sets": {}}
PLATEAU = {"plateau": {"_target_": "starter.hooks.plateau.Plateau"}}


class Watches:
    changes_training = False

    def after_evaluation(self, run, metrics):
        pass


def config(hooks=None, every=20, **train):
    evaluator = {"_target_": "trainkeel.safety.Evaluator", "every": every, "batch_size": 8}
    return {"train": {"steps": 40} | train, "evaluator": evaluator, "hooks": hooks or {}}


def changes(before, after, left_out=()):
    return check_changes((before, DATA), (after, DATA), [], False, Path(), left_out)


@pytest.mark.parametrize(
    ("settings", "refused"),
    [
        ({}, False),
        ({"hooks": {"mine": {"_target_": f"{__name__}.Watches"}}}, False),
        ({"hooks": PLATEAU}, True),
        ({"patience": 3}, True),
    ],
)
@pytest.mark.parametrize("change", [{"every": 2}, {"_target_": None}, {"batch_size": 4}])
def test_evaluations_are_fixed_where_they_steer_training(settings, refused, change):
    after = config(**settings)
    after["evaluator"] |= change
    if refused:
        with pytest.raises(UsageError, match=rf"allow_changes=\[evaluator.{min(change)}\]"):
            changes(config(**settings), after)
    else:
        assert changes(config(**settings), after) == []


@pytest.mark.parametrize(
    ("earlier", "now", "refused"),
    [
        ("train.steps=40", "", True),
        ("experiment=short", "seed=0", True),
        ("train.steps=40", "++train.steps=1000", False),
        ("experiment=short", "train.steps=1000", False),
        ("train.time_limit=9", "", False),  # so the YAML file was edited
    ],
)
def test_a_key_that_is_left_out_doesnt_change_the_length(earlier, now, refused, tmp_path):
    (tmp_path / "attempts").mkdir()
    (tmp_path / "attempts/1.json").write_text(json.dumps({"command": f"train.py {earlier}"}))
    left_out = keys_left_out(tmp_path, Job("train", {}, ["train.py", *shlex.split(now)]))
    if refused:
        with pytest.raises(UsageError, match=r"train\.steps: 40 -> 1000, as it was left out"):
            changes(config(), config(steps=1000), left_out)
    else:
        assert changes(config(), config(steps=1000), left_out) == []


def test_a_skipped_step_may_be_added_but_not_dropped():
    assert changes(config(skip_steps=7), config(skip_steps=[7, 30])) == []
    with pytest.raises(UsageError, match=r"train\.skip_steps"):
        changes(config(skip_steps=[7, 30]), config(skip_steps=[]))


@pytest.mark.parametrize(
    ("typed", "now", "kept"), [([], 3, 10), ([], 12, 12), (["checkpointer.keep=3"], 3, 3)]
)
def test_only_the_command_line_lowers_keep(typed, now, kept):
    job = Job("train", {"checkpointer": {"keep": now}}, typed)
    assert checkpoints_to_keep({"checkpointer": {"keep": 10}}, job) == kept


@pytest.mark.parametrize(("share", "voided"), [(0.1, False), (0.2, True)])
def test_what_a_reader_newly_records_doesnt_void_the_best_step(share, voided):
    before = DATA | {"derived": {"split": {"eval": 0.1}}}
    after = DATA | {"derived": {"split": {"eval": share, "rule": "hash"}, "template": None}}
    assert changes_scores(["optimizer.lr: 1 -> 2"], before, after) == voided
