"""The models of docs/other-models.md, against plain loops in their own libraries."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.documented import run_example
from tests.harness import Run, needs, needs_backend, tiny
from tests.samples.sources import Blobs, blobs
from trainkeel.base.faults import Fault

pytestmark = [pytest.mark.slow, needs_backend("jax")]

ROWS, STEPS, LR = 40, 8, 0.1


def from_linen(input_shape, num_classes, rngs, dropout, hidden):
    wrapper = run_example("other-models.md", "class FromLinen")["FromLinen"]
    return wrapper(input_shape, num_classes, rngs, dropout)


def from_equinox(input_shape, num_classes, rngs, dropout, hidden):
    wrapper = run_example("other-models.md", "class FromEquinox")["FromEquinox"]
    return wrapper(input_shape, num_classes, rngs, dropout)


def cross_entropy(logits, source):
    import optax

    return optax.softmax_cross_entropy_with_integer_labels(logits, source.labels).mean()


def linen_loop(train, held_out):
    import jax
    import optax
    from flax.traverse_util import flatten_dict

    def named(*trees):
        return {k: v for tree in trees for k, v in flatten_dict({"net": tree}, sep=".").items()}

    def loss(params, stats):
        variables = {"params": params, "batch_stats": stats}
        logits, written = net.apply(variables, train.inputs, train=True, mutable=["batch_stats"])
        return cross_entropy(logits, train), written["batch_stats"]

    @jax.jit
    def step(params, stats, state):
        grads, stats = jax.grad(loss, has_aux=True)(params, stats)
        updates, state = sgd.update(grads, state)
        return optax.apply_updates(params, updates), stats, state

    net, sgd = run_example("other-models.md", "class FromLinen")["Net"](4, 0.0), optax.sgd(LR, 0.9)
    first = jax.jit(net.init, static_argnums=2)(jax.random.key(1), train.inputs, False)
    params, stats, state = first["params"], first["batch_stats"], sgd.init(first["params"])
    for _ in range(STEPS):
        params, stats, state = step(params, stats, state)
    logits = net.apply({"params": params, "batch_stats": stats}, held_out.inputs, train=False)
    return named(*first.values()), named(params, stats), cross_entropy(logits, held_out)


def equinox_loop(train, held_out):
    import equinox as eqx
    import jax
    import optax

    def named(net):
        layers = {"hidden": net.hidden, "head": net.head}
        return {
            f"net.{k}.{p}": getattr(v, p) for k, v in layers.items() for p in ("weight", "bias")
        }

    def loss(net, source):
        return cross_entropy(jax.vmap(lambda x: net(x, None))(source.inputs), source)

    @eqx.filter_jit
    def step(net, state):
        updates, state = sgd.update(eqx.filter_grad(loss)(net, train), state)
        return eqx.apply_updates(net, updates), state

    make, sgd = run_example("other-models.md", "class FromEquinox")["Net"], optax.sgd(LR, 0.9)
    net = first = make(12, 4, 0.0, jax.random.key(1))
    state = sgd.init(eqx.filter(net, eqx.is_inexact_array))
    for _ in range(STEPS):
        net, state = step(net, state)
    return named(first), named(net), loss(net, held_out)


LIBRARIES = ["linen", pytest.param("equinox", marks=needs("equinox"))]


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_weights_are_those_of_a_plain_loop(library, tmp_path):
    first, last, loss = globals()[f"{library}_loop"](Blobs(ROWS), Blobs(50, seed=1))
    save_file({k: np.asarray(v) for k, v in first.items()}, tmp_path / "first.safetensors")
    run = Run(
        tmp_path / "run",
        *("backend=jax", *blobs(ROWS), f"model._target_={__name__}.from_{library}"),
        *("model.dropout=0", f"run.init_from={tmp_path}/first.safetensors", "optimizer=sgd"),
        *(f"optimizer.lr={LR}", "schedule=constant", "schedule.warmup_steps=0"),
        *(f"train.steps={STEPS}", f"train.batch_size={ROWS}"),
    )
    run.train()
    found = load_file(run.dir / "model.safetensors")
    assert found.keys() == last.keys()
    for name, array in last.items():
        np.testing.assert_allclose(found[name], array, atol=1e-5, err_msg=name)
    assert run.result["metrics"]["eval/loss"] == pytest.approx(float(loss), rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("library", LIBRARIES)
def test_dropout_is_new_in_each_step_off_in_evaluation_and_resumed(library, tmp_path):
    job = (*tiny("jax"), *blobs(32), f"model._target_={__name__}.from_{library}")
    whole, run, still = (Run(tmp_path / name, *job) for name in ("whole", "run", "still"))
    whole.train()
    run.train(code=75, fault=Fault("SIGTERM", "step", 13))
    run.train()
    run.assert_equals(whole)
    assert whole.evaluated("model.dropout=0")["metrics"] == whole.result["metrics"]
    still.train("optimizer.lr=0", "train.log_every=1")  # the same weights and examples each step
    assert len({round(loss, 4) for loss in still.curve("train/loss").values()}) > 30
