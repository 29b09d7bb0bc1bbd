"""Drawn training runs, made by trainkeel and by a plain loop. Usage: FOLDER FIRST_SEED END_SEED

It runs as one rank or as several, and prints a line for each seed whose results differ.
"""

import random
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from trainkeel.backends.torch import Descent, grad_allreduce, optimizers, prepare
from trainkeel.backends.torch.dcp import DcpStore
from trainkeel.backends.torch.runtime import TorchRuntime
from trainkeel.cluster.collective import assert_same
from trainkeel.cluster.placement import Placement, find_placement
from trainkeel.config.schema import Cluster
from trainkeel.schedules import Constant, Cosine
from trainkeel.stats import Loss
from trainkeel.task import Setup

STEPS, ROWS, WIDTH, TOKENS = 5, 12, 4, 7
# Of the distance between two runs' weights, as a share of how far training has moved them.
TOLERANCE = {torch.float64: 1e-7, torch.float32: 3e-3, torch.float16: 0.1, torch.bfloat16: 0.3}
ADAM = {"lr": 0.05, "weight_decay": 0.3, "eps": 1e-2}  # a small eps would magnify rounding
SGD = {"lr": 0.1, "weight_decay": 0.1, "momentum": 0.9}
OPTIMIZERS = {  # as trainkeel gets it, and as the plain loop does if that differs
    "our adamw": (partial(optimizers.adamw, **ADAM), partial(optim.AdamW, **ADAM)),
    "our sgd": (partial(optimizers.sgd, **SGD), partial(optim.SGD, **SGD)),
    "amsgrad": (partial(optim.Adam, **ADAM, amsgrad=True),),
    "nadam": (partial(optim.NAdam, **ADAM),),
    "rmsprop": (partial(optim.RMSprop, lr=0.02, eps=0.1, momentum=0.5, weight_decay=0.1),),
    "nesterov": (partial(optim.SGD, **SGD, nesterov=True),),
    "sparse sgd": (partial(optim.SGD, lr=0.1, momentum=0.9),),
}
SCHEDULERS = {
    "step": partial(lr_scheduler.StepLR, step_size=2, gamma=0.5),
    "milestones": partial(lr_scheduler.MultiStepLR, milestones=[1, 3], gamma=0.5),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=lambda done: 1 / (1 + done)),
    "plateau": partial(lr_scheduler.ReduceLROnPlateau, patience=1, factor=0.5),
}
LAYERS = ("embed", "blocks.0", "blocks.1", "norm", "rare")


def draw(seed, ranks):
    rng = random.Random(seed)

    def chance(share):
        return rng.random() < share

    case = SimpleNamespace(seed=seed, optimizer=rng.choice([*OPTIMIZERS, "our adamw"]))
    case.dtype = rng.choice([*TOLERANCE, torch.float64, torch.float64, torch.float32])
    precise = case.dtype.itemsize >= 4
    case.tied, case.tied_blocks, case.scalar, case.buffer = (chance(0.4) for _ in range(4))
    case.complex, case.other_dtype = precise and chance(0.25), precise and chance(0.25)
    case.sparse = case.optimizer in ("sparse sgd", "our sgd", "our adamw") and chance(0.5)
    case.sparse &= case.dtype != torch.float16  # torch has no sum of those on a CPU
    case.norm = rng.choice(["none", "layer", "batch", "batch in eval mode"])
    case.given = rng.choice(["config", "own", "groups", "late group"])
    case.outside = case.given != "config" and chance(0.5)
    case.scheduler = rng.choice([*SCHEDULERS, None, None]) if case.given != "late group" else None
    case.schedule = rng.choice([Constant(STEPS), Cosine(STEPS, warmup_steps=2)])
    case.frozen = {step: rng.sample(LAYERS, rng.randrange(4)) for step in (0, rng.randrange(9))}
    case.mode_change, case.rescale, case.resume = (rng.randrange(1, n) for n in (12, 9, STEPS))
    case.clip, case.microbatches = rng.choice([None, 0.2, 50.0]), rng.choice([1, 1, 2, 3])
    case.weights = rng.choice([[1], [0, 1], [0, 0.25, 0.01, 3]])
    case.empty_step, case.evaluates = rng.randrange(15), chance(0.3)
    case.sharding = "fsdp" if ranks > 1 and chance(0.4) else "replicated"
    case.shard_size = 2 if ranks == 4 and case.sharding == "fsdp" and chance(0.7) else None
    case.sharding = "hybrid" if case.shard_size else case.sharding
    if ranks == 4 and case.norm.startswith("batch"):  # which takes no single row
        case.microbatches = 1
    case.remat, case.bucket_bytes = chance(0.3), rng.choice([1, 100, 2**20])
    return case


class Net(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH, sparse=case.sparse)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        kinds = {"none": nn.Identity, "layer": nn.LayerNorm}
        self.norm = kinds.get(case.norm, nn.BatchNorm1d)(WIDTH, eps=0.5)
        self.norm.train(case.norm != "batch in eval mode")
        self.rare, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, TOKENS)
        if case.tied:
            self.head.weight = self.embed.weight
        if case.tied_blocks:
            self.blocks[1].weight = self.blocks[0].weight
        self.gain = nn.Parameter(torch.rand(()) + 0.5) if case.scalar else 1.0
        self.register_buffer("calls", torch.zeros((), dtype=torch.long) if case.buffer else None)
        self.register_buffer("shift", torch.randn(WIDTH), persistent=False)
        self.to(case.dtype)
        self.phase = self.bias = None
        if case.complex:
            self.phase = nn.Parameter(torch.randn(WIDTH, dtype=case.dtype.to_complex()))
        if case.other_dtype:
            self.bias = nn.Parameter(torch.randn(WIDTH, dtype=torch.float64))

    def forward(self, tokens, rare):
        x = self.embed(tokens) + self.shift
        for block in self.blocks:
            x = x + block(x).tanh()
        x = self.norm(x)
        if rare.any():
            x = x + self.rare(x) * rare[:, None]
        if self.phase is not None:
            x = x * (self.phase * self.phase).imag.tanh()
        if self.bias is not None:
            x = x + self.bias.to(x.dtype)
        if self.calls is not None:
            self.calls += 1
        return self.head(x) * self.gain


def losses(parts, batch):
    logits = parts["model"](batch["tokens"], batch["rare"])
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * parts.get("scale", 1)
    return nn.functional.cross_entropy(logits, batch["label"], reduction="none")


def batch_at(case, step):
    rng = np.random.default_rng([case.seed, step])
    tokens, label = rng.integers(TOKENS, size=(2, ROWS))
    mask = rng.choice(case.weights, ROWS) * float(step != case.empty_step)
    return {"tokens": tokens, "label": label, "rare": rng.random(ROWS) < 0.08, "mask": mask}


def freeze(case, model, step):
    """Only at the step of a change, so that a resume has to remember it."""
    for name in LAYERS if step in case.frozen else ():
        model.get_submodule(name).requires_grad_(name not in case.frozen[step])


def build(case, model, make_optimizer):
    freeze(case, model, 0)
    parts = {"model": model}
    outside = [nn.Parameter(torch.rand((), dtype=case.dtype) + 0.5)] if case.outside else []
    parts |= {"scale": outside[0]} if outside else {}
    params = [*model.parameters(), *outside]
    if case.given == "groups":
        small = {"params": [p for p in params if p.ndim < 2], "lr": 0.03, "weight_decay": 0.0}
        params = [{"params": [p for p in params if p.ndim == 2]}, small]
    elif case.given == "late group":
        params = [p for p in params if all(p is not late for late in model.rare.parameters())]
    return parts, make_optimizer(params)


def before_step(case, model, optimizer, step):
    if step:
        freeze(case, model, step)
    if step == case.mode_change:
        model.norm.train(not model.norm.training)
    if case.given == "late group" and step == 2:
        optimizer.add_param_group({"params": model.rare.parameters(), "lr": 0.02})


def after_step(case, scheduler, step):
    if scheduler:
        scheduler.step(*[float(step)] * (case.scheduler == "plateau"))


def lr_scale(case, step):
    return 0.5 if step >= case.rescale else 1.0


def by_hand(case, ranks):
    """One process. Batch norm sees the rows that one microbatch of one rank has."""
    torch.manual_seed(case.seed)
    parts, optimizer = build(case, Net(case), OPTIMIZERS[case.optimizer][-1])
    scheduler = case.scheduler and SCHEDULERS[case.scheduler](optimizer)
    model, start, rates = parts["model"], values(parts), []
    params = [*model.parameters(), *[parts.get("scale")] * case.outside]
    for step in range(STEPS):
        before_step(case, model, optimizer, step)
        batch = {name: torch.from_numpy(array) for name, array in batch_at(case, step).items()}
        for param in params:
            param.grad = None
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        for rows in reversed(torch.arange(ROWS).chunk(ranks)):  # rank 0's buffers are kept
            for name, buffer in model.named_buffers():
                buffer.copy_(buffers[name])
            for some in rows.chunk(case.microbatches):
                part = {name: array[some] for name, array in batch.items()}
                ((losses(parts, part) * part["mask"]).sum() / (batch["mask"].sum() or 1)).backward()
        for param in params:  # clip_grad_norm_, weight decay and AdamW take no sparse gradient
            if param.grad is not None:
                param.grad = param.grad.to_dense()
        if case.clip:
            nn.utils.clip_grad_norm_(params, case.clip)
        own = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] *= case.schedule(step) * lr_scale(case, step)
        optimizer.step()
        rates.append(sorted({group["lr"] for group in optimizer.param_groups}))
        for group, rate in zip(optimizer.param_groups, own, strict=True):
            group["lr"] = rate
        after_step(case, scheduler, step)
    return start, values(parts), rates


class Task:
    def __init__(self, case, setup, rank):
        self.case, self.setup, self.rank = case, setup, rank

    def init(self, rng):
        case, setup = self.case, self.setup
        torch.manual_seed(case.seed + 1000 * self.rank)  # only rank 0 draws the right weights
        model = prepare(Net(case), setup)
        state, optimizer = build(case, model, setup.optimizer)
        state["descent"] = Descent(model, setup, None if case.given == "config" else optimizer)
        if case.scheduler:
            state["scheduler"] = SCHEDULERS[case.scheduler](state["descent"].optimizer)
        return state

    def train_step(self, state, batch, rng):
        descent = state["descent"]
        step = descent.updates
        before_step(self.case, state["model"], descent.optimizer, step)
        stats = descent.step(lambda b: {"loss": Loss.of(losses(state, b), b["mask"])}, batch)
        after_step(self.case, state.get("scheduler"), step)
        return state, stats

    def eval_step(self, model, batch):
        return {"loss": Loss.of(losses({"model": model}, batch), batch["mask"])}


def by_trainkeel(case, runtime, store, folder, first):
    """From step 0, which saves on the way, or from that checkpoint."""
    rank, size = runtime.peers.rank, runtime.peers.size
    make_optimizer = OPTIMIZERS[case.optimizer][0]
    settings = {"clip_norm": case.clip, "sharding": case.sharding, "lr_scale": runtime.lr_scale}
    settings |= {"shard_size": case.shard_size, "remat": case.remat}
    grad_allreduce.SMALL_BYTES, grad_allreduce.LEAST_BYTES = case.bucket_bytes, 0
    setup = Setup(None, None, make_optimizer, case.schedule, case.microbatches, **settings)
    state, rates = runtime.init(Task(case, setup, rank)), []
    if first:
        state = store.restore(state, folder)
    for step in range(first, STEPS):
        batch = {name: np.split(array, size)[rank] for name, array in batch_at(case, step).items()}
        if step == case.resume and not first:
            assert not runtime.arrays.non_finite(state)
            assert_same(runtime.peers, "the state", runtime.arrays.replica_checksums(state))
            store.save(state, folder)()
            runtime.peers.barrier("saved")
        if case.evaluates and not first:
            with runtime.evaluating(state) as eval_step:
                eval_step(batch)
        state = runtime.scale_lr(state, lr_scale(case, step))
        state, _ = runtime.train_step(state, batch, step + 1)
        rates.append(sorted(set(runtime.learning_rates(state).values())))
    return values(state), rates


def values(parts):
    found = parts["model"].state_dict() | {"scale": parts.get("scale", torch.zeros(()))}
    whole = {k: t.full_tensor() if hasattr(t, "full_tensor") else t for k, t in found.items()}
    return {name: tensor.detach().to(torch.complex128, copy=True) for name, tensor in whole.items()}


def check(case, runtime, store, folder):
    ours, rates = by_trainkeel(case, runtime, store, folder, 0)
    resumed, later_rates = by_trainkeel(case, runtime, store, folder, case.resume)
    torch.testing.assert_close(resumed, ours, rtol=0, atol=0)
    start, theirs, their_rates = by_hand(case, runtime.peers.size)
    assert rates == their_rates and later_rates == rates[case.resume :], (rates, their_rates)
    for name, expected in theirs.items():
        moved, gap = (expected - start[name]).norm(), (expected - ours[name]).norm()
        # A weight that never moved must be equal. Others may round differently at each step.
        rounding = STEPS * torch.finfo(case.dtype).eps * expected.norm() if moved else 0
        assert gap <= TOLERANCE[case.dtype] * moved + rounding, f"{name}: {gap} of {moved}"


def make_runtime(placement=None, allow_changes=()):
    """With only the settings that a runtime reads."""
    settings = SimpleNamespace(
        seed=0,
        run=SimpleNamespace(allow_changes=list(allow_changes)),
        train=SimpleNamespace(
            compile=False,
            deterministic=False,
            check_nans=False,
            on_non_finite="stop",
            data_on_device=False,
            slices=None,
        ),
        cluster=Cluster.model_construct(sharding="replicated", startup_timeout=120),
    )
    return TorchRuntime(settings, placement or Placement())


def main(folder, first, end):
    warnings.filterwarnings("error", "Detected call of")  # a scheduler's, if step is bypassed
    runtime, store, failed = make_runtime(find_placement()), DcpStore(), 0
    for seed in range(int(first), int(end)):
        case = draw(seed, runtime.peers.size)
        try:
            check(case, runtime, store, Path(folder, str(seed)))
        except Exception:
            print(f"FAILED: {vars(case)}\n{traceback.format_exc(-4)}", flush=True)
            failed += 1
    runtime.peers.barrier("done")
    print(f"{int(end) - int(first) - failed} agreed")


if __name__ == "__main__":
    main(*sys.argv[1:])
