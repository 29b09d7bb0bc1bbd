"""The type, range and role of every key. Values and their explanations are in conf/.

In an `Open` node, further keys are arguments of its `_target_`, and are checked against that. Give
a new key a default here, since older run folders and forks' conf/ don't have it.
"""

from enum import Flag, auto
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class Role(Flag):
    """What a key may do. A key with no role of its own has that of its nearest parent.

    With no role at all, it shapes the results: a resume refuses a change that wasn't allowed.
    """

    FREE = auto()  # may change when a run continues
    FIXED = auto()  # can't change even when allowed, since the saved state would make no sense
    MOVABLE = auto()  # names files that may move, as long as their contents are known
    UNNAMED = auto()  # is no part of the name that identifies a sweep's job
    PER_MACHINE = auto()  # may differ between ranks
    PATH = auto()  # is taken as typed on the command line
    SCORED = auto()  # a change invalidates stored evaluations
    TRAINING = auto()  # has no part in an evaluation, so eval.py refuses a change


FREE, FIXED, MOVABLE, UNNAMED, PER_MACHINE, PATH, SCORED, TRAINING = Role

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
    target: Annotated[str, FIXED] = Field(alias="_target_")
    framework: str
    compile_cache: Annotated[Any, FREE | PER_MACHINE] = None
    steps_per_call: Annotated[Any, FREE | TRAINING] = None
    tpu_pod: Annotated[Any, FREE] = None
    cuda_graph: Annotated[Any, FREE | TRAINING] = None


class Model(Open):
    hidden: list[Count] | Count | None = None
    dropout: Fraction = 0.0


class Data(Open):
    path: Annotated[Any, SCORED | MOVABLE | PER_MACHINE | PATH] = None
    eval_path: Annotated[Any, SCORED | MOVABLE | PER_MACHINE | PATH] = None
    num_classes: Count | None = None
    keep_dtypes: list[str] = []
    refuse_nan: Annotated[bool, FREE] = False
    workers: Annotated[Whole, FREE | PER_MACHINE] = 0


class Group(Closed):
    model_config = ConfigDict(extra="allow")  # the optimizer's keys, or another `_target_`
    match: str | list[str] | None = None
    ndim: Whole | list[Whole] | None = None
    frozen: bool = False
    lr: NonNegative = 0.0  # a group that leaves these two out has the optimizer's
    weight_decay: NonNegative = 0.0


class Optimizer(Open):
    target: Annotated[str, FIXED | TRAINING] = Field(alias="_target_")
    lr: NonNegative
    weight_decay: NonNegative = 0.0
    groups: dict[str, Group] = {}


class Schedule(Open):
    warmup_steps: Whole = 0


class Checkpointer(Closed):
    store: Open | None
    every: Annotated[Count | None, FREE | TRAINING]
    every_seconds: Annotated[Positive | None, FREE | TRAINING]
    keep: Annotated[Count, FREE | TRAINING]
    keep_every: Annotated[Count | None, FREE | TRAINING] = None


class Evaluator(Closed):
    target: Annotated[str | None, FREE] = Field(alias="_target_")
    every: Annotated[Count | None, FREE | TRAINING]
    batch_size: Annotated[Count, FREE]
    max_examples: Count | None
    predictions: Annotated[bool, FREE | SCORED]
    save_every: Annotated[Count | None, FREE] = None
    final_sets: Annotated[list[str], TRAINING] = []


class DataReadiness(Open):
    timeout: Positive | None = None


class Run(Closed):
    dir: Annotated[str | None, FREE | PER_MACHINE | PATH]
    init_from: Annotated[str | None, PATH | TRAINING]
    branch_from: Annotated[str | None, FIXED | PATH | TRAINING] = None
    branch_step: Annotated[Whole | None, FIXED | TRAINING] = None
    allow_changes: Annotated[list[str] | str, FREE | UNNAMED | TRAINING]
    remote: Annotated[str | None, FREE | UNNAMED]
    remote_timeout: Annotated[Positive, FREE | UNNAMED | TRAINING]
    paths_from: Annotated[str | None, UNNAMED | PER_MACHINE | PATH | TRAINING] = None


class Train(Closed):
    steps: Annotated[Count | None, TRAINING]
    epochs: Annotated[Positive | None, TRAINING]
    batch_size: Annotated[Count, TRAINING]
    microbatches: Annotated[Count | Literal["auto"], FREE | TRAINING]
    slices: Annotated[Count | None, SCORED] = None
    verify_every: Annotated[Count | None, FREE | TRAINING] = None
    log_every: Annotated[Count, FREE | TRAINING]
    precision: Annotated[Literal["fp32", "bf16"], SCORED]
    clip_norm: Annotated[Positive | None, TRAINING]
    compile: Annotated[bool | None, FREE]
    deterministic: Annotated[bool, FREE]
    monitor: str
    monitor_mode: Literal["min", "max"] | None
    patience: Annotated[Count | None, TRAINING]
    time_limit: Annotated[Positive | None, FREE | UNNAMED]
    overfit: Annotated[bool, TRAINING]
    check_nans: Annotated[bool, FREE | TRAINING]
    profile: Annotated[bool, FREE | TRAINING]
    skip_steps: Annotated[list[Count] | Count, FREE | TRAINING] = []
    on_non_finite: Annotated[Literal["stop", "skip"], FREE | TRAINING] = "stop"
    remat: Annotated[bool, FREE | TRAINING] = False
    data_on_device: Annotated[bool, FREE | TRAINING] = False

    @property
    def skipped(self) -> frozenset[int]:
        return frozenset([self.skip_steps] if isinstance(self.skip_steps, int) else self.skip_steps)


class Cluster(Closed):
    processes: Count
    device: Literal["auto", "cpu", "gpu"] = "auto"
    sharding: Literal["replicated", "fsdp", "hybrid"]
    shard_size: Count | None = None
    heartbeat_timeout: Annotated[float, Field(ge=1), FREE | UNNAMED]
    stall_timeout: Annotated[Positive, FREE | UNNAMED]
    startup_timeout: Annotated[Positive, FREE | UNNAMED]
    restarts: Annotated[Whole, FREE | UNNAMED]
    peak_flops: Annotated[Positive | None, FREE | UNNAMED | TRAINING] = None


class Sweep(Closed):
    zip: list[str] = []
    prune_at: list[Count] | Count | None = None
    keep: Annotated[float, Field(gt=0, le=1)] = 0.5
    methods: list[str] | str | None = None
    gpus_per_job: Whole | None = None


class Config(Closed):
    seed: Annotated[int, Field(ge=0, lt=2**32), SCORED]
    backend: Backend
    model: Annotated[Model, SCORED]
    task: Annotated[Open, SCORED]
    data: Annotated[Data, SCORED]
    optimizer: Annotated[Optimizer, TRAINING]
    schedule: Annotated[Schedule, TRAINING]
    checkpointer: Annotated[Checkpointer, FREE]
    evaluator: Evaluator
    metric_writer: Annotated[Open, FREE | TRAINING]
    data_readiness: Annotated[DataReadiness, FREE]
    stats: Annotated[Open, FREE | TRAINING]
    logger: Annotated[dict[str, Open], FREE | UNNAMED | TRAINING] = {}
    hooks: Annotated[dict[str, Open], TRAINING] = {}
    run: Run
    train: Train
    cluster: Annotated[Cluster, FREE]
    sweep: Annotated[Sweep, FREE | UNNAMED] = Sweep()  # no job's own config has it
    vars: Annotated[dict[str, Any], FREE] = {}


class EvalConfig(Config):
    checkpoint: str | Whole
    output: Annotated[str | None, PATH]
    follow: bool = False
    follow_timeout: Positive | None = None


class PredictConfig(EvalConfig):
    input: Annotated[str, PATH]
    output: Annotated[str, PATH]


BY_KIND: dict[str, type[Config]] = {"train": Config, "eval": EvalConfig, "predict": PredictConfig}
