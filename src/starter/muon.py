"""Which parameters Muon takes, on both backends."""

import functools
import logging
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

log = logging.getLogger(__name__)

ADAMW_RMS = 0.2  # Muon's update is scaled to the size of AdamW's, so that one rate serves both


def hidden(outputs: Mapping[str, int], not_hidden: Sequence[str], classes: int | None) -> set[str]:
    """`outputs` has the number of outputs of each matrix that isn't an embedding layer's.

    If only one of them has an output for each class, it is the head, whatever its name.
    """
    heads = [name for name, count in outputs.items() if count == classes]
    return {
        name
        for name in outputs
        if heads != [name] and not any(fnmatchcase(name, glob) for glob in not_hidden)
    }


@functools.cache  # JAX may trace `init` more than once
def report(taken: int, left: tuple[str, ...]) -> None:
    """`left` are the parameters of two or more axes that Muon doesn't take."""
    if taken or left:
        names = ", ".join(left[:6]) + (f" and {len(left) - 6} more" if left[6:] else "")
        log.info(f"Matrices for Muon: {taken}." + (f" For AdamW: {names}." if left else ""))
