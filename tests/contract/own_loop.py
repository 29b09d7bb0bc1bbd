"""Someone else's training script, which uses the layers with no Hydra. Run as one of 3 ranks."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from trainkeel.cluster import CollectiveError, assert_same, rank_zero_call
from trainkeel.safety import CheckpointedEvaluator, DataReadiness, SafeMetricWriter, StatsAllgather
from trainkeel.stats import Mean

backend, folder = sys.argv[1], Path(sys.argv[2])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

if backend == "torch":
    import torch.distributed as dist
    from torch import tensor as array

    from trainkeel.backends.torch import connect

    with pytest.raises(CollectiveError, match="init_process_group"):
        connect()
    dist.init_process_group("gloo")
    pair = dist.new_group([0, 2])
else:
    import jax
    from jax.numpy import array

    from trainkeel.backends.jax import connect

    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(
        address, size, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    pair = [0, 2]

peers = connect()
stats = StatsAllgather(peers)
mine = {"big": 2**40 + 5 + rank, "ragged": array([float(rank)] * rank), "fine": np.float64(0.1)}
total = stats.gather(mine, "sum")
assert total["big"] == 3 * 2**40 + 18 and total["fine"] == 0.1 + 0.1 + 0.1
assert type(total["ragged"]) is type(mine["ragged"]) and total["ragged"] == 5
joined = stats.gather(mine["ragged"], "concat")
assert joined.tolist() == [1, 2, 2] and joined.dtype == mine["ragged"].dtype
if rank != 1:
    assert StatsAllgather(connect(), pair).gather(rank, "concat") == [0, 2]
assert len(rank_zero_call(connect(), "long", lambda: bytes(20 * 2**20))) == 20 * 2**20

with pytest.raises(CollectiveError, match="differs in rng: rank 2 from rank 0"):
    assert_same(peers, "sample", {"x": array([1, 2]), "rng": array([rank // 2])})

batches = ({"x": array([rank, step])} for step in range(4 + rank))
assert [int(batch["x"][1]) for batch in DataReadiness(peers).watch(batches)] == [0, 1, 2, 3]


def eval_step(batch):
    return {"mean": Mean.of(array(batch["x"]), array(batch["mask"]))}


evaluator = CheckpointedEvaluator(peers, folder / "evals", batch_size=4, save_every=2)
result = evaluator.evaluate(eval_step, [{"x": float(i)} for i in range(11)], {"w": array([1.0])})
assert result == {"mean": 5.0, "examples": 11}

writer = SafeMetricWriter(peers, path=folder / "metrics.jsonl")
writer.write(1, {"loss": array(0.5)})
writer.close()
peers.barrier("written")
assert json.loads((folder / "metrics.jsonl").read_text()) == {"step": 1, "loss": 0.5}

if rank != 1:
    with pytest.raises(CollectiveError, match="rank 1 didn't reach"):
        StatsAllgather(peers, timeout=4).gather(1, "sum")
if backend == "torch":
    dist.barrier()
    dist.destroy_process_group()
