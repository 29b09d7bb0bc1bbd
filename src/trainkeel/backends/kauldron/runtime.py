"""`backend=kauldron`: JAX's runtime, with the loop handed to a Kauldron Trainer."""

import importlib

from trainkeel.backends.jax.runtime import JaxRuntime
from trainkeel.cluster.placement import Placement
from trainkeel.config.schema import Config, EvalConfig
from trainkeel.errors import UsageError


def start(
    settings: Config, placement: Placement, compile_cache: bool | str = True, tpu_pod: bool = False
) -> JaxRuntime:
    if settings.train.compile is False:
        raise UsageError("Kauldron always compiles. For train.compile=false, use backend=jax.")
    if isinstance(settings, EvalConfig):  # needs no Trainer, so it is spared the slow import
        return JaxRuntime(settings, placement, compile_cache, tpu_pod)
    # Before joining, because loading TensorFlow holds the interpreter, and so the heartbeat.
    module = importlib.import_module("trainkeel.backends.kauldron.task_trainer")
    return module.TaskRuntime(settings, placement, compile_cache, tpu_pod)
