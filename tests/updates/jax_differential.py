"""Drawn cases, each trained by trainkeel and by plain NNX and Optax.

    python tests/updates/jax_differential.py FOLDER FIRST STOP

runs the programs numbered FIRST to STOP - 1. A program is all that gets compiled. Each serves
`CASES` cases, which differ in their weights, data, masks and the step that they resume at.
"""

import logging
import random
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from tests.updates.jax_bench import STORE, copied, runtime_on, save, settings, setup_for
from trainkeel.backends.jax import Descent, LossTask, optimizers
from trainkeel.backends.jax.distributed import join
from trainkeel.cluster.placement import find_placement
from trainkeel.schedules import Cosine
from trainkeel.stats import Loss

CASES, STEPS, ROWS, WIDTH = 5, 5, 24, 4
LR, EPS = 0.1, 0.03  # a large epsilon, so that Adam doesn't magnify the rounding of a zero
PARTS = ("tied", "shared", "norm", "own_mode", "branch", "buffers", "tree", "clamp", "scalar")
CONFIGURED = ("adamw", "sgd", "rmsprop")
OWN = ("adam", "injected", "masked", "groups", "plateau", "multi_steps", "polyak", "line_search")


@dataclass(frozen=True)
class Program:
    parts: tuple[str, ...]
    dtype: str
    optimizer: str
    freezing: str
    clip: float | None
    microbatches: int
    devices: int
    sharding: str
    steps_per_call: int
    halved_after: int  # steps, by run.lr_scale

    @classmethod
    def draw(cls, number):
        pick = random.Random(number).choice
        dtype = pick(["float32"] * 4 + ["bfloat16", "float16", "float64", "complex64"])
        # Optax's line search and Polyak's rule need real parameters of one type.
        optimizer = pick(CONFIGURED * 2 + (OWN if dtype in ("float32", "float64") else OWN[:-2]))
        has_rate = optimizer not in ("multi_steps", "line_search", "polyak")
        return cls(
            parts=tuple(part for part in PARTS if pick([True, False, False])),
            dtype=dtype,
            optimizer=optimizer,
            freezing=pick(["none"] * 3 + ["body", "late", "thaw", "freeze"])
            if has_rate
            else "none",
            clip=pick([None, 0.5]),
            microbatches=pick([1, 1, 2, 3]),
            devices=pick([1, 1, 2, 4]),
            sharding=pick(["replicated", "fsdp"]),
            steps_per_call=pick([1, 3]),
            halved_after=pick([2, STEPS]) if has_rate else STEPS,
        )

    def frozen(self, resumed):
        return self.freezing in ("body", "freeze" if resumed else "thaw")


class Count(nnx.Variable):
    pass


class Gain(nnx.Param):
    pass


class Model(nnx.Module):
    def __init__(self, program, rngs, plain=False):
        self.parts, self.dtype = program.parts, program.dtype
        real = jnp.float64 if self.dtype == "float64" else jnp.float32
        linear = partial(nnx.Linear, WIDTH, WIDTH, kernel_init=nnx.initializers.ones, rngs=rngs)
        self.body, self.head = linear(param_dtype=self.dtype), linear(param_dtype=real)
        if "tied" in self.parts:
            self.mirror = linear(param_dtype=real)
            self.mirror.kernel = self.head.kernel
        if "shared" in self.parts:
            self.again = self.head
        if "norm" in self.parts:
            self.batch_norm = nnx.BatchNorm(WIDTH, epsilon=0.1, param_dtype=real, rngs=rngs)
            for average in self.batch_norm.mean, self.batch_norm.var:
                average.set_value(average[...].astype(real))
            self.layer_norm = nnx.LayerNorm(WIDTH, epsilon=0.1, param_dtype=real, rngs=rngs)
        if "own_mode" in self.parts:
            self.fixed = nnx.BatchNorm(WIDTH, use_running_average=True, param_dtype=real, rngs=rngs)
            self.no_dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
        if "branch" in self.parts:
            self.rare = linear(param_dtype=real)
        if "buffers" in self.parts:
            self.calls, self.table = Count(jnp.int32(0)), jnp.linspace(0.5, 1, WIDTH, dtype=real)
            self.signs = nnx.Param(jnp.int8([1, -1] * (WIDTH // 2)))
        if "tree" in self.parts:
            # nnx.Optimizer can't update a parameter that holds a tree, so it gets two.
            affine = {"times": jnp.ones(WIDTH, real), "plus": jnp.zeros(WIDTH, real)}
            self.affine = nnx.data(jax.tree.map(Gain, affine)) if plain else Gain(affine)

    def __call__(self, x):
        assert self.body.kernel.dtype == self.dtype
        rare = (x[:, 0] > 3).any()
        if "clamp" in self.parts:
            bias = self.head.bias[...]
            self.head.bias[...] = bias + jax.lax.stop_gradient(bias.clip(-0.2, 0.2) - bias)
        x = self.body(x.astype(self.dtype))
        x = jnp.tanh(x.real + x.imag).astype(self.head.kernel.dtype)
        if "norm" in self.parts:
            x = self.layer_norm(self.batch_norm(x))
        if "own_mode" in self.parts:
            x = self.no_dropout(self.fixed(x))
        if "branch" in self.parts:
            kernel, bias = self.rare.kernel[...], self.rare.bias[...]
            x = jax.lax.cond(rare, lambda: x @ kernel + bias, lambda: x)
        if "buffers" in self.parts:
            self.calls[...] += 1
            x = x * self.table * self.signs[...] + 0.01 * self.calls[...].astype(x.dtype)
        if "tree" in self.parts:
            affine = nnx.as_pure(self.affine)
            x = x * affine["times"] + affine["plus"]
        for name in "mirror", "again":
            x = jnp.tanh(getattr(self, name)(x)) if hasattr(self, name) else x
        return self.head(x)


def with_scalar(model):
    if "scalar" in model.parts:
        model.log_scale = nnx.Param(jnp.zeros((), model.head.kernel.dtype))
    return model


def errors(model, batch):
    scale = jnp.exp(model.log_scale[...]) if "scalar" in model.parts else 1
    return jnp.square(scale * model(batch["x"]) - batch["y"]).mean(-1)


def in_body(params):
    return jax.tree.map_with_path(lambda path, _: "body" in jax.tree_util.keystr(path), params)


def rmsprop(schedule, lr):
    """Its momentum comes after its rate, so scaling the update isn't scaling the rate."""
    return optax.rmsprop(lambda n: lr * schedule(n), eps=EPS, momentum=0.5)


def own_optimizer(name, rate):
    match name:
        case "adam":
            return optax.adam(rate, eps=EPS)
        case "injected":
            return optax.inject_hyperparams(optax.sgd)(rate)
        case "masked":
            matrices = partial(jax.tree.map, lambda array: array.ndim > 1)
            return optax.adamw(rate, eps=EPS, weight_decay=0.5, mask=matrices)
        case "groups":
            groups = {"a": optax.adam(rate, eps=EPS), "b": optax.sgd(rate, 0.5)}
            return optax.partition(groups, lambda p: jax.tree.map("ab".__getitem__, in_body(p)))
        case "plateau":  # only a loss that halves counts as better
            plateau = optax.contrib.reduce_on_plateau(0.5, patience=2, rtol=0.5)
            return optax.chain(optax.sgd(rate), plateau)
        case "multi_steps":
            return optax.MultiSteps(optax.adam(LR, eps=EPS), 2)
        case "polyak":
            return optax.polyak_sgd(max_learning_rate=10, scaling=0.1)
        case "line_search":
            return optax.lbfgs(memory_size=2, linesearch=optax.scale_by_backtracking_linesearch(3))


def with_freezing(program, tx, params, resumed):
    if program.freezing == "late":
        from_third_step = optax.conditionally_mask(optax.identity(), lambda step: step >= 2)
        return optax.chain(tx, optax.masked(from_third_step, in_body))
    if program.freezing == "none":
        return tx
    mask = jax.tree.map(lambda body: body and program.frozen(resumed), in_body(params))
    return optax.selective_transform(tx, freeze_mask=mask)


class Task(LossTask):
    def __init__(self, setup, program, resumed):
        super().__init__(setup)
        if program.optimizer in OWN or program.freezing != "none":
            own = program.optimizer in OWN
            tx = own_optimizer(program.optimizer, LR) if own else setup.optimizer()
            tx = with_freezing(program, tx, dict.fromkeys(self.network.trainable, 0), resumed)
            self.descent = Descent(self.network, setup, tx)

    def make_model(self, rngs):
        return with_scalar(super().make_model(rngs))

    def loss(self, model, batch):
        return {"loss": Loss.of(errors(model, batch), batch["mask"])}


def start_ours(program, resumed):
    runtime = runtime_on(
        f"cluster.sharding={program.sharding}",
        devices=program.devices if jax.process_count() == 1 else None,
        steps_per_call=program.steps_per_call,
    )
    configured = {
        "sgd": partial(optimizers.sgd, lr=LR, weight_decay=0.1, momentum=0.5),
        "rmsprop": partial(rmsprop, lr=LR),
    }.get(program.optimizer, partial(optimizers.adamw, lr=LR, weight_decay=0.1, eps=EPS))
    more = {"microbatches": program.microbatches, "clip_norm": program.clip}
    setup = setup_for(runtime, partial(Model, program), configured, Cosine(2 * STEPS), **more)
    return runtime, runtime.init(Task(setup, program, resumed))


def train_ours(program, attempts, weights, batches, resume_at, folder):
    runtime, blank = attempts[0]
    state, stats = runtime.arrays.load_weights(copied(blank), weights), []
    for done, batch in enumerate(batches):
        if done == resume_at:
            saved = save(runtime, runtime.flush(state), folder)
            runtime, blank = attempts[1]
            state = STORE.restore(copied(blank), saved)
        if done in (0, resume_at, program.halved_after):
            state = runtime.scale_lr(state, 0.5 if done >= program.halved_after else 1.0)
        share = {k: np.split(v, jax.process_count())[jax.process_index()] for k, v in batch.items()}
        state, stat = runtime.train_step(state, share, done + 1)
        stats.append(stat)
    state = runtime.flush(state)
    parts = [s["loss"] if program.microbatches > 1 else [s["loss"]] for s in stats]
    totals = [sum(float(np.asarray(part.total)) for part in step) for step in parts]
    return dict(runtime.arrays.weights(state)), totals, runtime.learning_rates(state)


# The same by hand.

FLOATS = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("signs")))


def plain_rate(program, done):
    rate = LR * jnp.where(done >= program.halved_after, 0.5, 1.0)
    if program.optimizer in OWN:
        return rate
    return rate * optax.cosine_decay_schedule(1.0, 2 * STEPS)(done)


def plain_optimizer(program, model, resumed):
    rate, name = partial(plain_rate, program), program.optimizer
    if name == "adamw":
        tx = optax.adamw(rate, eps=EPS, weight_decay=0.1)
    elif name == "sgd":
        tx = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(rate, 0.5))
    elif name == "rmsprop":
        tx = rmsprop(rate, 1.0)
    else:
        tx = own_optimizer(name, rate)
    tx = with_freezing(program, tx, nnx.as_pure(nnx.state(model, FLOATS)), resumed)
    if program.clip:
        tx = tx.gradient_transformation() if name == "multi_steps" else tx
        tx = optax.chain(optax.clip_by_global_norm(program.clip), tx)
    return nnx.Optimizer(model, tx, wrt=FLOATS)


@nnx.jit(static_argnums=0)
def plain_step(program, model, optimizer, batch):
    def loss(model):
        count, weight = program.microbatches, batch["mask"].sum()
        parts = [{k: v[i::count] for k, v in batch.items()} for i in range(count)]
        total = sum((errors(model, part) * part["mask"]).sum() for part in parts)
        return total / jnp.where(weight == 0, 1, weight), total

    graph, _, rest = nnx.split(nnx.clone(model), FLOATS, ...)
    gradient = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, FLOATS), has_aux=True)
    (value, total), grads = gradient(model)
    extras = {"value": value} if program.optimizer in ("plateau", "polyak") else {}
    if program.optimizer == "line_search":
        value_fn = lambda params: loss(nnx.merge(graph, params, rest, copy=True))[0]  # noqa: E731
        extras = {"value": value, "grad": grads, "value_fn": value_fn}
    optimizer.update(model, grads, **extras)
    return total


def by_name(node):
    state = nnx.as_pure(nnx.state(node, nnx.Not(nnx.RngState)))
    name = partial(jax.tree_util.keystr, simple=True, separator=".")
    return state, {name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def fill(node, values):
    state, own = by_name(node)
    leaves = [jnp.asarray(values.get(name, leaf)) for name, leaf in own.items()]
    nnx.update(node, jax.tree.structure(state).unflatten(leaves))


def train_plain(program, blank, weights, batches, resume_at):
    model, optimizer, later = nnx.clone(blank)
    fill(model, weights)
    totals = []
    for done, batch in enumerate(batches):
        if done == resume_at and later is not optimizer:
            fill(later, by_name(optimizer)[1])
            optimizer = later
        totals.append(float(plain_step(program, model, optimizer, batch)))
    return by_name(model)[1], totals


def draw_values(rng, model):
    weights = {}
    for name, like in by_name(model)[1].items():
        noise = rng.normal(size=(2, *like.shape)) * 0.4
        if name.endswith("kernel"):
            values = noise[0] + 1j * noise[1] if jnp.iscomplexobj(like) else noise[0]
            weights[name] = values.astype(like.dtype)
    batches = []
    for _ in range(STEPS):
        x, y = rng.normal(size=(2, ROWS, WIDTH)).astype(np.float32).clip(-2, 2)
        x[rng.integers(ROWS), 0] = rng.choice([0, 4])  # for the rare branch
        # Some rows count for nothing or for a fraction, and so may the whole batch.
        mask = rng.choice([0, 0.25, 1], ROWS) * rng.choice(
            [1, 1, 1, 1 / 64, 0], p=[0.24] * 4 + [0.04]
        )
        batches.append({"x": x, "y": y, "mask": mask.astype(np.float32)})
    return weights, batches, int(rng.integers(1, STEPS))


def check(program, number, folder):
    changes = program.frozen(False) != program.frozen(True)
    attempts = [start_ours(program, False)]
    attempts.append(start_ours(program, True) if changes else attempts[0])
    model = with_scalar(Model(program, nnx.Rngs(0), plain=True))
    optimizer = plain_optimizer(program, model, False)
    blank = model, optimizer, plain_optimizer(program, model, True) if changes else optimizer
    tolerance = {"bfloat16": 5e-2, "float16": 5e-3}.get(program.dtype, 5e-5)
    if program.dtype == "float64" and program.optimizer in ("adam", "masked", "groups"):
        tolerance = 1e-7
    close = partial(np.testing.assert_allclose, atol=tolerance, rtol=tolerance)

    for case in range(CASES):
        values = draw_values(np.random.default_rng([number, case]), model)
        ours, totals, rates = train_ours(program, attempts, *values, folder / f"{number}-{case}")
        plain, plain_totals = train_plain(program, blank, *values)
        assert {k: v.dtype for k, v in ours.items()} == {k: v.dtype for k, v in plain.items()}
        for name, array in plain.items():
            close(ours[name].astype(complex), np.asarray(array).astype(complex), err_msg=name)
        close(totals, plain_totals)
        if program.optimizer in (*CONFIGURED, "injected"):
            np.testing.assert_allclose(rates["lr"], plain_rate(program, STEPS - 1), rtol=1e-5)
        else:
            assert rates == {}


def main(folder, first, stop):
    join(find_placement(), settings().cluster, tpu_pod=False)
    logging.getLogger("trainkeel").setLevel(logging.ERROR)
    failed = 0
    for number in range(int(first), int(stop)):
        program = Program.draw(number)
        jax.config.update("jax_enable_x64", program.dtype == "float64")
        try:
            check(program, number, Path(folder))
        except Exception:
            failed += 1
            logging.exception(f"Program {number} failed: {program}")
    print(f"{(int(stop) - int(first) - failed) * CASES} cases agree")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
