"""`backend=kauldron`: JAX's runtime, with each update made by a Kauldron `TrainStep`."""

from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from trainkeel.backends.jax.runtime import JaxRuntime
from trainkeel.base.errors import UsageError
from trainkeel.cluster.placement import Placement
from trainkeel.config.schema import Config, EvalConfig, PredictConfig


def start(
    settings: Config,
    placement: Placement,
    config: str | None = None,
    cfg: dict[str, Any] | None = None,
    record: dict[str, Any] | None = None,
    compile_cache: bool | str = True,
    tpu_pod: bool = False,
    steps_per_call: PositiveInt = 1,
    x64: bool = False,
) -> JaxRuntime:
    """`record` is what a run saved of `config`.

    Kauldron is imported after the quick checks, and before joining the other ranks: loading
    TensorFlow holds up every thread, the heartbeat's too.
    """
    if settings.train.compile is False:
        raise UsageError("Kauldron always compiles. For train.compile=false, use backend=jax.")
    if settings.train.slices:
        raise UsageError(
            "Kauldron's TrainStep takes whole batches. For train.slices, use backend=jax."
        )
    if config:
        _check_config_job(settings, config)
    elif cfg:
        raise UsageError("backend.cfg overrides a Kauldron config file. Name it in backend.config.")
    elif isinstance(settings, EvalConfig):  # it makes no update
        return JaxRuntime(settings, placement, compile_cache, tpu_pod, x64=x64)
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")  # or TensorFlow takes its memory
    if config:
        from trainkeel.backends.kauldron.config_trainer import ConfigRuntime

        return ConfigRuntime(settings, placement, compile_cache, tpu_pod, x64=x64)
    from trainkeel.backends.kauldron.train_step import TaskRuntime

    return TaskRuntime(settings, placement, compile_cache, tpu_pod, steps_per_call, x64)


def _check_config_job(settings: Config, config: str) -> None:
    if isinstance(settings, PredictConfig):
        raise UsageError("A run of backend.config has no task to predict with. Use its evals.")
    path = Path(config.partition(".py:")[0].removesuffix(".py") + ".py").expanduser()
    if not path.is_file():
        raise UsageError(f"backend.config: {path} isn't a file. Name a Kauldron config.")
    if settings.cluster.sharding == "hybrid" or settings.cluster.shard_size:
        raise UsageError(
            "cluster.sharding=hybrid and cluster.shard_size have no effect with "
            "backend.config. Give cfg.sharding a mesh of your own in that file."
        )
    for key, given in {
        "run.branch_from": settings.run.branch_from,
        "train.skip_steps": settings.train.skipped,
        "train.verify_every": settings.train.verify_every,
        "train.data_on_device": settings.train.data_on_device,
        "train.on_non_finite=skip": settings.train.on_non_finite == "skip",
    }.items():
        if given:
            raise UsageError(f"backend.config can't honour {key}, which needs a template's task.")
