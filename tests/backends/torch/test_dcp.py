import os
import pickle
import weakref
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from tests.backends.counting import calls_in_all_threads  # noqa: E402
from tests.harness import ranks  # noqa: E402
from trainkeel.backends.torch import sync, verify  # noqa: E402
from trainkeel.backends.torch.dcp import DcpStore, _join, _overlapping  # noqa: E402
from trainkeel.backends.torch.private import new_stager  # noqa: E402
from trainkeel.backends.torch.state_arrays import TorchArrays  # noqa: E402
from trainkeel.base.errors import RunError, UsageError  # noqa: E402
from trainkeel.run import manifest  # noqa: E402


def make_state(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {
        "model": model,
        "adam": optimizer,
        "lr": scheduler,
        "ema": torch.rand(2),
        "seen": [seed],
    }


def test_any_mix_of_entries_comes_back(tmp_path):
    saved = make_state(0)
    saved["model"](torch.ones(3)).sum().backward()
    saved["adam"].step(), saved["lr"].step()
    assert set(DcpStore().save(saved, tmp_path)()) == set(tmp_path.iterdir())
    found = DcpStore().restore(make_state(1), tmp_path)
    assert found["seen"] == [0] and found["lr"].state_dict() == saved["lr"].state_dict()
    assert found["adam"].param_groups[0]["lr"] == pytest.approx(1e-4)

    def tensors(state):
        return [state["model"].state_dict(), state["adam"].state_dict()["state"], state["ema"]]

    torch.testing.assert_close(tensors(found), tensors(saved), rtol=0, atol=0)


def test_entries_come_back_in_the_shape_and_type_that_steps_gave_them(tmp_path):
    saved = {"mean": torch.tensor(0.25), "queue": torch.arange(3.0), "last": torch.ones(2)}
    DcpStore().save(saved | {"own": torch.ones(1)}, tmp_path)()
    own = torch.zeros(1, requires_grad=True)
    made = {"mean": torch.tensor(0), "queue": torch.zeros(0), "last": None, "own": own}
    found = DcpStore().restore(made, tmp_path)
    assert found.pop("own") is own and own.item() == 1
    torch.testing.assert_close(found, saved, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["a resume", "taking a step back"])
def test_tensors_that_are_expanded_or_have_grown_come_back(way, tmp_path):
    def made():
        model, base = torch.nn.Module(), torch.zeros(3)
        for name in ("tiled", "replaced"):
            model.register_buffer(name, torch.zeros(3).expand(2, 3))
        model.register_buffer("queue", torch.zeros(1))
        model.register_buffer("late", None)
        return {"model": model, "base": base, "view": base.expand(2, 3)}

    def step(state):
        model = state["model"]
        state["base"].add_(1), model.tiled[0].add_(2), model.queue.resize_(len(model.queue) + 1)
        model.replaced, model.late = torch.rand(2, 3), model.queue.uniform_().clone()

    def values(state):
        return {
            k: t.clone() for k, t in (state | state["model"].state_dict()).items() if k != "model"
        }

    step(state := made())
    expected = values(state)
    if way == "a resume":
        DcpStore().save(state, tmp_path)()
        found = DcpStore().restore(made(), tmp_path)
    else:
        restore = verify.snapshot(state)
        step(state)
        found = restore(state)
    torch.testing.assert_close(values(found), expected, rtol=0, atol=0)
    assert found["view"].data_ptr() == found["base"].data_ptr()


def test_a_buffer_that_has_been_read_can_still_be_resized(tmp_path):
    (model := torch.nn.Module()).register_buffer("scale", torch.ones(1))
    sync.checksum(model.scale), dict(TorchArrays(None).weights({"model": model}))
    DcpStore().save({"model": model}, tmp_path)()
    assert len(model.scale.resize_(99)) == 99


def test_a_buffer_is_not_cast_in_silence(tmp_path):
    def state(mean):
        (model := torch.nn.Module()).register_buffer("mean", torch.tensor(mean))
        return {"model": model}

    DcpStore().save(state(0.25), tmp_path)()
    with pytest.raises(UsageError, match=r"model\.mean as torch\.float32"):
        DcpStore().restore(state(0), tmp_path)


def test_loading_runs_no_code_from_the_checkpoint(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    DcpStore().save(make_state(0), tmp_path)()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(RunError, match="mkdir, and was refused"):
        DcpStore().restore(make_state(1), tmp_path)
    assert not (tmp_path / "ran").exists()


def odd_tensors():
    table = torch.arange(24.0).reshape(4, 6)
    return {
        "view": table[1:3, ::2],
        "transposed": table.t(),
        "expanded": torch.ones(1).expand(5),
        "as_long_as_its_base": torch.arange(5.0)[:1].expand(5),
        "with_an_offset": torch.arange(5.0)[2:3].expand(5),
        "channels_last": table.reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        "negative": torch.tensor([1 + 2j]).conj().imag,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2),
        "half": table.bfloat16(),
        "flags": table > 7,
        "conjugate": torch.tensor([1 + 2j]).conj(),
    }


def test_dcp_reads_what_we_write_and_we_read_what_it_writes(tmp_path):
    import torch.distributed.checkpoint as dcp

    saved = odd_tensors()

    def blank():
        return {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in saved.items()}

    DcpStore().save(saved, tmp_path / "ours")()
    dcp.load(found := blank(), checkpoint_id=tmp_path / "ours", no_dist=True)
    torch.testing.assert_close(found, saved, rtol=0, atol=0)
    dcp.save(saved, checkpoint_id=tmp_path / "theirs", no_dist=True)
    (tmp_path / "ours/skeleton.msgpack").rename(tmp_path / "theirs/skeleton.msgpack")
    found = DcpStore().restore(blank(), tmp_path / "theirs")
    torch.testing.assert_close(found, saved, rtol=0, atol=0)


def test_each_save_holds_the_values_of_its_own_moment(tmp_path):
    store, state = DcpStore(pinned_host_transfer=True), {"a": torch.zeros(3), "b": torch.zeros(1)}
    for step in (1, 2, 3):
        state["a"].fill_(step)
        state["b"] = torch.ones(step, dtype=torch.int8 if step == 3 else None)
        expected = {name: tensor.clone() for name, tensor in state.items()}
        finish = store.save(state, tmp_path / str(step))
        state["a"].fill_(-1), state["b"].fill_(-1)
        written = finish()
        assert written == manifest.describe_files(written)
        found = store.restore({"a": torch.zeros(3), "b": None}, tmp_path / str(step))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_host_buffers_are_reused_until_their_tensors_are_frozen_or_resized():
    store, state = DcpStore(), {"a": torch.ones(3), "b": torch.ones(4)}

    def buffers(*names):
        copies = store._stage({name: state[name].detach() for name in names})
        torch.testing.assert_close(copies, {name: state[name] for name in names}, rtol=0, atol=0)
        return {name: weakref.ref(copy.untyped_storage()) for name, copy in copies.items()}

    first = buffers("a", "b")
    state["a"].fill_(2)
    assert all(now() is first[name]() is not None for name, now in buffers("a", "b").items())
    second = buffers("a")
    assert first["b"]() is None
    state["a"].resize_(50).fill_(3)
    assert buffers("a")["a"]().nbytes() == 200 and second["a"]() is None


def test_the_stager_is_not_given_what_it_would_copy_wrongly_or_wastefully():
    given = {"conjugate": torch.tensor([1 + 2j]).conj(), "view": torch.zeros(1000)[:1]}
    theirs, ours = new_stager(False).stage(given), DcpStore()._stage(given)
    assert (theirs["conjugate"].item(), theirs["view"].untyped_storage().nbytes()) == (1 + 2j, 4000)
    assert (ours["conjugate"].item(), ours["view"].untyped_storage().nbytes()) == (1 - 2j, 4)


def test_our_writer_leaves_more_of_the_gil_to_the_loop_than_dcps(tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {f"w{number}": torch.zeros(5) for number in range(100)}
    ours = calls_in_all_threads(DcpStore().save(state, tmp_path / "ours"))
    theirs = calls_in_all_threads(lambda: dcp.save(state, checkpoint_id=tmp_path, no_dist=True))
    assert 8 * ours < theirs


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named(tmp_path):
    (tmp_path / "__0_0.distcp").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        DcpStore().save({"a": torch.zeros(10**5)}, tmp_path)()


def test_a_rank_is_told_of_just_the_chunks_that_it_overlaps():
    rng = np.random.default_rng(0)
    for _ in range(200):
        rows, columns = ([0, *np.sort(rng.integers(0, 13, rng.integers(4))), 12] for _ in "xy")
        owner, chunks = np.zeros((12, 12), int), []
        for (top, bottom), (left, right) in product(pairwise(rows), pairwise(columns)):
            owner[top:bottom, left:right] = len(chunks)
            chunks.append(([top, left], [bottom - top, right - left], len(chunks)))
        (top, bottom), (left, right) = np.sort(rng.integers(0, 13, (2, 2)))
        found = _overlapping(chunks, [top, left], [bottom - top, right - left])
        assert sorted(c[2] for c in found) == sorted(set(owner[top:bottom, left:right].flat))


def test_a_tensor_that_no_rank_wrote_in_full_is_refused():
    half = {"w": [([0], [2], "__0_0.distcp", 0, 9)]}
    with pytest.raises(RunError, match="the whole of w"):
        _join({"w": ["float32", [4]]}, [half, half])


@pytest.mark.slow
def test_four_ranks_reshard_and_train_with_hybrid_sharding(tmp_path):
    script = Path(__file__).with_name("four_ranks.py")
    with ranks([[script, tmp_path]] * 4, preload="torch") as processes:
        [process.wait() for process in processes]
