"""Which changes a run accepts when it continues. Each key's role is in config/schema.py."""

import inspect
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.config.keys import differences, flatten, has_role, is_under, lookup, schema_default
from trainkeel.config.schema import FIXED, FREE, MOVABLE, Train


def check_changes(
    before: tuple[dict, dict],
    after: tuple[dict, dict],
    allowed: list[str] | str,
    decays: bool,
    data_folder: Path,
) -> list[str]:
    """Refuses changes that weren't allowed, and describes those that were.

    `before` and `after` are each a config and a data record, whose files are in `data_folder`.
    """
    allowed = [allowed] if isinstance(allowed, str) else allowed
    old, new = _shaping(*before, decays), _shaping(*after, decays)
    known = {*flatten(before[0]), *flatten(after[0]), *old, *new, "step"}
    for name in allowed:
        if not any(is_under(key, [name]) for key in known):
            raise UsageError(f"run.allow_changes has no key {name}. {did_you_mean(name, known)}")
    old["optimizer.groups"], new["optimizer.groups"] = _group_orders(before[0], after[0])
    changed = differences(old, new, lambda key: _default(key, new))
    changes = {key: f"{key}: {was} -> {now}" for key, (was, now) in changed.items()}
    if "data.contents" in changes:
        changes["data.contents"] = f"data.contents: {_other_data(before[1], after[1], data_folder)}"
    refused = [key for key in changes if has_role(key, FIXED) or not is_under(key, allowed)]
    if not refused:
        return list(changes.values())
    if "backend._target_" in refused:
        mend = "A run stays on its backend. Use a new run.dir."
    elif any(key.startswith("run.branch_") for key in refused):
        mend = "To continue a branch, give the same run.branch_from and run.branch_step again."
    elif any(has_role(key, FIXED) for key in refused):
        mend = "Use a new run.dir, with run.init_from to keep the weights."
    else:
        flag = shlex.quote(f"run.allow_changes=[{','.join(changes)}]")
        mend = f"To continue with the change, add {flag}. Or use a new run.dir."
    lines = "".join(f"\n  {changes[key]}" for key in refused)
    raise UsageError(f"This run was started with other settings:{lines}\n{mend}")


def check_skips(before: dict, after: dict, made: int) -> None:
    """Listing a step that has been made would have no effect. `made` is the last of those."""
    old, new = (Train.model_validate(config["train"]).skipped for config in (before, after))
    if late := sorted(step for step in new - old if step <= made):
        raise UsageError(
            f"train.skip_steps has {late[0]}, but the run goes on from step {made}. To leave that "
            f"step out, branch with run.branch_from and run.branch_step={late[0] - 1}."
        )


def _shaping(config: dict, data: dict, decays: bool) -> dict[str, Any]:
    """The keys that shape the results."""
    sets = data["sets"]
    contents_known = all(found["fingerprint"] for found in sets.values())
    ignored = FREE | MOVABLE if contents_known else FREE
    keys = {
        key: value
        for key, value in flatten(config).items()
        if not has_role(key, ignored) and "._needs_" not in key and "._framework_" not in key
    }
    keys["hooks"] = list(config.get("hooks", {}))  # they are called in this order
    keys.setdefault("data.keep_dtypes", [])
    if keys.get("train.epochs") or not decays:
        keys.pop("train.steps", None)
    if not decays:
        keys.pop("train.epochs", None)
    keys["data.contents"] = sets
    return keys


def _group_orders(*configs: dict) -> list[list[str]]:
    """The first group that matches takes a parameter, so their order counts too."""
    orders = [list(lookup(config, "optimizer.groups", {})) for config in configs]
    return [[name for name in order if all(name in o for o in orders)] for order in orders]


def _other_data(before: dict, after: dict, folder: Path) -> str:
    """Which sets differ, and which files. A file that has only moved isn't named."""
    told = []
    for name in sorted({*before["sets"], *after["sets"]}):
        was, now = before["sets"].get(name), after["sets"].get(name)
        if not (was and now):
            told.append(f"the {name} set is {'new' if now else 'gone'}")
        elif was["examples"] != now["examples"]:
            told.append(f"the {name} set had {was['examples']} examples and has {now['examples']}")
        elif was != now:
            told.append(f"the {name} set has other contents")
    old, new = before.get("files", {}), after["files"]
    old_sums, new_sums = set(old.values()), set(new.values())
    files = {
        "Changed": [k for k in new if k in old and old[k] != new[k]],
        "New": [k for k in new if old and k not in old and new[k] not in old_sums],
        "Gone": [k for k in old if k not in new and old[k] not in new_sums],
    }
    if not any(files.values()):
        files = {"Read from": [k for k in new if k not in old] or list(new)}
    lines = ["; ".join(told)]
    for how, names in files.items():
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        if names:
            lines.append(f"{how}: {', '.join(str(folder / name) for name in names[:5])}{more}")
    return "\n    ".join(lines)


def _default(key: str, keys: dict[str, Any]) -> Any:
    """An argument that a config leaves out has the default in its target's signature."""
    node, _, name = key.rpartition(".")
    with suppress(KeyError, ImportError, ValueError, TypeError):
        default = inspect.signature(get_object(keys[f"{node}._target_"])).parameters[name].default
        if default is not inspect.Parameter.empty:
            return list(default) if isinstance(default, tuple) else default
    return schema_default(key)
