"""What probing.py has found out about a source."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trainkeel.data.generators import Generators
from trainkeel.data.padding import Padding


class Traits(NamedTuple):
    generators: Generators | None = None  # None if reading it is known to use none
    padding: Padding = Padding()
    max_length: int | None = None
    # Where ranks share one global batch: the lengths to pad it to. None where each has its own.
    buckets: Sequence[int] | None = None


def traits_of(source: Any) -> Traits:
    return getattr(source, "probed_traits", _PLAIN)


_PLAIN = Traits()
