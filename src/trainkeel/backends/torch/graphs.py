"""`backend.cuda_graph`: a whole update, from the gather to the optimizer, as one launch.

A graph replays kernels on fixed addresses, and runs no Python. So whatever differs from step to
step is written into tensors beforehand: the batch's indices, the rates and the generator's seed.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import Any

import torch

from trainkeel.backends.torch.descent import Descent, LossTask
from trainkeel.backends.torch.optimizers import scale_rates, unscale_rates, without_rates
from trainkeel.backends.torch.to_device import CachedDataset
from trainkeel.base import attributes
from trainkeel.base.errors import RunError, UsageError
from trainkeel.base.rng import drawn_since, rng_states
from trainkeel.base.tree import leaves, map_leaves
from trainkeel.cluster.merging import Stacked
from trainkeel.config.schema import Train
from trainkeel.stats import Stat, Stats, Summary
from trainkeel.task import State, StepInfo, in_step, named_arguments

WARM_UP_STEPS = 3  # real steps, in which libraries and the optimizer allocate what they keep


def check_settings(train: Train) -> None:
    needs = {
        "train.data_on_device=true": train.data_on_device,
        "train.on_non_finite=stop": train.on_non_finite == "stop",
        "train.check_nans=false": not train.check_nans,
        "train.remat=false": not train.remat,  # it puts the generator back from the host
    }
    if unmet := [setting for setting, holds in needs.items() if not holds]:
        raise UsageError(
            f"backend.cuda_graph needs {' and '.join(unmet)}, since a graph can't ask the host for "
            "anything."
        )


class CudaRecorder:
    """All that is particular to CUDA."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise UsageError("backend.cuda_graph needs an NVIDIA GPU. Set it to false.")
        self._stream = torch.cuda.Stream()

    def warm_up(self, update: Callable[[], Stats]) -> Stats:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            stats = update()
        torch.cuda.current_stream().wait_stream(self._stream)
        return stats

    def record(self, update: Callable[[], Stats]) -> tuple[Callable[[], None], Stats]:
        """Runs no kernel. Each call of the function that it returns fills in the same stats."""
        graph = torch.cuda.CUDAGraph()
        # The thread that writes a checkpoint may be using the GPU meanwhile.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            stats = update()
        return graph.replay, stats


class GraphedSteps:
    def __init__(self, task: Any, state: State, data: CachedDataset, recorder: Any) -> None:
        if getattr(type(task), "train_step", None) is not LossTask.train_step:
            raise UsageError(
                "backend.cuda_graph needs a LossTask with no train_step of its own, since a graph "
                "would leave out that method's Python. Set it to false."
            )
        groups = [group for group in state["optimizer"].optimizer.param_groups if group["params"]]
        if not all(group.get("fused") or group.get("capturable") for group in groups):
            raise UsageError(
                "backend.cuda_graph needs an optimizer that is fused or capturable, such as "
                "optimizer=adamw or optimizer=sgd. Use one, or set it to false."
            )
        self._task, self._data, self._recorder = task, data, recorder
        self._names = named_arguments(task.loss, 2)
        self._rows: Any = None
        self._rng: Any = None
        self._rates: list[torch.Tensor] = []
        self._fingerprint: Any = None
        self.forget()

    def forget(self) -> None:
        """Call it when the step may have changed, to warm up and record again."""
        self._replay: Callable[[], None] | None = None
        self._stats: Stats = {}
        self._warm_ups = 0

    def steps(
        self, state: State, rows: torch.Tensor, first_step: int, rng: Callable[[int], Any]
    ) -> tuple[State, Stacked]:
        """`rng(step)` seeds the generators for one of these steps."""
        descent: Descent = state["optimizer"]
        if self._fingerprint != _fingerprint(self._task, state):
            self._begin(descent, rows)
        columns: list[torch.Tensor] = []
        for index, own in enumerate(rows):
            self._rows.copy_(own)
            with in_step(StepInfo(None, step := first_step + index, None)):
                self._set_rates(descent)
            if "step" in self._names:
                self._step.fill_(step)
            self._rng = rng(step)
            self._make_step(state)
            descent.updates += 1
            columns = columns or [t.new_empty(len(rows), *t.shape) for t in self._outputs]
            torch._foreach_copy_([column[index] for column in columns], self._outputs)
        self._fingerprint = _fingerprint(self._task, state)
        return state, Stacked(_stacked(self._stats, iter(columns), len(rows)), len(rows))

    def _begin(self, descent: Descent, rows: torch.Tensor) -> None:
        self.forget()
        self._rows = rows[0].clone()
        self._step = torch.zeros((), dtype=torch.long, device=rows.device)
        self._rates = [torch.zeros((), device=rows.device) for _ in descent.optimizer.param_groups]

    def _set_rates(self, descent: Descent) -> None:
        factor = descent.rate_factor()
        groups = scale_rates(descent.optimizer, factor)
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])
        unscale_rates(groups, factor)

    def _make_step(self, state: State) -> None:
        if self._replay:
            self._replay()
            return
        update = partial(self._update, state)
        if self._warm_ups < WARM_UP_STEPS:
            self._stats, self._warm_ups = self._recorder.warm_up(update), self._warm_ups + 1
        else:
            before, optimizer = _constants(self._task, state["model"]), state["optimizer"].optimizer
            # torch's fused Adam can be captured as it is, but refuses unless it has this flag.
            with _overriding(optimizer, "capturable", repeat(True)):
                self._replay, self._stats = self._recorder.record(update)
            after = _constants(self._task, state["model"])
            if changed := [name for name in after if after[name] != before.get(name)]:
                raise RunError(
                    f"each step changes {min(changed)}, which backend.cuda_graph would freeze. "
                    "Make it a buffer that is updated in place, as by copy_, or set it from a hook."
                )
            self._replay()
        self._outputs = [v.detach() for v in _fields(self._stats) if isinstance(v, torch.Tensor)]

    def _update(self, state: State) -> Stats:
        descent, before = state["optimizer"], rng_states()
        loss = partial(self._task.loss, state["model"])
        index = self._data.index(self._rows) if "index" in self._names else None
        with in_step(StepInfo(self._rng, self._step, index)):
            stats = descent.gradients(loss, self._data.batch(self._rows), with_norm=True)
        with _overriding(descent.optimizer, "lr", self._rates):
            descent.update()
        on_host = {"python", "numpy"} | (set() if self._rows.is_cpu else {"torch"})
        if on_host.intersection(drawn_since(before)):
            raise RunError(
                "the loss draws random numbers on the CPU, which backend.cuda_graph would draw "
                "only once. Draw them with torch, on the batch's device."
            )
        return stats


@contextmanager
def _overriding(optimizer: Any, key: str, values: Iterable[Any]) -> Iterator[None]:
    groups = [group for group in optimizer.param_groups if key in group]
    own = [group[key] for group in groups]
    for group, value in zip(groups, values, strict=False):
        group[key] = value
    try:
        yield
    finally:
        for group, value in zip(groups, own, strict=True):
            group[key] = value


def _fingerprint(task: Any, state: State) -> Any:
    """Changes if a tensor that the graph uses has moved, or a setting that it has fixed."""
    model, optimizer = state["model"], state["optimizer"].optimizer
    params = [(param.data_ptr(), param.requires_grad) for param in model.parameters()]
    settings = [without_rates(group) for group in optimizer.param_groups]
    return params, settings, _constants(task, model)


def _constants(task: Any, model: torch.nn.Module) -> dict[str, Any]:
    """Returns what a graph fixes: attributes such as a temperature, modes and addresses."""
    found = attributes.find(attributes.find_objects({"model": model, "task": task}))
    values = {name: attribute.value for name, attribute in found.items()}
    values |= dict(model.named_buffers(prefix="model", remove_duplicate=False))
    values |= {f"{k}.training": part.training for k, part in model.named_modules(prefix="model")}
    return {k: attributes.fingerprint(value, read_tensors=False) for k, value in values.items()}


def _fields(stats: Stats) -> list[Any]:
    return [v for _, stat in leaves(stats) if isinstance(stat, Stat) for v in vars(stat).values()]


def _stacked(stats: Stats, columns: Iterator[torch.Tensor], steps: int) -> Stats:
    def column(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return next(columns)
        return None if value is None else [value] * steps

    def stack(_: Any, stat: Any) -> Any:
        if isinstance(stat, Stat):
            return type(stat)(**{key: column(value) for key, value in vars(stat).items()})
        if isinstance(stat, Summary) and isinstance(stat.value, torch.Tensor):
            return type(stat)(stat.value.detach().clone())
        return stat

    return map_leaves(stack, stats)
