"""A Kauldron writer that gathers values for the run's own metric writer."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from kauldron import kd
from kauldron.train.metric_writer import NoopWriter, WriterBase

from trainkeel.backends.kauldron.states import localise
from trainkeel.cluster.peers import Peers
from trainkeel.engine.session import Session
from trainkeel.stats import Histogram, Image, Text

log = logging.getLogger(__name__)

RENAMED = {"losses/total": "loss", "schedules/learning_rate": "lr", "schedules/lr": "lr"}
OURS = ("loss", "lr", "examples")


@dataclass(frozen=True, kw_only=True, eq=False)
class Collector(NoopWriter):
    peers: Peers
    safe: bool  # whether states are first read whole, with no device collective
    values: dict[str, Any] = field(default_factory=dict)  # shared with Kauldron's copies of this
    warned: set[str] = field(default_factory=set)

    def take(self) -> dict[str, Any]:
        """What was written since the last call. Kauldron writes on rank 0 only."""
        taken = dict(self.values)
        self.values.clear()
        return taken

    def write_step_metrics(self, *, aux: kd.train.AuxiliariesState, **rest: Any) -> None:
        aux = localise(aux, self.peers) if self.safe else aux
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
        self._leave_out(point_clouds)

    def write_videos(self, step: int, videos: Mapping[str, Any]) -> None:
        self._leave_out(videos)

    def write_audios(self, step: int, audios: Mapping[str, Any], **_: Any) -> None:
        self._leave_out(audios)

    def _leave_out(self, summaries: Mapping[str, Any]) -> None:
        for name in summaries.keys() - self.warned:
            self.warned.add(name)
            log.warning(f"{name} is left out: loggers take no point clouds, video or audio.")


def logged_name(name: str) -> str:
    """A metric loses Kauldron's prefix, unless it would then take the name of something else."""
    short = name.removeprefix("metrics/")
    taken = short in OURS or short.startswith(("losses/", "schedules/", "summaries/"))
    return RENAMED.get(name, name if taken else short)


def collector(session: Session) -> Collector:
    plain = session.config.metric_writer.target.endswith(".PlainMetricWriter")
    return Collector(peers=session.peers, safe=not plain, workdir=session.path)
