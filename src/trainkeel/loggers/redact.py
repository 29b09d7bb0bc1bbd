"""Taking credentials out of a config before it leaves the run folder."""

import os
import re
from typing import Any

from trainkeel.base.secrecy import HIDDEN, SHORTEST_SECRET, is_secret
from trainkeel.base.tree import KeyPath, map_leaves

_URL_USER = re.compile(r"(?<=://)[^\s?#]*:[^\s?#]*@|(?<=://)[^\s/?#]+@")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)\S+")  # where a signed URL has its signature


def redact(config: dict[str, Any]) -> dict[str, Any]:
    """Hides values whose key names a secret, the environment's secrets, and those in URLs."""
    known = [v for k, v in os.environ.items() if is_secret(k) and len(v) >= SHORTEST_SECRET]

    def clean(path: KeyPath, value: Any) -> Any:
        secret = any(is_secret(str(key)) for key in path)
        if secret and value is not None and not isinstance(value, bool):
            return HIDDEN
        if not isinstance(value, str):
            return value
        for text in known:
            value = value.replace(text, HIDDEN)
        return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(f"{HIDDEN}@", value))

    return map_leaves(clean, config)
