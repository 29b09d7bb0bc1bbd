"""Arrays that don't change are written once, and `checkpointer.keep_every`."""

import json
import shutil

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.cluster.threads import on_ranks
from tests.harness import PLAIN, Run, backends, flip_a_bit, needs_backend, ranks, tiny
from tests.samples.frozen import FROZEN, Store
from trainkeel.base.errors import RunError
from trainkeel.base.faults import Fault
from trainkeel.cluster import Peers
from trainkeel.remote.location import Location
from trainkeel.run import frozen
from trainkeel.run.checkpoints import Checkpoints

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def stop_at(step):
    return {"code": 75, "fault": Fault("SIGTERM", "step", step)}


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def copies(folder, name="base"):
    return sorted(int(p.parents[1].name) for p in folder.glob(f"checkpoints/*/state/{name}.npy"))


class Saving:
    """One process's checkpoints of a state in which only the named arrays change."""

    def __init__(self, folder, keep=2):
        self.state = {"base": np.arange(900.0), "layer": np.arange(100.0), "head": np.zeros(9)}
        self.checkpoints = Checkpoints(folder, Store(), Peers(), keep)
        self.checkpoints.watch_for_frozen(0, self.state)

    def save(self, step, *changing):
        self.state |= {name: self.state[name] + 1 for name in ("head", *changing)}
        self.checkpoints.save(step, self.state, {}, None)
        self.checkpoints.wait()
        assert self.checkpoints.latest_valid() == (step, {})
        np.testing.assert_equal(self.checkpoints.restore(step, self.state), self.state)


@pytest.fixture
def saving(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    return Saving(tmp_path / "run")


def test_arrays_freeze_and_thaw(saving, tmp_path):
    for step in range(1, 6):
        saving.save(step)
    assert (saving.checkpoints.steps(), copies(tmp_path / "run")) == ([5, 4, 2, 1], [1, 2])
    saving.save(6, "layer")
    assert (copies(tmp_path / "run"), copies(tmp_path / "run", "layer")) == ([1, 2], [1, 2, 6])
    saving.save(7, "base")
    assert saving.checkpoints.steps() == [7, 6, 2, 1]
    saving.save(8, "base")
    assert saving.checkpoints.steps() == [8, 7]
    for step in range(9, 13):
        saving.save(step)
    assert (saving.checkpoints.steps(), copies(tmp_path / "run")) == ([12, 11, 10, 9], [9, 10])


def test_a_change_of_one_entry_anywhere_is_saved(saving, tmp_path):
    saving.save(1), saving.save(2), saving.save(3)
    saving.state["base"][-1] = -1
    saving.save(4)
    assert copies(tmp_path / "run") == [1, 2, 4]


def damage(path, how):
    path.unlink() if how == "delete" else path.write_bytes(b"x" * path.stat().st_size)


@pytest.mark.parametrize("how", ["delete", "overwrite"])
@pytest.mark.parametrize("name", ["state/base.npy", "manifest.json", "frozen.json"])
@pytest.mark.parametrize("resumed", [False, True])
def test_no_one_file_costs_the_run_and_the_lost_copy_is_replaced(
    how, name, resumed, saving, tmp_path
):
    for step in range(1, 5):
        saving.save(step)
    damage(saving.checkpoints.path(2) / name, how)
    if resumed:
        saving.checkpoints = Checkpoints(tmp_path / "run", Store(), Peers(), 2)
        assert saving.checkpoints.latest_valid() == (4, {})
        saving.checkpoints.watch_for_frozen(4, saving.checkpoints.restore(4, saving.state))
    saving.save(5)
    damage(saving.checkpoints.path(1) / name, how)
    for step in range(6, 9):
        saving.save(step)
    assert saving.checkpoints.steps() == [8, 7, 6, 5]


def test_a_single_holder_needs_only_its_arrays_and_no_other_stands_in(saving, tmp_path):
    one, other = Saving(tmp_path / "one", keep=1), Saving(tmp_path / "other")
    other.state["base"][-1] = -1
    one.save(1), one.save(2), other.save(1)
    damage(one.checkpoints.path(1) / "progress.msgpack", "overwrite")
    assert copies(tmp_path / "one") == [1] and one.checkpoints.damage(2) is None
    shutil.copytree(other.checkpoints.path(1), one.checkpoints.path(1), dirs_exist_ok=True)
    assert one.checkpoints.damage(1) is None
    assert "now holds other arrays" in one.checkpoints.damage(2)


def test_a_copied_checkpoint_is_whole_without_its_run(saving, tmp_path):
    for step in range(1, 5):
        saving.save(step)
    saving.checkpoints.write_witness(4, {"batch": "abc"})
    saving.checkpoints.wait()
    copy = Checkpoints(tmp_path / "copy", Store(), Peers())
    flip_a_bit(saving.checkpoints.path(2))
    copy.copy_from(saving.checkpoints, 4)
    flip_a_bit(saving.checkpoints.path(1))
    with pytest.raises(RunError, match=r"base\.npy has the wrong checksum"):
        copy.copy_from(saving.checkpoints, 3)
    shutil.rmtree(tmp_path / "run")
    assert (copy.steps(committed=False), copy.latest_valid()) == ([4, 1], (4, {}))
    np.testing.assert_equal(copy.restore(4, saving.state), saving.state)
    assert (copy.read_witness(4), copy.read_witness(1)) == ({"batch": "abc"}, None)


def test_a_change_in_one_ranks_shard_counts_on_all():
    def records(peers):
        def shards(last):
            part = np.r_[np.zeros(99), last if peers.rank == 2 else 0]
            return {"a": (2400, {str(peers.rank): part}), "b": (2400, {"": np.ones(300)})}

        finder = frozen.Finder(peers, shards(0), frozen.Frozen(0, {}), copies=1)
        found = [finder.at_save(step, shards(step // 3), [1][: step - 1]) for step in (1, 2, 3)]
        found.append(finder.at_save(4, shards(1), intact=[] if peers.rank == 1 else [3]))
        return [record.checkpoint for record in found]

    assert on_ranks(3, records) == [[1, 1, 3, 4]] * 3


def test_remote_objects_are_deleted_in_batches_after_the_manifest(monkeypatch, tmp_path):
    remote, calls = Location(f"memory://{tmp_path.name}"), []
    for name in ["manifest.json", "state/w[0]", *(f"state/{n}" for n in range(1500))]:
        MemoryFileSystem().pipe_file(f"{tmp_path.name}/checkpoints/1/{name}", b"x")
    remote.upload("checkpoints/10/manifest.json", b"x")
    call = remote._call
    monkeypatch.setattr(remote, "_call", lambda *a, **k: calls.append(a) or call(*a, **k))
    remote.remove_checkpoint(1)
    first, *others = [args[1] for args in calls if args[0].startswith("rm")]
    assert first.endswith("/manifest.json") and len(others) <= 4
    assert remote.files("checkpoints") == ["checkpoints/10/manifest.json"]
    MemoryFileSystem().rm(tmp_path.name, recursive=True)


@slow
def test_kept_steps_stay_here_and_on_the_remote_when_the_key_changes(tmp_path, shared_run):
    remote = Run(tmp_path / "remote")
    run = Run(tmp_path / "run", *PLAIN, "checkpointer.keep=1", f"run.remote={remote.dir}")
    run.train("checkpointer.keep_every=9", "train.monitor_mode=max", **stop_at(23))
    assert remote.checkpoints == [9, 18, 20, 23]  # 20 is the best
    run.train("checkpointer.keep_every=16", "train.monitor_mode=max")
    assert remote.checkpoints == [9, 18, 20, 32, 40]
    assert set(run.checkpoints) - {23, 30} == {9, 18, 20, 32, 40}  # those may have been uploading
    assert run.curves == shared_run(*PLAIN).curves


@slow
def test_the_remote_gets_them_once_and_repairs_a_damaged_copy(tmp_path, shared_run):
    remote, job = Run(tmp_path / "remote"), (*PLAIN, *FROZEN, "checkpointer.keep=1")
    run = Run(tmp_path / "run", *job, f"run.remote={remote.dir}")
    run.train(**stop_at(25))
    shutil.rmtree(run.dir)
    run.train(**stop_at(33))
    flip_a_bit(run.dir / "checkpoints/10")
    alone = Run(shutil.copytree(run.dir, tmp_path / "alone"), *job)
    output = alone.train(code=1).output
    assert "frozen arrays are in checkpoint 10: state/base.npy has the wrong checksum" in output
    assert alone.checkpoints == run.checkpoints

    run.train()
    assert [attempt["from_step"] for attempt in run.attempts] == [0, 25, 33]
    assert copies(run.dir) == copies(remote.dir) == [10] and 30 not in remote.checkpoints
    remote.assert_equals(shared_run(*job))
    found = Run(tmp_path / "elsewhere").evaluated(f"run.remote={remote.dir}")
    assert found["metrics"]["eval/loss"] == run.curve("eval/loss")[40]


@slow
@exhaustive
def test_work_that_gives_way_to_the_remotes_takes_its_frozen_arrays_along(tmp_path, shared_run):
    a, b = (Run(tmp_path / name, *PLAIN, *FROZEN, f"run.remote={tmp_path}/r") for name in "ab")
    a.train(**stop_at(12))
    a.train("run.remote=null", **stop_at(14))
    b.train(**stop_at(25))
    a.train()
    shelved = Run(a.dir / "set_aside/diverged-1", *PLAIN, *FROZEN)
    shelved.train()
    assert shelved.attempts[-1]["from_step"] == 14
    for run in (a, shelved):
        run.assert_equals(shared_run(*PLAIN, *FROZEN))


@slow
@exhaustive
def test_ranks_that_share_no_disk(tmp_path, shared_run):
    remote, job = Run(tmp_path / "remote"), (*PLAIN, *FROZEN, "checkpointer.keep=1")
    nodes = [Run(tmp_path / name, *job, f"run.remote={remote.dir}") for name in "ab"]
    commands = [node.command("+task.pause=0.05") for node in nodes]
    with ranks(commands, Fault("SIGTERM", "step", 25, rank=1).environment()) as processes:
        [process.wait(75) for process in processes]
    shutil.rmtree(nodes[1].dir)
    with ranks(commands) as processes:
        [process.wait() for process in processes]
    assert copies(remote.dir) == [10] and nodes[0].attempts[1]["from_step"] >= 25
    remote.assert_equals(shared_run(*job, "cluster.processes=2"))


KAULDRON = pytest.param("kauldron", marks=[needs_backend("kauldron"), exhaustive])
FROZEN_BODY = ("model.hidden=[512,256]", "checkpointer.keep=2")
FROZEN_BODY += ("+optimizer.groups.body.match=layers.*", "+optimizer.groups.body.frozen=true")


def holder(run, step):
    return json.loads((run.dir / f"checkpoints/{step}/frozen.json").read_text())["checkpoint"]


@slow
@pytest.mark.parametrize("backend", [*backends(), KAULDRON])
def test_a_frozen_body_is_written_once_and_a_copy_resumes_exactly(backend, tmp_path):
    job = (*tiny(backend), *FROZEN_BODY)
    whole = Run(tmp_path / "whole", *job)
    whole.train()
    run = whole.copy(tmp_path / "copy")
    shutil.rmtree(whole.dir / "checkpoints"), shutil.rmtree(run.dir / "checkpoints/40")
    (run.dir / "result.json").write_text('{"format": 1, "status": "failed"}')
    run.train()
    assert run.attempts[-1]["from_step"] == 30
    run.assert_equals(whole)
    weights = (run.dir / "model.safetensors").stat().st_size
    assert size(run.dir / "checkpoints/40") < weights / 5 < size(run.dir / "checkpoints/10") / 5
    assert size(run.dir / "checkpoints") < 2.6 * weights


@slow
@exhaustive
@pytest.mark.parametrize("backend", backends())
def test_other_process_counts_and_a_thaw(backend, tmp_path, shared_run):
    job = (*tiny(backend), *FROZEN_BODY, "model.dropout=0")
    run, sharded = Run(tmp_path / "run", *job), ("cluster.processes=2", "cluster.sharding=fsdp")
    run.train(*sharded, **stop_at(13))
    run.train(*sharded, **stop_at(22))
    assert {holder(run, step) for step in run.checkpoints} == {10, 13}
    run.train()
    assert holder(run, 30) == 30  # shards of another shape have other checksums
    expected = shared_run(*job).curve("eval/loss")
    assert run.curve("eval/loss") == pytest.approx(expected, rel=1e-4)
    assert run.evaluated(*sharded)["metrics"]["eval/loss"] == pytest.approx(expected[40], rel=1e-4)

    thaw = "optimizer.groups.body.frozen=false", "run.allow_changes=[optimizer.groups,train.steps]"
    run.train(*thaw, "train.steps=70")
    assert size(run.dir / "checkpoints/70") > (run.dir / "model.safetensors").stat().st_size
    assert run.evaluated()["metrics"]["eval/loss"] == run.curve("eval/loss")[70]
