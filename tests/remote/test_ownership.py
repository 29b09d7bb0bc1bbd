"""A job writes only to the run that it owns, and no copy overwrites a newer one."""

import shutil
import signal

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from tests.harness import PLAIN, Run, backends, flip_a_bit, tiny
from tests.sweep.sweeping import frozen
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow


def stop_at(step):
    return {"code": 75, "fault": Fault("SIGTERM", "step", step)}


def is_frozen(job):
    return frozen([psutil.Process(job.popen.pid)])


@pytest.fixture
def places(tmp_path):
    """Two machines' folders, and their remote."""
    url = f"run.remote=file://{tmp_path}/remote"
    return (
        Run(tmp_path / "a", *PLAIN, url),
        Run(tmp_path / "b", *PLAIN, url),
        Run(tmp_path / "remote"),
    )


@pytest.mark.parametrize("replaced", [False, True])
def test_a_job_whose_folder_has_gone_writes_nothing_more(replaced, shared_run, tmp_path):
    run = Run(tmp_path / "run", *PLAIN)
    with run.start(fault=Fault("SIGSTOP", "step", 5)) as job:
        job.until(lambda: is_frozen(job))
        shutil.rmtree(run.dir)
        before = shared_run(*PLAIN).copy(run.dir).files() if replaced else {}
        job.popen.send_signal(signal.SIGCONT)
        assert "deleted, moved or taken" in job.wait(1).output and "Traceback" not in job.output
    assert run.files() == before and run.dir.exists() == replaced


def test_a_copy_gets_its_own_id_and_a_renamed_run_keeps_its(tmp_path):
    run = Run(tmp_path / "run", *PLAIN)
    run.train(**stop_at(12))
    first, copy = run.result["id"], run.copy(tmp_path / "copy")
    moved = Run(run.dir.rename(tmp_path / "moved"), *PLAIN)
    copy.train(), moved.train()
    assert moved.result["id"] == copy.result["parent"]["id"] == first != copy.result["id"]
    copy.assert_equals(moved)


def test_the_exports_follow_a_run_that_goes_back(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, "schedule=constant", "checkpointer.keep=9")
    run.train()
    assert run.result["best"]["step"] == 40
    flip_a_bit(run.dir / "checkpoints/40")
    run.train("train.steps=60", **stop_at(33))
    assert run.result["best"]["step"] == 20 and not (run.dir / "model.safetensors").exists()
    saved = np.load(run.dir / "checkpoints/20/state/model.npy")
    np.testing.assert_array_equal(load_file(run.dir / "best.safetensors")["kernel"], saved)
    run.train()
    assert (run.dir / "best.safetensors").read_bytes() == (
        run.dir / "best.safetensors.stale"
    ).read_bytes()


def test_a_diverged_folder_gives_way_and_loses_nothing(places, shared_run):
    a, b, remote = places
    a.train(**stop_at(12))
    a.train("run.remote=null", **stop_at(14))
    b.train(**stop_at(25))
    assert b.result["id"] == a.result["id"]
    assert "set_aside/diverged-1" in a.train().output
    assert a.attempts[-1]["from_step"] == 25
    assert Run(a.dir / "set_aside/diverged-1").checkpoints == [14]
    for run in (a, remote):
        run.assert_equals(shared_run(*PLAIN))
    assert remote.log().count("Got SIGTERM") == 3  # neither machine's log is lost


def test_a_diverged_folder_that_is_further_on_and_a_copy_are_refused(places, tmp_path):
    a, b, remote = places
    a.train(**stop_at(12))
    a.train("run.remote=null", **stop_at(35))
    b.train(**stop_at(15))
    before = a.files(), remote.files()
    assert "separate ways at step 12" in a.train(code=2).output
    assert "is a copy of" in b.copy(tmp_path / "copy").train(code=2).output
    assert (a.files(), remote.files()) == before


def test_a_job_stops_uploading_once_another_has_continued_its_run(places):
    a, b, remote = places
    with a.start("+task.pause=0.1") as job:
        job.until(lambda: remote.checkpoints)
        job.popen.send_signal(signal.SIGSTOP)
        b.train("+task.pause=0.1")
        before = remote.result, remote.rows, remote.checkpoints
        job.popen.send_signal(signal.SIGCONT)
        assert "another job has continued this run" in job.wait(1).output
    assert (remote.result, remote.rows, remote.checkpoints) == before


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", backends("jax", "torch", "kauldron"))
def test_making_the_best_weights_again_leaves_training_as_it_was(backend, shared_run, tmp_path):
    run = Run(tmp_path / "run", *tiny(backend))
    run.train(**stop_at(25))
    best = (run.dir / "best.safetensors").read_bytes()
    (run.dir / "best.safetensors").write_bytes(b"another file")
    assert "made again" in run.train(**stop_at(33)).output
    assert (run.dir / "best.safetensors").read_bytes() == best
    run.train()
    run.assert_equals(shared_run(*tiny(backend)))
