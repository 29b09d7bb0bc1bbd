"""What a run or an evaluation does when its config, its data or the user's code has changed."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.harness import PLAIN, ROOT, Run, needs
from tests.samples.sources import blobs
from tests.sweep.sweeping import Sweep
from trainkeel.base import wire
from trainkeel.base.errors import Stopped, UsageError
from trainkeel.base.faults import Fault
from trainkeel.base.files import checksum
from trainkeel.cluster import Peers
from trainkeel.data import fingerprint_files
from trainkeel.data.inspection import sample_contents
from trainkeel.data.source import Data
from trainkeel.run import user_code
from trainkeel.run.changes import check_changes
from trainkeel.safety import CheckpointedEvaluator
from trainkeel.safety.resumable_pass import EvalContext
from trainkeel.stats import Loss, Predictions

slow = pytest.mark.slow
TASK = """
from tests.samples.plain import Softmax
from trainkeel.stats import Mean

class Mine(Softmax):
    def eval_step(self, model, batch):
        from helper import SCALE
        return super().eval_step(model, batch) | {"scale": Mean(SCALE, 1)}
"""


def stop_at(step):
    return {"code": 75, "fault": Fault("SIGTERM", "step", step)}


@pytest.fixture
def env(tmp_path):
    """Of a task outside the checkout, with a helper module that it imports late."""
    (tmp_path / "mine.py").write_text(TASK)
    (tmp_path / "helper.py").write_text("SCALE = 1")
    return {"PYTHONPATH": f"{ROOT}/src:{ROOT}:{tmp_path}"}


def save_arrays(folder, eval_shift=0.0):
    folder.mkdir(exist_ok=True)
    inputs, labels = np.arange(400.0).reshape(100, 4) / 400, np.arange(100) % 2
    for name, shift in {"train": 0.0, "eval": eval_shift}.items():
        np.save(folder / f"{name}_inputs.npy", inputs + shift)
        np.save(folder / f"{name}_labels.npy", labels)
    return "data=arrays", f"data.path={folder}"


@slow
def test_changed_code_is_recorded_and_warned_of_once(env, tmp_path):
    run = Run(tmp_path / "run", *PLAIN, "task._target_=mine.Mine")
    run.train(**stop_at(22), env=env)
    assert "code has changed" not in run.train("logger=csv", **stop_at(24), env=env).output
    (tmp_path / "helper.py").write_text("SCALE = 100")
    assert "last attempt: helper.py." in run.train(**stop_at(26), env=env).output
    assert "code has changed" not in run.train(env=env).output
    assert [attempt["code_changed"] for attempt in run.attempts] == [[], [], ["helper.py"], []]
    assert "SCALE = 1\n" in (run.dir / "attempts/1.code.txt").read_text()
    assert (run.dir / "attempts/3.code.txt").read_text() == "==> helper.py <==\nSCALE = 100\n"
    assert not any(name.startswith(("trainkeel", "numpy")) for name in run.attempts[0]["code"])


@slow
def test_no_evaluation_is_reused_across_a_change_of_code(env, tmp_path):
    run = Run(tmp_path / "run", *PLAIN, "task._target_=mine.Mine")
    run.train(env=env)
    (tmp_path / "helper.py").write_text("SCALE = 20")
    run.eval(code=75, fault=Fault("SIGTERM", "evaluation", 7), env=env)
    (tmp_path / "helper.py").write_text("SCALE = 300")
    assert run.evaluated(env=env)["metrics"]["eval/scale"] == 300
    kept = sorted(run.dir.glob("evals/eval/40-*/result.json"))
    assert {json.loads(path.read_text())["metrics"]["scale"] for path in kept} == {1, 300}


@slow
def test_an_evaluation_cut_short_in_its_second_set_keeps_the_first(tmp_path):
    more = ("+data.evals.more._target_=tests.samples.sources.Blobs", "+data.evals.more.size=999")
    whole, run = (Run(tmp_path / name, *PLAIN, *blobs(), *more) for name in ("whole", "run"))
    whole.train()
    run.train(code=-9, fault=Fault("SIGKILL", "evaluation", 29))
    output = run.train(code=-9, fault=Fault("SIGKILL", "step", 23)).output
    assert "had finished eval" in output and "more after batch 27" in output
    assert "Continuing" not in run.train().output
    run.assert_equals(whole)
    assert len(list(run.dir.glob("evals/*/20-*"))) == 2


@pytest.mark.parametrize("stop_after", [None, 6])
def test_a_failed_evaluation_is_made_again(stop_after, tmp_path):
    source = [{"x": float(x)} for x in range(40)]
    calls = []

    def eval_step(batch):
        calls.append(batch)
        x, mask = batch["x"], batch["mask"]
        return {"loss": Loss.of(x, mask), "x": Predictions(x, mask)}

    def evaluate(stop_after=None):
        context = EvalContext(should_stop=lambda: len(calls) == stop_after)
        evaluator = CheckpointedEvaluator(Peers(), tmp_path, 4, save_every=2, surroundings=context)
        return evaluator.evaluate(eval_step, source, "weights")["loss"]

    source[5] = {"x": np.nan}
    if stop_after:
        with pytest.raises(Stopped):
            evaluate(stop_after)
    else:
        assert not np.isfinite(evaluate() or np.nan)
    source[5] = {"x": 5.0}
    assert evaluate() == 19.5
    newest = max(tmp_path.glob("eval/*"), key=lambda path: path.name)
    rows = (newest / "predictions.jsonl").read_text().splitlines()
    assert [json.loads(row)["x"] for row in rows] == list(range(40))


def test_the_code_is_what_was_loaded_wherever_it_now_lies(tmp_path, monkeypatch):
    (tmp_path / "a/moved_package").mkdir(parents=True)
    (tmp_path / "a/moved_package/part.py").write_text("X = 1")
    monkeypatch.syspath_prepend(tmp_path / "a")
    __import__("moved_package.part")
    before = user_code.checksums()
    assert "moved_package/part.py" in before and "pytest/__init__.py" not in before
    shutil.move(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/moved_package/part.py").write_text("X = 22")
    assert user_code.changed_since(before) == {}
    monkeypatch.syspath_prepend(tmp_path / "b")
    del sys.modules["moved_package"], sys.modules["moved_package.part"]
    __import__("moved_package.part")
    assert user_code.changed_since(before) == {"moved_package/part.py": b"X = 22"}


def test_a_fingerprint_is_the_digest_of_the_files_checksums(tmp_path):
    save_arrays(tmp_path)
    paths = sorted(tmp_path.glob("*.npy"))
    released = wire.digest([checksum(path) for path in paths])
    assert [fingerprint_files(paths), fingerprint_files(paths)] == [released, released]


@slow
def test_data_may_move_and_a_change_is_refused_with_its_file(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, *save_arrays(tmp_path / "data"))
    run.train(**stop_at(5))
    save_arrays(tmp_path / "data", eval_shift=1.0)
    output = run.train(code=2).output
    assert (
        f"the eval set has other contents\n    Changed: {tmp_path}/data/eval_inputs.npy\n" in output
    )
    assert "run.allow_changes=[data.contents]" in output
    run.train(*save_arrays(tmp_path / "moved"))
    assert run.attempts[-1]["from_step"] == 5


def test_one_changed_example_shows_in_a_source_with_no_fingerprint():
    source = [(np.full(3, float(n)), n % 2) for n in range(100)]
    before = sample_contents(Data(source, eval=None), {})
    assert sample_contents(Data(source, eval=None), before) == before
    source[57] = source[57][0], 0
    records = [
        ({}, {"sets": {"train": {"examples": 100, "fingerprint": None}}, "files": {}, "samples": s})
        for s in (before, sample_contents(Data(source, eval=None), before))
    ]
    with pytest.raises(UsageError, match="the train set has other contents"):
        check_changes(*records, [], False, Path())


@slow
@needs("matplotlib")
def test_a_sweep_checks_a_finished_job_s_data_and_its_report_mixes_none(tmp_path, capsys):
    from trainkeel.report.command import main

    sweep = Sweep(tmp_path / "sweep", *PLAIN, *save_arrays(tmp_path / "data"))
    sweep.run("seed=0,1")
    save_arrays(tmp_path / "data", eval_shift=1.0)
    assert "eval_inputs.npy" in sweep.run("seed=1,2", code=1).output
    assert [sweep.record(f"seed={seed}")["exit_code"] for seed in (1, 2)] == [2, 0]
    assert main([str(sweep.dir)]) == 0
    shown = capsys.readouterr()
    assert "trained on different data" in shown.err
    assert "version 1      2 of 2" in shown.out and "version 2      1 of 1" in shown.out


@slow
def test_the_summary_gives_the_last_and_the_best_their_own_steps(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, "train.monitor=eval/confidence", "train.monitor_mode=min")
    for output in (run.train().output, run.train().output):
        confidence = run.curve("eval/confidence")
        last, best = output.split("Last evaluation, at step 40:\n")[1].split("Best ")
        assert f"eval/confidence  {confidence[40]:.5g}" in last
        assert best.startswith(f"eval/confidence: {confidence[20]:.5g}, at step 20.")
