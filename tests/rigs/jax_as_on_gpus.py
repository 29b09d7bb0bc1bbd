"""Run on four CPU devices. Takes the paths meant for several GPUs, and checks their values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from starter.jax import attention
from starter.jax.transformer import Transformer
from tests.updates.jax_bench import runtime_on, setup_for
from tests.updates.test_jax_programs import TOKENS, WIDTH, WORDS, Strangers, Task

GPT = partial(Transformer, (TOKENS,), WORDS, WIDTH, 1, 2, 0.1, tie_embeddings=True)
random = np.random.default_rng(0)
ids = random.integers(WORDS, size=(8, TOKENS + 1), dtype=np.int32)
weights = random.random((8, TOKENS), np.float32) * np.float32([[1], [9]] * 4)  # by microbatch
BATCH = {"inputs": ids[:, :-1], "targets": ids[:, 1:], "weights": weights, "mask": np.ones(8, "f")}


def update(platform, model, sharding, **setup):
    """Returns what a step of plain SGD adds to the weights, and the step's program."""
    runtime = runtime_on(f"cluster.sharding={sharding}")
    runtime.shardings.platform = platform
    state = runtime.init(Task(setup_for(runtime, model, **setup)))
    before = jax.tree.map(np.array, state["model"])
    arguments = state, runtime._send(BATCH), runtime._seed_and_step(1), runtime._lr_factor
    program = runtime._train_step.lower(*arguments)
    after = program.compile({"xla_backend_optimization_level": 0})(*arguments)[0]["model"]
    return {name: np.array(after[name]) - before[name] for name in before}, program.as_text()


def compare(model, sharding, tolerance, **setup):
    (found, text), (expected, usual) = (update(p, model, sharding, **setup) for p in ("gpu", "cpu"))
    assert text != usual
    for name, change in expected.items():
        error = np.linalg.norm(found[name] - change)
        assert error <= tolerance * np.linalg.norm(change) + 1e-6, (name, error)


compare(GPT, "replicated", 0.03, microbatches=2, precision="bf16", remat=True)
compare(Strangers, "fsdp", 1e-4)

# XLA's attention stands in for cuDNN's. Three rows can't be divided among the devices.
own, kernels = jax.nn.dot_product_attention, []
jax.nn.dot_product_attention = lambda *qkv, implementation, **keys: (
    kernels.append((implementation, len(qkv[0]))) or own(*qkv, **keys)
)
attention.cudnn_fits = lambda *_: True
for rows in (8, 3):
    qkv = jax.device_put(random.normal(size=(3, rows, 5, 2, 8)), runtime_on().shardings.replicated)
    found, expected = (
        jax.jit(jax.grad(lambda qkv, attend=attend: jnp.sin(attend(*qkv)).sum()))(qkv)
        for attend in (attention.causal_attention, partial(own, is_causal=True))
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)
assert kernels == [("cudnn", 2), ("cudnn", 3)], kernels
