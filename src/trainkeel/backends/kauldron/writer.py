"""Kauldron writers: the safe drop-in, and one that hands its values to the run's own writer."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from kauldron import kd
from kauldron.train.metric_writer import NoopWriter, WriterBase

from trainkeel.backends.jax.arrays import named
from trainkeel.backends.jax.distributed import connect
from trainkeel.cluster.merging import fetch
from trainkeel.cluster.peers import Peers
from trainkeel.engine.session import Session
from trainkeel.stats import Histogram, Image, Text

log = logging.getLogger(__name__)

RENAMED = {"losses/total": "loss", "schedules/learning_rate": "lr", "schedules/lr": "lr"}
RESERVED_NAMES = ("loss", "lr", "examples")


@dataclass(frozen=True, kw_only=True)
class SafeMetricWriter(kd.train.KDMetricWriter):
    """Writes what Kauldron's own writer does, and starts no device collective to do so."""

    timeout: float = 1800.0  # seconds to wait for other processes' shards

    def write_step_metrics(self, *, aux: kd.train.AuxiliariesState, **rest: Any) -> None:
        super().write_step_metrics(aux=gather_local(aux, connect(self.timeout)), **rest)

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        # Waits here, because Kauldron hands the values to threads, which mustn't touch a device.
        with jax.transfer_guard("allow"):
            super().write_scalars(step, {name: np.asarray(v) for name, v in scalars.items()})

    def write_param_overview(self, step: int, params: Any) -> None:
        """Writes only names and shapes, since the stock table reads every array."""
        arrays = named(params)
        count = sum(math.prod(array.shape) for array in arrays.values())
        rows = [f"| `{name}` | {tuple(a.shape)} | {a.dtype} |" for name, a in arrays.items()]
        table = ["| Name | Shape | Dtype |", "|---|---|---|", *rows, "", f"Total: {count:,}"]
        self.write_texts(step, {"parameters": "\n".join(table)})
        self.write_summaries(step=step, values={"num_params": count})


@dataclass(frozen=True, kw_only=True, eq=False)
class MemoryWriter(NoopWriter):
    """Keeps what Kauldron writes, under the names that metrics.jsonl uses."""

    peers: Peers | None  # with these, states are first gathered with no device collective
    values: dict[str, Any] = field(default_factory=dict)  # shared with Kauldron's copies of this
    warned: set[str] = field(default_factory=set)

    def take(self) -> dict[str, Any]:
        """Returns what was written since the last call. Kauldron writes on rank 0 only."""
        taken = dict(self.values)
        self.values.clear()
        return taken

    def write_step_metrics(self, *, aux: kd.train.AuxiliariesState, **rest: Any) -> None:
        aux = gather_local(aux, self.peers) if self.peers else aux
        WriterBase.write_step_metrics(self, aux=aux, **rest)

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        for name, value in scalars.items():
            array = np.asarray(value)
            second_rate = name == "schedules/lr" and "schedules/learning_rate" in scalars
            key = name if second_rate else logged_name(name)
            self.values[key] = array if array.ndim else array.item()

    def write_summaries(self, step: int, values: Mapping[str, Any], **_: Any) -> None:
        self.write_scalars(step, values)

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        self.values.update({name: Image(np.asarray(v)) for name, v in images.items()})

    def write_histograms(self, step: int, arrays: Mapping[str, Any], **_: Any) -> None:
        self.values.update({name: Histogram(np.asarray(v)) for name, v in arrays.items()})

    def write_texts(self, step: int, texts: Mapping[str, Any]) -> None:
        self.values.update({name: Text(str(text)) for name, text in texts.items()})

    def write_pointcloud(self, step: int, point_clouds: Mapping[str, Any], **_: Any) -> None:
        self._warn_unsupported(point_clouds)

    def write_videos(self, step: int, videos: Mapping[str, Any]) -> None:
        self._warn_unsupported(videos)

    def write_audios(self, step: int, audios: Mapping[str, Any], **_: Any) -> None:
        self._warn_unsupported(audios)

    def _warn_unsupported(self, summaries: Mapping[str, Any]) -> None:
        for name in summaries.keys() - self.warned:
            self.warned.add(name)
            log.warning(f"{name} is left out: loggers take no point clouds, video or audio.")


def logged_name(name: str) -> str:
    """A metric loses Kauldron's prefix, unless it would then take the name of something else."""
    short = name.removeprefix("metrics/")
    taken = short in RESERVED_NAMES or short.startswith(("losses/", "schedules/", "summaries/"))
    return RENAMED.get(name, name if taken else short)


def memory_writer(session: Session) -> MemoryWriter:
    plain = session.config.metric_writer.target.endswith(".PlainMetricWriter")
    return MemoryWriter(peers=None if plain else session.peers, workdir=session.path)


def gather_local(tree: Any, peers: Peers) -> Any:
    """Gathers each array onto one device of this process. All ranks must call this.

    Shards travel over the host channel. `merge` and `compute` then need no device collective.
    """

    def whole(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or len(leaf.sharding.device_set) == 1:
            return leaf
        return jnp.asarray(fetch(leaf, peers, "a metric's state"))

    with jax.transfer_guard("allow"):
        return jax.tree.map(whole, tree)
