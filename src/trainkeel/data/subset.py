"""Part of a source."""

from typing import Any

from trainkeel.data.source import Source


class FirstExamples:
    """The source's first `count` examples, never augmented."""

    def __init__(self, source: Source, count: int) -> None:
        self._source, self._count = source, min(count, len(source))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        return self._source[index]
