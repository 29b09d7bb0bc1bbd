"""The rules of continuing a run, which no backend has a part in."""

import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.harness import PLAIN, ROOT, Run, flip_a_bit, started
from tests.samples.sources import blobs
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow
SLOW = ("+task.pause=0.05", "train.steps=100000")


@pytest.fixture
def reference(shared_run):
    return shared_run(*PLAIN)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run", *PLAIN)


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("stopped") / "run", *PLAIN)
    run.train(code=75, fault=Fault("SIGTERM", "step", 25))
    assert run.checkpoints == [10, 20, 25]
    return run


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return stopped_once.copy(tmp_path / "run")


@pytest.fixture
def extendable(shared_run, tmp_path):
    return shared_run(*PLAIN, "schedule=constant", "train.log_every=5").copy(
        tmp_path / "extendable"
    )


def test_a_finished_run_is_left_alone(reference, tmp_path):
    run = reference.copy(tmp_path / "run")
    before = run.files()
    assert "already finished" in run.train("train.log_every=3").output
    assert run.files() == before
    attempt = run.attempts[0]
    assert "train.steps=40" in attempt["command"] and attempt["packages"]["numpy"] == np.__version__
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    assert attempt["git_commit"] == (head.stdout.strip() if head.returncode == 0 else None)


def test_more_steps_extend_a_run_under_a_constant_schedule(run, shared_run):
    job = "schedule=constant", "train.log_every=5"
    run.train(*job, "train.steps=20")
    run.train(*job)
    assert run.attempts[1]["from_step"] == 20
    run.assert_equals(shared_run(*PLAIN, *job))
    assert "past the 10" in run.train(*job, "train.steps=10", code=2).output


def test_changes_that_shape_results_are_refused_with_their_fix(stopped):
    before = stopped.files()
    changes = ("seed=1", "optimizer.lr=0.1", "train.batch_size=8", "train.steps=50")
    output = stopped.train(*changes, code=2).output
    assert "seed: 0 -> 1" in output and "train.steps: 40 -> 50" in output
    assert stopped.files() == before
    (flag,) = [word for word in shlex.split(output) if word.startswith("run.allow_changes=")]
    stopped.train(*changes, flag.removesuffix("."))
    assert stopped.curve("train/lr")[28] > 0.01


@pytest.mark.parametrize("name", ["config.yaml", "data.json"])
def test_a_run_isnt_continued_unchecked(name, stopped):
    (stopped.dir / name).unlink()
    before = stopped.files()
    assert f"{name} is missing" in stopped.train("seed=7", code=2).output
    assert stopped.files() == before


@pytest.mark.parametrize("name", ["SIGINT", "SIGUSR1"])
def test_a_signal_saves_and_prints_a_command_that_continues(name, reference, tmp_path):
    run = Run(tmp_path / "it's an (odd), $run", *PLAIN)
    output = run.train(code=75, fault=Fault(name, "step", 13)).output
    assert (run.result["status"], run.result["step"], run.checkpoints) == (
        "preempted",
        13,
        [10, 13],
    )
    with started("sh", "-c", output.splitlines()[-1]) as process:
        process.wait()
    assert run.attempts[1]["from_step"] == 13
    run.assert_equals(reference)


def test_a_signal_is_heeded_during_an_endless_read(run):
    with run.start(fault=Fault("hang", "read", 15)) as process:
        process.until(
            lambda: "14" in "".join(map(str, run.curve("train/loss"))) if run.checkpoints else False
        )
        process.popen.terminate()
        process.wait(75)
    assert run.checkpoints == [10, 14]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_ctrl_c_stops_at_once(processes, run, tmp_path):
    fault = Fault("hang", "step", 5, marker=str(tmp_path / "fired"))
    with run.start(f"cluster.processes={processes}", fault=fault) as process:
        process.until((tmp_path / "fired").exists)
        process.popen.send_signal(signal.SIGINT)
        process.until(lambda: "saving, then stopping" in process.output)
        process.popen.send_signal(signal.SIGINT)
        assert "Stopped at once" in process.wait(130).output


def test_the_clock_saves_and_stops_on_all_ranks(run):
    limits = ("checkpointer.every=null", "checkpointer.every_seconds=0.3", "evaluator=none")
    command = [arg for arg in run.command(*SLOW, *limits) if "save_every" not in arg]
    with started(sys.executable, *command, "cluster.processes=2") as process:
        process.until(lambda: len(run.checkpoints) >= 2)
        process.popen.terminate()
        process.wait(75)
    with started(sys.executable, *command, "train.time_limit=1") as process:
        process.wait(75)
    assert run.attempts[1]["step"] > run.attempts[1]["from_step"] > 0


def test_a_live_job_holds_its_folder_and_can_be_evaluated(run):
    with run.start(*SLOW) as process:
        process.until(lambda: run.checkpoints)
        assert f"process {process.popen.pid}" in run.train(*SLOW, code=2).output
        assert run.evaluated()["step"] >= 10
        assert process.code is None


def test_a_folder_that_holds_something_else_is_untouched(run):
    run.dir.mkdir()
    (run.dir / "result.json").write_text('{"accuracy": 0.9}')
    before = run.files()
    assert "isn't a run folder" in run.train(code=2).output
    assert run.files() == before


def test_a_run_with_no_commit_starts_again_and_says_so(run, reference):
    run.train(code=-9, fault=Fault("SIGKILL", "save", 10))
    output = run.train().output
    assert "is torn" in output and "starts again from step 0" in output
    run.assert_equals(reference)


def test_each_kind_of_damage_is_named_and_set_aside(stopped, reference):
    (stopped.dir / "checkpoints/25/manifest.json").write_text("")
    (stopped.dir / "checkpoints/20/state/momentum.npy").unlink()
    output = stopped.train().output
    assert "25 is damaged (manifest.json" in output and "momentum.npy is missing" in output
    assert len(list((stopped.dir / "set_aside").iterdir())) == 2
    assert stopped.attempts[1]["from_step"] == 10
    stopped.assert_equals(reference)


def test_a_run_whose_checkpoints_are_all_damaged_stops_every_time(stopped):
    for step in stopped.checkpoints:
        flip_a_bit(stopped.dir / "checkpoints" / str(step))
    assert stopped.train(code=1).output.count("wrong checksum") == 3
    assert stopped.checkpoints == [10, 20, 25]
    shutil.rmtree(stopped.dir / "checkpoints")
    assert "damaged or missing" in stopped.train(code=1).output


def test_a_newer_format_is_refused(stopped):
    path = stopped.dir / "checkpoints/25/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    before = stopped.files()
    assert "newer trainkeel" in stopped.train(code=2).output
    assert stopped.files() == before


def test_a_failed_save_fails_the_run_and_spares_older_checkpoints(run, reference):
    run.train(code=1, fault=Fault("raise", "save", 40))
    run.assert_failed(0, "save", "planted fault in save 40")
    assert run.checkpoints == [10, 20, 30]
    run.train()
    run.assert_equals(reference)


def test_a_changed_digit_is_put_right_and_leaving_keep_out_deletes_nothing(run, reference):
    run.train("checkpointer.keep=9", code=75, fault=Fault("SIGTERM", "step", 25))
    file = run.dir / "metrics.jsonl"
    file.write_text(file.read_text().replace('"step": 7', '"step": 6'))
    assert "put back" in run.train(code=75, fault=Fault("SIGTERM", "step", 33)).output
    run.train()
    run.assert_equals(reference)
    assert run.checkpoints == [10, 20, 25, 30, 33, 40]


@pytest.mark.parametrize(("planted", "step"), [("nan_loss_at", 16), ("nan_state_at", 20)])
def test_what_isnt_finite_is_named_and_never_saved(planted, step, run):
    assert "Traceback" not in run.train(f"+task.{planted}={step}", code=1).output
    assert f"not finite at step {step}" in run.result["error"]["message"]
    assert run.checkpoints == [10]


def test_patience_and_the_best_survive_a_kill(tmp_path):
    # Confidence only rises, so by this measure the first evaluation stays the best.
    job = (*PLAIN, "train.monitor=eval/confidence", "evaluator.every=10", "train.steps=90")
    whole, run = Run(tmp_path / "whole", *job), Run(tmp_path / "run", *job)
    assert "train.monitor_mode" in whole.train(code=2).output
    assert not whole.dir.exists()
    more = ("train.monitor_mode=min", "train.patience=4", "checkpointer.keep=1")
    whole.train(*more)
    assert (whole.result["step"], whole.result["best"]["step"], whole.checkpoints) == (
        50,
        10,
        [10, 50],
    )
    run.train(*more, code=-9, fault=Fault("SIGKILL", "step", 38))
    run.train(*more)
    run.assert_equals(whole)
    best = run.evaluated("checkpoint=best")
    assert best == {"step": 10, "metrics": {k: run.curve(k)[10] for k in run.result["metrics"]}}
    assert "It has [10, 50]" in run.eval("checkpoint=20", code=2).output


def test_evaluating_doesnt_change_training(run, reference):
    run.train("evaluator.every=3")
    assert run.curve("train/loss") == reference.curve("train/loss")
    assert (run.dir / "model.safetensors").read_bytes() == (
        reference.dir / "model.safetensors"
    ).read_bytes()


def test_eval_py_continues_after_a_kill_and_takes_other_data(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, *blobs(), "train.epochs=2")
    run.train()
    assert run.result["step"] == 14
    other = ("data.eval.size=333", "data.eval.seed=5")
    run.eval(*other, code=-9, fault=Fault("SIGKILL", "evaluation", 8))
    assert "after batch 6" in run.eval(*other, fault=Fault("raise", "evaluation", 6)).output
    kept, fresh = (
        run.evaluated(*other),
        run.evaluated(*other, "evaluator=standard", "evaluator.batch_size=32"),
    )
    assert kept == fresh and kept["metrics"]["eval/examples"] == 333
    assert "eval set is empty" in run.eval("data.eval.size=0", code=2).output


def test_ranks_read_the_same_examples_whatever_their_number(tmp_path):
    def batches(name, *attempts):
        run, steps = Run(tmp_path / name, *PLAIN, *blobs(record=tmp_path / "read")), {}
        for processes, stop_at in attempts:
            fault = stop_at and Fault("SIGTERM", "step", stop_at)
            run.train(f"cluster.processes={processes}", code=75 if stop_at else 0, fault=fault)
            files = [tmp_path / f"read.{rank}" for rank in range(processes)]
            parts = zip(*(file.read_text().splitlines() for file in files), strict=False)
            steps |= dict(enumerate(map(" ".join, parts), run.attempts[-1]["from_step"] + 1))
            [file.unlink() for file in files]
        return steps

    straight = batches("one", (1, None))
    assert len(straight) == 40
    assert batches("mixed", (2, 5), (1, 22), (2, None)) == straight


def test_workers_die_with_their_launcher(run):
    with run.start(*SLOW, "cluster.processes=2") as process:
        process.until(lambda: run.checkpoints)
        workers = process.descendants()
        workers[0].suspend()
        process.popen.kill()
        deadline = time.monotonic() + 30
        try:
            while alive := [w for w in workers if w.is_running() and w.status() != "zombie"]:
                assert time.monotonic() < deadline
                time.sleep(0.1)
        finally:
            [worker.kill() for worker in alive]
    assert len(workers) == 2


def test_a_terminal_gets_a_progress_bar(run):
    ours, theirs = pty.openpty()
    env = os.environ | {"TQDM_NCOLS": "100", "COLUMNS": "100", "LINES": "30"}
    import termios

    termios.tcsetwinsize(theirs, (30, 100))
    subprocess.run(
        [sys.executable, *run.command()], stdout=theirs, cwd=ROOT, env=env, timeout=120, check=True
    )
    shown = os.read(ours, 10**5).decode()
    os.close(ours), os.close(theirs)
    assert "40/40 [" in shown and "step/s, loss" in shown


def test_a_refused_extension_leaves_a_finished_run_finished(extendable):
    run, more = extendable, ["train.steps=50"]
    before = run.files()
    assert "close_timeout" in run.train(*more, "metric_writer.close_timeout=1m", code=2).output
    assert run.files() == before
    shutil.rmtree(run.dir / "checkpoints")
    before = run.files()
    assert "no whole checkpoint" in run.train(*more, code=2).output
    assert run.files() == before


def test_an_extension_without_an_evaluator_and_weights_taken_from_it(extendable, tmp_path):
    run = extendable
    run.overrides = [arg for arg in run.overrides if "save_every" not in arg]
    more = ("train.steps=60", "evaluator=none")
    run.train(*more, code=75, fault=Fault("SIGTERM", "step", 45))
    output = Run(tmp_path / "next", *PLAIN).train(f"run.init_from={run.dir}").output
    assert f"weights in {run.dir}/checkpoints/45" in output
