"""A job's folder name: its varied values for people, then a hash that identifies it."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from trainkeel.config.keys import has_role
from trainkeel.config.schema import UNNAMED
from trainkeel.launch.jobs import short_hash

LONGEST_VALUE = 32
LONGEST_LABEL = 100


def identity(overrides: Iterable[str], varied: Collection[str], kind: str) -> dict[str, str]:
    """The overrides that make this job the one it is, sorted by key."""
    destination = "run.dir" if kind == "train" else "output"
    values = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    return {
        key: value
        for key, value in sorted(values.items())
        if key in varied or not (key == destination or has_role(key, UNNAMED))
    }


def folder_name(values: Mapping[str, str], varied: Collection[str], parent: Path) -> str:
    """Needs no quotes in a shell, a URL or an override."""
    if earlier := earlier_name(values, parent):
        return earlier
    parts = [f"{_safe(key)}-{_safe(values[key])}" for key in values if key in varied]
    return ("_".join(parts)[:LONGEST_LABEL] or "job") + _suffix(values)


def earlier_name(values: Mapping[str, str], parent: Path) -> str | None:
    """Its label is different if a key that had one value has several now."""
    suffix = _suffix(values)
    earlier = [*parent.glob(f"*{suffix}"), *parent.glob(f".jobs/*{suffix}.json")]
    return earlier[0].name.removesuffix(".json") if earlier else None


def _suffix(values: Mapping[str, str]) -> str:
    return f"_{short_hash(*values.items())}"


def _safe(text: str) -> str:
    """Keeps the end, which is where paths differ."""
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII)[-LONGEST_VALUE:].strip(".-")
