"""Taking credentials out of a config before it leaves the run folder."""

import os
import re
from functools import cache
from typing import Any

from trainkeel.base.tree import KeyPath, map_leaves

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|passwords?|passwd|passphrase|credentials?|authorization|cookie)(_|$)"
    r"|(^|_)(token|auth|connection_string)$"
    r"|^key$|(^|_)(api|access|account|private|auth|sas|wandb)_?key(_id)?$"
)
_URL_USER = re.compile(r"(?<=://)[^\s?#]*:[^\s?#]*@|(?<=://)[^\s/?#]+@")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)\S+")  # where a signed URL has its signature
SHORTEST_SECRET = 8  # a shorter value in the environment would match innocent text


def redact(config: dict[str, Any]) -> dict[str, Any]:
    """Hides values whose key names a secret, the environment's secrets, and those in URLs."""
    known = [v for k, v in os.environ.items() if _is_secret(k) and len(v) >= SHORTEST_SECRET]

    def clean(path: KeyPath, value: Any) -> Any:
        secret = any(_is_secret(str(key)) for key in path)
        if secret and value is not None and not isinstance(value, bool):
            return HIDDEN
        if not isinstance(value, str):
            return value
        for text in known:
            value = value.replace(text, HIDDEN)
        return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(f"{HIDDEN}@", value))

    return map_leaves(clean, config)


@cache
def _is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    return any(_SECRET_NAME.search(part) for part in words.split("."))
