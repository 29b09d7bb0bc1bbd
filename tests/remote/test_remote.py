"""`run.remote`, with a folder as the remote. tests/services has the same on a real S3 server."""

import json
import shutil

import pytest

from tests.harness import PLAIN, Run, backends, flip_a_bit, python, ranks, tiny
from tests.run.test_final_sets import SMALL_STEPS, assert_scored_once_on_the_best
from tests.run.test_frozen import size
from trainkeel.base.faults import Fault
from trainkeel.remote.location import Location

pytestmark = pytest.mark.slow


@pytest.fixture
def remote(tmp_path):
    return Run(tmp_path / "remote")


@pytest.fixture
def run(tmp_path, remote):
    return Run(tmp_path / "run", *PLAIN, f"run.remote=file://{remote.dir}")


def test_a_half_finished_upload_is_no_checkpoint(run, remote, shared_run):
    remote.dir.mkdir()
    (remote.dir / "notes.txt").write_text("not the run's")
    run.train("checkpointer.keep=4", code=-9, fault=Fault("SIGKILL", "upload", 30))
    assert remote.checkpoints == [10, 20] and (remote.dir / "checkpoints/30").is_dir()
    shutil.rmtree(run.dir)
    run.train("checkpointer.keep=1")
    assert run.attempts[1]["from_step"] == 20
    run.assert_equals(shared_run(*PLAIN))
    remote.assert_equals(run)
    assert {path.name for path in (remote.dir / "checkpoints").iterdir()} <= {"20", "40"}
    assert (remote.dir / "notes.txt").exists()
    assert remote.log().count("Run folder") >= 1


def test_a_damaged_remote_checkpoint_is_set_aside(run, remote, shared_run):
    run.train(code=75, fault=Fault("SIGTERM", "step", 25))
    assert remote.result["status"] == "preempted"
    shutil.rmtree(run.dir)
    flip_a_bit(remote.dir / "checkpoints/25")
    assert "wrong checksum" in run.train().output
    assert run.attempts[1]["from_step"] == 20
    assert list(remote.dir.glob("set_aside/25-damaged-*/manifest.json"))
    remote.assert_equals(shared_run(*PLAIN))


def test_a_run_doesnt_finish_until_its_last_upload_has(run, remote, shared_run):
    remote.dir.mkdir()
    (remote.dir / "checkpoints").touch()  # so that every upload of a checkpoint fails
    output = run.train("run.remote_timeout=1", code=1).output
    assert "retrying" in output and "the last upload" in run.result["error"]["message"]
    assert run.checkpoints[-1] == 40 and remote.result["status"] == "running"
    (remote.dir / "checkpoints").unlink()
    run.train()
    assert remote.checkpoints == [20, 30, 40]
    remote.assert_equals(shared_run(*PLAIN))


def test_ranks_need_no_shared_disk(remote, shared_run, tmp_path):
    nodes = [Run(tmp_path / name, *PLAIN, f"run.remote={remote.dir}") for name in "ab"]
    commands = [node.command() for node in nodes]
    with ranks(commands, Fault("SIGTERM", "step", 15, rank=1).environment()) as processes:
        [process.wait(75) for process in processes]
    shutil.rmtree(nodes[1].dir)
    with ranks(commands) as processes:
        [process.wait() for process in processes]
    assert nodes[0].attempts[1]["from_step"] >= 15
    remote.assert_equals(shared_run(*PLAIN, "cluster.processes=2"))
    assert remote.log(rank=1).count("Got SIGTERM") == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", backends())
def test_a_disk_gets_only_its_shards_until_the_layout_changes(backend, remote, tmp_path):
    job = *tiny(backend), "model.hidden=[512,512]", "checkpointer.keep=9"
    nodes = [Run(tmp_path / name, *job, f"run.remote={remote.dir}") for name in "ab"]

    def train(sharding, until):
        """On empty disks. Returns the share of the checkpoint that each downloaded."""
        step = max(remote.checkpoints, default=0)
        for node in nodes:
            shutil.rmtree(node.dir, ignore_errors=True)
        commands = [node.command(f"cluster.sharding={sharding}") for node in nodes]
        with ranks(commands, Fault("SIGTERM", "step", until).environment()) as processes:
            [process.wait(None) for process in processes]
            assert {process.code for process in processes} in ({0}, {75}), processes[0].output
        assert nodes[0].attempts[-1]["from_step"] == step
        whole, *own = (size(run.dir / f"checkpoints/{step}") for run in (remote, *nodes))
        return [part / (whole or 1) for part in own]

    train("fsdp", 3)
    assert all(0.45 < share < 0.55 for share in train("fsdp", max(remote.checkpoints) + 1))
    assert all(share > 0.95 for share in train("replicated", 40))


def test_ranks_with_no_shared_disk_score_the_final_sets_on_the_best_step(remote, tmp_path):
    nodes = [Run(tmp_path / name, *SMALL_STEPS, f"run.remote={remote.dir}") for name in "ab"]
    with ranks([node.command() for node in nodes]) as processes:
        [process.wait() for process in processes]
    assert_scored_once_on_the_best(nodes[0])


class CutsRankOneOff:
    def on_start(self, run):
        def upload(*_):
            raise ConnectionError

        if run.rank == 1:
            Location.upload = upload


def test_one_rank_that_cant_upload_ends_the_run(run, remote):
    hook = f"+hooks.cut._target_={__name__}.CutsRankOneOff"
    with run.start("cluster.processes=2", "run.remote_timeout=1", hook) as job:
        job.wait(1, deadline=60)
    assert run.result["error"]["rank"] == 1
    assert "the last upload" in run.result["error"]["message"]
    assert remote.result["status"] == "running"


def test_one_runs_remote_is_never_taken_for_anothers(run, remote, tmp_path):
    def from_the_remote():
        env = {"TRAINKEEL_CACHE": str(tmp_path / "cache")}
        python("eval.py", f"run.remote={remote.dir}", f"output={tmp_path}/out.json", env=env)
        return json.loads((tmp_path / "out.json").read_text())["metrics"]["eval/loss"]

    run.train("train.steps=20")
    assert from_the_remote() == run.curve("eval/loss")[20]
    shutil.rmtree(remote.dir)
    second = Run(tmp_path / "second", *run.overrides, "seed=1")
    second.train("train.steps=20")
    assert from_the_remote() == second.curve("eval/loss")[20] != run.curve("eval/loss")[20]

    second.train("run.allow_changes=[train.steps]")
    assert "different runs" in run.eval().output
    assert max(run.checkpoints) == 20
    before = remote.files()
    assert "different runs" in run.train("train.steps=20", code=2).output
    assert remote.files() == before


def test_eval_py_reads_the_exports_of_a_run_without_checkpoints(run, remote, tmp_path):
    run.train("checkpointer.store=null")
    found = Run(tmp_path / "elsewhere").evaluated(f"run.remote={remote.dir}")
    assert found["metrics"]["eval/loss"] == run.curve("eval/loss")[40]


def test_a_run_folder_isnt_its_own_remote(run):
    assert "folder itself" in run.train(f"run.remote={run.dir}/", code=2).output
    assert not run.dir.exists()
