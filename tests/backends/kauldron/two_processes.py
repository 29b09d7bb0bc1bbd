"""The drop-ins in a plain Kauldron project on 2 processes of 2 devices. Run by test_drop_ins.py."""

import dataclasses
import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from kauldron import kd

from tests.backends.kauldron import parts
from trainkeel.backends.jax import connect, private
from trainkeel.backends.kauldron import (
    CheckpointedEvaluator,
    ChecksummedCheckpointer,
    SafeMetricWriter,
    SafePipeline,
)
from trainkeel.cluster import CollectiveError

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
private.bind_cpu_collectives("127.0.0.1")
written = {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Writer(SafeMetricWriter):
    def write_histograms(self, step, arrays, num_buckets=None):
        written[self.collection, step] = arrays["summaries/seen"].tolist()


def project(**changes):
    return parts.trainer(
        folder,
        train_ds=SafePipeline(pipeline=parts.grain(640, 64, num_epochs=None)),
        sharding=kd.sharding.ShardingStrategy(aux=None),
        checkpointer=ChecksummedCheckpointer(save_interval_steps=2),
        **{"writer": Writer(), "num_train_steps": 3} | changes,
    )


def weights(state):
    return jax.tree.map(lambda array: np.asarray(array).tolist(), state.params)


# A summary that is sharded across the processes arrives whole, and a resume is exact.
trainer = project()
state = trainer.train()[0]
assert rank or sorted(written["train", 0]) == list(range(64))
assert (folder / "checkpoints/ckpt_2/manifest.json").exists()
assert weights(project().train()[0]) == weights(state)

# Each of these hangs Kauldron's own evaluator, or miscounts.
sets = {
    f"{mode}{size}": parts.grain(size, 128, batch_drop_remainder=mode)
    for size, mode in [(1007, "keep"), (1023, "drop"), (1025, "pad")]
}
sets["memory1007"] = kd.data.InMemoryPipeline(
    loader=parts.loader(1007, 1), batch_size=128, num_epochs=1
)
sets = {name: sets[name] for name in sys.argv[2:]}
evals = {name: CheckpointedEvaluator(run=kd.evals.Once(1), ds=ds) for name, ds in sets.items()}
first, second = ({k: np.array(v) for k, v in layer.items()} for layer in weights(state).values())
for name, evaluator in project(evals=evals).evals.items():
    size, values = int(name[-4:]), evaluator.evaluate(state, 1).compute()
    data = parts.arrays(size, 1)
    hidden = np.maximum(data["x"] @ first["kernel"] + first["bias"], 0)
    right = (hidden @ second["kernel"] + second["bias"]).argmax(-1) == data["label"][:, 0]
    assert sorted(values.summary_values["summaries/seen"].tensor) == list(range(size))
    assert values.metric_values["metrics/accuracy"] == pytest.approx(right.mean(), abs=1e-6)

# A read that fails on one process is raised on both.
failing = iter(SafePipeline(pipeline=parts.Stream(size=64, batch_size=8, fail_at=[2] * rank)))
next(failing)
with pytest.raises(CollectiveError, match="rank 1 couldn't read step 2: OSError"):
    next(failing)
connect().barrier("the end")
