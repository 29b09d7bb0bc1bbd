"""Which changes a run accepts when it continues."""

import shlex
from collections.abc import Iterable
from typing import Any

from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.config.check import flatten

# Cadence, logging, compilation and placement. Any key not listed is taken to shape results.
FREE = (
    *("run.dir", "run.allow_changes", "run.remote", "run.remote_timeout", "vars"),
    *("checkpointer", "metric_writer", "data_readiness", "stats", "logger", "cluster"),
    *("evaluator._target_", "evaluator.every", "evaluator.save_every", "evaluator.batch_size"),
    *(
        "evaluator.predictions",
        "backend.compile_cache",
        "backend.tpu_pod",
        "backend.steps_per_call",
        "data.workers",
    ),
    *("train.log_every", "train.compile", "train.microbatches", "train.deterministic"),
    *("train.time_limit", "train.check_nans", "train.profile"),
)
# The saved state would make no sense under another value.
FIXED = ("backend._target_", "optimizer._target_")


def check_changes(
    before: tuple[dict, dict], after: tuple[dict, dict], allowed: list[str] | str, decays: bool
) -> list[str]:
    """Refuses changes that weren't allowed, and describes those that were.

    `before` and `after` are each a config and a data record.
    """
    allowed = [allowed] if isinstance(allowed, str) else allowed
    old, new = _shaping(*before, decays), _shaping(*after, decays)
    known = {*flatten(before[0]), *flatten(after[0]), *old, *new}
    for name in allowed:
        if not any(_under(key, [name]) for key in known):
            raise UsageError(f"run.allow_changes has no key {name}. {did_you_mean(name, known)}")
    changes = {
        key: f"{key}: {old.get(key)} -> {new.get(key)}"
        for key in sorted({*old, *new})
        if old.get(key) != new.get(key)
    }
    refused = [key for key in changes if key in FIXED or not _under(key, allowed)]
    if not refused:
        return list(changes.values())
    if "backend._target_" in refused:
        mend = "A run stays on its backend. Use a new run.dir."
    elif any(key in FIXED for key in refused):
        mend = "Use a new run.dir, with run.init_from to keep the weights."
    else:
        flag = shlex.quote(f"run.allow_changes=[{','.join(changes)}]")
        mend = f"To continue with the change, add {flag}. Or use a new run.dir."
    lines = "".join(f"\n  {changes[key]}" for key in refused)
    raise UsageError(f"This run was started with other settings:{lines}\n{mend}")


def _shaping(config: dict, data: dict, decays: bool) -> dict[str, Any]:
    keys = {
        key: value
        for key, value in flatten(config).items()
        if not _under(key, FREE) and "._needs_" not in key and "._framework_" not in key
    }
    if keys.get("train.epochs") or not decays:
        keys.pop("train.steps", None)
    if not decays:
        keys.pop("train.epochs", None)
    sets = data["sets"]
    if all(found["fingerprint"] for found in sets.values()):
        for key in ("data.path", "data.eval_path"):  # the contents are known, so the files may move
            keys.pop(key, None)
    keys["data.contents"] = ", ".join(
        f"{name} {found['examples']} examples {found['fingerprint'] or ''}".strip()
        for name, found in sorted(sets.items())
    )
    return keys


def _under(key: str, names: Iterable[str]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)
