"""The effects of the models', the hooks' and the compiler's keys."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from starter.hooks.ema import Ema
from tests.harness import Run, backends, needs_backend
from tests.samples.sources import SENTENCES
from trainkeel.stats import Max

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
KAULDRON = pytest.param("kauldron", marks=[needs_backend("kauldron"), exhaustive])
ONE_STEP = ("train.steps=1", "checkpointer=none", "evaluator=none", "train.batch_size=16")


def sizes(run):
    return {name: array.size for name, array in load_file(run.dir / "model.safetensors").items()}


def trained(folder, *overrides):
    run = Run(folder, *ONE_STEP, *overrides)
    run.train()
    return run


def watched(setup, framework):
    """Reports the eval batch's size, and whether the model's code runs under a compiler."""
    if framework == "jax":
        import jax

        from starter.jax.classify import Classify

        class Watched(Classify):
            def metrics(self, model, batch):
                compiled = isinstance(batch["mask"], jax.core.Tracer)
                rows = len(batch["mask"])
                return self.loss(model, batch) | {"rows": Max(rows), "compiled": Max(compiled)}

        return Watched(setup)

    import torch

    from starter.torch.classify import Classify

    class Watched(Classify):
        def init(self, rng):
            state, self.compiled = super().init(rng), []
            state["model"].head.register_forward_hook(
                lambda *_: self.compiled.append(torch.compiler.is_compiling())
            )
            return state

        def metrics(self, model, batch):
            more = {"rows": Max(len(batch["mask"])), "compiled": Max(any(self.compiled))}
            return self.loss(model, batch) | more

    return Watched(setup)


@pytest.mark.parametrize("backend", [*backends(), KAULDRON])
def test_the_cnns_keys_and_the_number_of_classes(backend, tmp_path):
    job = (f"backend={backend}", "model=cnn", "model.channels=[3,5]", "model.hidden=[]")
    run = trained(tmp_path / "run", *job, "model.batch_norm=false", "+model.num_classes=12")
    expected = [1 * 3 * 9, 3, 3 * 5 * 9, 5, 2 * 2 * 5 * 12, 12]  # 8 x 8 pixels, halved twice
    assert sorted(sizes(run).values()) == sorted(expected)


@exhaustive
@pytest.mark.parametrize("backend", [*backends(), KAULDRON])
def test_the_transformers_keys(backend, tmp_path):
    job = (f"backend={backend}", *SENTENCES, "model.width=8", "model.depth=3")
    base, *others = (
        trained(tmp_path / str(number), *job, more)
        for number, more in enumerate(["model.heads=2", "model.heads=4", "model.dropout=0.5"])
    )
    assert sum(sizes(base).values()) == 3 * (12 * 8**2 + 13 * 8) + (11 + 8 + 2 + 11) * 8 + 11
    for other in others:  # the same first weights and batch, so only that key can change the loss
        assert sizes(other) == sizes(base)
        assert other.curve("train/loss") != base.curve("train/loss")


@pytest.mark.parametrize(
    ("backend", "compiled"),
    [
        pytest.param("jax", True, marks=needs_backend("jax")),
        pytest.param("jax", False, marks=[needs_backend("jax"), exhaustive]),
        pytest.param("torch", False, marks=needs_backend("torch")),
        pytest.param("torch", True, marks=[needs_backend("torch"), exhaustive]),
    ],
)
def test_compiling_its_cache_and_the_eval_batch(backend, compiled, tmp_path):
    task = f"task._target_={__name__}.watched", "+task.framework=${backend.framework}"
    job = (f"backend={backend}", *task, "model.hidden=[]", f"train.compile={compiled}")
    job += (f"backend.compile_cache={tmp_path}/compiled",) if backend == "jax" else ()
    run = Run(tmp_path / "run", *job, *ONE_STEP[:2], "evaluator.batch_size=90")
    run.train()
    assert (run.curve("eval/rows"), run.curve("eval/compiled")) == ({1: 90}, {1: compiled})
    assert backend != "jax" or any((tmp_path / "compiled").iterdir())


@needs_backend("torch")
def test_the_gans_keys(tmp_path):
    import torch.distributed.checkpoint as dcp

    job = ("experiment=gan", "model.noise=3", "model.hidden=[5]", "task.critic_hidden=[7]")
    run = Run(tmp_path / "run", *job, "train.steps=1")
    run.train()
    assert sorted(sizes(run).values()) == [5, 3 * 5, 64, 5 * 64]
    saved = dcp.FileSystemReader(run.dir / "checkpoints/1/state").read_metadata()
    critic = [v.size for k, v in saved.state_dict_metadata.items() if k.startswith("critic.")]
    assert sorted(map(math.prod, critic)) == [1, 7, 7, 64 * 7]


@exhaustive
@needs_backend("jax")
def test_the_teachers_consistency_weighs_its_term(tmp_path):
    light, heavy = (
        trained(tmp_path / str(n), "experiment=ema_teacher", f"task.consistency={n}")
        for n in (1, 9)
    )
    gap = heavy.curve("train/loss")[1] - light.curve("train/loss")[1]
    assert gap == pytest.approx(8 * light.curve("train/disagreement")[1], abs=1e-5) and gap > 1e-4


def test_the_emas_decay_is_per_step_whatever_its_every():
    ema = Ema(decay=0.9, every=3)
    for value in (0.0, 1.0):
        ema.after_step(SimpleNamespace(weights={"w": np.array(value)}))
    assert (ema.every, ema.average["w"]) == (3, pytest.approx(1 - 0.9**3))
