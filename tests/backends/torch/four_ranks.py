"""What needs 2 x 2 ranks, in one launch: restoring in other layouts, and hybrid training."""

import shutil
import sys
from contextlib import nullcontext
from functools import partial
from itertools import count, islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.updates import torch_drawn
from tests.updates.torch_parts import Experts
from trainkeel.backends.torch import Descent, prepare, sync
from trainkeel.backends.torch import dcp as store
from trainkeel.backends.torch.dcp import SKELETON, DcpStore
from trainkeel.base.errors import RunError
from trainkeel.cluster import CollectiveError, assert_same
from trainkeel.cluster.placement import find_placement
from trainkeel.schedules import Constant
from trainkeel.stats import Loss
from trainkeel.task import Setup

torch.manual_seed(0)
SHARDED = {"a": torch.rand(7, 5), "b": torch.rand(6, 5), "one_row": torch.rand(1, 3)}
SGD = partial(torch.optim.SGD, lr=0.1)
WHOLE = {"c": torch.rand(9), "d": torch.rand(8), "step": torch.tensor(3)}


def placed(mesh, placements, fill=torch.clone):
    state = {k: distribute_tensor(fill(t), mesh, placements) for k, t in SHARDED.items()}
    return state | {name: fill(tensor) for name, tensor in WHOLE.items()}


def restore(saved, own, state):
    """Returns the names of the files that were fetched."""
    own.mkdir(parents=True)
    shutil.copy(saved / SKELETON, own)
    found = DcpStore().restore(
        state, own, fetch=lambda paths: [shutil.copy(saved / path.name, own) for path in paths]
    )
    whole = {name: sync.whole(tensor) for name, tensor in found.items()}
    torch.testing.assert_close(whole, SHARDED | WHOLE, rtol=0, atol=0)
    return {path.name for path in own.iterdir()} - {SKELETON}


def check_layouts(root):
    rank, square, line = dist.get_rank(), *(init_device_mesh("cpu", s) for s in [(2, 2), (4,)])
    hybrid = square, [Replicate(), Shard(0)]
    store.SMALL_BYTES = 16  # so that replicas take turns
    for limit in (2**20, 0):  # from a copy, and in place
        store.LARGEST_SHARE_COPIED_ON_CPU = limit
        saved, state = root / f"saved{limit}", placed(*hybrid)
        finish = DcpStore().save(state, saved)
        assert bool(list(saved.glob(f"__{rank}_*"))) == (limit == 0)
        for tensor in state.values():
            tensor.zero_()
        assert finish()
        dist.barrier()

        dcp.load(state, checkpoint_id=saved)
        torch.testing.assert_close(sync.whole(state["a"]), SHARDED["a"], rtol=0, atol=0)
        others = (line, [Shard(0)]), (line, [Shard(1)]), (square, [Replicate(), Replicate()])
        for number, layout in enumerate([hybrid, *others]):
            own = root / f"{limit}-{number}-{rank}"
            fetched = restore(saved, own, placed(*layout, torch.zeros_like))
            assert (".metadata" in fetched) == (rank == 0)
            if layout is hybrid:  # the other shard's ranks have files that this one doesn't need
                assert len(fetched - {".metadata"}) == len(list(saved.glob("*.distcp"))) - 2

    store.LARGEST_SHARE_COPIED_ON_CPU = 2**20
    (failed := root / "failed").joinpath("__2_0.distcp").mkdir(parents=True, exist_ok=True)
    finish = DcpStore().save(placed(*hybrid), failed)
    with pytest.raises(IsADirectoryError) if rank == 2 else nullcontext():
        finish()  # the others don't wait for it
    dist.barrier()

    # DCP can save with no pickled messages, but then doesn't restore onto another layout.
    dcp.save(placed(*hybrid), checkpoint_id=root / "by_rank", use_collectives=False)
    dcp.load(state := placed(line, [Shard(1)], torch.zeros_like), checkpoint_id=root / "by_rank")
    assert not torch.equal(sync.whole(state["a"]), SHARDED["a"])


def check_hybrid(runtime, root):
    """It trains as a plain loop and resumes exactly, and copies of a shard that drift are seen."""
    drawn = (torch_drawn.draw(seed, 4) for seed in count(3000))
    for case in islice((case for case in drawn if case.sharding == "hybrid"), 2):
        torch_drawn.check(case, runtime, DcpStore(), root / str(case.seed))

    setup = Setup(None, None, SGD, Constant(9), sharding="hybrid", shard_size=2)
    state = {"model": prepare(nn.Linear(4, 4), setup)}
    assert_same(runtime.peers, "the state", runtime.arrays.replica_checksums(state))
    sync.local(state["model"].bias.data)[0] += 1e-6 * (runtime.peers.rank == 3)
    with pytest.raises(CollectiveError, match=r"model\.bias"):
        assert_same(runtime.peers, "the state", runtime.arrays.replica_checksums(state))


def check_ranks_that_run_different_blocks():
    setup = Setup(None, None, SGD, Constant(9), sharding="fsdp")
    descent = Descent(model := prepare(Experts(None, None), setup), setup)
    with pytest.raises(RunError, match="different members of a ModuleList"):
        descent.step(
            lambda batch: {"loss": Loss(model(batch["x"]).sum(), 1)}, {"x": torch.ones(2, 64)}
        )


def main(root):
    runtime = torch_drawn.make_runtime(find_placement())
    check_layouts(root)
    check_hybrid(runtime, root)
    check_ranks_that_run_different_blocks()
    runtime.peers.barrier("done")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
