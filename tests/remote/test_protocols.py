"""The remote's protocols, with threads as ranks and a folder as the remote."""

import errno
import logging
import threading
from collections import Counter

import numpy as np
import pytest

from tests.cluster.threads import on_ranks
from tests.samples.frozen import Store
from trainkeel.base.errors import RunError, UsageError
from trainkeel.cluster import Peers
from trainkeel.remote.checkpoints import MirroredCheckpoints, ScatteredCheckpoints
from trainkeel.remote.location import Location
from trainkeel.remote.mirror import find_disk_owner
from trainkeel.remote.uploader import Uploader
from trainkeel.run.checkpoints import Checkpoints

SHARDS = 12


class Records:
    checkpoint = None

    def push(self, **fields):
        pass


class ShardStore:
    """A file for each of 12 numbers, which the ranks divide evenly, and one that all read."""

    def __init__(self, peers):
        self.rank, self.own = peers.rank, range(SHARDS)[peers.rank :: peers.size]

    def save(self, state, folder):
        files = {folder / f"shard{n}": state + n for n in self.own}
        files |= {} if self.rank else {folder / "common": state}
        folder.mkdir(parents=True, exist_ok=True)
        for path, number in files.items():
            path.write_text(str(number))
        return lambda: list(files)

    def is_fetched_on_demand(self, name):
        return name != "common"

    def restore(self, state, folder, fetch):
        fetch(paths := [folder / f"shard{n}" for n in self.own])
        return [int(path.read_text()) for path in (folder / "common", *paths)]


def mirrored(peers, folder, remote, kind=ScatteredCheckpoints):
    uploader = Uploader(remote.url, Records(), patience=30)
    local = Checkpoints(folder, ShardStore(peers), peers)
    return kind(local, remote, find_disk_owner(peers, folder), uploader), uploader


@pytest.mark.parametrize("disks", ["aaaa", "abcd", "abab", "abbb"])
def test_ranks_find_who_shares_their_disk(disks, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/.disk-of-a-killed-job").write_text("3")
    owners = on_ranks(4, lambda peers: find_disk_owner(peers, tmp_path / disks[peers.rank]))
    assert owners[0] == 0 and [disks[owner] for owner in owners] == list(disks)
    assert len(set(owners)) == len(set(disks)) and not list(tmp_path.glob("*/*"))


@pytest.fixture
def remote(tmp_path):
    """With a checkpoint that 6 ranks wrote, on 3 disks. It counts downloads."""
    remote = Location(f"file://{tmp_path}/remote")

    def save(peers):
        checkpoints, uploader = mirrored(peers, tmp_path / f"old{peers.rank // 2}", remote)
        uploader.start()
        checkpoints.save(1, 100, {"position": None}, None)
        checkpoints.write_witness(1, "seen")
        checkpoints.wait()
        uploader.finish()

    assert on_ranks(6, save) == [None] * 6
    remote.got, download = [], remote.download
    remote.download = lambda name, to: remote.got.append(to) or download(name, to)
    return remote


def resume(remote, folder, size):
    def restore(peers):
        checkpoints, _ = mirrored(peers, folder(peers.rank // 2), remote)
        step, damaged = checkpoints.latest_valid()
        assert damaged or step is None or checkpoints.read_witness(step) == "seen"
        return damaged or (checkpoints.read_progress(step), checkpoints.restore(step, None))

    return on_ranks(size, restore)


@pytest.mark.parametrize(("size", "most"), [(6, SHARDS), (4, 2 * SHARDS), (12, 2 * SHARDS)])
def test_a_disk_downloads_only_what_its_ranks_read(size, most, remote, tmp_path):
    found = resume(remote, lambda disk: tmp_path / f"new{disk}", size)
    numbers = [[100, *range(100, 100 + SHARDS)[rank::size]] for rank in range(size)]
    assert found == [({"position": None}, own) for own in numbers]
    assert len(set(remote.got)) == len(remote.got)
    counts = Counter(path.name.rstrip("0123456789") for path in remote.got)
    assert counts["shard"] <= most
    assert (counts["common"], counts["progress.msgpack"]) == (size // 2, 1)


def test_a_disk_keeps_what_it_has_unless_that_is_damaged(remote, tmp_path):
    (damaged := tmp_path / "old1/checkpoints/1/state/shard2").write_text("999")
    assert resume(remote, lambda disk: tmp_path / f"old{disk}", 6)[2][1] == [100, 102, 108]
    assert [path for path in remote.got if path.name != "common"] == [damaged]


@pytest.mark.parametrize("name", ["state/shard11", "state/common", "manifest.json"])
@pytest.mark.parametrize("gone", [False, True])
def test_all_ranks_hear_of_damage_in_any_share(name, gone, remote, tmp_path):
    path = tmp_path / "remote/checkpoints/1" / name
    path.unlink() if gone else path.write_text("999")
    found = resume(remote, lambda disk: tmp_path / f"new{disk}", 4)
    if gone and name == "manifest.json":
        assert not remote.steps() and not remote.got
    else:
        assert all(name in damaged[1] for damaged in found)


def test_uploads_dont_wait_for_pruning_and_late_pruning_spares_the_best(tmp_path):
    remote, release = Location(f"file://{tmp_path}/remote"), threading.Event()
    remove = remote.remove_checkpoint
    remote.remove_checkpoint = lambda step: release.wait(30) and remove(step)
    checkpoints, uploader = mirrored(Peers(), tmp_path / "run", remote, MirroredCheckpoints)
    uploader.start()
    for step, best in {1: None, 2: None, 3: None, 4: None, 5: 4, 6: 4}.items():
        checkpoints.save(step, 0, {}, best)
        checkpoints.wait()
        uploader.flush()
    assert remote.steps() == [6, 5, 4, 3, 2, 1]
    release.set()
    uploader.finish()
    assert remote.steps(committed=False) == [6, 4]


def test_frozen_arrays_that_the_remote_has_lost_are_written_again(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "1")
    remote, state = Location(f"file://{tmp_path}/remote"), {"base": np.arange(99.0)}
    uploader, local = Uploader("url", Records(), 30), Checkpoints(tmp_path / "a", Store(), Peers())
    checkpoints = MirroredCheckpoints(local, remote, 0, uploader)
    checkpoints.watch_for_frozen(0, state)
    uploader.start()
    for step in (1, 2, 3, 4):
        checkpoints.save(step, state, {}, None)
        checkpoints.write_witness(step, step)
        checkpoints.wait()
        uploader.flush()
        (tmp_path / "remote/checkpoints/1/state/base.npy").unlink(missing_ok=True)
    uploader.finish()
    fetched = Checkpoints(tmp_path / "b", Store(), Peers())
    assert MirroredCheckpoints(fetched, remote, 0, uploader).latest_valid() == (4, {})
    assert fetched.read_witness(4) == 4


@pytest.mark.parametrize("delayed", ["pipe_file", "mv"])
def test_a_write_in_flight_cant_land_once_another_job_has_taken_over(delayed, tmp_path):
    def take(name):
        remote = Location(f"file://{tmp_path}/remote", tmp_path / name)
        remote.claim(remote.read_owner(), f"the {name} attempt")
        remote.take_over()
        return remote

    def late(method, *args, **options):
        if method == delayed:
            take("new").upload("metrics.jsonl", b"new")
        return call(method, *args, **options)

    old = take("old")
    call, old._call = old._call, late
    with pytest.raises((RunError, FileNotFoundError)):
        old.upload("metrics.jsonl", b"old")
    assert old.read("metrics.jsonl") == b"new"
    assert sorted(old.names("")) == ["metrics.jsonl", "owner.json"]


def test_a_hung_upload_has_a_limit(tmp_path, monkeypatch):
    remote, release = Location(f"file://{tmp_path}"), threading.Event()
    monkeypatch.setattr(remote._fs, "pipe_file", lambda *_: release.wait(30))
    remote.timeout = 0.2
    with pytest.raises(TimeoutError, match="didn't answer within"):
        remote.upload("result.json", b"")
    release.set()


def failing_with(error, times):
    left = iter(range(times))

    def call(*args):
        if next(left, None) is not None:
            raise error
        return "done"

    return call


REFUSALS = [
    PermissionError("Access Denied"),
    FileNotFoundError("The specified bucket does not exist"),
    OSError(errno.EROFS, "Read-only file system"),
    OSError("Forbidden: b/bucket/o"),
]


@pytest.mark.parametrize("error", REFUSALS)
def test_a_refusal_is_reported_at_the_start_and_isnt_retried_for_ever(error, tmp_path):
    remote = Location(f"file://{tmp_path}")
    remote.upload = failing_with(error, 1)
    with pytest.raises(UsageError, match="the bucket exists"):
        remote.check_writable()
    with pytest.raises(RunError, match="has refused uploads"):
        Uploader("url", Records(), patience=0.1).retry(failing_with(error, 9))


def test_an_outage_and_a_brief_refusal_are_sat_out(tmp_path):
    remote = Location(f"file://{tmp_path}")
    remote.upload = failing_with(ConnectionError(), 1)
    remote.check_writable()
    assert Uploader("url", Records(), patience=0.1).retry(failing_with(OSError(), 2)) == "done"
    assert Uploader("url", Records(), patience=30).retry(failing_with(REFUSALS[0], 1)) == "done"


def test_pruning_that_fails_costs_only_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("trainkeel"), "propagate", True)
    uploader = Uploader("url", Records(), patience=30)
    uploader.start()
    uploader.tidy("prune", failing_with(REFUSALS[0], 1))
    uploader.finish()
    assert "Can't prune on url" in caplog.text
