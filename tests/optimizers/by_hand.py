"""One training run, as overrides and as a plain loop in each framework.

Each layer of an MLP meets another rule. Layer 0 is frozen, 1 has Muon, 2 is left to AdamW by name
and the head by its size, and 3 has SGD. The biases that remain have their own rate, and no decay.
"""

from itertools import pairwise

import numpy as np

from tests.samples.sources import Blobs, blobs

ROWS, STEPS, WIDTHS = 32, 12, [12, 8, 10, 6, 7, 4]
LAYERS = ["layers.0", "layers.1", "layers.2", "layers.3", "head"]
FACTORS = [1 / 3, 2 / 3, 1, 1, 1, 1, 1, 1, 4 / 5, 3 / 5, 2 / 5, 1 / 5]
SGD = "trainkeel.backends.${backend.framework}.optimizers.sgd"
JOB = (
    *(*blobs(train=ROWS), f"model.hidden={WIDTHS[1:-1]}", "model.dropout=0", "train.clip_norm=0.9"),
    *(f"train.steps={STEPS}", f"train.batch_size={ROWS}", "train.log_every=1"),
    *("schedule=wsd", "schedule.warmup_steps=3", "schedule.decay_steps=5"),
    *("optimizer=muon", "optimizer.lr=0.02", "optimizer.weight_decay=0.3"),
    *("optimizer.momentum=0.6", "optimizer.ns_steps=3", "optimizer.not_hidden=[layers.2.*]"),
    *("optimizer.b1=0.7", "optimizer.b2=0.8", "optimizer.eps=0.01"),
    "+optimizer.groups.first={match: layers.0.*, frozen: true, lr: 0.01, ns_steps: 2}",
    f"+optimizer.groups.plain={{match: [layers.3.*], _target_: '{SGD}', lr: 0.1, momentum: 0.5}}",
    "+optimizer.groups.biases={ndim: 1, lr: 0.05, weight_decay: 0.0}",
)
BIASES = ["layers.1.bias", "layers.2.bias", "head.bias"]


def first_weights(backend):
    rng, weights = np.random.default_rng(0), {}
    for layer, (inputs, outputs) in zip(LAYERS, pairwise(WIDTHS), strict=True):
        kernel = rng.normal(size=(inputs, outputs)) * (2 / inputs) ** 0.5
        own = {"weight": kernel.T} if backend == "torch" else {"kernel": kernel}
        for name, array in (own | {"bias": np.full(outputs, 0.2)}).items():
            weights[f"{layer}.{name}"] = array.astype("f4", order="C")
    return weights


def on_torch(thaw_after=None):
    """The last weights, and each step's gradient norm."""
    import torch
    from torch.nn.functional import cross_entropy, linear

    data, norms = Blobs(ROWS), []
    p = {k: torch.nn.Parameter(torch.tensor(v)) for k, v in first_weights("torch").items()}
    first = [p[f"layers.0.{name}"].requires_grad_(False) for name in ("weight", "bias")]
    matrices = [
        {"params": [p["layers.1.weight"]]},
        {"params": first[:1], "lr": 0.01, "ns_steps": 2},
    ]
    rest = [
        {"params": [p["layers.2.weight"], p["head.weight"]]},
        {"params": [p[name] for name in BIASES], "lr": 0.05, "weight_decay": 0},
        {"params": first[1:], "lr": 0.01},
    ]
    optimizers = [
        torch.optim.Muon(matrices, 0.02, 0.3, 0.6, ns_steps=3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.02, (0.7, 0.8), 0.01, 0.3),
        torch.optim.SGD([p["layers.3.weight"], p["layers.3.bias"]], 0.1, 0.5, weight_decay=0.3),
    ]
    factor = [*FACTORS, 0].__getitem__
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, factor) for each in optimizers]
    for done in range(STEPS):
        for param in first if done == thaw_after else ():
            param.requires_grad_(True)
        x = torch.tensor(data.inputs)
        for layer in LAYERS:
            x = linear(
                x if layer == "layers.0" else x.relu(), p[f"{layer}.weight"], p[f"{layer}.bias"]
            )
        cross_entropy(x, torch.tensor(data.labels)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(p.values(), 0.9).item())
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return {name: param.detach().numpy() for name, param in p.items()}, norms


def on_jax():
    import jax
    import optax

    def rate(lr):
        return lambda count: lr * jax.numpy.array(FACTORS)[count]

    data, norms, params = Blobs(ROWS), [], first_weights("jax")
    frozen = {name: params.pop(name) for name in ("layers.0.kernel", "layers.0.bias")}
    labels = {"layers.1.kernel": "muon", "layers.2.kernel": "adamw", "head.kernel": "adamw"}
    labels |= dict.fromkeys(BIASES, "bias") | {"layers.3.kernel": "sgd", "layers.3.bias": "sgd"}
    muon = optax.contrib.muon(
        rate(0.02), ns_steps=3, beta=0.6, weight_decay=0.3, consistent_rms=0.2
    )
    parts = {
        "muon": muon,
        "adamw": optax.adamw(rate(0.02), 0.7, 0.8, 0.01, weight_decay=0.3),
        "bias": optax.adam(rate(0.05), 0.7, 0.8, 0.01),
        "sgd": optax.chain(optax.add_decayed_weights(0.3), optax.sgd(rate(0.1), 0.5)),
    }
    optimizer = optax.chain(optax.clip_by_global_norm(0.9), optax.partition(parts, labels))

    def loss(params):
        x, p = data.inputs, frozen | params
        for layer in LAYERS:
            x = x if layer == "layers.0" else jax.nn.relu(x)
            x = x @ p[f"{layer}.kernel"] + p[f"{layer}.bias"]
        return optax.softmax_cross_entropy_with_integer_labels(x, data.labels).mean()

    @jax.jit
    def step(params, state):
        grads = jax.grad(loss)(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, optax.tree.norm(grads)

    state = jax.jit(optimizer.init)(params)
    for _ in range(STEPS):
        params, state, norm = step(params, state)
        norms.append(float(norm))
    return frozen | params, norms


class Thaw:
    """A hook, for torch."""

    every = 4

    def after_step(self, run):
        run.state["model"].requires_grad_(True)
