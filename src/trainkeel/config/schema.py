"""The type and range of every key. Defaults and their explanations are in conf/.

In an `Open` node, further keys are arguments of its `_target_`, and are checked against that.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(gt=0)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, protected_namespaces=())


class Open(Closed):
    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")


class Backend(Open):
    framework: str


class Model(Open):
    hidden: list[Count] | Count | None = None
    dropout: Fraction = 0.0


class Data(Open):
    num_classes: Count | None = None
    workers: Whole = 0


class Optimizer(Open):
    lr: NonNegative
    weight_decay: NonNegative = 0.0


class Schedule(Open):
    warmup_steps: Whole = 0


class Checkpointer(Closed):
    store: Open | None
    every: Count | None
    every_seconds: Positive | None
    keep: Count


class Evaluator(Closed):
    target: str | None = Field(alias="_target_")
    every: Count | None
    batch_size: Count
    max_examples: Count | None
    predictions: bool
    save_every: Count | None = None


class DataReadiness(Open):
    timeout: Positive | None = None


class Run(Closed):
    dir: str | None
    init_from: str | None
    allow_changes: list[str] | str
    remote: str | None
    remote_timeout: Positive


class Train(Closed):
    steps: Count | None
    epochs: Positive | None
    batch_size: Count
    microbatches: Count | Literal["auto"]
    log_every: Count
    precision: Literal["fp32", "bf16"]
    clip_norm: Positive | None
    compile: bool | None
    deterministic: bool
    monitor: str
    monitor_mode: Literal["min", "max"] | None
    patience: Count | None
    time_limit: Positive | None
    overfit: bool
    check_nans: bool
    profile: bool


class Cluster(Closed):
    processes: Count
    sharding: Literal["replicated", "fsdp"]
    heartbeat_timeout: Annotated[float, Field(ge=1)]
    stall_timeout: Positive
    startup_timeout: Positive
    restarts: Whole


class Config(Closed):
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    backend: Backend
    model: Model
    task: Open
    data: Data
    optimizer: Optimizer
    schedule: Schedule
    checkpointer: Checkpointer
    evaluator: Evaluator
    metric_writer: Open
    data_readiness: DataReadiness
    stats: Open
    logger: dict[str, Open] = {}
    run: Run
    train: Train
    cluster: Cluster
    vars: dict[str, Any] = {}


class EvalConfig(Config):
    checkpoint: Literal["last", "best"] | Whole
    output: str | None
