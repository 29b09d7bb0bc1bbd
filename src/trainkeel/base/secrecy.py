"""Which names are those of secrets, and keeping the secrets that a job uses out of its messages."""

import logging
import re
import traceback
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from urllib.parse import quote

HIDDEN = "<hidden>"
SHORTEST_SECRET = 6  # a shorter value would match innocent text

_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|passwords?|passwd|passphrase|credentials?|authorization|cookie)(_|$)"
    r"|(^|_)(token|auth|connection_string)$"
    r"|^key$|(^|_)(api|access|account|private|auth|sas|wandb)_?key(_id)?$"
)
_OF_A_VOCABULARY = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|stop|end|per|max)_token$")

_in_use: dict[str, str] = {}  # each secret, and what is shown in its place


@cache
def is_secret(name: str) -> bool:
    """`name` is that of an environment variable, or a dotted key."""
    parts = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower().split(".")
    return any(_SECRET_NAME.search(_OF_A_VOCABULARY.sub("", part)) for part in parts)


def remember(secret: str, shown: str = HIDDEN) -> None:
    """From now on, `scrub` and all log records of this process show `shown` in its place."""
    if len(secret) < SHORTEST_SECRET:
        return
    if not _in_use:
        logging.setLogRecordFactory(partial(_scrubbed_record, logging.getLogRecordFactory()))
    for spelling in (secret, repr(secret)[1:-1], quote(secret, safe="")):
        _in_use[spelling] = shown


def scrub(text: str) -> str:
    if not _in_use:
        return text
    longest_first = sorted(_in_use, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), lambda m: _in_use[m[0]], text)


def _scrubbed_record(
    make: Callable[..., logging.LogRecord], *args: Any, **kwargs: Any
) -> logging.LogRecord:
    record = make(*args, **kwargs)
    try:
        message = record.getMessage()
    except Exception:  # a bad format, which a handler will report
        return record
    if scrub(message) != message:
        record.msg, record.args = scrub(message), ()
    if record.exc_info:
        record.exc_text = scrub("".join(traceback.format_exception(*record.exc_info))).rstrip()
    return record
