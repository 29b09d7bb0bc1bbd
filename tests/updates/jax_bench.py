"""A JaxRuntime and a task in this process, with no run folder."""

from functools import cache, partial
from types import SimpleNamespace

import hydra
import jax
import numpy as np
from omegaconf import OmegaConf

from trainkeel.backends.jax import optimizers
from trainkeel.backends.jax.orbax import OrbaxStore
from trainkeel.backends.jax.runtime import JaxRuntime
from trainkeel.cluster.placement import Placement
from trainkeel.config.compose import default_conf
from trainkeel.config.schema import Config
from trainkeel.engine.parts import Parts
from trainkeel.schedules import Constant
from trainkeel.task import Setup

STORE = OrbaxStore()
SGD = partial(optimizers.sgd, lr=0.1)
CONSTANT = Constant(10)


@cache
def settings(*overrides):
    with hydra.initialize_config_dir(str(default_conf()), version_base="1.3"):
        composed = hydra.compose("train", ["backend=jax", *overrides])
    return Config.model_validate(OmegaConf.to_container(composed, resolve=True))


def runtime_on(*overrides, devices=None, steps_per_call=1):
    class Runtime(JaxRuntime):
        def _ordered_devices(self):
            return super()._ordered_devices()[:devices]

    # Any other ranks have been joined already.
    return Runtime(settings(*overrides), Placement(), False, steps_per_call=steps_per_call)


def setup_for(runtime, model, optimizer=SGD, schedule=CONSTANT, **more):
    optimizer = runtime.lr_scale.configured(optimizer, schedule)
    return Setup(None, model, optimizer, schedule, lr_scale=runtime.lr_scale, **more)


def task_of(runtime, config, spec):
    """Builds the task as a job does."""
    parts = Parts(
        SimpleNamespace(
            config=config,
            runtime=runtime,
            peers=runtime.peers,
            activity=None,
            job=SimpleNamespace(kind="train"),
        )
    )
    return parts.task(parts.setup(spec, config.train.steps, config.train.microbatches))


def blank_batch(spec, rows):
    arrays = {k: np.zeros((rows, *shape), spec.dtypes[k]) for k, shape in spec.shapes.items()}
    return arrays | {"mask": np.ones(rows, np.float32)}


def save(runtime, state, folder):
    STORE.save(state, folder / "state")()
    runtime.peers.barrier("saved")
    return folder / "state"


def copied(state):
    """A step and a restore both use up the state that they are given."""
    return jax.tree.map(lambda array: array.copy(), state)
