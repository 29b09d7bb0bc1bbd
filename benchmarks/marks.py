"""How a timed process tells the harness where it is: a line on its standard output."""

import json
import os
import re
import time
from typing import Any

Mark = dict[str, Any]
PATTERN = re.compile(rb"@mark (\{.*\})\r?\n")


def mark(kind: str, **values: Any) -> None:
    """Pass the loss as a float: fetching it waits for the device, before the clock is read."""
    line = json.dumps({"kind": kind, "time": time.time(), **values})
    os.write(1, f"@mark {line}\n".encode())  # one write, so that a progress bar can't split it
