"""A secret stays in a job's config as its reference, `${oc.env:NAME}`, until a target is built.

A reference is to a secret if the variable's name says so, or that of a key which uses it. A secret
that is typed, on the command line or in a file, is moved to the environment before Hydra sees it.
Under a vague name, such as `key`, it may be a setting, so its variable's name ends in a checksum.
"""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import count
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkeel.base import secrecy
from trainkeel.base.errors import UsageError
from trainkeel.base.secrecy import is_secret, is_secret_value
from trainkeel.base.tree import KeyPath, dotted, leaves, map_leaves

# Its default, if it has one, may be another reference.
_ENV = r"\$\{\s*oc\.env\s*:(?:[^{}]|\{[^{}]*\})*\}"
REFERENCE = re.compile(rf"(?<!\\)(?:\$\{{oc\.decode:{_ENV}\}}|{_ENV})")
_WITH_DEFAULT = re.compile(r"""\$\{oc\.env:(\w+), *(?!null\})['"]?([^{}'"\\]+)['"]?\}""")
_VARIABLE = re.compile(r"oc\.env\s*:\s*['\"]?(\w+)")
_STAND_IN = re.compile(r"TRAINKEELENV\d+X")  # reads as plain text wherever a reference may stand
STORED = "TRAINKEEL_SECRET"  # begins the name of each variable that holds a typed secret
_CHECKSUM = re.compile(rf"{STORED}_\w+__([0-9A-F]{{4}})\b")

Use = tuple[KeyPath, str]  # where a reference is written, and its text


def store_secrets(tree: Any, origin: str) -> Any:
    """Moves each secret in `tree` to a variable named for `origin` and its key.

    Returns the tree with references in their place.
    """

    def store(path: KeyPath, value: Any) -> Any:
        key, numbers = _key(path), count()

        def reference(secret: str, vague: bool = False) -> str:
            number = next(numbers)  # a text may hold several
            return _store(secret, (origin, *path, number) if number else (origin, *path), vague)

        def without_default(match: re.Match[str]) -> str:
            if not (is_secret_value(key, match[2]) or is_secret_value(match[1], match[2])):
                return match[0]
            return f"${{oc.env:{match[1]}}}" if match[1] in os.environ else reference(match[2])

        if _is_typed_secret(key, value):
            text = reference(str(value), vague=not is_secret_value(key, "word"))
            return text if isinstance(value, str) else f"${{oc.decode:{text}}}"
        if not isinstance(value, str):
            return value
        value = _WITH_DEFAULT.sub(without_default, value)
        value = secrecy.replace_credentials(value, reference)
        # The shell may have expanded one. A plain word or number is more likely a coincidence.
        return secrecy.replace_secrets(
            value, lambda found: found if _is_word(found) else reference(found), "message"
        )

    return map_leaves(store, tree)


def resolve_all_but_secrets(config: DictConfig) -> dict[str, Any]:
    resolved = _resolve(config)
    for path, value in leaves(resolved):
        if _is_typed_secret(_key(path), value):
            raise UsageError(
                f"{dotted(path)} is a secret, and gets its value from a key that would be saved "
                f"with the run. Set {dotted(path)} itself, or use ${{oc.env:NAME}}."
            )
    return resolved


def _resolve(config: DictConfig) -> dict[str, Any]:
    uses = _secret_uses(config)
    for _, reference in uses:
        with suppress(UsageError):  # resolving names the key as well
            _read(reference)
    actual: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    if not uses:
        return actual
    marked, stand_ins = _with_stand_ins(config, uses.__contains__)
    written = dict(leaves(OmegaConf.to_container(config)))

    def conceal(path: KeyPath, value: Any) -> Any:
        found = _resolved(marked, path)
        if not (isinstance(found, str) and _STAND_IN.search(found)):
            if found == value or value != value:  # NaN
                # Hydra's own resolvers, as in ${hydra:job.override_dirname}, see the real config.
                if isinstance(value, str) and value != written.get(path):
                    return secrecy.replace_secrets(value, partial(_store, place=path), "message")
                return value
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
    """A reference matches any text, since a secret may change or be given another way.

    One with a checksum matches only a reference that has the same checksum, or none.
    """

    def matches(pattern: Any, other: Any) -> bool:
        if not holds_secret(pattern):
            return False
        mine, theirs = _CHECKSUM.findall(pattern), _CHECKSUM.findall(str(other))
        if mine and not (holds_secret(other) and theirs in (mine, [])):
            return False
        around = ".*".join(map(re.escape, REFERENCE.split(pattern)))
        return re.fullmatch(around, str(other), re.DOTALL) is not None

    if not holds_secret([old, new]):
        return False
    before, after = dict(leaves(old)), dict(leaves(new))
    pairs = [(before.get(path), after.get(path)) for path in {*before, *after}]
    return all(a == b or matches(a, b) or matches(b, a) for a, b in pairs)


def _key(path: KeyPath) -> str:
    return dotted(tuple(part for part in path if isinstance(part, str)))


def _is_word(text: str) -> bool:
    return len(text) < 16 and (text.isalpha() or text.replace(".", "").isdigit())


def _is_typed_secret(key: str, value: Any) -> bool:
    if type(value) is int:  # a PIN, but not a token's id or a secret's length
        return not key.lower().endswith("token") and is_secret_value(key, str(value))
    is_literal = isinstance(value, str) and value != "???" and "${" not in value
    return is_literal and is_secret_value(key, value)


def _store(secret: str, place: KeyPath, vague: bool = False) -> str:
    """Returns a reference to it. One that the shell has expanded keeps the user's variable."""
    own = re.sub(r"[\W_]+", "_", "_".join([STORED, *map(str, place)]), flags=re.ASCII).upper()
    users = (k for k, v in os.environ.items() if v == secret and not k.startswith(STORED))
    name = next(filter(is_secret, users), f"{own}__{_checksum(secret)}" if vague else own)
    os.environ[name] = secret
    secrecy.hide_variable(name)
    return f"${{oc.env:{name}}}"


@cache
def _checksum(secret: str) -> str:
    """Has 16 bits and is slow to compute, so that it shows a change but can't identify a secret."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(secret), b"trainkeel", 50_000, 2).hex().upper()


def _secret_uses(config: DictConfig) -> set[Use]:
    marked, stand_ins = _with_stand_ins(config, lambda use: True)
    uses = {use for use in stand_ins.values() if names_a_secret(use[1])}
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


def names_a_secret(text: str) -> bool:
    """Whether it refers to a variable that has a secret's name, or a URL with credentials."""
    values = {name: os.environ.get(name, "") for name in _VARIABLE.findall(text)}
    return any(
        is_secret(name) or secrecy.replace_credentials(value, lambda _: "") != value
        for name, value in values.items()
    )


def _read(reference: str) -> Any:
    variables = _VARIABLE.findall(reference)
    for name in variables:
        secrecy.hide_variable(name)
        saved = _CHECKSUM.match(name)
        if saved and name in os.environ and saved[1] != _checksum(os.environ[name]):
            raise UsageError(f"{name} isn't what the run had. To change it, give its key instead.")
    try:
        return OmegaConf.create({"value": reference}).value
    except OmegaConfBaseException:
        raise UsageError(
            f"The config needs the secret {reference}, which no run saves. "
            f"Set {' or '.join(variables) or 'it'} in the environment, or give its key again."
        ) from None
