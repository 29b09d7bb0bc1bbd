"""Building objects from the config's `_target_` nodes, after checking their arguments."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hydra.utils import get_object, instantiate
from omegaconf import OmegaConf
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from trainkeel.base.errors import BadKey, UsageError, causes, did_you_mean
from trainkeel.base.tree import children, leaves, map_leaves
from trainkeel.config.keys import DIRECTIVES
from trainkeel.config.secrets import reveal

Node = BaseModel | dict[str, Any]

FROM_THE_BACKEND = ("rngs", "schedule")  # what JAX's tasks add when they call a factory


def build(key: str, node: Node, /, **offered: Any) -> Any:
    """Calls the node's target with its keys, and with those of `offered` that it takes by name."""
    return _outermost(key, node, offered, partial=False)()


def factory(key: str, node: Node, /, **offered: Any) -> "Factory":
    """As `build`, but the call is left for later, and may add arguments."""
    return _outermost(key, node, offered, partial=True)


def escape(value: Any) -> Any:
    """Keeps OmegaConf from reading resolved text as an interpolation again."""
    return map_leaves(lambda _, v: v.replace("${", r"\${") if isinstance(v, str) else v, value)


class Factory(functools.partial):
    """Each call builds the nested targets anew, so they share nothing and follow its seed."""

    key: str
    takes: frozenset[str]  # the names of the target's parameters
    as_omegaconf = False

    def __call__(self, /, *args: Any, **given: Any) -> Any:
        for name in FROM_THE_BACKEND:
            if name in given and name in self.keywords:
                raise _set_by_us(f"{self.key}.{name}")
        rngs = given.get("rngs")
        own = {name: value for name, value in self.keywords.items() if name not in given}
        nests = any(isinstance(leaf, _Nested) for _, leaf in leaves([self.args, own]))
        if nests and "rngs" not in self.takes:  # such as nnx.Sequential
            given.pop("rngs", None)
        return self.call(args, given, rngs)

    def call(self, args: tuple[Any, ...], given: dict[str, Any], rngs: Any) -> Any:
        args = (*(self._fresh(value, rngs) for value in self.args), *args)
        given = {
            k: self._fresh(v, rngs) for k, v in self.keywords.items() if k not in given
        } | given
        try:
            return self.func(*args, **given)
        except TypeError:
            self._check_call(args, given)
            raise

    def _fresh(self, value: Any, rngs: Any) -> Any:
        """Lists and dicts are copied too, since a target may change them."""

        def make(_: Any, leaf: Any) -> Any:
            return leaf.make(rngs) if isinstance(leaf, _Nested) else leaf

        value = map_leaves(make, value, _plain_children)
        if self.as_omegaconf and _plain_children(value) is not None:
            return OmegaConf.create(escape(value), flags={"allow_objects": True})
        return value

    def _check_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Tells arguments that don't fit the target from a TypeError inside it."""
        target = self.func.func  # type: ignore[attr-defined]
        try:
            _signature(target).bind(*args, **kwargs)
        except TypeError as error:
            name = getattr(target, "__name__", target)
            raise BadKey(
                f"Can't call {name} with the keys under {self.key}: {error}. "
                f"Add a key with +{self.key}.NAME=VALUE, or drop one with ~{self.key}.NAME.",
                f"{self.key}._target_",
            ) from None


@dataclass(frozen=True)
class _Nested:
    """Stands for an argument that is yet to be built."""

    factory: Factory

    def make(self, rngs: Any) -> Any:
        wanted = "rngs" in self.factory.takes and "rngs" not in self.factory.keywords
        return self.factory.call((), {"rngs": rngs} if wanted and rngs is not None else {}, rngs)


def _outermost(key: str, node: Node, offered: dict[str, Any], partial: bool) -> Factory:
    if isinstance(node, BaseModel):
        node = node.model_dump(by_alias=True, exclude_unset=True)
    made = _prepare(key, node)
    if node.get("_partial_", partial) != partial:
        caller = "the task" if partial else "trainkeel"
        raise UsageError(f"{key}._partial_ can't apply, as {caller} calls {key}. Leave it out.")
    for name in offered.keys() & made.takes:
        if name in node and node[name] not in (None, offered[name]):
            raise _set_by_us(f"{key}.{name}")
        made.keywords[name] = offered[name]
    return made


def _prepare(key: str, node: dict[str, Any]) -> Factory:
    """Checks the node and all below it, and builds nothing."""
    _check_directives(key, node)
    try:
        parameters = _signature(get_object(node["_target_"])).parameters
    except (ImportError, ValueError) as error:
        root = error.__cause__ or error
        if isinstance(root, ModuleNotFoundError) and root.name == node["_target_"]:
            *_, root = causes(error)  # the module is there, and lacks that attribute
        message = f"Can't load {key}._target_={node['_target_']}: {root}"
        raise BadKey(message, f"{key}._target_") from root
    args = node.get("_args_", [])
    keywords = {name: value for name, value in node.items() if name not in DIRECTIVES}
    keywords = _checked_arguments(key, keywords, parameters)
    if node.get("_recursive_", True):
        args, keywords = _with_nested(f"{key}._args_", args), _with_nested(key, keywords)
    target = instantiate({"_target_": node["_target_"]}, _partial_=True)  # Hydra refuses some
    made = Factory(target, *reveal(args), **reveal(keywords))
    made.key, made.takes = key, frozenset(parameters)
    made.as_omegaconf = node.get("_convert_") == "none"
    return made


def _with_nested(key: str, value: Any) -> Any:
    def is_target(branch: Any) -> bool:
        return isinstance(branch, dict) and "_target_" in branch

    def prepare(path: tuple[Any, ...], leaf: Any) -> Any:
        if not is_target(leaf):
            return leaf
        made = _prepare(".".join([key, *map(str, path)]), leaf)
        return made if leaf.get("_partial_") else _Nested(made)

    return map_leaves(prepare, value, lambda v: None if is_target(v) else children(v))


def _plain_children(value: Any) -> Mapping[Any, Any] | None:
    return children(value) if type(value) in (dict, list) else None


def _set_by_us(key: str) -> UsageError:
    return BadKey(f"{key} can't be set, since trainkeel supplies it. Leave it out.", key)


def _signature(target: Any) -> inspect.Signature:
    try:
        if isinstance(target, type) and inspect.isfunction(init := target.__init__):  # type: ignore[misc]
            return inspect.signature(functools.partial(init, None))  # past any metaclass
        return inspect.signature(target)
    except (TypeError, ValueError):  # it is written in C, and checks its own arguments
        return inspect.signature(lambda *args, **kwargs: None)


def _check_directives(key: str, node: dict[str, Any]) -> None:
    for name, kind in DIRECTIVES.items():
        if name in node and not isinstance(node[name], kind):
            raise UsageError(
                f"{key}.{name}={node[name]!r} isn't allowed: expected a {kind.__name__}."
            )
    if node.get("_convert_", "all") not in ("all", "object", "partial", "none"):
        raise UsageError(f"{key}._convert_ must be all, object, partial or none.")


def _checked_arguments(
    key: str, keywords: dict[str, Any], parameters: Mapping[str, inspect.Parameter]
) -> dict[str, Any]:
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    checked = dict(keywords)
    for name, value in keywords.items():
        if name in parameters:
            checked[name] = _checked_type(f"{key}.{name}", value, parameters[name].annotation)
        elif not takes_any:
            hint = did_you_mean(f"{key}.{name}", (f"{key}.{known}" for known in parameters))
            raise BadKey(f"Unknown key {key}.{name}. {hint}", f"{key}.{name}")
    return checked


def _checked_type(key: str, value: Any, annotation: Any) -> Any:
    """The value as it was given, except that 1e4 becomes an integer where one is wanted."""
    unchecked = annotation is inspect.Parameter.empty or isinstance(annotation, str)
    if unchecked or value is None or isinstance(value, dict) or "_target_" in repr(value):
        return value
    try:
        valid = TypeAdapter(annotation).validate_python(reveal(value))
    except PydanticUserError:  # not a plain type
        return value
    except ValidationError as error:
        wanted = error.errors()[0]["msg"].removeprefix("Input should be ")
        raise BadKey(f"{key}={value!r} isn't allowed: expected {wanted}.", key) from None
    return valid if type(value) is float and type(valid) is int else value
