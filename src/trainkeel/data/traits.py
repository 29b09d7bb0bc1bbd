"""What probing.py has found out about a source."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trainkeel.data.padding import Padding


class Traits(NamedTuple):
    draws: Sequence[str] = ()  # the global random generators that reading it uses
    padding: Padding = Padding()
    max_length: int | None = None
    # Where ranks share one global batch: the lengths to pad it to. None where each has its own.
    buckets: Sequence[int] | None = None


def traits_of(source: Any) -> Traits:
    return getattr(source, "probed_traits", _PLAIN)


_PLAIN = Traits()
