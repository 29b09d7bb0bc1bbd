"""Hooks' state in a checkpoint.

Plain data and small arrays go into `Progress`, for each rank where ranks differ. Large and sharded
arrays go to the backend's store beside the task's state, and one copy of them is kept.
"""

import logging
from functools import partial
from typing import Any

import numpy as np

from trainkeel.base import tree, wire
from trainkeel.base.arrays import is_array
from trainkeel.base.errors import RunError
from trainkeel.engine.hook_specs import Hook
from trainkeel.engine.stepper import Stepper
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.task import State

log = logging.getLogger(__name__)

ENTRY = "_hooks"  # of the saved state
ARRAY = "__array__"  # marks a dict that stands for a framework's array


def pack_hooks(hooks: list[Hook], stepper: Stepper) -> tuple[list[dict[str, Any]], State]:
    """On rank 0, the plain part of each rank, or one for all. And the arrays for the store."""
    if not (stateful := [hook for hook in hooks if "state_dict" in hook.methods]):
        return [], {}
    runtime, plain, stored = stepper.runtime, {}, {}
    parameters = runtime.parameters(stepper.state)

    def pack(name: str, path: tree.KeyPath, leaf: Any) -> Any:
        if not is_array(leaf) or isinstance(leaf, np.ndarray | np.generic):
            return leaf
        packed = runtime.pack_array(leaf, parameters.get(path[-1]) if path else None)
        key = wire.digest([name, path])
        if "values" not in packed:
            stored[key] = leaf
        return packed | {ARRAY: key}

    for hook in stateful:
        stepper.activity.enter(hook.phase("state_dict"))
        state = tree.map_leaves(partial(pack, hook.name), hook.object.state_dict())
        try:
            plain[hook.name] = {"target": hook.node.target, "state": wire.encode(state)}
        except TypeError as error:
            raise RunError(f"its state can't be saved: {error}") from None
    stepper.activity.enter("save")
    peers, label = runtime.peers, "the hooks' state"
    alike = len(peers.tally(label, wire.digest(plain), most=2)) == 1
    return [plain] if alike else peers.collect(label, plain), {ENTRY: stored} if stored else {}


def restore_hooks(hooks: list[Hook], stepper: Stepper, checkpoints: Checkpoints) -> None:
    """A hook that is new to the run, or of another class than before, starts afresh."""
    progress, runtime, peers = stepper.progress, stepper.runtime, stepper.runtime.peers
    if progress.stopped_by not in [hook.identity for hook in hooks]:
        progress.stopped_by = None  # the hook that stopped the run has been changed or removed
    by_rank = progress.hooks or [{}]
    if len(by_rank) not in (1, peers.size):
        by_rank = by_rank[:1]
        if peers.rank == 0:
            log.warning("The hooks' state differed by rank, and all ranks now get rank 0's.")
    saved, parameters = by_rank[peers.rank % len(by_rank)], runtime.parameters(stepper.state)

    for hook in hooks:
        entry = saved.get(hook.name)
        if not entry or entry["target"] != hook.node.target or "state_dict" not in hook.methods:
            continue
        state = wire.decode(entry["state"])
        arrays: dict[str, Any] = {}
        unfilled: dict[str, Any] = {}
        for path, leaf in tree.leaves(state, _children):
            if isinstance(leaf, dict):
                array = runtime.unpack_array(leaf, parameters.get(path[-1]) if path else None)
                (arrays if "values" in leaf else unfilled)[leaf[ARRAY]] = array
        if unfilled:
            arrays |= checkpoints.restore(progress.step, {ENTRY: unfilled})[ENTRY]
        stepper.activity.enter(hook.phase("load_state_dict"))
        hook.object.load_state_dict(tree.map_leaves(partial(_array_for, arrays), state, _children))
        stepper.activity.enter("start-up", stepper.activity.long_grace)


def _children(value: Any) -> Any:
    return None if isinstance(value, dict) and ARRAY in value else tree.children(value)


def _array_for(arrays: dict[str, Any], path: tree.KeyPath, leaf: Any) -> Any:
    return arrays[leaf[ARRAY]] if isinstance(leaf, dict) else leaf
