"""`train.slices`: which device computes each slice of a batch, and the order of their sum.

Write the number of slices as an odd number times a power of two. Each run of that many slices is
a tree, which is added in pairs, and the trees are added one after another. Any number of devices
that divides the slices can follow that order, and none holds more than a partial sum a level.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

from trainkeel.base.errors import UnfitStep, UsageError
from trainkeel.config.schema import Config, EvalConfig
from trainkeel.data.source import Batch


class Plan:
    """In each round, the devices compute `trees` trees, and each has `own` slices of one."""

    def __init__(self, count: int, devices: int, sharded: bool) -> None:
        """Replicas exchange one sum a round. With `sharded`, each slice is exchanged at once."""
        self.count, self.devices, self.sharded = count, devices, sharded
        self._tree, self._width = count & -count, devices & -devices
        self.trees, self.own = devices // self._width, self._tree // self._width
        self.rounds = count // (self._tree * self.trees)
        self.numbers = [self._numbers_of(device) for device in range(devices)]

    def add_pieces(self, pieces: Any) -> Any:
        """From an array with a row from each device, returns one with a row for each tree."""
        while len(pieces) > self.trees:
            pieces = pieces[0::2] + pieces[1::2]
        return pieces

    def _numbers_of(self, device: int) -> list[int]:
        """What the devices exchange must be neighbours in a tree."""
        tree, place = divmod(device, self._width)
        if self.sharded:
            leaves = range(place, self._tree, self._width)
        else:
            leaves = range(place * self.own, (place + 1) * self.own)
        starts = range(tree * self._tree, self.count, self.trees * self._tree)
        return [start + leaf for start in starts for leaf in leaves]


@dataclass(eq=False)
class SlicedBatch:
    """What a train step gets as its batch. Only a Descent can open it.

    So all else in the step is computed from what every device has alike.
    """

    rows: Batch
    slices: Any  # the backend's own

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnfitStep(
            "With train.slices, a step reads its batch one slice at a time. Pass the batch to "
            "Descent.step as it is, and read it only in the loss function."
        )

    __getitem__ = __iter__ = __len__ = __or__ = __ror__ = __setitem__ = _refuse
    copy = get = items = keys = pop = update = values = _refuse


def slices_of(batch: Any) -> Any:
    if not isinstance(batch, SlicedBatch):
        raise UnfitStep("With train.slices, Descent.step takes only the step's own batch.")
    return batch.slices


def refuse_written(name: str) -> NoReturn:
    raise UnfitStep(
        f"The loss function changes {name}. With train.slices, each slice starts from the same "
        "state, and only batch norm's statistics are merged. Make that change in train_step, "
        "outside the loss function, or set train.slices=null."
    )


def check_slices(config: Config, devices: int, on_gpu: bool) -> None:
    train, count = config.train, config.train.slices or devices
    if count % devices:
        fitting = ", ".join(str(n) for n in range(1, count + 1) if count % n == 0)
        raise UsageError(
            f"This job has {devices} devices, which doesn't divide train.slices={count}. Run it on "
            f"one of these numbers: {fitting}."
        )
    if isinstance(config, EvalConfig):
        return
    for applies, problem in (
        (count > train.batch_size, "is more than train.batch_size. Lower it"),
        (train.microbatches != 1, "makes its own microbatches. Set train.microbatches=1"),
        (train.data_on_device, "takes batches from the host. Set train.data_on_device=false"),
        (config.cluster.sharding == "hybrid", "needs cluster.sharding=replicated or fsdp"),
        (on_gpu and not train.deterministic, "needs train.deterministic=true on a GPU"),
    ):
        if applies:
            raise UsageError(f"train.slices={count} {problem}.")
