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
from trainkeel.base.errors import RunError, listed
from trainkeel.base.secrecy import scrub
from trainkeel.cluster.peers import Peers
from trainkeel.config.schema import Config
from trainkeel.engine.runtime import Runtime
from trainkeel.engine.saved_attributes import Entries, SavedAttributes
from trainkeel.run.checkpoints import Checkpoints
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

    def add(name: str, target: Any, value: Any) -> None:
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
        add(ATTRIBUTES, _built_from(trainer.config), changed)
    if runtime.pending_gradients and (gradients := runtime.pending_gradients.state_dict()):
        add(GRADIENTS, "", gradients)
    label = "the hooks' state"
    alike = len(peers.tally(label, wire.digest(plain), most=2)) == 1
    return [plain] if alike else peers.collect(label, plain), {ENTRY: stored} if stored else {}


def restore_hooks(trainer: "Trainer") -> None:
    """A hook that is new to the run, or of another class than before, starts afresh."""
    saved = _own_part(trainer.progress.hooks, trainer.peers)
    if len(trainer.progress.hooks) not in (0, 1, trainer.peers.size) and trainer.peers.rank == 0:
        log.warning("The hooks' state differed by rank, and all ranks now get rank 0's.")
    if entry := saved.get(ATTRIBUTES):
        _restore(trainer.attributes, _unpack_latest(trainer, entry), entry, trainer.config)
    restore_gradients(trainer)
    for hook in trainer.hooks:
        entry = saved.get(hook.name)
        if entry and entry["target"] == hook.node.target and "state_dict" in hook.methods:
            own = _unpack_latest(trainer, entry)
            trainer.activity.enter(hook.phase("load_state_dict"))
            hook.object.load_state_dict(own)
            trainer.activity.enter("start-up", trainer.activity.long_grace)


def restore_gradients(trainer: "Trainer") -> None:
    if pending := trainer.runtime.pending_gradients:
        entry = _own_part(trainer.progress.hooks, trainer.peers).get(GRADIENTS)
        pending.load_state_dict(_unpack_latest(trainer, entry) if entry else {})


def restore_for_evaluation(
    attributes: SavedAttributes,
    config: Config,
    runtime: Runtime,
    state: State,
    checkpoints: Checkpoints,
    step: int,
) -> None:
    """Gives the task and the modules the attributes that they had at that step."""
    by_rank = checkpoints.read_progress(step).get("hooks")
    if entry := _own_part(by_rank, runtime.peers).get(ATTRIBUTES):
        own = {k: v for k, v in wire.decode(entry["state"]).items() if not k.startswith("hooks.")}
        _restore(attributes, _unpack(own, runtime, state, checkpoints, step), entry, config)


def _restore(
    attributes: SavedAttributes, values: Entries, entry: dict[str, Any], config: Config
) -> None:
    now = _built_from(config)
    changed = tuple(
        owner for owner, then in entry["target"].items() if now.get(owner, then) != then
    )
    if dropped := attributes.restore(values, changed):
        log.warning(f"The config has changed, so these start afresh: {listed(dropped, 10)}.")


def _own_part(by_rank: list[dict[str, Any]] | None, peers: Peers) -> dict[str, Any]:
    return by_rank[peers.rank if len(by_rank) == peers.size else 0] if by_rank else {}


def _built_from(config: Config) -> dict[str, str]:
    """Returns a digest of each owner's config, by the prefix of its attributes' names."""
    owners = dict.fromkeys(("task.", "state."), (config.model, config.task))
    nodes = owners | {f"hooks.{name}.": (node,) for name, node in config.hooks.items()}
    return {k: wire.digest(scrub(str([n.model_dump() for n in own]))) for k, own in nodes.items()}


def _unpack_latest(trainer: "Trainer", entry: dict[str, Any]) -> Any:
    value, step = wire.decode(entry["state"]), trainer.progress.step
    return _unpack(value, trainer.runtime, trainer.state, trainer.checkpoints, step)


def _unpack(
    value: Any, runtime: Runtime, state: State, checkpoints: Checkpoints | None, step: int
) -> Any:
    arrays = runtime.arrays
    parameters = arrays.parameters(state)
    filled: dict[str, Any] = {}
    unfilled: dict[str, Any] = {}
    for path, leaf in tree.leaves(value, _children):
        if isinstance(leaf, dict):
            array = arrays.unpack_array(leaf, parameters.get(path[-1]) if path else None)
            (filled if "values" in leaf else unfilled)[leaf[ARRAY]] = array
    if unfilled and checkpoints:
        filled |= checkpoints.restore(step, {ENTRY: unfilled})[ENTRY]

    def fill(_: tree.KeyPath, leaf: Any) -> Any:
        return filled[leaf[ARRAY]] if isinstance(leaf, dict) else leaf

    return tree.map_leaves(fill, value, _children)


def _children(value: Any) -> Any:
    return None if isinstance(value, dict) and ARRAY in value else tree.children(value)
