"""A run's training batches, and its position in them."""

from collections.abc import Iterator
from typing import Any

from trainkeel.cluster.peers import Peers
from trainkeel.data.batches import Item, Layout, train_batches
from trainkeel.data.source import Data


class TrainFeed:
    def __init__(self, data: Data, layout: Layout, seed: int, peers: Peers, saved: Any) -> None:
        """`saved` is what `position_to_save` gave, or 0 at the start of a run."""
        self._data, self._layout, self._seed, self._peers = data, layout, seed, peers
        self.position = saved  # the loop sets it to each item's as it uses that item

    def items(self, steps: range) -> Iterator[Item]:
        data = self._data
        return train_batches(
            data.train, self._layout, steps, self.position, self._seed, data.num_classes
        )

    def position_to_save(self) -> Any:
        """Plain data, the same on every rank. All ranks must call this."""
        return self.position
