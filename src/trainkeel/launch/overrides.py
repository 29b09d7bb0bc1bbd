"""A job's overrides: as typed, as they identify it, and as they would start it again."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkeel.base.errors import UsageError
from trainkeel.base.secrecy import scrub
from trainkeel.config.compose import OVERRIDE, resolve, write_value
from trainkeel.config.keys import lookup
from trainkeel.config.secrets import holds_secret


def typed(overrides: Sequence[str]) -> list[str]:
    """Reading an item of Hydra's list would resolve it, which can fail or give away a secret."""
    return OmegaConf.to_container(overrides)  # type: ignore[return-value]


def by_key(overrides: Iterable[str]) -> dict[str, str]:
    return {match["key"]: match["value"] for match in map(OVERRIDE.fullmatch, overrides) if match}


def without(args: Iterable[str], key: str) -> list[str]:
    return [arg for arg in args if not arg.lstrip("+").startswith(f"{key}=")]


def resolved(overrides: Sequence[str]) -> list[str]:
    """Secrets included. An override that can't be resolved stays as typed."""
    found = typed(overrides)
    for number in range(len(found)):
        with suppress(OmegaConfBaseException):
            found[number] = overrides[number]
    return found


def identifying(overrides: Sequence[str], composed: DictConfig) -> list[str]:
    """Resolved, except those that hold a secret. Never raises: a bad config is reported later."""
    as_typed = typed(overrides)
    if not any("${" in override for override in as_typed):
        return as_typed
    try:
        config = resolve(OmegaConf.masked_copy(composed, [k for k in composed if k != "hydra"]))  # type: ignore[misc]
    except UsageError:
        return as_typed
    return [
        raw
        if any(holds_secret(lookup(config, key)) for key in by_key([raw]))
        else scrub(value, "message")
        for raw, value in zip(as_typed, resolved(overrides), strict=True)
    ]


def repeating(overrides: Iterable[str], config: dict[str, Any], moved: Iterable[str]) -> list[str]:
    """They give the same config at another time, in another folder. `moved` keys are paths."""

    def restate(override: str) -> str:
        match = OVERRIDE.fullmatch(override)
        if not match or "~" in match["prefix"]:
            return override
        value = lookup(config, match["key"], ...)
        may_differ = "$" in match["value"] or match["key"] in moved  # a sweep escapes the brace
        if not may_differ or value is ... or holds_secret(value):
            return override
        return f"{match['prefix']}{match['key']}={write_value(value)}"

    return [restate(override) for override in overrides]
