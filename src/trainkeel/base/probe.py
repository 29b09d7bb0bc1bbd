"""A step's activations and gradients, as a replay examines them. In training, `active` is None."""

import math
from dataclasses import dataclass, field


@dataclass
class Probe:
    layers: bool  # whether to look at their outputs, which a compiled torch model can't show
    finite: dict[str, bool] = field(default_factory=dict)  # by layer, in the order they return
    gradients: dict[str, float] = field(default_factory=dict)  # each parameter's norm, unclipped

    def note_output(self, layer: str, is_finite: bool) -> None:
        self.finite[layer] = self.finite.get(layer, True) and bool(is_finite)

    def bad_output(self) -> str | None:
        return next((layer for layer, finite in self.finite.items() if not finite), None)

    def bad_gradient(self) -> str | None:
        """Returns the first non-finite gradient of the backward pass."""
        order = {layer: place for place, layer in enumerate(self.finite)}
        bad = [name for name, norm in self.gradients.items() if not math.isfinite(norm)]
        return max(bad, key=lambda name: order.get(name.rpartition(".")[0], -1), default=None)


active: Probe | None = None
