"""A config as dotted keys, and what the schema says of each."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pydantic.fields import FieldInfo

from trainkeel.config.schema import EvalConfig, Open, Role

# Keys that say how to build a node, and aren't arguments. The last two are ours, not Hydra's.
DIRECTIVES = {
    "_target_": str,
    "_args_": list,
    "_partial_": bool,
    "_recursive_": bool,
    "_convert_": str,
    "_needs_": dict,
    "_framework_": str,
}


def nodes(node: dict[str, Any], key: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """This dict and every dict below it."""
    yield key, node
    for name, child in node.items():
        if isinstance(child, dict):
            yield from nodes(child, f"{key}.{name}".removeprefix("."))


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    return {
        f"{key}.{name}".removeprefix("."): value
        for key, node in nodes(config)
        for name, value in node.items()
        if not isinstance(value, dict)
    }


def is_under(key: str, names: Iterable[str]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def has_role(key: str, role: Role) -> bool:
    declared = [m for _, field in _fields(key) for m in field.metadata if isinstance(m, Role)]
    return bool(declared and declared[-1] & role)


def schema_default(key: str) -> Any:
    """None where the schema has none, as for an argument of a `_target_`."""
    fields = list(_fields(key))
    if len(fields) <= key.count(".") or issubclass(fields[-1][0], Open):
        return None
    return None if fields[-1][1].is_required() else fields[-1][1].default


def differences(
    old: dict[str, Any], new: dict[str, Any], default: Callable[[str], Any] = schema_default
) -> dict[str, tuple[Any, Any]]:
    """Between two flattened configs. A key that one of them lacks has its default there."""
    pairs = {
        key: (old[key] if key in old else default(key), new[key] if key in new else default(key))
        for key in sorted({*old, *new})
    }
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _fields(key: str) -> Iterator[tuple[type, FieldInfo]]:
    """Each field on the way to `key` and the class that has it, as far as the schema goes."""
    owner: Any = EvalConfig
    for name in key.split("."):
        fields = {f.alias or n: f for n, f in getattr(owner, "model_fields", {}).items()}
        if name not in fields:
            return
        yield owner, fields[name]
        owner = fields[name].annotation
