"""Which attributes of the task, the hooks and the modules a checkpoint holds, and restoring them.

One is saved if it has changed since it was built. An object with a `state_dict` that isn't in the
state, such as a hook's copy of the model, counts as one attribute.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from trainkeel.base import attributes, tree
from trainkeel.base.arrays import is_array
from trainkeel.base.attributes import MISSING, SMALL_ARRAY_BYTES, Attribute, address, fingerprint
from trainkeel.engine.hooks import Hook
from trainkeel.task import State

STATE_DICT = "state_dict()"
Entries = dict[str, dict[str, Any]]  # by the attribute's name


class StateDict(Attribute):
    @property
    def value(self) -> Any:
        return self.owner.state_dict()


class SavedAttributes:
    def __init__(self, hooks: list[Hook], state: Callable[[], State]) -> None:
        """Call it once all is built, to note the attributes as they are then."""
        self._hooks, self._state = hooks, state
        self._built_values = {name: found.value for name, found in self._find().items()}
        self._as_built = self._after_start = self.when_packed = self.fingerprints()
        self._first_change: dict[str, Any] = {}  # the first fingerprint seen after the built one
        self._idle: set[str] = set()  # those that some step has been seen to leave alone
        self._changed_by_steps: Entries = {}  # in the checkpoint that was restored

    def fingerprints(self) -> dict[str, Any]:
        return {name: fingerprint(found.value) for name, found in self._find().items()}

    @contextmanager
    def watching_step(self) -> Iterator[list[str]]:
        """Afterwards the list names those that the step has changed."""
        before, changed = self.fingerprints(), list[str]()
        yield changed
        after = self.fingerprints()
        changed += [name for name in after if after[name] != before.get(name)]
        self._idle |= after.keys() - changed
        self._note_first_changes(after)

    def pack(self, weights: dict[str, Any]) -> Entries:
        """Returns plain data, with the framework's arrays as leaves."""
        found, in_state = self._find(), set(map(address, weights.values()))
        self.when_packed = {name: fingerprint(each.value) for name, each in found.items()}
        # A hook with no state_dict may keep large arrays, such as an average of the weights.
        stateless = {id(h.object) for h in self._hooks[1:] if "state_dict" not in h.methods}
        entries, have_caches = {}, set()
        for name, now in self.when_packed.items():
            built, by_steps = self._as_built.get(name), now != self._after_start.get(name)
            if now == built and not by_steps:
                continue
            owner, value, is_whole = found[name].owner, found[name].value, STATE_DICT in name
            set_once = built in (None, fingerprint(None)) and now == self._first_change.get(name)
            if is_whole and not built and (set_once or not by_steps):
                continue  # whatever made it will make it again
            if isinstance(value, bool) and not by_steps:
                continue  # on_start has noted something that it did to this process
            if is_whole:  # the state has those of its tensors that are the model's own
                value = {k: v for k, v in value.items() if address(v) not in in_state}
            can_save = partial(_can_save, in_state, is_whole or id(owner) in stateless)
            try:
                entries[name] = {
                    "class": type(owner).__name__,
                    "value": attributes.pack(value, can_save),
                    "built": built if isinstance(built, str) else None,
                    "in_place": value is self._built_values.get(name, MISSING),
                    "by_steps": by_steps,
                    "set_once": set_once,
                }
            except TypeError:
                if by_steps and name in self._idle and not is_whole:
                    have_caches.add(id(owner))
        self._note_first_changes(self.when_packed)

        def describes_cache(name: str) -> bool:
            """Such as a flag that says a file is open, or the length of a layer's large table."""
            owner, is_flag = found[name].owner, isinstance(found[name].value, bool)
            may = is_flag or (attributes.is_torch_module(owner) and STATE_DICT not in name)
            return may and id(owner) in have_caches and name in self._idle

        return {name: entry for name, entry in entries.items() if not describes_cache(name)}

    def restore(self, entries: Entries, changed_owners: tuple[str, ...]) -> list[str]:
        """Returns those that are left as built, so that their owner's new config takes effect."""

        def follows_config(name: str) -> bool:
            built, then = self._as_built.get(name), entries[name]["built"]
            return entries[name]["set_once"] or (isinstance(built, str) and built != then)

        dropped = [k for k in entries if k.startswith(changed_owners) and follows_config(k)]
        entries = {name: entry for name, entry in entries.items() if name not in dropped}
        self._assign(entries)
        restored = self.fingerprints() if entries else {}
        self._changed_by_steps = {
            k: entry | {"in_place": False, "restored": restored.get(k, MISSING)}
            for k, entry in entries.items()
            if entry["by_steps"]
        }
        return dropped

    def reset_scalars(self) -> None:
        """A checkpoint has no entry for an attribute that was still as built."""
        for name, (owner, key) in self._find().items():
            built = self._built_values.get(name)
            is_by_steps = fingerprint(Attribute(owner, key).value) != self._after_start.get(name)
            if isinstance(built, int | float | str) and is_by_steps:
                setattr(owner, key, built)

    def after_on_start(self) -> list[str]:
        """Restores what `on_start` has made anew. Returns the objects that nothing has made."""
        saved, self._changed_by_steps = self._changed_by_steps, {}
        self._after_start = now = self.fingerprints()
        self._assign({k: entry for k, entry in saved.items() if entry["restored"] != now.get(k)})
        lost = [name for name in saved if STATE_DICT in name and name not in now]
        return [name.removesuffix(f".{STATE_DICT}") for name in lost]

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that puts the attributes back as they are now, to undo a step."""
        found, before, copies = self._find(), self.fingerprints(), {}
        values = {name: attribute.value for name, attribute in found.items()}
        for name, value in values.items():
            is_updated = STATE_DICT in name and before[name] != self._as_built.get(name)
            with suppress(TypeError):
                packed = attributes.pack(value, partial(_can_save, set(), is_updated))
                copies[name] = tree.map_leaves(_cloned, packed)

        def put_back() -> None:
            for name, (owner, key) in self._find().items():
                if name not in found and key != STATE_DICT:
                    delattr(owner, key)
            for name, attribute in found.items():
                if fingerprint(attribute.value) == before[name]:
                    continue
                if STATE_DICT in name and name in copies:
                    attribute.owner.load_state_dict(attributes.unpack(copies[name]))
                elif STATE_DICT not in name:
                    if name in copies and fingerprint(values[name]) != before[name]:
                        attributes.unpack(copies[name], into=values[name])
                    setattr(attribute.owner, attribute.key, values[name])

        return put_back

    def _objects(self) -> dict[str, Any]:
        modules = {
            f"state.{k}": v for k, v in self._state().items() if attributes.is_torch_module(v)
        }
        return attributes.find_objects(modules | {hook.name: hook.object for hook in self._hooks})

    def _find(self) -> dict[str, Attribute]:
        objects, entries = self._objects(), self._state().values()
        found = attributes.find(objects)
        known = [*entries, *(getattr(entry, "optimizer", None) for entry in entries)]
        known += [hook.object for hook in self._hooks]
        known += [each for name, each in objects.items() if name.startswith("state.")]
        seen = set(map(id, known))
        for name, attribute in list(found.items()):
            value = attribute.value
            if hasattr(type(value), "load_state_dict") and id(value) not in seen:
                seen.add(id(value))
                found[f"{name}.{STATE_DICT}"] = StateDict(value, STATE_DICT)
        return found

    def _note_first_changes(self, now: dict[str, Any]) -> None:
        changed = {name: mark for name, mark in now.items() if mark != self._as_built.get(name)}
        self._first_change = changed | self._first_change

    def _assign(self, entries: Entries) -> None:
        objects, found = self._objects(), self._find()
        for name, entry in entries.items():
            path, _, key = name.rpartition(".")
            owner: Any = found[name].owner if name in found else objects.get(path)
            is_frozen = getattr(getattr(owner, "__dataclass_params__", None), "frozen", False)
            if type(owner).__name__ != entry["class"] or is_frozen:
                continue
            if key == STATE_DICT:
                owner.load_state_dict(owner.state_dict() | attributes.unpack(entry["value"]))
                continue
            current = Attribute(owner, key).value
            fills = entry["in_place"] or isinstance(current, defaultdict)  # it has the factory
            setattr(owner, key, attributes.unpack(entry["value"], current if fills else None))


def _cloned(_: Any, leaf: Any) -> Any:
    """A step may write to a tensor, but never to one of JAX's arrays."""
    return leaf.detach().clone() if is_array(leaf) and hasattr(leaf, "detach") else leaf


def _can_save(in_state: set[int], large_too: bool, array: Any) -> bool:
    """The state has the model's own arrays, and a tracer or a donated array has no values."""
    is_parameter = getattr(array, "requires_grad", False) and array.is_leaf
    if is_parameter or hasattr(array, "_trace") or getattr(array, "is_deleted", bool)():
        return False
    if getattr(array, "is_sparse", False) or not hasattr(array, "device"):
        return False
    is_small = array.nbytes <= SMALL_ARRAY_BYTES and not hasattr(array, "device_mesh")
    return (large_too or is_small) and address(array) not in in_state
