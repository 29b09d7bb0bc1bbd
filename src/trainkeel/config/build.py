"""Building objects from the config's `_target_` nodes, after checking their arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from trainkeel.base.errors import UsageError, causes, did_you_mean
from trainkeel.base.tree import map_leaves
from trainkeel.config.keys import nodes

Node = BaseModel | dict[str, Any]


def build(key: str, node: Node, /, **offered: Any) -> Any:
    """Calls the node's target with its keys, and with those of `offered` that it takes by name."""
    return factory(key, node, **offered)()


def factory(key: str, node: Node, /, **offered: Any) -> Callable[..., Any]:
    """As `build`, but the call is left for later, and may add arguments."""
    plain = (
        node.model_dump(by_alias=True, exclude_unset=True) if hasattr(node, "model_dump") else node
    )
    plain = _for_hydra(plain)
    for name, child in nodes(plain, key):
        if "_target_" in child:
            _check_arguments(name, child)
    try:
        function = instantiate(plain, _partial_=True, _convert_="all")
    except InstantiationException as error:  # from a nested target: show what that raised
        raise error.__cause__ or error from None
    accepted = _parameters(function.func)
    return functools.partial(function, **{k: v for k, v in offered.items() if k in accepted})


def escape(value: Any) -> Any:
    """Keeps OmegaConf from reading resolved text as an interpolation again."""
    return map_leaves(lambda _, v: v.replace("${", r"\${") if isinstance(v, str) else v, value)


def _for_hydra(node: dict[str, Any]) -> dict[str, Any]:
    node = escape(node)
    for _, child in nodes(node):
        child.pop("_needs_", None)
        child.pop("_framework_", None)
    return node


def _parameters(target: Any) -> dict[str, inspect.Parameter]:
    try:
        if isinstance(target, type) and inspect.isfunction(init := target.__init__):  # type: ignore[misc]
            return dict([*inspect.signature(init).parameters.items()][1:])  # past any metaclass
        return dict(inspect.signature(target).parameters)
    except (TypeError, ValueError):  # it is written in C, and checks its own arguments
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def _check_arguments(key: str, node: dict[str, Any]) -> None:
    try:
        parameters = _parameters(get_object(node["_target_"]))
    except (ImportError, ValueError) as error:
        *_, root = causes(error)
        raise UsageError(f"Can't load {key}._target_={node['_target_']}: {root}") from None
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name, value in node.items():
        if name in parameters:
            _check_type(f"{key}.{name}", value, parameters[name].annotation)
        elif not takes_any and not name.startswith("_"):
            hint = did_you_mean(f"{key}.{name}", (f"{key}.{known}" for known in parameters))
            raise UsageError(f"Unknown key {key}.{name}. {hint}")


def _check_type(key: str, value: Any, annotation: Any) -> None:
    unchecked = annotation is inspect.Parameter.empty or isinstance(annotation, str)
    if unchecked or value is None or isinstance(value, dict) or "_target_" in repr(value):
        return
    try:
        TypeAdapter(annotation).validate_python(value)
    except PydanticUserError:  # not a plain type
        pass
    except ValidationError as error:
        wanted = error.errors()[0]["msg"].removeprefix("Input should be ")
        raise UsageError(f"{key}={value!r} isn't allowed: expected {wanted}.") from None
