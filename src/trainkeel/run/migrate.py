"""Brings what an earlier release wrote up to date, as it is read. No file is changed here.

All that older folders need belongs in this module, so that other code knows one format.
"""

import json
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trainkeel.base.errors import UsageError
from trainkeel.config.compose import store_typed_secrets
from trainkeel.config.secrets import reveal, store_secrets


def result(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no `metrics_step`. It is known if the last evaluation was the best one."""
    best, metrics = saved.get("best"), saved.get("metrics") or {}
    if "metrics_step" not in saved and best and metrics.get(best["metric"]) == best["value"]:
        return saved | {"metrics_step": best["step"]}
    return saved


def home(folder: Path) -> tuple[Path, None] | None:
    """Format 1 has no .home file, so config.yaml says where the run last ran."""
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        return Path(yaml.safe_load((folder / "config.yaml").read_bytes())["run"]["dir"]), None
    return None


def config(saved: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 could hold secrets. They become references, which this process can read."""
    return store_secrets(saved, "saved")


def attempt(record: dict[str, Any]) -> dict[str, Any]:
    """Its config and its command could hold secrets too."""
    with suppress(KeyError, TypeError, ValueError):
        record["config"] = json.dumps(config(json.loads(record["config"])))
    with suppress(KeyError, AttributeError, ValueError, UsageError):
        record["command"] = shlex.join(store_typed_secrets(shlex.split(record["command"]), "saved"))
    return record


def sweep_job(record: dict[str, Any]) -> dict[str, Any]:
    """So could the overrides in a sweep's record of a job."""
    with suppress(KeyError, TypeError, UsageError):
        record["overrides"] = store_typed_secrets(record["overrides"], "saved")
    return record


def former_job_identity(overrides: dict[str, str]) -> dict[str, str]:
    """A sweep's job could be named by a hash of its overrides with the secrets in them."""
    with suppress(UsageError):  # the job will say which variable it lacks
        # A sweep escapes the braces and colons of a reference that has no quotes.
        written = {
            k: re.sub(r"\\([{}:])", r"\1", v) if "oc.env" in v else v for k, v in overrides.items()
        }
        return {key: str(value) for key, value in reveal(written).items()}
    return overrides
