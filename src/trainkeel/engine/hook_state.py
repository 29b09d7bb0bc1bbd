"""The hooks' state in a checkpoint, and the attributes that the task and the modules have changed.

Plain data and small arrays go into `Progress`, for each rank where ranks differ. Large and sharded
arrays go to the backend's store beside the task's state, and one copy of them is kept.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from trainkeel.base import attributes, tree, wire
from trainkeel.base.arrays import is_array, spans_ranks
from trainkeel.base.attributes import MISSING, SMALL_ARRAY_BYTES, Attribute, fingerprint
from trainkeel.base.errors import RunError
from trainkeel.base.secrecy import scrub
from trainkeel.cluster.activity import Activity
from trainkeel.config.schema import Config
from trainkeel.engine.hooks import Hook
from trainkeel.engine.runtime import Runtime
from trainkeel.task import State

log = logging.getLogger(__name__)

ENTRY = "_hooks"  # of the saved state
ARRAY = "__array__"  # marks a dict that stands for a framework's array
ATTRIBUTES = "(attributes)"  # beside the hooks' names


class HookState:
    def __init__(
        self, hooks: list[Hook], runtime: Runtime, activity: Activity, state: State, config: Config
    ) -> None:
        """Call it once all is built, to note the attributes as they are then."""
        self._hooks, self._runtime, self._activity = hooks, runtime, activity
        nodes = config.model, config.task, *config.hooks.values()
        self._config = wire.digest(scrub(str([node.model_dump() for node in nodes])))
        self._built_values = {name: found.value for name, found in self._find(state).items()}
        self._as_built = self._after_start = self.when_packed = self.fingerprints(state)
        self._changed_by_steps: dict[str, Any] = {}  # in the checkpoint that was restored

    def fingerprints(self, state: State) -> dict[str, Any]:
        return {name: fingerprint(found.value) for name, found in self._find(state).items()}

    def pack(self, state: State) -> tuple[list[dict[str, Any]], State]:
        """On rank 0, the plain part of each rank, or one for all. And the arrays for the store."""
        runtime, plain, stored = self._runtime, {}, {}
        own: dict[str, tuple[str, Any]] = {}
        for hook in (hook for hook in self._hooks if "state_dict" in hook.methods):
            self._activity.enter(hook.phase("state_dict"))
            own[hook.name] = hook.node.target, hook.object.state_dict()
            self._encode(own[hook.name][1], lambda _, leaf: None)  # it fails in the hook's phase
        self._activity.enter("save")
        if changed := self._changed_attributes(state):
            own[ATTRIBUTES] = self._config, changed
        parameters = runtime.arrays.parameters(state) if own else {}

        def pack_array(name: str, path: tree.KeyPath, array: Any) -> Any:
            packed = runtime.arrays.pack_array(array, parameters.get(path[-1]) if path else None)
            key = wire.digest([name, path])
            if "values" not in packed:
                stored[key] = array
            return packed | {ARRAY: key}

        for name, (target, value) in own.items():
            plain[name] = {
                "target": target,
                "state": self._encode(value, partial(pack_array, name)),
            }
        peers, label = runtime.peers, "the hooks' state"
        alike = len(peers.tally(label, wire.digest(plain), most=2)) == 1
        return [plain] if alike else peers.collect(label, plain), {ENTRY: stored} if stored else {}

    def restore(self, state: State, by_rank: list[Any], read: Callable[[State], State]) -> None:
        """`read` fills arrays from the store. A new hook, or one of a new class, starts afresh."""
        peers, by_rank = self._runtime.peers, by_rank or [{}]
        if len(by_rank) not in (1, peers.size):
            by_rank = by_rank[:1]
            if peers.rank == 0:
                log.warning("The hooks' state differed by rank, and all ranks now get rank 0's.")
        saved = by_rank[peers.rank % len(by_rank)]
        if entry := saved.get(ATTRIBUTES):
            changed = self._decode(entry["state"], state, read)
            if entry["target"] != self._config:  # a new value that the config gives takes effect
                changed = {k: v for k, v in changed.items() if v["built"] == self._built_as(k)}
            self._changed_by_steps = self._assign(state, changed)
        for hook in self._hooks:
            entry = saved.get(hook.name)
            if entry and entry["target"] == hook.node.target and "state_dict" in hook.methods:
                own = self._decode(entry["state"], state, read)
                self._activity.enter(hook.phase("load_state_dict"))
                hook.object.load_state_dict(own)
                self._activity.enter("start-up", self._activity.long_grace)

    def call_on_start(self, on_start: Callable[[], State]) -> None:
        """Where `on_start` resets an attribute that the steps had changed, it is put back."""
        saved, self._changed_by_steps = self._changed_by_steps, {}
        self._after_start = self.fingerprints(state := on_start())
        reset = {k: v for k, v in saved.items() if v["restored"] != self._after_start.get(k)}
        self._assign(state, {k: v | {"in_place": False} for k, v in reset.items()})

    def snapshot(self, state: State) -> Callable[[], None]:
        """The function puts the attributes back as they are now, to undo a step."""
        found, before, saved = self._find(state), self.fingerprints(state), {}
        values = {name: attribute.value for name, attribute in found.items()}
        for name, value in values.items():
            with suppress(TypeError):
                packed = attributes.pack(value, _is_small)
                saved[name] = tree.map_leaves(lambda _, v: getattr(v, "clone", lambda: v)(), packed)

        def put_back() -> None:
            for name, attribute in self._find(state).items():
                if name not in found:
                    delattr(*attribute)
                elif fingerprint(attribute.value) != before[name]:
                    if name in saved and fingerprint(values[name]) != before[name]:
                        attributes.unpack(saved[name], into=values[name])
                    setattr(*attribute, values[name])

        return put_back

    def _roots(self, state: State) -> dict[str, Any]:
        modules = {f"state.{k}": v for k, v in state.items() if attributes.is_torch_module(v)}
        return modules | {hook.name: hook.object for hook in self._hooks}

    def _find(self, state: State) -> dict[str, Attribute]:
        return attributes.find(self._roots(state))

    def _built_as(self, name: str) -> str | None:
        mark = self._as_built.get(name)
        return mark if isinstance(mark, str) else None

    def _changed_attributes(self, state: State) -> dict[str, Any]:
        # A hook with no state_dict may keep large arrays, such as an average of the weights.
        stateless = {id(h.object) for h in self._hooks[1:] if "state_dict" not in h.methods}
        weights = set(map(_address, self._runtime.arrays.parameters(state).values()))
        changed: dict[str, Any] = {}
        found, incomplete = self._find(state), set()
        self.when_packed = {name: fingerprint(each.value) for name, each in found.items()}
        for name, now in self.when_packed.items():
            owner, value = found[name].owner, found[name].value
            if now == self._as_built.get(name) == self._after_start.get(name):
                continue
            try:
                packed = attributes.pack(value, partial(_can_save, weights, id(owner) in stateless))
            except TypeError:
                incomplete.add(id(owner))
                continue
            changed[name] = {
                "class": type(owner).__name__,
                "value": packed,
                "built": self._built_as(name),
                "in_place": value is self._built_values.get(name, MISSING),
                "by_steps": now != self._after_start.get(name),
            }

        def describes_unsaved(name: str) -> bool:
            """Such as a flag that says a file is open, or the length of a module's large cache."""
            is_flag = isinstance(found[name].value, bool)
            owner = found[name].owner
            return id(owner) in incomplete and (is_flag or attributes.is_torch_module(owner))

        return {name: entry for name, entry in changed.items() if not describes_unsaved(name)}

    def _assign(self, state: State, changed: dict[str, Any]) -> dict[str, Any]:
        """Returns the entries that steps had changed, each with its restored fingerprint."""
        objects, by_steps = attributes.find_objects(self._roots(state)), {}
        for name, entry in changed.items():
            path, _, key = name.rpartition(".")
            restored = MISSING  # an object that `on_start` makes gets its attributes afterwards
            if type(owner := objects.get(path)).__name__ == entry["class"] and _is_mutable(owner):
                into = Attribute(owner, key).value if entry["in_place"] else None
                restored = attributes.unpack(entry["value"], into)
                if restored is not into or not entry["in_place"]:
                    setattr(owner, key, restored)
            if entry["by_steps"]:
                by_steps[name] = entry | {"restored": fingerprint(restored)}
        return by_steps

    def _encode(self, value: Any, pack_array: Callable[[tree.KeyPath, Any], Any]) -> bytes:
        def pack(path: tree.KeyPath, leaf: Any) -> Any:
            is_frameworks = is_array(leaf) and not isinstance(leaf, np.ndarray | np.generic)
            return pack_array(path, leaf) if is_frameworks else leaf

        try:
            return wire.encode(tree.map_leaves(pack, value))
        except TypeError as error:
            raise RunError(f"its state can't be saved: {error}") from None

    def _decode(self, content: bytes, state: State, read: Callable[[State], State]) -> Any:
        value, parameters = wire.decode(content), self._runtime.arrays.parameters(state)
        arrays: dict[str, Any] = {}
        unfilled: dict[str, Any] = {}
        for path, leaf in tree.leaves(value, _children):
            if isinstance(leaf, dict):
                array = self._runtime.arrays.unpack_array(
                    leaf, parameters.get(path[-1]) if path else None
                )
                (arrays if "values" in leaf else unfilled)[leaf[ARRAY]] = array
        if unfilled:
            arrays |= read({ENTRY: unfilled})[ENTRY]
        return tree.map_leaves(
            lambda _, leaf: arrays[leaf[ARRAY]] if isinstance(leaf, dict) else leaf,
            value,
            _children,
        )


def _children(value: Any) -> Any:
    return None if isinstance(value, dict) and ARRAY in value else tree.children(value)


def _is_mutable(owner: Any) -> bool:
    return not getattr(getattr(owner, "__dataclass_params__", None), "frozen", False)


def _is_small(array: Any) -> bool:
    return _can_save(set(), False, array)


def _can_save(weights: set[int], large_too: bool, array: Any) -> bool:
    """The state has the model's own arrays, and a tracer or a donated array has no values."""
    is_parameter = getattr(array, "requires_grad", False) and array.is_leaf
    if is_parameter or hasattr(array, "_trace") or getattr(array, "is_deleted", bool)():
        return False
    if getattr(array, "is_sparse", False) or not hasattr(array, "device"):
        return False
    is_small = array.nbytes <= SMALL_ARRAY_BYTES and not hasattr(array, "device_mesh")
    return (large_too or is_small) and _address(array) not in weights


def _address(array: Any) -> int:
    is_dense_tensor = hasattr(array, "data_ptr") and not (spans_ranks(array) or array.is_sparse)
    return array.data_ptr() if is_dense_tensor else id(array)
