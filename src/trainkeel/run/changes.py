"""Which changes a run accepts when it continues. Each key's role is in config/schema.py."""

import inspect
import logging
import re
import shlex
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from trainkeel.base.errors import UsageError, did_you_mean, listed
from trainkeel.config.job import Job
from trainkeel.config.keys import differences, flatten, has_role, is_under, lookup, schema_default
from trainkeel.config.schema import FIXED, FREE, MOVABLE
from trainkeel.run.attempts import read_attempts

log = logging.getLogger(__name__)

# These decide the weights, and yet may change, as long as the change is asked for.
ONLY_ON_REQUEST = (
    *("train.steps", "train.epochs", "train.microbatches"),
    *("train.on_non_finite", "train.deterministic"),
)
SCORING = ("data", "task", "train.overfit", "evaluator.max_examples")


def check_changes(
    before: tuple[dict, dict],
    after: tuple[dict, dict],
    allowed: list[str] | str,
    decays: bool,
    data_folder: Path,
    left_out: Collection[str] = (),
) -> list[str]:
    """Refuses changes that weren't allowed, and describes those that were.

    `before` and `after` are each a config and a data record, whose files are in `data_folder`.
    `left_out` are the keys that `keys_left_out` has found.
    """
    allowed = as_list(allowed)
    old, new = _shaping(*before, decays), _shaping(*after, decays)
    was, now = flatten(before[0]), flatten(after[0])
    # These may usually change, but here they would change the weights.
    for key in (*left_out, *_steering_changes(before[0], after[0])):
        old[key], new[key] = was.get(key, schema_default(key)), now.get(key, schema_default(key))
    known = {*was, *now, *old, *new, "step", "data.contents"}
    for name in allowed:
        if not any(is_under(key, [name]) for key in known):
            raise UsageError(f"run.allow_changes has no key {name}. {did_you_mean(name, known)}")
    old["optimizer.groups"], new["optimizer.groups"] = _group_orders(before[0], after[0])
    changed = differences(old, new, lambda key: _default(key, new))
    changes = {key: f"{key}: {a} -> {b}" for key, (a, b) in changed.items()}
    if other_data := _other_data(before[1], after[1], data_folder):
        changes["data.contents"] = f"data.contents: {other_data}"
    changes |= {key: f"{changes[key]}, as it was left out" for key in left_out if key in changes}
    refused = [key for key in changes if has_role(key, FIXED) or not is_under(key, allowed)]
    if not refused:
        return list(changes.values())
    if "backend._target_" in refused:
        fix = "A run stays on its backend. Use a new run.dir."
    elif any(key.startswith("run.branch_") for key in refused):
        fix = "To continue a branch, give the same run.branch_from and run.branch_step again."
    elif any(has_role(key, FIXED) for key in refused):
        fix = "Use a new run.dir, with run.init_from to keep the weights."
    else:
        flag = shlex.quote(f"run.allow_changes=[{','.join(changes)}]")
        fix = f"Give the same again, or to continue with the change, add {flag}."
    lines = "".join(f"\n  {changes[key]}" for key in refused)
    raise UsageError(f"This run was started with other settings:{lines}\n{fix}")


def check_skips(before: dict, after: dict, made: int) -> None:
    """Listing a step that has been made would have no effect. `made` is the last of those."""
    if late := sorted(step for step in _skipped(after) - _skipped(before) if step <= made):
        raise UsageError(
            f"train.skip_steps has {late[0]}, but the run goes on from step {made}. To leave that "
            f"step out, branch with run.branch_from and run.branch_step={late[0] - 1}."
        )


def keys_left_out(folder: Path, job: Job) -> list[str]:
    """Returns the keys of `ONLY_ON_REQUEST` that the last command set, and this one doesn't.

    A group that is left out, such as `experiment`, may have set any of them.
    """
    commands = [a["command"] for a in read_attempts(folder).values() if "command" in a]
    given = _typed_keys(job.command)
    gone = _typed_keys(shlex.split(commands[-1] if commands else "")) - given
    if any("." not in key for key in gone):
        gone |= set(ONLY_ON_REQUEST) - given
    return [key for key in ONLY_ON_REQUEST if key in gone]


def checkpoints_to_keep(before: dict, job: Job) -> int:
    """Returns checkpointer.keep, which only the command line can lower for a run."""
    was, now = (config["checkpointer"]["keep"] for config in (before, job.config))
    if was <= now or "checkpointer.keep" in _typed_keys(job.command):
        return now
    log.info(f"checkpointer.keep stays {was}. To keep fewer, give it on the command line.")
    return was


def changes_scores(changes: list[str], before: dict, after: dict) -> bool:
    """Whether evaluations can't be compared across these changes, between two data records."""
    held_out = {*before["sets"], *after["sets"]} - {"train"}
    other_sets = any(_set_differs(name, before, after) for name in held_out)
    other_data = other_sets or not _extends(after.get("derived"), before.get("derived"))
    keys = (change.partition(":")[0] for change in changes)
    return bool(changes and other_data) or any(map(decides_scores, keys))


def decides_scores(key: str) -> bool:
    """Whether a key decides what an evaluation measures."""
    is_of_training = is_under(key, ["data.train", "data.contents"]) or has_role(key, FREE)
    return is_under(key, SCORING) and not is_of_training


def _typed_keys(command: list[str]) -> set[str]:
    return {found[1] for word in command if (found := re.match(r"[+~]*([\w.]+)=", word))}


def as_list(value: Any) -> list[Any]:
    """A key that takes a list also takes a single item."""
    return value if isinstance(value, list) else [value]


def _skipped(config: dict) -> set[int]:
    return set(as_list(lookup(config, "train.skip_steps", [])))


def _steering_changes(before: dict, after: dict) -> list[str]:
    """Returns the changed keys that steer training, as evaluations do under hooks=plateau."""
    cadence = ("evaluator.every", "evaluator.batch_size")
    keys = [key for key in cadence if lookup(before, key) != lookup(after, key)]
    if bool(lookup(before, "evaluator._target_")) != bool(lookup(after, "evaluator._target_")):
        keys.append("evaluator._target_")
    nodes = filter(None, [after.get("task"), *after.get("hooks", {}).values()])
    targets = (get_object(node["_target_"]) for node in nodes)
    if keys and not (lookup(after, "train.patience") or any(map(_may_steer, targets))):
        keys = []
    return [*keys, "train.skip_steps"] if _skipped(before) - _skipped(after) else keys


def _may_steer(target: Any) -> bool:
    """What a function will build isn't known yet."""
    is_called = not inspect.isclass(target) or hasattr(target, "after_evaluation")
    return is_called and getattr(target, "changes_training", True)


def _set_differs(name: str, before: dict, after: dict) -> bool:
    """A set with no fingerprint is known by a sample of its examples."""
    old, new = (record.get("samples", {}).get(name) for record in (before, after))
    return before["sets"].get(name) != after["sets"].get(name) or bool(old and new and old != new)


def _extends(new: Any, old: Any) -> bool:
    """Whether `new` has all that `old` has. A reader may since have come to record more."""
    if isinstance(new, dict) and isinstance(old, dict):
        return all(key in new and _extends(new[key], old[key]) for key in old)
    return new == old


def _shaping(config: dict, data: dict, decays: bool) -> dict[str, Any]:
    """Returns the keys that shape the results."""
    contents_known = all(found["fingerprint"] for found in data["sets"].values())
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
    return keys


def _group_orders(*configs: dict) -> list[list[str]]:
    """The first group that matches takes a parameter, so their order counts too."""
    orders = [list(lookup(config, "optimizer.groups", {})) for config in configs]
    return [[name for name in order if all(name in o for o in orders)] for order in orders]


def _other_data(before: dict, after: dict, folder: Path) -> str:
    """Says which sets differ, and which files. A file that has only moved isn't named."""
    told = []
    for name in sorted({*before["sets"], *after["sets"]}):
        was, now = before["sets"].get(name), after["sets"].get(name)
        if not (was and now):
            told.append(f"the {name} set is {'new' if now else 'gone'}")
        elif was["examples"] != now["examples"]:
            told.append(f"the {name} set had {was['examples']} examples and has {now['examples']}")
        elif _set_differs(name, before, after):
            told.append(f"the {name} set has other contents")
    old, new = before.get("files", {}), after.get("files", {})
    in_both = set(old.values()) & set(new.values())
    files = [str(folder / name) for name, found in (old | new).items() if found not in in_both]
    return "; ".join(told) + (f"\n    Changed: {listed(files)}" if told and files else "")


def _default(key: str, keys: dict[str, Any]) -> Any:
    """An argument that a config leaves out has the default in its target's signature."""
    node, _, name = key.rpartition(".")
    with suppress(KeyError, ImportError, ValueError, TypeError):
        default = inspect.signature(get_object(keys[f"{node}._target_"])).parameters[name].default
        if default is not inspect.Parameter.empty:
            return list(default) if isinstance(default, tuple) else default
    return schema_default(key)
