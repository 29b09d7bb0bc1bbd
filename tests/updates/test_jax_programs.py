"""What decides a step's speed and memory on a GPU, read from the program that JAX makes of it."""

import logging
import os
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
import optax  # noqa: E402
from flax import nnx  # noqa: E402

from starter.jax.attention import cudnn_fits  # noqa: E402
from starter.jax.cross_entropy import cross_entropy  # noqa: E402
from starter.jax.language_model import LanguageModel  # noqa: E402
from starter.jax.muon import muon  # noqa: E402
from starter.jax.transformer import Transformer  # noqa: E402
from tests.updates.jax_bench import runtime_on, settings, setup_for  # noqa: E402
from trainkeel.backends.jax import LossTask  # noqa: E402
from trainkeel.backends.jax.distributed import compiler_options, configure  # noqa: E402
from trainkeel.base.errors import RunError, UsageError  # noqa: E402

ROWS, TOKENS, WIDTH, WORDS = 4, 6, 16, 97
IDS = np.random.default_rng(0).integers(WORDS, size=(ROWS, TOKENS + 1), dtype=np.int32)
BATCH = {"inputs": IDS[:, :-1], "targets": IDS[:, 1:], "mask": np.ones(ROWS, np.float32)}
GPT = partial(Transformer, (TOKENS,), WORDS, WIDTH, 2, 2, 0.1, tie_embeddings=True)


@pytest.fixture(autouse=True)
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("trainkeel"), "propagate", True)
    monkeypatch.setattr("trainkeel.run.user_code.sources", dict)  # other tests' would add traces
    return caplog


@pytest.fixture(autouse=True)
def quick_compiles(monkeypatch):
    """Compiling is most of the cost, and these programs run only a few steps."""

    def options(*args, **keys):
        return compiler_options(*args, **keys) | {"xla_backend_optimization_level": 0}

    monkeypatch.setattr("trainkeel.backends.jax.runtime.compiler_options", options)


class Task(LanguageModel):
    def __init__(self, setup):
        LossTask.__init__(self, setup)  # there is no data set to check


class Scaled(nnx.Embed):
    def __call__(self, ids):
        return super().__call__(ids) * 4


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(WIDTH, rngs=rngs), nnx.Dropout(0.3)
        self.conv = nnx.Conv(WIDTH, WIDTH, 3, rngs=rngs)

    def __call__(self, x, mask, attend, *, rngs):
        x = x + self.attention(x, mask=mask) if attend else x
        self.size = nnx.Intermediate(jnp.square(x).mean())
        return x + self.dropout(self.conv(self.norm(x)), rngs=rngs)


class Strangers(nnx.Module):
    """Float32 positions and batch norm's averages would each widen all that follows them."""

    def __init__(self, rngs):
        self.embed, self.rngs = Scaled(WORDS, WIDTH, rngs=rngs), rngs.fork()
        self.layers = nnx.data([Layer(rngs), Layer(rngs)])
        self.recurrent = nnx.RNN(nnx.GRUCell(WIDTH, WIDTH, rngs=rngs), rngs=False)
        self.last = nnx.Sequential(nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.relu)

    def __call__(self, ids):
        x = self.embed(ids) + jnp.sin(jnp.arange(TOKENS * WIDTH).reshape(TOKENS, WIDTH))
        for number, layer in enumerate(self.layers):
            x = layer(x, nnx.make_causal_mask(ids), number == 0, rngs=self.rngs)
        x = self.recurrent(x / self.layers[1].size[...], initial_carry=jnp.zeros((len(x), WIDTH)))
        return self.last(x) @ self.embed.embedding[...].T


class Bare(nnx.Module):
    """Has no layer that could be given a type, and no block."""

    def __init__(self, rngs):
        self.table = nnx.Param(rngs.normal((WORDS, WIDTH)))

    def __call__(self, ids):
        return self.table[...][ids].astype(jnp.float32) @ self.table[...].T


def start(model, precision="fp32", remat=False, **more):
    runtime = runtime_on(f"train.precision={precision}", f"train.remat={remat}", devices=1)
    task = Task(setup_for(runtime, model, precision=precision, remat=remat, **more))
    return runtime, task


def lowered(model, *settings, batch=BATCH, **more):
    runtime, task = start(model, *settings, **more)
    runtime._first_state = lambda task, _: jax.eval_shape(task.init, jax.random.key(0))
    state = runtime.init(task)
    return runtime._train_step.lower(state, batch, np.zeros(2, np.uint32), np.float32(1))


def product_types(text):
    """Those of the operands, unless the product is told to round them to bf16 itself."""
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    operands = [line.rpartition(" : ")[2].partition("->")[0] for line in lines]
    return [
        {"bf16"} if "lhs_precision_type = bf16" in line else set(re.findall(r"(b?f\d+)>", types))
        for line, types in zip(lines, operands, strict=True)
    ]


@pytest.mark.parametrize("model", [GPT, Strangers], ids=["gpt", "strangers"])
def test_in_bf16_every_product_is_and_no_scatter_is(model, said):
    text = lowered(model, "bf16").as_text()
    found = product_types(text)
    assert len(found) > 20 and all(types == {"bf16"} for types in found)
    scatters = re.findall(r"\}\) : \(tensor<(\w+)>, tensor<\w+i32>", text)
    assert f"{WORDS}x{WIDTH}xf32" in scatters and not any("bf16" in table for table in scatters)
    assert "callback" not in text and not said.messages


def test_what_bf16_cant_reach_is_said_once(said):
    runtime, task = start(Bare, "bf16")
    state = runtime.init(task)
    for rows in (4, 2):  # each shape is traced
        state, _ = runtime.train_step(state, jax.tree.map(lambda a, n=rows: a[:n], BATCH), 1)
    (message,) = said.messages
    assert "100% of the matmul FLOPs" in message and "float32[4, 6, 16]" in message


def test_an_optimizer_may_multiply_in_float32(said):
    text = lowered(GPT, "bf16", optimizer=partial(muon, lr=0.1), microbatches=2).as_text()
    assert {"f32"} in product_types(text)
    assert not any("bf16" in message for message in said.messages)


def kept_for_backward(model, *settings):
    _, task = start(model, *settings)

    def residuals(key):
        weights = task.network.init(key)

        def loss(params):
            return task.loss(task.descent.bind(weights | params, key), BATCH)["loss"].total

        return jax.tree.leaves(jax.vjp(loss, task.network.split(weights)[0])[1])

    return jax.eval_shape(residuals, jax.random.key(0))


def test_only_the_bf16_logits_are_kept_for_the_backward_pass():
    large = [a for a in kept_for_backward(GPT, "bf16") if a.size >= ROWS * TOKENS * WORDS]
    assert [(a.shape, a.dtype) for a in large] == [((ROWS, TOKENS, WORDS), jnp.bfloat16)]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_cross_entropy_is_optaxs(dtype):
    logits = (30 * jax.random.normal(jax.random.key(0), (ROWS, TOKENS, WORDS))).astype(dtype)

    def theirs(logits, targets):
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype("f4"), targets)

    @partial(jax.jit, static_argnums=0)
    def loss_and_gradient(function):
        losses, backward = jax.vjp(lambda logits: function(logits, BATCH["targets"]), logits)
        return losses, backward(jnp.float32(BATCH["inputs"]) / WORDS)[0].astype("f4")

    for ours, expected in zip(*map(loss_and_gradient, (cross_entropy, theirs)), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=float(jnp.finfo(dtype).eps), atol=2e-5)


@pytest.mark.parametrize(
    ("capability", "dtype", "features", "flags", "fused"),
    [
        ("9.0", jnp.bfloat16, 64, "", True),
        ("12.0", jnp.bfloat16, 128, "", True),
        ("7.5", jnp.bfloat16, 64, "", False),
        ("gfx942", jnp.bfloat16, 64, "", False),
        (None, jnp.bfloat16, 64, "", False),
        ("9.0", jnp.float32, 64, "", False),
        ("9.0", jnp.bfloat16, 36, "", False),
        ("9.0", jnp.bfloat16, 64, "--xla_gpu_deterministic_ops=true", False),
    ],
)
def test_where_attention_is_cudnns(capability, dtype, features, flags, fused, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    device = SimpleNamespace(**{"compute_capability": capability} if capability else {})
    assert cudnn_fits(device, jnp.dtype(dtype), features) == fused


def test_determinism_keeps_the_flags_that_were_given(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    configure(settings("train.deterministic=true"), False, False)
    flags = dict(flag.split("=") for flag in os.environ["XLA_FLAGS"].split())  # the last one wins
    assert flags == {"--xla_gpu_enable_triton_gemm": "true", "--xla_gpu_deterministic_ops": "true"}
    assert not cudnn_fits(SimpleNamespace(compute_capability="9.0"), jnp.dtype(jnp.bfloat16), 64)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"preallocate": False, "memory_fraction": 0.95}),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "0"}, {"preallocate": False, "memory_fraction": 0.95}),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, {"preallocate": True}),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".3"}, {"memory_fraction": 0.3}),
        ({"XLA_CLIENT_MEM_FRACTION": ".3"}, {"memory_fraction": 0.3}),
    ],
)
def test_jax_may_grow_to_most_of_a_gpu_unless_the_user_has_chosen(given, expected, monkeypatch):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    others = {name: value for name, value in os.environ.items() if "_CLIENT_" not in name}
    monkeypatch.setattr(os, "environ", others | given)
    runtime_on(devices=1)
    options = generate_pjrt_gpu_plugin_options()
    assert {k: v for k, v in options.items() if k in ("preallocate", "memory_fraction")} == expected


class Unreadable:
    """Stands for an array on a GPU. A CPU has no transfer that JAX's own guard could catch."""

    def __init__(self, array):
        self.hidden = array

    def block_until_ready(self):
        self.hidden.block_until_ready()

    def __array__(self, *_, **__):
        pytest.fail("the host read a value")


def test_a_window_runs_one_program_and_reads_no_value():
    runtime, task = start(partial(Transformer, (TOKENS,), WORDS, WIDTH, 1, 2, 0.1), "bf16")
    traces, calls, own = [], [], task.loss
    task.loss = lambda *args: traces.append(1) or own(*args)
    state, step = jax.tree.map(Unreadable, runtime.init(task)), runtime._train_step

    def sealed(state, *rest):
        calls.append(1)
        return jax.tree.map(Unreadable, step(jax.tree.map(lambda a: a.hidden, state), *rest))

    runtime._train_step = sealed
    short = BATCH | {"mask": np.float32([1, 0, 0, 0])}  # the feed pads a last batch
    for number, batch in enumerate([BATCH, short] * 4, 1):
        state, _ = runtime.train_step(runtime.scale_lr(state, 1 / number), batch, number)
    assert (len(calls), len(traces), step._cache_size()) == (8, 1, 1)


@pytest.mark.parametrize(
    "model", [pytest.param(GPT, marks=pytest.mark.exhaustive), Strangers], ids=["gpt", "strangers"]
)
def test_remat_makes_the_same_updates(model, said):
    def trained(remat):
        runtime, task = start(model, remat=remat)
        state = runtime.init(task)
        for step in (1, 2):
            state, _ = runtime.train_step(state, BATCH, step)
        return state["model"]

    plain, again = trained(False), trained(True)
    for name in plain:
        np.testing.assert_allclose(again[name], plain[name], rtol=1e-4, atol=1e-5, err_msg=name)
    assert not said.messages


class Unlisted(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.layer = nnx.Embed(WORDS, WIDTH, rngs=rngs), Layer(rngs)

    def __call__(self, ids):
        return self.embed.attend(self.layer(self.embed(ids), None, True, rngs=nnx.Rngs(0)))


def backbone(rngs):
    return nnx.Sequential(GPT(rngs=rngs), nnx.Linear(WORDS, WORDS, rngs=rngs))


@pytest.mark.parametrize("model", [Strangers, Unlisted, backbone])
def test_remat_keeps_nothing_from_inside_a_block(model):
    def scores(remat):
        kept = kept_for_backward(model, "fp32", remat)
        assert sum(a.shape == (ROWS, TOKENS, WIDTH) for a in kept) > 1  # it isn't one block
        return [a for a in kept if a.shape[-2:] == (TOKENS, TOKENS) and a.size > ROWS * TOKENS**2]

    assert scores(False) and not scores(True)


@pytest.mark.exhaustive
def test_remat_lowers_the_compiled_steps_memory():
    ids = np.zeros((32, 64), np.int32)
    batch = {"inputs": ids, "targets": ids, "mask": np.ones(32, np.float32)}
    model = partial(Transformer, (64,), WORDS, WIDTH, 3, 2, 0.0)
    steps = (lowered(model, "fp32", remat, batch=batch).compile() for remat in (False, True))
    plain, again = (step.memory_analysis().temp_size_in_bytes for step in steps)
    assert again < 0.6 * plain


class Bypassed(Bare):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.unused = Layer(rngs)


def test_remat_is_refused_where_there_is_no_block():
    with pytest.raises(UsageError, match=r"train\.remat finds no blocks"):
        lowered(Bare, "fp32", True)
    with pytest.raises(UsageError, match=r"train\.remat has no effect"):
        lowered(Bypassed, "fp32", True)


class Scanned(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        self.cell = nnx.Sequential(nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.tanh)

    def __call__(self, ids):
        last, _ = jax.lax.scan(lambda x, _: (self.cell(x), None), self.embed(ids), length=2)
        return self.embed.attend(last)


def test_remat_is_named_when_a_model_fails_only_with_it():
    lowered(Scanned, "fp32", False)
    with pytest.raises(RunError, match=r"train\.remat takes no block that is called inside"):
        lowered(Scanned, "fp32", True)


def test_remat_of_single_layers_says_that_it_saves_little(said):
    def model(rngs):
        first, last = nnx.Embed(WORDS, WIDTH, rngs=rngs), nnx.Linear(WIDTH, WORDS, rngs=rngs)
        return nnx.Sequential(first, nnx.relu, last)

    lowered(model, "fp32", True)
    assert len(said.messages) == 1 and "saves little" in said.text
