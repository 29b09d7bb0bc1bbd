"""One process's share of a job, and the parts that training and evaluation build alike."""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.collective import assert_same
from trainkeel.cluster.peers import Peers
from trainkeel.config.build import build, factory
from trainkeel.config.job import Job
from trainkeel.config.keys import flatten, has_role
from trainkeel.config.schema import PER_MACHINE, Config
from trainkeel.data.batches import Layout
from trainkeel.data.feed import TrainFeed
from trainkeel.data.fingerprint import identify
from trainkeel.data.opening import open_data
from trainkeel.data.source import Data, DataSpec
from trainkeel.data.stream import Stream
from trainkeel.engine.runtime import Runtime
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.safety.readiness import NoReadiness
from trainkeel.task import Setup


@dataclass
class Session:
    job: Job
    config: Config
    runtime: Runtime
    activity: Activity
    stop: threading.Event  # set by a signal or the time limit, on this rank only
    path: Path  # the run folder
    began: Callable[[], None]  # to call once the folder is this job's to write in
    on_failure: ExitStack = field(default_factory=ExitStack)  # unwound before the process ends
    microbatches: int = 1

    @property
    def peers(self) -> Peers:
        return self.runtime.peers

    def check_same_config(self) -> None:
        keys = {k: v for k, v in flatten(self.job.config).items() if not has_role(k, PER_MACHINE)}
        assert_same(self.peers, "the config", keys)

    def build_data(self, derived: dict[str, Any] | None = None) -> Data:
        node = self.config.data.model_dump(by_alias=True, exclude_unset=True)
        data = open_data(node, derived, self.peers, self.on_failure)
        if any(isinstance(source, Stream) and source.divided for source in data.sets.values()):
            self.build_readiness().require_agreement()
        return data

    def build_feed(self, data: Data, position: Any) -> TrainFeed:
        peers, multiple = self.peers, self.runtime.devices * self.microbatches
        layout = Layout(self.config.train.batch_size, peers.rank, peers.size, multiple)
        return TrainFeed(data, layout, self.config.seed, peers, position)

    def build_readiness(self) -> NoReadiness:
        node = self.config.data_readiness
        return build("data_readiness", node, peers=self.peers, stop=self.stop)

    def build_checkpoints(self, path: Path) -> Checkpoints | None:
        config = self.config.checkpointer
        if config.store is None:
            return None
        return Checkpoints(path, build("checkpointer.store", config.store), self.peers, config.keep)

    def build_setup(self, spec: DataSpec, steps: int) -> Setup:
        config, shape = self.config, spec.input_shape
        return Setup(
            data=spec,
            model=factory("model", config.model, input_shape=shape, num_classes=spec.num_classes),
            optimizer=factory("optimizer", config.optimizer),
            schedule=build("schedule", config.schedule, steps=steps),
            microbatches=self.microbatches,
            precision=config.train.precision,
            clip_norm=config.train.clip_norm,
            sharding=config.cluster.sharding,
            compile=self.runtime.compiles,
        )

    def steps_for(self, data: Data) -> int:
        train = self.config.train
        if train.epochs is None:
            return train.steps or 0
        if isinstance(data.train, Stream):
            raise UsageError("A stream has no epochs. Set train.epochs=null, and train.steps.")
        return math.ceil(round(train.epochs * len(data.train) / train.batch_size, 9))


def data_record(data: Data, spec: DataSpec) -> dict[str, Any]:
    """The contents of data.json."""
    identities = {
        name: source.identity if isinstance(source, Stream) else identify(source)
        for name, source in data.sets.items()
    }
    return {"sets": identities, "spec": asdict(spec), "derived": data.derived}


def spec_from(record: dict[str, Any]) -> DataSpec:
    shapes = {key: tuple(shape) for key, shape in record["spec"]["shapes"].items()}
    return DataSpec(**record["spec"] | {"shapes": shapes})
