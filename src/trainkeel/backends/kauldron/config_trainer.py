"""`backend.config`: the user's own Kauldron Trainer makes a run's steps and evaluations."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from kauldron import kd

from trainkeel.backends.jax.arrays import JaxArrays, is_key, named
from trainkeel.backends.jax.orbax import OrbaxStore
from trainkeel.backends.jax.runtime import JaxRuntime
from trainkeel.backends.kauldron.config_file import ConfigFile, resolve
from trainkeel.backends.kauldron.evaluator import CheckpointedEvaluator
from trainkeel.backends.kauldron.pipeline import INEXACT_RESUME, ResumableIterator, inner_pipeline
from trainkeel.backends.kauldron.writer import logged_name, memory_writer
from trainkeel.base import faults
from trainkeel.base.errors import RunError, UsageError, did_you_mean
from trainkeel.base.files import write_json
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.data.batches import Item
from trainkeel.data.source import ArraySource, Data, DataSpec
from trainkeel.engine.evaluation import Evaluation, Scores, key_prefix
from trainkeel.engine.parts import Parts
from trainkeel.engine.progress import Progress
from trainkeel.engine.session import Session
from trainkeel.engine.trainer import Trainer
from trainkeel.jobs import eval_job, train_job
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.safety.evaluator import EvalContext
from trainkeel.schedules import Constant
from trainkeel.stats import Loss, Stats, Summary
from trainkeel.task import State


def train(session: Session) -> str:
    file = resolve(session)
    return train_job.train(file.session, ConfigParts(file))


def evaluate(session: Session) -> str:
    file = resolve(session)
    return eval_job.evaluate(file.session, ConfigParts(file))


@dataclass(frozen=True)
class TrainerTask:
    """Stands where the template's task does. Its `setup` makes Kauldron's first state."""

    setup: Callable[[], kd.train.TrainState]


class OnlyModelIsFinite(JaxArrays):
    def non_finite(self, state: State) -> list[str]:
        return super().non_finite({"model": state["model"]})  # some optimizers start from infinity


class ConfigRuntime(JaxRuntime):
    jobs = {"train": train, "eval": evaluate}  # noqa: RUF012
    logs_latest_step = True

    def init(self, task: Any, model_only: bool = False) -> State:
        self.arrays = OnlyModelIsFinite(self.peers, self.shardings)
        return _run_state(task.setup())

    def learning_rates(self, state: State) -> dict[str, float]:
        return {}  # Kauldron reports the file's schedules with its metrics

    def _ordered_devices(self) -> list[jax.Device]:
        return jax.devices()  # as Kauldron's mesh has them


class ConfigTrainer(Trainer):
    runtime: ConfigRuntime

    def __init__(self, parts: "ConfigParts", *args: Any) -> None:
        super().__init__(parts, *args)
        self._kauldron, self._kauldron_writer = parts.file.trainer, memory_writer(parts.session)
        self._values: dict[str, Any] = {}  # the latest step's metrics and summaries, on rank 0

    def take_steps(self, until: int | None = None) -> None:
        """Begins as Kauldron's own loop does."""
        trainer = self._kauldron
        self.activity.enter("start-up", self.activity.long_grace)
        trainer.setup.run(trainer)
        if self.progress.step == 0:
            trainer.exporter.export(
                model=trainer.model,
                state=_train_state(self.state, 0),
                element_spec=trainer.train_ds.element_spec,
                is_training=True,
            )
        super().take_steps(until)

    def _update(self, item: Item, step: int) -> tuple[State, Stats]:
        trainer, writer = self._kauldron, self._kauldron_writer
        logged = step == self.last_step or step % self.config.train.log_every == 0
        summarised = bool(trainer.train_summaries) and step % trainer.log_summaries_every == 0
        with self.runtime.timed():
            state, aux = trainer.trainstep.step(
                _train_state(self.state, step - 1),
                kd.sharding.device_put(item.batch, trainer.sharding.batch),
                return_losses=True,  # each step's, to stop at the first that isn't finite
                return_metrics=logged,
                return_summaries=summarised,
                checkify_error_categories=trainer.checkify_error_categories,
            )
            if trainer.checkify_error_categories:
                jax.device_get(aux.error).throw()
            if logged or summarised:
                writer.write_step_metrics(
                    step=step - 1, aux=aux, schedules=trainer.schedules, log_summaries=summarised
                )
            self._values = writer.take()
            stats = self.runtime.throttle({"loss": Loss(_total_loss(aux.loss_states), 1.0)})
        return _run_state(state), stats

    def after_step(self, item: Item) -> None:
        """Summaries are logged at the file's own interval."""
        values = self._values
        if summaries := {f"train/{k}": v for k, v in values.items() if isinstance(v, Summary)}:
            self.log(summaries)
        super().after_step(item)

    def _window_values(self) -> dict[str, Any]:
        scalars = {k: v for k, v in self._values.items() if not isinstance(v, Summary)}
        return super()._window_values() | scalars


class ConfigParts(Parts):
    can_go_back = False

    def __init__(self, file: ConfigFile) -> None:
        super().__init__(file.session)
        self.file, self._resumes = file, False

    def data(self, derived: dict[str, Any] | None = None, previous: Any = None) -> Data:
        """A pipeline has no length or index, so the run records only the form of an example."""
        specs = named({"batch": self.file.trainer.train_ds.element_spec}).items()
        shapes = {name: [1, *(size or 1 for size in spec.shape[1:])] for name, spec in specs}
        example = {name: np.zeros(shapes[name], spec.dtype) for name, spec in specs}
        return Data(ArraySource(example), eval=None)

    def setup(self, spec: DataSpec, steps: int, microbatches: int = 1) -> Any:
        return self._init_state

    def schedule(self, steps: int) -> Constant:
        return Constant(steps)  # a change to the file's own schedules shows in its record

    def feed(self, data: Data, position: Any, microbatches: int) -> Any:
        self._resumes = bool(position)
        return PipelineFeed(self.file, position)

    def trainer(self, *args: Any) -> Trainer:
        return ConfigTrainer(self, *args)

    def evaluation(self, data: Data, num_classes: int | None) -> "ConfigEvaluation":
        return ConfigEvaluation(self.file, self.eval_context(None))

    def checkpoints(self, folder: Path) -> Checkpoints | None:
        """Kauldron lets a step change an array's type, so `init_state` doesn't decide it."""
        checkpoints = super().checkpoints(folder)
        if checkpoints and isinstance(checkpoints.store, OrbaxStore):
            checkpoints.store.keeps_saved_dtypes = True
        return checkpoints

    def _init_state(self) -> kd.train.TrainState:
        """An evaluator may read the optimizer's state, for an EMA, so eval.py restores that too."""
        evaluates = self.session.job.kind == "eval"
        state = self.file.trainer.init_state(
            skip_transforms=self._resumes or evaluates,
            skip_optimizer=evaluates and self.config.checkpointer.store is None,
        )
        if int(state.step):
            raise UsageError("cfg.init_transform sets the step, but a new run starts from step 0.")
        return state


class PipelineFeed:
    """Gives the batches of `train_ds` as `TrainFeed` does. Each rank saves its own position."""

    mismatch: str | None = None  # with one, the trainer refuses the resume

    def __init__(self, file: ConfigFile, saved: Any) -> None:
        self._peers, self._saved = file.session.peers, saved
        self._save_every = file.session.config.checkpointer.every
        if saved and len(saved) != self._peers.size:
            raise UsageError(
                f"A Kauldron pipeline divides its data by process, and this run had {len(saved)}. "
                "Continue with as many, or start a new run with run.init_from."
            )
        pipeline = inner_pipeline(file.trainer.train_ds)
        self._batches = ResumableIterator(pipeline)
        self.position = self._batches.position(snapshot=False)
        if not self._batches.can_seek:
            file.announce(
                f"train_ds, a {type(pipeline).__name__}, doesn't save its position. A resume reads "
                "it again up to that step, and needs it to give the same batches."
            )

    def items(self, steps: range) -> Iterator[Item]:
        if steps and self._saved and not self._batches.seek(self._saved[self._peers.rank]):
            self.mismatch = INEXACT_RESUME
        for step in steps:
            faults.trip("read", step)
            if (batch := next(self._batches, None)) is None:
                raise RunError(
                    f"train_ds ran out after {step - 1} batches. Raise its num_epochs, or lower "
                    "train.steps."
                )
            saved = self._save_every is not None and step % self._save_every == 0
            yield Item(batch, self._batches.position(snapshot=saved))

    def position_to_save(self) -> Any:
        return self._peers.collect("the position in train_ds", self.position.pack())


class ConfigEvaluation(Evaluation):
    keeps_earlier_metrics = True

    def __init__(self, file: ConfigFile, context: EvalContext) -> None:
        if not file.trainer.evals:
            raise UsageError("The Kauldron config has no evals. Add one to it.")
        self._file, self._session, self._context = file, file.session, context
        self.config, self._writer = file.session.config, memory_writer(file.session)
        self._evaluators = {
            key_prefix(e.name): self._convert(e) for e in file.trainer.evals.values()
        }

    def is_due(self, progress: Progress) -> bool:
        return bool(self._due(progress.step))

    def run(self, state: State, step: int, variant: str = "") -> Scores:
        """Runs the evaluators that are due, or at the end of a run and in eval.py, all."""
        session, scores, kauldron_state = self._session, Scores(), _train_state(state, step)
        midway = session.job.kind == "train" and step < (session.config.train.steps or 0)
        for prefix, evaluator in ((midway and self._due(step)) or self._evaluators).items():
            session.activity.enter("evaluation", session.activity.long_grace)
            evaluator.evaluate(kauldron_state, step)
            values = self._writer.take()
            found = self._share_scalars(values, evaluator.name, step)
            if not math.isfinite(found.get("loss", 0.0)):
                raise RunError(f"the loss on the {evaluator.name} set is not finite at step {step}")
            for name, value in found.items():
                scores.metrics[prefix + name] = value if math.isfinite(value) else None
            scores.summaries |= {prefix + k: v for k, v in values.items() if isinstance(v, Summary)}
        scores.better = {key: _direction(key) for key in scores.metrics}
        return scores

    def refuse_missing_monitor(self, progress: Progress) -> None:
        """Evaluators keep their own intervals, so only the last step must have train.monitor."""
        if progress.step == self.config.train.steps and "train.monitor" in self._file.given:
            super().refuse_missing_monitor(progress)

    def check_monitor(self, state: State, hooks_may_log: bool) -> None:
        """Checks the name, if all evaluators declare what they measure."""
        train, known = self.config.train, []
        for prefix, evaluator in self._evaluators.items():
            if not isinstance(evaluator, CheckpointedEvaluator):
                return
            names = ["loss", *(f"losses/{name}" for name in evaluator.losses)]
            names += [logged_name(f"metrics/{name}") for name in evaluator.metrics]
            known += [prefix + name for name in names]
        if not any(f"{train.monitor}/".startswith(f"{name}/") for name in known):
            hint = did_you_mean(train.monitor, known)
            raise UsageError(f"train.monitor={train.monitor} isn't a metric of this config. {hint}")
        self.monitor_mode({train.monitor: _direction(train.monitor)})

    def _due(self, step: int) -> dict[str, kd.evals.EvaluatorBase]:
        return {k: e for k, e in self._evaluators.items() if e.run.should_eval_in_train(step)}

    def _share_scalars(self, values: dict[str, Any], name: str, step: int) -> dict[str, float]:
        """Writes rank 0's result to a file, and returns its scalars on every rank."""

        def keep() -> dict[str, float]:
            numbers = {k: v for k, v in values.items() if not isinstance(v, Summary)}
            path = self._session.path / "evals" / name / str(step) / "result.json"
            with suppress(PermissionError):  # eval.py, on someone else's run
                write_json(path, {"step": step, "metrics": numbers})
            return {k: v for k, v in numbers.items() if isinstance(v, int | float)}

        return rank_zero_call(self._session.peers, f"the results of {name}", keep)

    def _convert(self, evaluator: kd.evals.EvaluatorBase) -> kd.evals.EvaluatorBase:
        file, config, kind = self._file, self.config.evaluator, type(evaluator)
        name = f"evals.{evaluator.name}"
        changes: dict[str, Any] = {"writer": self._writer}
        if type(evaluator.writer) is not type(file.trainer.writer):
            file.announce(f"the writer of {name} gives way to the metric_writer and logger groups.")
        if "evaluator.every" in file.given:
            last = self.config.train.steps
            changes["run"] = kd.evals.EveryNSteps(config.every or last)
        elif not isinstance(evaluator.run, kd.evals.EveryNSteps | kd.evals.Once):
            file.announce(
                f"{name} gets no job of its own: it runs at the last step, and in eval.py."
            )
        if "evaluator.batch_size" in file.given and isinstance(evaluator, kd.evals.Evaluator):
            changes["ds"] = dataclasses.replace(
                inner_pipeline(evaluator.ds), batch_size=config.batch_size
            )

        if not (isinstance(evaluator, CheckpointedEvaluator) or _is_stock(kind)):
            file.announce(
                f"{name} is a {kind.__name__}, and runs as it is: it starts again after a kill, "
                "and counts examples in its own way."
            )
            return dataclasses.replace(evaluator, **changes)
        changes |= {"save_every": config.save_every, "context": self._context}
        changes["timeout"] = self.config.data_readiness.timeout or 0.0
        if _is_stock(kind):
            file.announce(f"{name} runs in trainkeel's evaluator, which counts each example once.")
            fields = dataclasses.fields(kd.evals.Evaluator)
            converted = CheckpointedEvaluator(
                **{f.name: getattr(evaluator, f.name) for f in fields} | changes
            )
        else:
            if evaluator.save_every != config.save_every:
                file.announce(f"{name}.save_every gives way to evaluator.save_every.")
            converted = dataclasses.replace(evaluator, **changes)
        converted.check()
        if converted.keep_remainder:
            _ = converted.restores_remainder  # announces it at start-up
        return converted


def _train_state(state: State, step: int) -> kd.train.TrainState:
    """Returns the run's state in Kauldron's form."""
    collections = {**state["model"], **state["collections"]}
    return kd.train.TrainState(
        step=np.asarray(step),
        params=collections.pop("params"),
        collections=collections,
        opt_state=state["optimizer"],
    )


def _is_stock(kind: type) -> bool:
    contrib = "kauldron.contrib.evals.checkpointed_evaluator"
    return kind is kd.evals.Evaluator or kind.__module__ == contrib


def _direction(key: str) -> str | None:
    """Kauldron's metrics declare no direction, so only these names are known."""
    if key.endswith("/loss") or "/losses/" in key:
        return "min"
    return "max" if key.endswith("accuracy") else None


def _run_state(state: kd.train.TrainState) -> State:
    """`model` is exported, so a collection that holds random keys is kept beside it."""
    model = {"params": state.params, **state.collections}
    with_keys = [name for name, part in model.items() if any(map(is_key, jax.tree.leaves(part)))]
    collections = {name: model.pop(name) for name in with_keys}
    return {"model": model, "collections": collections, "optimizer": state.opt_state}


@jax.jit
def _total_loss(loss_states: Any) -> jax.Array:
    states = jax.tree.leaves(loss_states, is_leaf=kd.metrics.State.isinstance)
    return sum((state.compute() for state in states), jnp.zeros(()))
