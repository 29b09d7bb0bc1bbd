"""A Kauldron user's own code, for the configs and the plain projects of these tests."""

import collections
import dataclasses
import functools
import os

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx
from kauldron import kd
from kauldron.contrib.modules import knnx
from kauldron.train.metric_writer import NoopWriter

jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the cost


def arrays(size, seed=0):
    rng = np.random.default_rng(seed)
    label = rng.integers(4, size=(size, 1))
    x = (rng.normal(size=(size, 6)) + 2 * np.eye(6)[label[:, 0]]).astype(np.float32)
    return {"x": x, "label": label, "index": np.arange(size)}


def examples(size, seed=0):
    columns = arrays(size, seed)
    return [{name: column[i] for name, column in columns.items()} for i in range(size)]


def loader(size, seed=0):
    return functools.partial(arrays, size, seed + int(os.environ.get("OTHER_DATA", 0)))


def grain(size, batch_size, **more):
    options = {"shuffle": False, "num_epochs": 1, "num_workers": 0} | more
    return kd.data.py.DataSource(examples(size, 1), batch_size=batch_size, **options)


class Net(nn.Module):
    x: kd.kontext.Key = "batch.x"
    width: int = 8

    @nn.compact
    def __call__(self, x):
        hidden = kd.nn.Dropout(0.2)(nn.relu(nn.Dense(self.width)(x)))
        return {"logits": nn.Dense(4)(hidden)}


@dataclasses.dataclass(kw_only=True)
class NnxNet(knnx.KdNnxModule):
    x: kd.kontext.Key = "batch.x"

    def setup(self, rngs):
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(6, 4, rngs=rngs)

    def __call__(self, x):
        return {"logits": self.head(self.dropout(x))}


@dataclasses.dataclass(kw_only=True, frozen=True)
class Seen(kd.metrics.Metric):
    """The index of every example, as a histogram."""

    index: kd.kontext.Key = "batch.index"

    @flax.struct.dataclass
    class State(kd.metrics.AutoState):
        index: jnp.ndarray = kd.metrics.concat_field()

        def compute(self):
            return kd.summaries.Histogram(tensor=np.asarray(self.index), num_buckets=4)

    def get_state(self, index):
        return self.State(index=index)


@dataclasses.dataclass(kw_only=True, frozen=True)
class Odd(kd.metrics.Metric):
    """A state that grows a tuple, changes a static field, and uses what only JAX arrays have."""

    label: kd.kontext.Key = "batch.label"

    @flax.struct.dataclass
    class State(kd.metrics.State):
        sums: tuple
        top: jnp.ndarray
        merges: int = flax.struct.field(pytree_node=False, default=0)

        @classmethod
        def empty(cls):
            return cls((), jnp.zeros(1))

        def merge(self, other):
            top = self.top.at[0].max(other.top[0])
            return type(self)(self.sums + other.sums, top, self.merges + other.merges + 1)

        def compute(self):
            return {"sum": sum(self.sums), "top": self.top[0], "merges": self.merges}

    def get_state(self, label):
        return self.State((label.sum(),), label.max()[None].astype(float))


@dataclasses.dataclass(kw_only=True, frozen=True)
class Stream(kd.data.Pipeline):
    """Has no length and no saved position. Notes each read, and may fail at one."""

    size: int
    fail_at: list = dataclasses.field(default_factory=list, repr=False, compare=False)
    reads: list = dataclasses.field(default_factory=list, repr=False, compare=False)

    def __iter__(self):
        return kd.data.iters.NonCheckpointableIterator(source=self, iter=self._batches())

    def _batches(self):
        columns = arrays(self.size, 1)
        for number, start in enumerate(range(0, self.size, self.batch_size), 1):
            if number in self.fail_at:
                raise OSError("the disk has gone")
            self.reads.append(number)
            yield {name: a[start : start + self.batch_size] for name, a in columns.items()}


@dataclasses.dataclass(kw_only=True, frozen=True)
class Recorder(NoopWriter):
    """Keeps each scalar by (collection, step, name)."""

    rows: dict = dataclasses.field(default_factory=collections.OrderedDict, compare=False)

    write_step_metrics = kd.train.KDMetricWriter.write_step_metrics

    def write_scalars(self, step, scalars):
        self.rows.update({(self.collection, step, k): np.asarray(v) for k, v in scalars.items()})


class Norm(kd.evals.EvaluatorBase):
    """An evaluator that trainkeel can't know."""

    def evaluate(self, state, step):
        self.writer.write_scalars(step, {"norm": optax.tree.norm(state.params)})


class Exporter(kd.export.ModelExporter):
    def export(self, *, model, state, element_spec, is_training):
        (self.workdir / "exported.txt").write_text(f"{state.step} {element_spec['x'].shape}")


def trainer(workdir, **changes):
    keys = {"logits": "preds.logits", "labels": "batch.label"}
    parts = {
        "num_train_steps": 12,
        "train_ds": kd.data.InMemoryPipeline(loader=loader(200), batch_size=16, shuffle=True),
        "model": Net(),
        "optimizer": optax.adam(0.05),
        "train_losses": {"xent": kd.losses.SoftmaxCrossEntropyWithIntLabels(**keys)},
        "train_metrics": {"accuracy": kd.metrics.Accuracy(**keys), "odd": Odd()},
        "train_summaries": {"seen": Seen()},
        "writer": Recorder(),
        "profiler": None,
    }
    return kd.train.Trainer(workdir=workdir, **parts | changes)
