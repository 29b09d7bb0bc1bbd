"""The safe metric writer, as a Kauldron writer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from kauldron import kd

from trainkeel.backends.jax.arrays import named
from trainkeel.backends.jax.distributed import connect
from trainkeel.backends.kauldron.states import localise


@dataclass(frozen=True, kw_only=True)
class SafeMetricWriter(kd.train.KDMetricWriter):
    """Writes what Kauldron's own writer does, and starts no device collective to do so."""

    timeout: float = 1800.0  # seconds to wait for other processes' shards

    def write_step_metrics(self, *, aux: kd.train.AuxiliariesState, **rest: Any) -> None:
        super().write_step_metrics(aux=localise(aux, connect(self.timeout)), **rest)

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        # Waits here, because Kauldron hands the values to threads, which mustn't touch a device.
        with jax.transfer_guard("allow"):
            super().write_scalars(step, {name: np.asarray(v) for name, v in scalars.items()})

    def write_param_overview(self, step: int, params: Any) -> None:
        """Names and shapes only: the stock table computes statistics of every array."""
        arrays = named(params)
        count = sum(math.prod(array.shape) for array in arrays.values())
        rows = [f"| `{name}` | {tuple(a.shape)} | {a.dtype} |" for name, a in arrays.items()]
        table = ["| Name | Shape | Dtype |", "|---|---|---|", *rows, "", f"Total: {count:,}"]
        self.write_texts(step, {"parameters": "\n".join(table)})
        self.write_summaries(step=step, values={"num_params": count})
