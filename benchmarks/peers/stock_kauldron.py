"""A plain Kauldron Trainer with a Linen model, on its in-memory pipeline or on Grain."""

import dataclasses
import itertools
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from kauldron import kd
from safetensors.numpy import load_file

from benchmarks.marks import mark
from benchmarks.trace import CHECKED_WINDOWS
from benchmarks.workloads import FOREVER, LR, WEIGHT_DECAY, WORKLOADS, load

Arrays = dict[str, np.ndarray]


class MLP(nn.Module):
    weights: str  # the file to start from
    inputs: kd.kontext.Key = "batch.inputs"

    @nn.compact
    def __call__(self, inputs: jax.Array) -> dict[str, jax.Array]:
        saved, x = load_file(self.weights), inputs.reshape(len(inputs), -1) / 255
        for name in ("layers.0", "layers.1", "head"):
            kernel = saved[f"{name}.kernel"]
            x = nn.Dense(kernel.shape[1], kernel_init=lambda *_, k=kernel: jnp.asarray(k))(x)
            x = x if name == "head" else nn.relu(x)
        return {"logits": x}


@dataclasses.dataclass
class Examples:
    arrays: Arrays

    def __len__(self) -> int:
        return len(self.arrays["label"])

    def __getitem__(self, index: int) -> Arrays:
        return {key: array[index] for key, array in self.arrays.items()}


class Writer(kd.train.metric_writer.KDMetricWriter):
    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        super().write_scalars(step, scalars)
        mark("train", step=step, loss=float(scalars["losses/total"]))


class CountFromOne(kd.ckpts.InitTransform):
    """Kauldron calls its first update step 0, and so would log other batches than ours does."""

    def transform(self, state: kd.train.TrainState) -> kd.train.TrainState:
        return state.replace(step=state.step + 1)


def main(name: str, data: str, weights: str, source: str) -> None:
    work, (inputs, labels, order) = WORKLOADS[name], load(data)

    def pipeline(arrays: Arrays) -> kd.data.Pipeline:
        common = {"batch_size": work.batch_size, "shuffle": True, "seed": 0}
        if source == "grain":  # with no worker processes, like every other contender
            return kd.data.py.DataSource(Examples(arrays), num_workers=0, **common)
        return kd.data.InMemoryPipeline(loader=lambda: arrays, **common)

    # Kauldron does its own shuffling. The examples are placed so that it meets the first of them
    # in the order that ours does, and the losses can be compared.
    examples = {"inputs": inputs, "label": labels[:, None]}
    steps, began = CHECKED_WINDOWS * work.log_every, time.time()
    visited = itertools.islice(pipeline({"label": np.arange(len(labels))}), steps)
    places = np.concatenate([batch["label"] for batch in visited])
    for array in examples.values():
        array[places] = array[order[:steps].ravel()]
    mark("aside", seconds=time.time() - began)

    loss = kd.losses.SoftmaxCrossEntropyWithIntLabels(logits="preds.logits", labels="batch.label")
    trainer = kd.train.Trainer(
        workdir=tempfile.mkdtemp(),
        train_ds=pipeline(examples),
        model=MLP(weights),
        train_losses={"loss": loss},
        optimizer=optax.adamw(LR, weight_decay=WEIGHT_DECAY),
        num_train_steps=FOREVER,
        log_metrics_every=work.log_every,
        log_summaries_every=FOREVER,
        init_transform=CountFromOne(),
        writer=Writer(),
        profiler=None,
    )
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
