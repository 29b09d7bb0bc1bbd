"""Standard streams that may be closed, as by `| head`, without changing how a job ends."""

import io
import os
import sys
from typing import Any


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:  # the reader has gone, or the terminal, or the disk is full
            _discard(self.fileno())
            return len(data)


def forgive_closed_streams() -> None:
    """Covers every print in the process, the user's too, and the flush as Python exits."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is not getattr(sys, f"__{name}__"):  # a notebook's, or this has been done
            continue
        if stream is None:  # closed from the start, so a file of the run would get its number
            _discard(descriptor)
        else:
            stream.flush()
        forgiving = io.TextIOWrapper(
            io.BufferedWriter(_Forgiving(descriptor, "w", closefd=False)),
            encoding=stream and stream.encoding,
            errors="backslashreplace",
            line_buffering=True,
        )
        setattr(sys, name, forgiving)


def _discard(descriptor: int) -> None:
    if (nowhere := os.open(os.devnull, os.O_WRONLY)) != descriptor:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)
    os.set_inheritable(descriptor, True)
