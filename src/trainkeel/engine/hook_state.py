"""The hooks' state in a checkpoint, with the attributes that the task and the modules have changed.

Plain data and small arrays go into `Progress`, for each rank where ranks differ. Large and sharded
arrays go to the backend's store beside the task's state, and one copy of them is kept.
"""

import logging
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from trainkeel.base import tree, wire
from trainkeel.base.arrays import is_array
from trainkeel.base.errors import RunError
from trainkeel.base.secrecy import scrub
from trainkeel.task import State

if TYPE_CHECKING:
    from trainkeel.engine.trainer import Trainer

log = logging.getLogger(__name__)

ENTRY = "_hooks"  # of the saved state
ARRAY = "__array__"  # marks a dict that stands for a framework's array
ATTRIBUTES, GRADIENTS = "(attributes)", "(gradients)"  # beside the hooks' names


def pack_hooks(trainer: "Trainer") -> tuple[list[dict[str, Any]], State]:
    """Returns on rank 0 the plain part of each rank, or one for all; and the store's arrays."""
    runtime, peers, plain, stored = trainer.runtime, trainer.peers, {}, {}
    parameters = runtime.arrays.parameters(trainer.state)

    def pack_leaf(name: str, path: tree.KeyPath, leaf: Any) -> Any:
        if not is_array(leaf) or isinstance(leaf, np.ndarray | np.generic):
            return leaf
        packed = runtime.arrays.pack_array(leaf, parameters.get(path[-1]) if path else None)
        key = wire.digest([name, path])
        if "values" not in packed:
            stored[key] = leaf
        return packed | {ARRAY: key}

    def add(name: str, target: str, value: Any) -> None:
        packed = tree.map_leaves(partial(pack_leaf, name), value)
        try:
            plain[name] = {"target": target, "state": wire.encode(packed)}
        except TypeError as error:
            raise RunError(f"its state can't be saved: {error}") from None

    for hook in (hook for hook in trainer.hooks if "state_dict" in hook.methods):
        trainer.activity.enter(hook.phase("state_dict"))
        add(hook.name, hook.node.target, hook.object.state_dict())
    trainer.activity.enter("save")
    if changed := trainer.attributes.pack(parameters):
        add(ATTRIBUTES, _built_from(trainer), changed)
    if runtime.pending_gradients and (gradients := runtime.pending_gradients.state_dict()):
        add(GRADIENTS, "", gradients)
    label = "the hooks' state"
    alike = len(peers.tally(label, wire.digest(plain), most=2)) == 1
    return [plain] if alike else peers.collect(label, plain), {ENTRY: stored} if stored else {}


def restore_hooks(trainer: "Trainer") -> None:
    """A hook that is new to the run, or of another class than before, starts afresh."""
    saved = _own_part(trainer)
    if len(trainer.progress.hooks) not in (0, 1, trainer.peers.size) and trainer.peers.rank == 0:
        log.warning("The hooks' state differed by rank, and all ranks now get rank 0's.")
    if entry := saved.get(ATTRIBUTES):
        trainer.attributes.restore(_unpack(trainer, entry), entry["target"] != _built_from(trainer))
    restore_gradients(trainer)
    for hook in trainer.hooks:
        entry = saved.get(hook.name)
        if entry and entry["target"] == hook.node.target and "state_dict" in hook.methods:
            own = _unpack(trainer, entry)
            trainer.activity.enter(hook.phase("load_state_dict"))
            hook.object.load_state_dict(own)
            trainer.activity.enter("start-up", trainer.activity.long_grace)


def restore_gradients(trainer: "Trainer") -> None:
    if pending := trainer.runtime.pending_gradients:
        entry = _own_part(trainer).get(GRADIENTS)
        pending.load_state_dict(_unpack(trainer, entry) if entry else {})


def _own_part(trainer: "Trainer") -> dict[str, Any]:
    by_rank = trainer.progress.hooks or [{}]
    return by_rank[trainer.peers.rank if len(by_rank) == trainer.peers.size else 0]


def _built_from(trainer: "Trainer") -> str:
    nodes = trainer.config.model, trainer.config.task, *trainer.config.hooks.values()
    return wire.digest(scrub(str([node.model_dump() for node in nodes])))


def _unpack(trainer: "Trainer", entry: dict[str, Any]) -> Any:
    value, arrays = wire.decode(entry["state"]), trainer.runtime.arrays
    parameters = arrays.parameters(trainer.state)
    filled: dict[str, Any] = {}
    unfilled: dict[str, Any] = {}
    for path, leaf in tree.leaves(value, _children):
        if isinstance(leaf, dict):
            array = arrays.unpack_array(leaf, parameters.get(path[-1]) if path else None)
            (filled if "values" in leaf else unfilled)[leaf[ARRAY]] = array
    if unfilled and trainer.checkpoints:
        filled |= trainer.checkpoints.restore(trainer.progress.step, {ENTRY: unfilled})[ENTRY]

    def fill(_: tree.KeyPath, leaf: Any) -> Any:
        return filled[leaf[ARRAY]] if isinstance(leaf, dict) else leaf

    return tree.map_leaves(fill, value, _children)


def _children(value: Any) -> Any:
    return None if isinstance(value, dict) and ARRAY in value else tree.children(value)
