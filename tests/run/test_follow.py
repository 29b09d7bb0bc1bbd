"""eval.py follow=true, against eval.py on each checkpoint and against a job that nobody follows."""

import shutil
import signal
import sys
import time

import numpy as np
import pytest

from tests.harness import PLAIN, Run, backends, flip_a_bit, needs, python, started, tiny
from tests.loggers import readers
from tests.loggers.wandb_server import serving
from tests.report.folders import make_run
from tests.samples.frozen import FROZEN
from tests.samples.sources import blobs
from tests.sweep.sweeping import Sweep
from trainkeel.base.faults import Fault
from trainkeel.base.undo import undoing
from trainkeel.jobs.follow_job import Followed
from trainkeel.report.runs import read_run
from trainkeel.run import folder as run_folder
from trainkeel.sweep import runner

pytestmark = pytest.mark.slow

KEEP_ALL = (*PLAIN, "checkpointer.keep=9")
IMPATIENT = "follow_timeout=0.3"


def following(run, *more, env=None):
    return started(sys.executable, "eval.py", f"run.dir={run.dir}", "follow=true", *more, env=env)


def own_folder(run):
    (folder,) = run.dir.glob("follow-*")
    return Run(folder)


def scores(run):
    """By step. Fails if one appears twice."""
    if not any(run.dir.glob("follow-*/metrics.jsonl")):
        return {}
    return readers.once_each((row.pop("step"), row) for row in own_folder(run).rows)


def by_eval_py(run, *steps):
    return {step: run.evaluated(f"checkpoint={step}")["metrics"] for step in steps}


def stop_at(step):
    return {"code": 75, "fault": Fault("SIGTERM", "step", step)}


@needs("tensorboard")
def test_from_before_the_job_begins_through_a_restart_to_its_end(tmp_path, shared_run):
    run = Run(tmp_path / "run", *KEEP_ALL, "logger=[csv,tensorboard]", "cluster.restarts=1")
    with following(run, f"output={tmp_path}/out.json") as follower:
        follower.until(lambda: "holds no run yet" in follower.output)
        run.train(fault=Fault("SIGKILL", "step", 27, marker=str(tmp_path / "fired")))
        follower.wait()
    assert len(run.attempts) == 2 and "Missed: none" in follower.output
    assert [len(list(each.dir.glob("evals/eval/*"))) for each in (run, own_folder(run))] == [2, 4]
    assert scores(run) == by_eval_py(run, 10, 20, 30, 40)
    assert '"step": 40' in (tmp_path / "out.json").read_text()

    run.assert_equals(shared_run(*PLAIN))
    for each in (run, own_folder(run)):
        truth = readers.numbers(each.rows)
        assert readers.csv_numbers(each.dir) == truth
        assert readers.tensorboard_numbers(each.dir) == {k: np.float32(v) for k, v in truth.items()}
    curve = read_run(run.dir).curves["follow/eval/loss"]
    assert dict(zip(curve.steps, curve.values, strict=True)) == own_folder(run).curve("eval/loss")
    assert not any(own_folder(run).dir.glob("checkpoints/*"))


def test_a_frozen_follower_holds_nothing_up_and_names_what_it_missed(tmp_path, shared_run):
    job = [key for key in PLAIN if "save_every" not in key]
    job += ["evaluator=none", "checkpointer.keep_every=30"]
    run, marker = Run(tmp_path / "run", *job, "checkpointer.keep=1"), tmp_path / "frozen"
    run.train(**stop_at(5))
    freezes = Fault("SIGSTOP", "evaluation", 2, marker=str(marker))
    with following(run, env=freezes.environment()) as follower:
        follower.until(marker.exists)
        run.train()
        follower.popen.send_signal(signal.SIGCONT)
        follower.wait()
    assert run.checkpoints == [30, 40] and list(scores(run)) == [5, 30, 40]
    assert scores(run)[40] == shared_run(*PLAIN).result["metrics"]
    assert "Checkpoint 20 was gone before" in follower.output
    assert "Missed: 10, 20." in follower.output


PRUNED_WHILE_READ = """
import os, shutil, sys
from trainkeel.cli import evaluate

link = os.link

def link_and_prune(source, target):
    link(source, target)
    run, _, name = str(source).partition("/checkpoints/")
    if name in ("10/progress.msgpack", "20/manifest.json"):  # amid the files, and after the last
        shutil.move(f"{run}/checkpoints/{name[:2]}", f"{run}/.pruned-{name[:2]}")

os.link = link_and_prune
sys.exit(evaluate(sys.argv[1:], ["eval.py"]))
"""


def test_checkpoints_that_are_pruned_as_they_are_read_or_damaged(tmp_path, shared_run):
    whole = shared_run(*KEEP_ALL)
    run = whole.copy(tmp_path / "run")
    flip_a_bit(run.dir / "checkpoints/30")
    output = python("-c", PRUNED_WHILE_READ, f"run.dir={run.dir}", "follow=true").output
    assert {step: row["eval/loss"] for step, row in scores(run).items()} == whole.curve("eval/loss")
    assert "Checkpoint 10 was deleted as it was read" in output
    assert "Checkpoint 30 is damaged" in output and "Missed: 10, 30." in output


def test_it_continues_after_a_kill_and_ends_as_the_job_did(tmp_path):
    run = Run(tmp_path / "run", *KEEP_ALL)
    with run.start(fault=Fault("hang", "step", 25)) as job:
        job.until(lambda: 20 in run.checkpoints)
        with following(run, IMPATIENT, "logger=csv") as first:
            first.until(lambda: 20 in scores(run))
            assert "already writing" in run.eval("follow=true", code=2).output
            time.sleep(0.6)
            assert first.code is None  # the job is silent, but holds its lock
    output = run.eval("follow=true", IMPATIENT, code=1).output
    assert "has died: it was killed" in output and "eval/loss" not in output
    assert run.result["status"] == "running"

    run.train(**stop_at(33))
    output = run.eval("follow=true", IMPATIENT, "logger=csv", code=75).output
    assert [line.split()[1] for line in output.splitlines() if "eval/loss" in line] == ["30", "33"]
    assert readers.csv_numbers(own_folder(run).dir) == readers.numbers(own_folder(run).rows)
    run.train(code=1, fault=Fault("raise", "step", 36))
    assert "died: OSError: planted" in run.eval("follow=true", IMPATIENT, code=1).output

    run.eval("follow=true", IMPATIENT, "evaluator.max_examples=9", code=1)
    counts = [c.values[0] for k, c in read_run(run.dir).curves.items() if "/eval/examples" in k]
    assert sorted(counts) == [9, 360]


@pytest.mark.parametrize("is_live", [True, False])
def test_a_run_that_goes_back_loses_the_later_scores(is_live, tmp_path):
    run = Run(tmp_path / "run", *KEEP_ALL)
    run.train(**stop_at(25))
    with following(run, "logger=csv") as follower:
        follower.until(lambda: 25 in scores(run))
        before = scores(run)
        if not is_live:
            follower.popen.terminate()
            follower.wait(75)
        for step in (20, 25):
            flip_a_bit(run.dir / f"checkpoints/{step}")
        run.train("optimizer.lr=0.1", "run.allow_changes=[optimizer.lr]")
        if is_live:
            follower.wait()
        else:
            assert list(read_run(run.dir).curves["follow/eval/loss"].steps) == [10]
            run.eval("follow=true", "logger=csv")
    after = scores(run)
    assert list(after) == [10, 20, 30, 40] and after[10] == before[10] and after[20] != before[20]
    assert after[20]["eval/loss"] == run.curve("eval/loss")[20]
    assert readers.csv_numbers(own_folder(run).dir) == readers.numbers(own_folder(run).rows)


def test_it_waits_while_a_live_sweep_has_paused_the_job(tmp_path):
    keys = "optimizer.lr=0.01,1e-5", "sweep.prune_at=[20]", "hydra.sweep.subdir=${hydra.job.num}"
    run = Run(tmp_path / "0")
    with Sweep(tmp_path, *KEEP_ALL, *keys).start() as sweep:
        sweep.until(lambda: (tmp_path / "1/.lock").exists())
        workers = sweep.descendants()
        for worker in workers:
            worker.suspend()
        with following(run, "follow_timeout=2.5") as follower:
            follower.until(lambda: 20 in scores(run))
            time.sleep(3.5)
            assert follower.code is None and run.result["status"] == "preempted"
            for worker in workers:
                worker.resume()
            follower.wait()
        sweep.wait()
    assert list(scores(run)) == [10, 20, 30, 40]


def test_a_sweep_sends_a_paused_job_s_heartbeat_to_its_remote(tmp_path):
    jobs = []
    for status in ("preempted", "failed"):
        folder = make_run(tmp_path / status, status=status)
        (remote := folder / "remote").mkdir()
        config = {"run": {"remote": str(remote), "remote_timeout": 10}}
        jobs.append(runner.Planned([], ".", runner.Record(0, status, [], str(folder)), config))
    runner._show_life(jobs, on_remote=True)
    assert [path.parts[-3] for path in tmp_path.glob("*/remote/.heartbeat")] == ["preempted"]


def test_two_ranks_follow_a_remote_with_frozen_arrays(tmp_path):
    remote = f"run.remote=file://{tmp_path}/remote"
    run, copy = Run(tmp_path / "run", *KEEP_ALL, *FROZEN, remote), Run(tmp_path / "copy")
    with following(copy, remote, "cluster.processes=2") as follower:
        run.train(**stop_at(25))
        follower.until(lambda: 25 in scores(copy))
        run.train()
        follower.wait()
    assert list(scores(copy)) == [10, 20, 25, 30, 40] and not any(run.dir.glob("follow-*"))
    assert scores(copy)[40] == pytest.approx(run.result["metrics"])
    read = read_run(copy.dir)
    assert read.status == "finished" and {"train/loss", "follow/eval/loss"} <= read.curves.keys()


def test_it_stops_if_the_run_changes_what_is_scored_or_is_deleted(tmp_path):
    run = Run(tmp_path / "run", *KEEP_ALL)
    run.train(**stop_at(5))
    with following(run) as follower:
        follower.until(lambda: 5 in scores(run))
        run.train("model.dropout=0.3", "run.allow_changes=[model]", **stop_at(15))
        assert "another model.dropout" in follower.wait(1).output
    assert list(scores(run)) == [5]
    with following(run) as follower:
        follower.until(lambda: "step 15" in follower.output)
        shutil.move(run.dir, tmp_path / "moved")
        follower.wait(1)
    assert not run.dir.exists()


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_heartbeat_shows_life_where_no_lock_can_be_seen(is_remote, tmp_path, monkeypatch):
    """A process doesn't see its own locks, as a machine may not see another's."""
    from trainkeel.cluster import Peers
    from trainkeel.cluster.activity import Activity
    from trainkeel.remote.mirror import Mirror

    monkeypatch.setattr(run_folder, "SECONDS_BETWEEN_HEARTBEATS", 0.02)
    folder, url = run_folder.RunFolder(tmp_path / "run"), str(tmp_path / "remote")
    job = Followed(tmp_path / "copy", url, 0.4) if is_remote else Followed(folder.path, None, 0.4)

    def is_gone_after_a_while():
        job.is_gone()
        time.sleep(0.6)
        return job.is_gone()

    with undoing():
        folder.claim()
        Mirror(url, 10, folder, Peers(), Activity()).pull()
        assert not is_gone_after_a_while() and not is_gone_after_a_while()
    assert is_gone_after_a_while()


@pytest.mark.parametrize(
    "backend", [*backends(), pytest.param("kauldron", marks=pytest.mark.exhaustive)]
)
def test_each_step_has_its_own_weights_and_attributes(backend, tmp_path):
    more = ["model._target_=tests.resume.on_torch.fading", *blobs()] if backend == "torch" else []
    run = Run(tmp_path / "run", *tiny(backend), *more, "evaluator.every=10", "checkpointer.keep=9")
    run.train()
    run.eval("follow=true")
    assert own_folder(run).curves == {k: v for k, v in run.curves.items() if "eval/" in k[1]}


@pytest.mark.exhaustive
@needs("kauldron")
def test_a_kauldron_config_file(tmp_path):
    from tests.backends.kauldron.test_own_config import SAMPLE, SHORT

    run = Run(tmp_path / "run", *SAMPLE, *SHORT, "checkpointer.keep=9")
    run.train()
    run.eval("follow=true")
    assert list(scores(run)) == run.checkpoints
    assert own_folder(run).curve("eval/loss").items() > run.curve("eval/loss").items()


def test_refusals(tmp_path, shared_run):
    run = shared_run(*PLAIN)
    assert "scores every checkpoint" in run.eval("follow=true", "checkpoint=best", code=2).output
    assert "no effect" in run.eval("logger=csv", code=2).output
    assert "No run has begun" in Run(tmp_path / "a").eval("follow=true", IMPATIENT, code=2).output
    assert "isn't a run folder" in Run(run.dir / "logs").eval("follow=true", code=2).output
    assert not any(tmp_path.iterdir())


@pytest.mark.services
def test_wandb_gets_a_second_run_with_each_score_once(tmp_path):
    run = Run(tmp_path / "run", *KEEP_ALL)
    patient = ("logger=wandb", "logger.wandb.timeout=100")
    with serving() as server:
        env = server.environment(tmp_path) | {"WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.1"}
        run.train(**stop_at(25))
        run.eval("follow=true", IMPATIENT, *patient, env=env, code=75)
        assert [row["_step"] for row in server.rows] == [10, 20, 25]
        run.train()
        run.eval("follow=true", *patient, env=env)
        assert list(server.runs) == [f"{run.result['id']}-{own_folder(run).dir.name}"]
        assert readers.wandb_numbers(server.rows) == readers.numbers(own_folder(run).rows)
