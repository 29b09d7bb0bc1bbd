"""A Kauldron config file, loaded, overridden and resolved to its Trainer."""

import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.utils import get_object
from kauldron import kd

from trainkeel.base.errors import UsageError, describe, did_you_mean
from trainkeel.base.tree import KeyPath, children, dotted, leaves

# These keys set intervals, logging and placement, so they may change when a run resumes.
FREE = re.compile(
    r"(workdir|num_train_steps|stop_after_steps|log_\w+_every|checkpointer|writer|profiler|setup"
    r"|xm_job|sharding|exporter|evals\.\w+\.(run|writer|save_every))(\.|$)"
)
TARGET_KEYS = ("__qualname__", "__const__")


def split(config: str) -> tuple[Path, str]:
    """`config.py:ARGS` hands ARGS to `get_config`, as on Kauldron's command line."""
    path, colon, args = config.partition(".py:")
    return Path(path + colon[:-1]).expanduser().absolute(), args


def load(config: str) -> kd.konfig.ConfigDict:
    path, args = split(config)
    sys.path += [p for p in (str(path.parent), os.getcwd()) if p not in sys.path]  # for its imports
    spec = importlib.util.spec_from_file_location("kauldron_config", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with kd.konfig.set_lazy_imported_modules(["kauldron.xm", "kauldron.kxm", "xmanager"]):
        spec.loader.exec_module(module)
        if not hasattr(module, "get_config"):
            raise UsageError(f"{path} has no get_config(). Name a Kauldron config file.")
        cfg = kd.konfig.get_config_from_module(module, args)
    if not isinstance(cfg, kd.konfig.ConfigDict):
        raise UsageError(
            f"get_config() in {path} must return a kd.train.Trainer made under konfig.imports(), "
            f"and it returned a {type(cfg).__name__}."
        )
    return cfg


def override(cfg: kd.konfig.ConfigDict, key: str, value: Any) -> None:
    """`key` is a path such as `train_ds.transforms.0.key`."""
    *parents, last = (int(part) if part.isdecimal() else part for part in key.split("."))
    node = cfg
    try:
        for part in parents:
            _check_known(node, part, key)
            node = node[part]
        _check_known(node, last, key, new=True)
        node[last] = value
    except (TypeError, KeyError, IndexError, ValueError) as error:
        raise UsageError(f"Can't set cfg.{key}={value!r}: {describe(error)}") from None


def record(cfg: kd.konfig.ConfigDict) -> dict[str, Any]:
    """The settings that affect results, by path. A resume compares them with config.yaml."""
    named = {_name(path): leaf for path, leaf in leaves(cfg, _children)}
    return {name: _recorded(leaf) for name, leaf in named.items() if not FREE.match(name)}


def _check_known(node: Any, part: str | int, key: str, new: bool = False) -> None:
    """A config takes any new key, so a misspelt one would be ignored or fail obscurely."""
    if not isinstance(node, Mapping) or isinstance(part, int) or part in node:
        return
    known = {name for name in node if not name.startswith("__")}
    if new and "__qualname__" in node:
        target = get_object(node["__qualname__"].replace(":", "."))
        parameters = inspect.signature(target).parameters
        if part in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return
        known |= {name for name in parameters if not name.startswith("_")}
    raise UsageError(f"Unknown key backend.cfg.{key}: no {part}. {did_you_mean(part, known)}")


def _children(node: Any) -> Mapping[Any, Any] | None:
    if isinstance(node, Mapping):
        return {name: child for name, child in node.items() if name != "__id__"}
    return children(node) or None  # an empty list is recorded as a value


def _name(path: KeyPath) -> str:
    """A node's target is recorded under the name of the node itself."""
    return dotted(path[:-1] if len(path) > 1 and path[-1] in TARGET_KEYS else path)


def _recorded(leaf: Any) -> Any:
    if leaf is None or type(leaf) in (bool, int, float, str):
        return leaf
    return re.sub(r" at 0x[0-9a-f]+", "", repr(leaf))
