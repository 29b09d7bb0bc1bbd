"""What the drawn cases don't reach: odd models, rates, restoring by name, and narrowing."""

import logging
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
import optax  # noqa: E402
from flax import nnx  # noqa: E402

from tests.updates.jax_bench import STORE, runtime_on, save, setup_for  # noqa: E402
from trainkeel.backends.jax import Descent, LossTask, Network  # noqa: E402
from trainkeel.backends.jax.arrays import check_batch, checksums, named  # noqa: E402
from trainkeel.backends.jax.orbax import OrbaxStore  # noqa: E402
from trainkeel.base.errors import RunError, UsageError  # noqa: E402
from trainkeel.run import user_code  # noqa: E402
from trainkeel.schedules import Cosine  # noqa: E402
from trainkeel.stats import Image, Loss, Max, Text  # noqa: E402
from trainkeel.task import StepInfo, in_step  # noqa: E402

BATCH = {"x": np.ones((4, 2), np.float32), "mask": np.ones(4, np.float32)}


@pytest.fixture(autouse=True)
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("trainkeel"), "propagate", True)
    monkeypatch.setattr(user_code, "sources", dict)  # other tests' code would add two traces
    # Orbax reports each save.
    monkeypatch.setattr(caplog.handler, "filters", [lambda record: record.name != "absl"])
    return caplog


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


class Line(nnx.Module):
    """Each of its two parameters has a gradient of 1."""

    def __init__(self, rngs, forward=None, **more):
        self.body, self.head, self.forward = nnx.Param(0.0), nnx.Param(0.0), forward
        for name, make in more.items():
            setattr(self, name, make())

    def __call__(self, x):
        self.seen = nnx.Intermediate(jnp.float32(self.forward(self) if self.forward else 0))
        return self.body[...] + self.head[...] + 0 * x[:, 0]


class Task(LossTask):
    def __init__(self, setup, own=None):
        super().__init__(setup)
        if own:
            self.descent = Descent(self.network, setup, own(setup))

    def loss(self, model, batch):
        return {"loss": Loss.of(model(batch["x"]), batch["mask"]), "seen": Max(model.seen[...])}


def start(model=Line, task=Task, steps_per_call=1, **more):
    runtime = runtime_on(steps_per_call=steps_per_call)
    return runtime, runtime.init(task(setup_for(runtime, model, **more)))


def train(runtime, state, steps=2, first=1):
    seen = []
    for step in range(first, first + steps):
        state, stats = runtime.train_step(state, BATCH, step)
        seen.append(stats)
    state = runtime.flush(state)
    return state, [float(np.ravel(s["seen"])[-1].value) for s in seen]


def test_a_key_in_a_variable_stays_fixed_and_a_stream_moves_on(said):
    def draws(forward):
        keys = {"key": lambda: nnx.RngKey(jax.random.key(7)), "noise": lambda: nnx.Rngs(1)}
        return train(*start(partial(Line, forward=forward, **keys)))[1]

    fixed = pytest.approx([float(jax.random.normal(jax.random.key(7)))] * 2)
    assert draws(lambda model: jax.random.normal(model.key[...])) == fixed
    assert len(set(draws(lambda model: model.noise.normal()))) == 2 and not said.text
    draws(lambda model: jax.random.normal(model.noise.default.key[...]))
    assert "reads the key of its stream noise.default" in said.text


def test_layers_train_in_the_mode_that_they_were_built_in():
    layers = {
        name: partial(nnx.Dropout, 0.5, deterministic=mode)
        for name, mode in {"on": False, "off": True, "unset": None}.items()
    }
    network = Network(partial(Line, **layers))
    weights = network.init(jax.random.key(0))
    for rng, modes in (jax.random.key(0), [False, True, False]), (None, [True] * 3):
        model = network.bind(weights, rng)
        assert [getattr(model, name).deterministic for name in layers] == modes


def test_a_buffer_is_never_truncated_or_lost_in_silence(said):
    def add_half(model):
        model.total.set_value(model.total.get_value() + jnp.float32(0.5))
        model.late = nnx.BatchStat(jnp.ones(()))
        return 0

    with pytest.raises(RunError, match="turns total from int32 into float32"):
        train(*start(partial(Line, forward=add_half, total=lambda: nnx.Variable(0))))
    train(*start(partial(Line, forward=add_half, total=lambda: nnx.Variable(jnp.bfloat16(0)))))
    assert "total from bfloat16 into float32" in said.text and "late is made during" in said.text


def test_bf16_keeps_the_master_copy_of_what_a_transform_writes_back():
    def through_jit(model):
        return nnx.jit(lambda model: model.fine[...].dtype == jnp.bfloat16)(model)

    model = partial(Line, forward=through_jit, fine=lambda: nnx.Param(1.0001))
    state, seen = train(*start(model, precision="bf16", microbatches=2))
    assert seen == [1, 1] and state["model"]["fine"] == np.float32(1.0001)


def test_two_arrays_of_one_name_are_refused():
    table = nnx.data({"a.b": nnx.Param(1.0), "a": {"b": nnx.Param(2.0)}})
    with pytest.raises(UsageError, match=r"both named table\.a\.b"):
        start(partial(Line, table=lambda: table))


injected = optax.inject_hyperparams(optax.sgd)


def two_groups(first, second):
    return optax.partition({"slow": first, "fast": second}, {"body": "slow", "head": "fast"})


@pytest.mark.parametrize(
    ("own", "moves", "rates"),
    [
        (lambda setup: optax.sgd(0.4), (0.2, 0.2), {}),
        (lambda setup: optax.sgd(lambda n: 0.4 * setup.lr_scale()), (0.2, 0.2), {}),
        (lambda setup: injected(lambda n: 0.4 * setup.lr_scale()), (0.2, 0.2), {"lr": 0.2}),
        (lambda setup: setup.optimizer(lr=0.4), (0.2, 0.2), {"lr": 0.2}),
        (lambda setup: two_groups(setup.optimizer(), optax.sgd(0.4)), (0.05, 0.2), {"lr": 0.05}),
        (
            lambda setup: two_groups(injected(0.2), injected(0.4)),
            (0.1, 0.2),
            {"lr/slow": 0.1, "lr/fast": 0.2},
        ),
        (
            lambda setup: optax.chain(injected(0.4), optax.contrib.reduce_on_plateau()),
            (0.2, 0.2),
            {"lr": 0.2},
        ),
    ],
)
def test_lr_scale_applies_once_and_the_logged_rate_is_the_one_used(own, moves, rates):
    runtime, state = start(task=partial(Task, own=own))
    state, _ = train(runtime, runtime.scale_lr(state, 0.5), steps=1)
    assert (-state["model"]["body"], -state["model"]["head"]) == pytest.approx(moves)
    assert runtime.learning_rates(state) == pytest.approx(rates)


def test_the_rate_follows_the_runs_step_and_not_the_count_of_updates():
    every_other = partial(Task, own=lambda setup: optax.MultiSteps(setup.optimizer(), 2))
    runtime, state = start(task=every_other, schedule=Cosine(4))
    state, _ = train(runtime, state, steps=4)
    second, fourth = 0.1 * Cosine(4)(1), 0.1 * Cosine(4)(3)
    assert float(state["model"]["body"]) == pytest.approx(-second - fourth)
    with in_step(StepInfo(None, 4, None)):
        assert runtime.learning_rates(state) == pytest.approx({"lr": fourth})


def test_lr_scale_reaches_the_configs_optimizer_with_no_descent(said):
    class Bare:
        def __init__(self, setup):
            self.tx = setup.optimizer(schedule=lambda n: setup.schedule(n, jnp))

        def init(self, rng):
            return {"model": jnp.zeros(()), "optimizer": self.tx.init(jnp.zeros(()))}

        def train_step(self, state, batch, rng):
            update, after = self.tx.update(jnp.ones(()), state["optimizer"], state["model"])
            return {"model": state["model"] + update, "optimizer": after}, {"seen": Max(update)}

    runtime, state = start(task=Bare)
    state, updates = train(runtime, runtime.scale_lr(state, 0.5), steps=1)
    assert updates == pytest.approx([-0.05]) and runtime.lr_scale.was_read
    assert runtime.learning_rates(state) == pytest.approx({"lr": 0.05}) and not said.text


def test_optimizer_state_follows_its_parameter_when_the_mask_goes_and_comes(said, tmp_path):
    def head_only(setup):
        mask = {"body": True, "head": False}
        return optax.selective_transform(setup.optimizer(momentum=0.5), freeze_mask=mask)

    masked = partial(Task, own=head_only)
    whole = partial(Task, own=lambda setup: setup.optimizer(momentum=0.5))
    runtime, state = start(task=masked)
    saved = save(runtime, train(runtime, state)[0], tmp_path / "head")
    runtime, state = start(task=whole)
    state = STORE.restore(state, saved)
    found = {name.split(".")[-1]: array for name, array in named(state["optimizer"]).items()}
    assert found == {"body": 0, "head": 1.5, "count": 2}
    assert "starts afresh: optimizer.1.0.trace.body." in said.text

    saved = save(runtime, state, tmp_path / "all")
    STORE.restore(start(task=masked)[1], saved)
    assert "is dropped: optimizer.1.0.trace.body." in said.text
    with pytest.raises(UsageError, match="has no average of this shape"):
        STORE.restore(state | {"average": jnp.zeros(())}, saved)


@pytest.mark.parametrize("keeps", [False, True])
def test_a_restore_never_casts_in_silence(keeps, said, tmp_path):
    store = OrbaxStore()
    store.keeps_saved_dtypes = keeps
    store.save({"mean": jnp.float32([1.0001])}, tmp_path / "state")()
    found = store.restore({"mean": jnp.bfloat16([0])}, tmp_path / "state")["mean"]
    assert found[0] == np.float32(1.0001 if keeps else 1)
    assert "mean (saved in float32, made in bfloat16)" in said.text


def test_weights_of_any_type_and_name_come_back_the_same(said, tmp_path, x64):
    names = ["a/b", "a b", "é", "a:b#c?", "..", "0", "a%b", "*", "x" * 100, "[0]", "a\\b", "'"]
    dtypes = ["float32", "bfloat16", "float16", "float64", "complex64", "complex128", "int64"]
    dtypes += ["int8", "uint8", "uint32", "bool", "float8_e4m3fn"]
    values = np.random.default_rng(0).uniform(1, 100, 3)
    given = {f"table.{name}": values.astype(t) for name, t in zip(names, dtypes, strict=True)}

    def table():
        return nnx.Variable({k[6:]: jnp.zeros_like(v) for k, v in given.items()})

    runtime, state = start(partial(Line, table=table))
    saved = save(runtime, runtime.arrays.load_weights(state, given), tmp_path)
    found = dict(runtime.arrays.weights(STORE.restore(state, saved)))
    for name, array in given.items():
        assert (found[name].dtype, found[name].tobytes()) == (array.dtype, array.tobytes())
    assert not said.text


def test_loading_warns_only_of_weights_that_change(said):
    runtime, state = start()
    runtime.arrays.load_weights(state, {"body": np.array(0.5), "head": np.array(0.1)})
    assert "head (float64 to float32)" in said.text and "body" not in said.text


@pytest.mark.parametrize("steps_per_call", [1, 4])
def test_an_integer_that_would_wrap_is_refused(steps_per_call):
    runtime, state = start(steps_per_call=steps_per_call)
    state, _ = runtime.train_step(state, BATCH | {"id": np.arange(4)}, 1)
    wide = BATCH | {"id": np.arange(4) + 2**31 - 3}
    with pytest.raises(UsageError, match=r"id holds 2147483648.*x64"):
        runtime.flush(runtime.train_step(state, wide, 2)[0])


@pytest.mark.parametrize("dtype", ["float64", "int64", "complex128"])
def test_a_kept_field_needs_x64(dtype):
    batch = {"time": np.zeros(2, dtype)}
    with pytest.raises(UsageError, match=f"keeps time in {dtype}"):
        check_batch(batch, ["time"])
    with jax.enable_x64():
        check_batch(batch, ["time"])


def test_another_threads_draw_during_the_trace_isnt_refused():
    elsewhere = iter([np.random.rand])
    drawing = start(partial(Line, forward=lambda model: next(elsewhere, int)() > 2))
    assert train(*drawing)[1] == [0, 0]


@pytest.mark.parametrize(
    "draw", [lambda: random.random() < 1e-9, lambda: np.random.default_rng().beta(1, 1)]
)
def test_a_draw_that_jit_would_freeze_is_refused(draw, monkeypatch):
    monkeypatch.setattr(user_code, "sources", lambda: {"task.py": Path(__file__).read_bytes()})
    train(*start())  # such code elsewhere in the project is no fault
    with pytest.raises(RunError, match="draws from a Python or NumPy generator"):
        train(*start(partial(Line, forward=lambda model: draw())))


def test_text_and_images_survive_joined_steps_and_an_eval_step():
    class Shows(Task):
        def loss(self, model, batch, step):
            shown = {"note": Text("héllo"), "picture": Image(batch["x"] * step)}
            return super().loss(model, batch) | shown | {"step": Max(step)}

    runtime, state = start(task=Shows, steps_per_call=4)
    for step in (1, 2, 3):
        state, held = runtime.train_step(state, BATCH, step)
    state = runtime.flush(state)
    steps, _ = runtime.cache_dataset(state, {"x": BATCH["x"]}, BATCH["mask"])
    state, stacked = steps(state, np.zeros((27, 4), np.int32), 4)  # two, and then a scan
    scanned = list(stacked.on_host().each())
    assert [stats["step"].value for stats in (held, *scanned)] == list(range(3, 31))
    assert float(state["model"]["body"]) == pytest.approx(-0.1 * 30)
    with runtime.evaluating(state) as eval_step:
        evaluated = eval_step(BATCH, step=31)
    for step, stats in {3: held, 30: scanned[-1], 31: evaluated}.items():
        assert stats["note"] == Text("héllo") and isinstance(stats["picture"], Image)
        np.testing.assert_array_equal(stats["picture"].value, BATCH["x"] * step)


def test_checksums_tell_apart_a_last_bit_an_order_and_two_signs():
    variants = [[1, 2, 3], [np.nextafter(np.float32(1), 2), 2, 3], [2, 1, 3], [-1, -2, 3]]
    arrays = [jnp.float32(values) for values in variants]
    arrays += [jnp.bfloat16([1, 2]), jnp.complex64([1, 2j]), jnp.bool(True), jax.random.key(1)]
    assert len(set(checksums(arrays).tolist())) == len(arrays)
