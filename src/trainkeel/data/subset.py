"""Part of a source."""

from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.data.reading import warn_if_sorted
from trainkeel.data.stream import Stream
from trainkeel.data.traits import traits_of


class FirstExamples:
    """The source's first `count` examples, never augmented."""

    def __init__(self, source: Any, count: int) -> None:
        self.keep_dtypes = getattr(source, "keep_dtypes", ())
        self.collate, self.probed_traits = getattr(source, "collate", None), traits_of(source)
        if isinstance(source, Stream):
            if source.divided:
                raise UsageError("The ranks' streams have no one first batch. Use one process.")
            source = source.first(count)
        warn_if_sorted(source, count, "train.overfit")
        self._source, self._count = source, min(count, len(source))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        if (generators := self.probed_traits.generators) and generators.drawn:
            generators.seed(index)  # the same numbers in every epoch
        return self._source[index]
