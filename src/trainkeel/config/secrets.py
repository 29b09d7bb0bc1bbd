"""A secret stays in a job's config as its reference, `${oc.env:NAME}`, until a target is built.

A reference is to a secret if the variable's name says so, or that of a key which uses it.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkeel.base.errors import UsageError
from trainkeel.base.secrecy import HIDDEN, is_secret, remember, scrub
from trainkeel.base.tree import KeyPath, dotted, leaves, map_leaves

# Its default, if it has one, may be another reference.
REFERENCE = re.compile(r"(?<!\\)\$\{\s*oc\.env\s*:(?:[^{}]|\{[^{}]*\})*\}")
_VARIABLE = re.compile(r"oc\.env\s*:\s*['\"]?(\w+)")
_STAND_IN = re.compile(r"TRAINKEELENV\d+X")  # reads as plain text wherever a reference may stand

Use = tuple[KeyPath, str]  # where a reference is written, and its text


def resolve_all_but_secrets(config: DictConfig) -> dict[str, Any]:
    uses = _secret_uses(config)
    for _, reference in uses:
        with suppress(UsageError):  # resolving names the key as well
            _read(reference)
    actual: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    if not uses:
        return actual
    marked, stand_ins = _with_stand_ins(config, uses.__contains__)
    by_name = [reference for _, reference in uses if _names_a_secret(reference)]

    def conceal(path: KeyPath, value: Any) -> Any:
        found = _resolved(marked, path)
        if not (isinstance(found, str) and _STAND_IN.search(found)):
            if found == value or value != value:  # NaN
                return _conceal_copies(value, by_name)
        else:
            kept = _STAND_IN.sub(lambda match: stand_ins[match[0]][1], found)
            with suppress(UsageError):
                if reveal(kept) == value:
                    return kept
        raise UsageError(
            f"{dotted(path)} is computed from a secret, and would be saved with the run. Give it "
            "${oc.env:NAME} as it is, or within a text, and convert it in your code."
        )

    return map_leaves(conceal, actual)


def reveal(value: Any) -> Any:
    """`value`, with each reference in it read from the environment."""

    def read(_: KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        if REFERENCE.fullmatch(leaf):
            return _read(leaf)
        return REFERENCE.sub(lambda match: str(_read(match[0])), leaf)

    return map_leaves(read, value)


def holds_secret(value: Any) -> bool:
    return any(isinstance(leaf, str) and REFERENCE.search(leaf) for _, leaf in leaves(value))


def same_but_for_secrets(old: Any, new: Any) -> bool:
    """A reference matches anything: an older run saved the secret itself in its place."""

    def matches(pattern: Any, other: Any) -> bool:
        if not holds_secret(pattern):
            return False
        around = ".*".join(map(re.escape, REFERENCE.split(pattern)))
        return re.fullmatch(around, str(other), re.DOTALL) is not None

    if not holds_secret([old, new]):
        return False
    before, after = dict(leaves(old)), dict(leaves(new))
    pairs = [(before.get(path), after.get(path)) for path in {*before, *after}]
    return all(a == b or matches(a, b) or matches(b, a) for a, b in pairs)


def shown(key: str, value: Any, other: Any) -> Any:
    """`value` as a message may have it, beside the `other` value that the key has had."""
    named = any(is_secret(f"{key}.{dotted(path)}") for path, _ in leaves(value))
    suspect = (named or holds_secret(other)) and not holds_secret(value)
    return HIDDEN if suspect and isinstance(value, str | list) else value


def remember_saved(config: dict[str, Any]) -> None:
    """For a config that an older run saved with its secrets in it."""
    for path, value in leaves(config):
        if isinstance(value, str) and is_secret(dotted(path)) and not holds_secret(value):
            remember(value)


def _secret_uses(config: DictConfig) -> set[Use]:
    marked, stand_ins = _with_stand_ins(config, lambda use: True)
    uses = {use for use in stand_ins.values() if _names_a_secret(use[1])}
    if stand_ins:
        for path, _ in leaves(OmegaConf.to_container(config)):
            for below, value in leaves(_resolved(marked, path)):
                if is_secret(dotted((*path, *below))):
                    uses |= {stand_ins[word] for word in _STAND_IN.findall(str(value))}
    return uses


def _with_stand_ins(
    config: DictConfig, wanted: Callable[[Use], bool]
) -> tuple[DictConfig, dict[str, Use]]:
    """A copy with a word in place of each wanted reference, to see where interpolation takes it."""
    stand_ins: dict[str, Use] = {}

    def mark(path: KeyPath, value: Any) -> Any:
        def replace(match: re.Match[str]) -> str:
            if not wanted((path, match[0])):
                return match[0]
            stand_ins[word := f"TRAINKEELENV{len(stand_ins)}X"] = path, match[0]
            return word

        return REFERENCE.sub(replace, value) if isinstance(value, str) else value

    raw = map_leaves(mark, OmegaConf.to_container(config))
    if not stand_ins:
        return config, {}
    marked = OmegaConf.create(raw)
    OmegaConf.copy_cache(config, marked)  # so that ${now:...} is the same in both
    return marked, stand_ins


def _resolved(config: DictConfig, path: KeyPath) -> Any:
    node: Any = config
    try:
        for part in path:
            node = node[part]
        return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except (OmegaConfBaseException, LookupError, TypeError):  # a resolver wanted the real value
        return ...


def _conceal_copies(value: Any, references: list[str]) -> Any:
    """Hydra's own resolvers, as in ${hydra:job.override_dirname}, see the real config."""
    for reference in references:
        secret = _read(reference)
        if isinstance(value, str) and isinstance(secret, str) and scrub(secret) != secret:
            value = value.replace(secret, reference)
    return value


def _names_a_secret(reference: str) -> bool:
    return any(map(is_secret, _VARIABLE.findall(reference)))


def _read(reference: str) -> Any:
    variables = _VARIABLE.findall(reference)
    for name in variables:
        remember(os.environ.get(name, ""), f"${{oc.env:{name}}}")
    try:
        return OmegaConf.create({"value": reference}).value
    except OmegaConfBaseException:
        raise UsageError(
            f"The config needs the secret {reference}, which no run saves. "
            f"Set {' or '.join(variables) or 'it'} in the environment."
        ) from None
