"""From a loss function to an update: microbatches, precision, clipping and the optimizer."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from trainkeel.backends.slices import slices_of
from trainkeel.backends.torch import private, sharding, sync
from trainkeel.backends.torch.distributed import device, world_size
from trainkeel.backends.torch.forward import for_evaluation, for_training, prepare, with_step_info
from trainkeel.backends.torch.grad_allreduce import GradientSum
from trainkeel.backends.torch.optimizer_state import OptimizerState, note_as_built
from trainkeel.backends.torch.optimizers import Grouped, needs_closure, scale_rates, unscale_rates
from trainkeel.backends.torch.slices import AsOnWholeTensors
from trainkeel.base.errors import RunError, UsageError
from trainkeel.base.tree import leaves, map_leaves
from trainkeel.data.source import Batch
from trainkeel.stats import LatestValue, Stats
from trainkeel.task import INDEX, Setup, State, current_step


class Descent:
    """Updates one prepared model. Keep it in the state, so that it is checkpointed."""

    def __init__(
        self, model: nn.Module, setup: Setup, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        self.setup, self.updates, self._ranks, self._model = setup, 0, world_size(), model
        # Frozen ones too, as they may thaw. An optimizer passes over those with no gradient.
        self._own = [p for p in model.parameters() if p.is_floating_point() or p.is_complex()]
        grouped = isinstance(setup.optimizer, Grouped)
        self.optimizer = optimizer or setup.optimizer(model if grouped else list(self._own))
        self.observers: list[Callable[[Stats], None]] = []  # see grad_hooks.py
        self._held: list[int] = []
        self._forward = for_training(setup)
        self._find_params()
        self._needs_closure = needs_closure(self.optimizer)
        if self._needs_closure and self._sharded:
            name = type(self.optimizer).__name__
            raise UsageError(f"{name} needs whole gradients. Use cluster.sharding=replicated.")
        if self._needs_closure and setup.slices:
            raise UsageError(f"train.slices can't be used with {type(self.optimizer).__name__}.")
        named = dict(model.named_parameters())
        self.by_name = OptimizerState(self.optimizer, named, from_config=optimizer is None)
        note_as_built(self.optimizer, self.by_name.groups())

    def step(self, loss: Callable[[Batch], Stats], batch: Batch) -> Stats:
        """`loss` gives stats whose "loss" is a Loss, with a total and a weight."""
        factor = self.rate_factor()
        if self._needs_closure:
            stats = self._step_with_closure(loss, batch, factor)
        else:
            stats = self.gradients(loss, batch)
            groups = scale_rates(self.optimizer, factor)
            self.update()
            unscale_rates(groups, factor)
        self.updates += 1
        return stats

    # The parts of a step, which graphs.py calls one by one.

    def rate_factor(self) -> float:
        """The schedule follows the run's step, however many updates a step makes."""
        done = info.step - 1 if (info := current_step.get()) else self.updates
        self.setup.lr_scale.was_read = True  # a call would count as the task's own
        return float(self.setup.schedule(done)) * self.setup.lr_scale.value

    def gradients(
        self, loss: Callable[[Batch], Stats], batch: Batch, with_norm: bool = False
    ) -> Stats:
        """Leaves the clipped gradient of the global batch's mean loss in each `grad`, or None."""
        self._find_params()
        for param in self._params:
            param.grad = None
        if self.setup.slices:
            stats = self._by_slices(loss, batch)
        elif self.setup.microbatches == 1 and self._ranks == 1:
            stats = self._forward(with_step_info(loss, 1, self.setup), batch)
            _backward(stats["loss"].total, stats["loss"].weight)
        else:
            stats = self._accumulate(loss, batch)
        for observer in self.observers:
            observer(stats)
        # The norm would slow a small model, so it is computed only where it is needed.
        if with_norm or self.setup.clip_norm or self.setup.is_logged():
            params = [param for param in self._params if param.grad is not None]
            norm = _clip(params, self.setup.clip_norm, gathers=bool(self.setup.slices))
            return {"grad_norm": LatestValue(norm)} | stats
        return stats

    def update(self) -> None:
        step = getattr(self.optimizer, "quick_step", None) or self.optimizer.step
        for group in self.optimizer.param_groups if self.setup.slices else ():
            if group.get("fused") and "momentum" in group:  # SGD, which can't be fused on shards
                group["fused"] = False
        if not self._sharded:
            return step()
        from torch.distributed.tensor.experimental import implicit_replication  # slow to import

        exactly = AsOnWholeTensors() if self.setup.slices else nullcontext()
        with implicit_replication(), exactly:  # some parameters stay whole
            return step()

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates} | self.by_name.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.updates = saved["updates"]
        self.by_name.load_state_dict({k: v for k, v in saved.items() if k != "updates"})

    def _find_params(self) -> None:
        """The optimizer may have been given more since the last step."""
        groups = self.optimizer.param_groups
        if self._held != (held := [len(group["params"]) for group in groups]):
            params = [*self._own, *(param for group in groups for param in group["params"])]
            self._held, self._params = held, list({id(param): param for param in params}.values())
            self._sharded = [param for param in self._params if sync.is_sharded(param)]
            self._dtypes = {param.dtype.to_real() for param in self._params}
            self._sum_dtype = torch.float64 if torch.float64 in self._dtypes else torch.float32
            self._summing = GradientSum(self._params, self._sum_dtype) if self._ranks > 1 else None

    def _accumulate(self, loss: Callable[[Batch], Stats], batch: Batch) -> Stats:
        count, parts, estimate = self.setup.microbatches, [], None
        if (info := current_step.get()) and info.index is not None:
            batch = batch | {INDEX: info.index}
        pieces = list(_microbatches(batch, count)) if count > 1 else [dict(batch)]
        with sharding.stepping(self._model, self._sharded) as before_backward:
            for number, piece in enumerate(pieces, 1):
                own = with_step_info(loss, 1, self.setup, piece.pop(INDEX, None))
                forward = partial(self._forward, own, piece)
                parts.append(self._summing.forward(forward) if self._summing else forward())
                total, is_last = parts[-1]["loss"].total, number == len(pieces)
                if torch.float16 in self._dtypes:  # the gradient of a sum would overflow
                    if estimate is None:
                        estimate = _nonzero(self._over_ranks(self._sum(parts, "weight")) * count)
                    total = total / estimate
                before_backward(is_last, total.requires_grad)
                weight = self._sum(parts, "weight") if is_last else None
                if self._summing and is_last:
                    weight = self._summing.backward(total, weight)
                elif total.requires_grad:  # these rows may have reached nothing that is trainable
                    total.backward()
        divisor = _nonzero(weight) if estimate is None else _nonzero(weight) / estimate
        return self._divide(parts, divisor, self._ranks)  # FSDP has averaged

    def _by_slices(self, loss: Callable[[Batch], Stats], batch: Any) -> Stats:
        def forward(rows: Batch) -> Stats:
            stats = self._forward(with_step_info(loss, 1, self.setup, rows.pop(INDEX, None)), rows)
            before_backward(True, stats["loss"].total.requires_grad)
            return stats

        with sharding.stepping(self._model, self._sharded) as before_backward:
            parts, weight = slices_of(batch).gradients(forward, batch.rows, self._params)
        return self._divide(parts, _nonzero(weight), 1)

    def _divide(self, parts: list[Stats], divisor: torch.Tensor, averaged_over: int) -> Stats:
        """Divides once, by the whole weight: a mean of means is wrong when the masks differ."""
        if not (grads := [param.grad for param in self._params if param.grad is not None]):
            raise RunError("the loss depends on no trainable parameter. Is all of it frozen?")
        of_mean = divisor / averaged_over if self._sharded else None
        for grad in grads:
            sync.local(grad).div_(of_mean if sync.is_sharded(grad) else divisor.to(grad.device))
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: [part[name] for part in parts if name in part] for name in names}

    def _step_with_closure(
        self, loss: Callable[[Batch], Stats], batch: Batch, factor: float
    ) -> Stats:
        """For an optimizer such as LBFGS. The stats are those of the weights before the step."""
        first: Stats = {}

        def closure() -> torch.Tensor:
            stats = self.gradients(loss, batch)
            first.update(first or stats)
            parts = [{"loss": part} for _, part in leaves(stats["loss"])]
            total, weight = (self._over_ranks(self._sum(parts, k)) for k in ("total", "weight"))
            return total / _nonzero(weight)

        groups = scale_rates(self.optimizer, factor)
        self.optimizer.step(closure)
        unscale_rates(groups, factor)
        return first

    def _sum(self, parts: list[Stats], field: str) -> Any:
        values = (getattr(part["loss"], field) for part in parts)
        return sum(_scalar(value, self._sum_dtype) for value in values)

    def _over_ranks(self, value: torch.Tensor) -> torch.Tensor:
        if self._ranks > 1:
            torch.distributed.all_reduce(value)
        return value


class LossTask:
    """The usual task: one model, one optimizer. A subclass writes `loss`."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def loss(self, model: Any, batch: Batch, *args: Any, **named: Any) -> Stats:
        raise NotImplementedError

    def metrics(self, model: Any, batch: Batch, *args: Any, **named: Any) -> Stats:
        """What an evaluation measures."""
        return with_step_info(self.loss, 2, self.setup)(model, batch)

    def init(self, rng: torch.Generator) -> State:
        model = prepare(self.setup.model(), self.setup)
        return {"model": model, "optimizer": Descent(model, self.setup)}

    def train_step(self, state: State, batch: Batch, rng: torch.Generator) -> tuple[State, Stats]:
        return state, state["optimizer"].step(partial(self.loss, state["model"]), batch)

    def eval_step(self, model: nn.Module, batch: Batch) -> Stats:
        is_default = getattr(self.metrics, "__func__", None) is LossTask.metrics
        metrics = self.loss if is_default else self.metrics
        return self._evaluate(with_step_info(metrics, 2, self.setup), model, batch)

    @cached_property
    def _evaluate(self) -> Callable[..., Stats]:
        return for_evaluation(self.setup)


def _microbatches(batch: Batch, count: int) -> Iterator[Batch]:
    chunks = {path: iter(rows.chunk(count)) for path, rows in leaves(batch)}
    for _ in next(leaves(batch))[1].chunk(count):  # fewer than `count`, if there are few rows
        yield map_leaves(lambda path, _: next(chunks[path]), batch)


def _backward(total: torch.Tensor, weight: Any) -> None:
    """Differentiates the mean. The first way has the same result, with one graph node less."""
    is_alike = isinstance(weight, torch.Tensor) and weight.dtype == total.dtype
    if is_alike and weight.shape == total.shape:
        private.backward(total, weight.detach().reciprocal().nan_to_num_(posinf=1.0))
    else:
        (total / _nonzero(weight)).backward()


def _nonzero(weight: Any) -> Any:
    """A batch of no weight has a total of 0, and so a gradient of 0."""
    if isinstance(weight, torch.Tensor):
        return torch.where(weight == 0, 1, weight.detach())
    return weight or 1


def _scalar(value: Any, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().to(device(), dtype)
    return torch.full((), float(value), dtype=dtype, device=device())  # a copy would wait


@torch.no_grad()
def _clip(params: list[Any], max_norm: float | None, gathers: bool = False) -> torch.Tensor:
    """As clip_grad_norm_, which takes no sparse gradient, and no sharded ones beside whole ones.

    Returns the norm. With no `max_norm`, it only measures. With `gathers`, it rounds as if nothing
    were sharded.
    """
    for param in params if max_norm else ():
        if param.grad.is_sparse:
            param.grad = param.grad.coalesce()
    grads = [p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in params]
    parts = [torch.linalg.vector_norm(sync.whole(grad)) for grad in grads] if gathers else grads
    whole = [part for part in parts if not sync.is_sharded(part)]
    norm = nn.utils.get_total_norm(whole)
    if sharded := [part for part in parts if sync.is_sharded(part)]:
        of_sharded = sync.whole(nn.utils.get_total_norm(sharded))
        norm = (norm.double() ** 2 + of_sharded.double() ** 2).sqrt() if whole else of_sharded
    if max_norm and grads:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for place in {grad.device for grad in grads}:  # a scalar parameter may be on the host
            there = [sync.local(grad) for grad in grads if grad.device == place]
            torch._foreach_mul_(there, factor.to(place))
    return norm
