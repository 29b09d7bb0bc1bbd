"""Arrays that have stopped changing are written in two checkpoints, which later ones name.

They are found by their bits, so it doesn't matter what froze them, or when they thaw. With two
copies, no single damaged file costs the run.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from trainkeel.base import wire
from trainkeel.base.arrays import to_numpy
from trainkeel.cluster.peers import Peers
from trainkeel.run.weights import digest_weights

NAME = "frozen.json"
LEAST_SHARE = 0.25  # of the state's bytes. Less isn't worth keeping an old checkpoint for
CORNER = 16  # entries along each axis that are compared before a whole array is read

# Each array's size in bytes, and this rank's shards of it by their place. Replicas share a place.
Shards = dict[str, tuple[int, dict[str, Any]]]


class Frozen(NamedTuple):
    """A checkpoint's frozen.json."""

    checkpoint: int  # the one that holds the arrays
    arrays: dict[str, str]  # a checksum of each
    spare: int | None = None  # an earlier one that holds them too

    @property
    def holders(self) -> list[int]:
        return [self.checkpoint] if self.spare is None else [self.checkpoint, self.spare]


def parse(step: int, content: bytes | None) -> Frozen:
    try:
        return Frozen(**json.loads(content or b""))
    except (ValueError, TypeError):  # it has none, or the manifest will show that it is damaged
        return Frozen(step, {})


def corner(array: Any) -> Any:
    return array[(slice(CORNER),) * array.ndim]


class Finder:
    def __init__(
        self, peers: Peers, shards: Shards, held: Frozen, copies: int, cut: Callable = corner
    ) -> None:
        """`shards` are of the state that the attempt starts with, and `held` is its record."""
        self._peers, self.held, self._copies, self._cut = peers, held, copies, cut
        self._corners = _corners(shards, cut)

    def at_save(self, step: int, shards: Shards, intact: list[int]) -> Frozen:
        """Returns the step's record on all ranks. `intact` are the holders still on this disk."""

        def are_many(names: Iterable[str]) -> bool:
            total = sum(size for size, _ in shards.values())
            return sum(shards[name][0] for name in names) > LEAST_SHARE * total

        before, self._corners = self._corners, _corners(shards, self._cut)
        still = [name for name in shards if before.get(name) == self._corners[name]]
        own = {name: _digests(shards[name][1]) for name in still} if are_many(still) else {}
        mine: list[Any] = [own, intact]
        label = "finding frozen arrays"
        digests, intact = self._peers.fold(label, mine, _on_all_ranks, share=False)
        # Only rank 0 gets each shard's digest, since their number grows with the job.
        whole: Any = [{name: wire.digest(found) for name, found in digests.items()}, intact]
        now, intact = self._peers.fold(label, whole, lambda first, _: first)
        same = {name: now[name] for name in now if self.held.arrays.get(name) == now[name]}
        if not (intact and are_many(same)) or are_many(now.keys() - same.keys()):
            self.held = Frozen(step, now if are_many(now) else {})
        elif len(intact) < self._copies:
            self.held = Frozen(step, same, spare=intact[0])
        else:
            return Frozen(intact[0], same, *intact[1:])
        return self.held


def _corners(shards: Shards, cut: Callable) -> dict[str, list[int]]:
    """All are cut before any is read, so that a device needn't wait for the host."""
    corners = {name: list(map(cut, parts.values())) for name, (_, parts) in shards.items()}
    return {k: [hash(to_numpy(c).tobytes()) for c in parts] for k, parts in corners.items()}


def _digests(parts: dict[str, Any]) -> list[str]:
    return sorted(digest_weights([(place, to_numpy(part))]) for place, part in parts.items())


def _on_all_ranks(a: list[Any], b: list[Any]) -> list[Any]:
    digests = {name: sorted({*a[0][name], *b[0][name]}) for name in a[0] if name in b[0]}
    return [digests, [step for step in a[1] if step in b[1]]]
