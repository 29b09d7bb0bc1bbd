"""`data=custom`: the user's own sources."""

from typing import Any

from trainkeel.data.source import Data


def custom(
    train: Any, eval: Any, num_classes: int | None = None, evals: dict[str, Any] | None = None
) -> Data:
    return Data(train, eval, num_classes, evals or {})
