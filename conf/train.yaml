# Later entries override earlier ones, and the command line overrides all.
defaults:
  - _self_
  - hydra_settings
  - checkpointer: orbax # each backend picks its own
  - backend: jax
  - model: mlp
  - task: classify
  - data: digits
  - optimizer: adamw
  - schedule: cosine
  - evaluator: checkpointed
  - metric_writer: safe
  - data_readiness: strict
  - stats: allgather
  - logger: none
  - hooks: none # or a list, such as [ema,plateau]
  - optional local: default # this machine's settings, which git ignores
  - experiment: null
  - hparams_search: null
  - debug: null

seed: 0

run:
  dir: null # an existing run is continued; by default, a new folder under runs/
  init_from: null # start from the weights of another run, or of a .safetensors file
  branch_from: null # start from the whole state of another run, with this config from then on
  branch_step: null # the step to branch at, saved or not; by default, that run's last checkpoint
  allow_changes: [] # keys that may differ on resume, such as [optimizer.lr]
  remote: null # an fsspec URL, such as s3://bucket/run, to copy the run to and continue it from
  remote_timeout: 600 # seconds that a request may take, and for which the last upload is retried

train:
  steps: 1000 # optimizer updates
  epochs: null # where set, this decides the length
  batch_size: 128 # global, whatever the number of processes or microbatches
  microbatches: 1 # or auto: doubled each time memory runs out
  slices: null # cut each batch into this many, for the same bits on any number of devices that divides it
  log_every: 50
  precision: fp32 # or bf16, with weights and optimizer state kept in fp32
  clip_norm: null # the largest global norm of the gradient
  compile: null # by default true on JAX and false on torch
  remat: false # recompute each block's activations in the backward pass, to save memory
  data_on_device: false # keep a train set of arrays on the device, and gather batches there
  deterministic: false # exact resume on a GPU needs this, at some cost in speed
  verify_every: null # make every so many steps twice, to find a faulty device
  monitor: eval/loss # the metric that defines "best"
  monitor_mode: null # min or max; by default, what the metric declares
  patience: null # stop after this many evaluations with no new best
  time_limit: null # seconds after which to save and exit 75
  overfit: false # train and evaluate on the first batch only
  skip_steps: [] # steps whose batch is read and makes no update
  on_non_finite: stop # or skip: a step with a NaN or infinity makes no update
  check_nans: false # raise in the operation that makes a NaN; slow
  profile: false # write a trace of the whole run to profile/

cluster:
  processes: 1 # to start here; torchrun, srun and mpirun set their own number
  device: auto # or cpu; or gpu, which fails where there is none
  sharding: replicated # or fsdp; or hybrid: fsdp within groups of devices, and replicas across them
  shard_size: null # the devices in such a group; by default, those of one machine
  heartbeat_timeout: 60 # seconds until a frozen rank ends the job
  stall_timeout: 600 # seconds until a rank that makes no progress does
  startup_timeout: 3600 # further seconds allowed for start-up and for compiling
  restarts: 0 # how often a failed local job starts again from its last checkpoint
  peak_flops: null # of one device, a second, for perf/mfu; known for common GPUs and TPUs

sweep: # only with -m
  zip: [] # swept keys that move together, in place of all combinations
  prune_at: [] # steps at which all jobs pause, and only the best by train.monitor go on
  keep: 0.5 # the share that goes on each time
  methods: null # keys within whose values jobs are ranked; by default, the swept groups
  gpus_per_job: null # under joblib, by default one for each process; 0 shares them all

# Values of your own, to use elsewhere as ${vars.name}.
vars: {}
