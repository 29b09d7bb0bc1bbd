"""A config as dotted keys, and what the schema says of each."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from pydantic.fields import FieldInfo

from trainkeel.base.tree import children
from trainkeel.config import paths
from trainkeel.config.schema import Open, PredictConfig, Role
from trainkeel.config.secrets import same_but_for_secrets

# Keys that say how to build a node, and aren't arguments. The last three are ours, not Hydra's.
DIRECTIVES = {
    "_target_": str,
    "_args_": list,
    "_partial_": bool,
    "_recursive_": bool,
    "_convert_": str,
    "_needs_": dict,
    "_framework_": str,
    "_regress_": bool,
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


def lookup(config: dict[str, Any], key: str, default: Any = None) -> Any:
    node: Any = config
    for name in key.split("."):
        branch = {str(k): child for k, child in (children(node) or {}).items()}
        if name not in branch:
            return default
        node = branch[name]
    return node


def is_under(key: str, names: Iterable[str]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def is_seed(key: str) -> bool:
    """A fold of a cross-validation is averaged over as a seed is."""
    return key == "data.fold" or key.replace("_", ".").rpartition(".")[2] == "seed"


def settings_of(jobs: list[dict[str, Any]], tied: Collection[str]) -> list[dict[str, Any]]:
    """Returns each job's values without its seeds. Pruning and reports average equal results.

    A key `tied` to a seed is dropped too, unless it alone tells two jobs of one seed apart. Values
    that each spell their own seed, as pre0 and pre5 do, become one: pre${seed}.
    """

    def count(keys: list[str]) -> int:
        return len({repr([job.get(key) for key in keys]) for job in jobs})

    keys = list(dict.fromkeys(key for job in jobs for key in job))
    free = [key for key in keys if is_seed(key) or key not in tied]
    kept = [k for k in keys if not is_seed(k) and (k in free or count([*free, k]) > count(free))]
    settings = [{key: job.get(key) for key in kept} for job in jobs]
    for name, key in ((name, key) for name in keys if is_seed(name) for key in kept):
        found, seeds = [], defaultdict(set)
        for job, setting in zip(jobs, settings, strict=True):
            seed, text = re.escape(str(job.get(name))), str(setting[key])
            pattern = re.sub(rf"(?<!\d)(?<!\d\.)0*{seed}(?!\.?\d)", f"${{{name}}}", text)
            found.append((setting, text, pattern))
            seeds[text].add(seed)
        found = [each for each in found if len(seeds[each[1]]) == 1]  # others match by chance
        texts = Counter(pattern for _, pattern in {each[1:] for each in found})
        for setting, _, pattern in found:
            if texts[pattern] > 1:
                setting[key] = pattern
    return settings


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
    """Between two flattened configs. A key that one of them lacks has its default there.

    Another secret is no difference, and nor is another start for the same relative path.
    """
    found = {}
    for key in sorted({*old, *new} - {paths.START}):
        was, now = (config[key] if key in config else default(key) for config in (old, new))
        if was == now or repr(was) == repr(now) or same_but_for_secrets(was, now):  # NaN != NaN
            continue
        if not paths.same_as_typed(key, was, now, old.get(paths.START), new.get(paths.START)):
            found[key] = was, now
    return found


def _fields(key: str) -> Iterator[tuple[type, FieldInfo]]:
    """Each field on the way to `key` and the class that has it, as far as the schema goes."""
    owner: Any = PredictConfig
    for name in key.split("."):
        fields = {f.alias or n: f for n, f in getattr(owner, "model_fields", {}).items()}
        if name not in fields:
            return
        yield owner, fields[name]
        owner = fields[name].annotation
