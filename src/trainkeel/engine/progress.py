"""What a checkpoint holds besides the task's state, so that a resumed run goes on as before."""

from dataclasses import dataclass, field
from typing import Any

from trainkeel.cluster import merging
from trainkeel.stats import Mean, Stats

LOSSES_KEPT = 100


@dataclass
class Progress:
    step: int = 0
    position: Any = 0  # in the training data
    window: Stats = field(default_factory=dict)  # merged since the last row of metrics.jsonl
    rates: dict[str, float] | None = None  # the learning rates that the latest step used
    logged_step: int = 0
    logged_bytes: int = 0  # the size of metrics.jsonl
    logged_checksum: str | None = None  # of those bytes
    logged_keys: dict[str, int] = field(default_factory=dict)  # the latest ones, with their step
    evaluation_owed: bool = False  # this step is to be evaluated, and hasn't been yet
    metrics: dict[str, Any] = field(default_factory=dict)  # the last evaluation's
    metrics_step: int | None = None  # and its step
    best: dict[str, Any] | None = None  # its metric, mode, step and value
    final: dict[str, Any] | None = None  # the final sets' metrics, and the step of their weights
    evaluations_since_best: int = 0
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of the model's arrays
    lr_scale: float = 1.0
    bad_steps_in_a_row: int = 0  # that train.on_non_finite=skip has just passed over
    losses: list[Any] = field(default_factory=list)  # the latest steps, each with its own loss
    stopped_by: dict[str, str] | None = None  # the identity of the hook that asked to stop
    hooks: list[dict[str, Any]] = field(default_factory=list)  # their state: see hook_state.py

    @property
    def best_step(self) -> int | None:
        return self.best["step"] if self.best else None

    def is_multiple_of(self, every: int | None) -> bool:
        return every is not None and self.step % every == 0

    def pack(self) -> dict[str, Any]:
        return vars(self) | {"window": merging.pack(self.window)}

    @classmethod
    def unpack(cls, packed: dict[str, Any]) -> "Progress":
        """The window stays packed, since the task's own Stat classes aren't defined yet."""
        return cls(**packed)

    def note_update(self, step: int, loss: Any) -> None:
        self.bad_steps_in_a_row = 0
        if isinstance(loss, Mean) and loss.total.size == 1 and loss.weight:
            self.losses.append([step, loss.total.item() / loss.weight.item()])
            del self.losses[:-LOSSES_KEPT]

    def forget_best_before(self, step: int) -> None:
        """Evaluations before that step were of other data, and can't be compared."""
        if self.best and self.best["step"] < step:
            self.best, self.evaluations_since_best = None, 0

    def note_monitored(self, monitor: str, mode: str, value: Any, weights: str = "") -> bool:
        """Returns whether this is the best so far. In a tie, the earlier step stays the best.

        `weights` names a hook's weights, if it was those that earned the value.
        """
        best = self.best
        if best and (best["metric"], best["mode"]) != (monitor, mode):
            best = None
        sign = 1 if mode == "min" else -1
        improved = value is not None and (best is None or sign * value < sign * best["value"])
        self.evaluations_since_best = 0 if improved else self.evaluations_since_best + 1
        if improved:
            self.best = {"metric": monitor, "mode": mode, "step": self.step, "value": value}
            self.best |= {"weights": weights} if weights else {}
        return improved
