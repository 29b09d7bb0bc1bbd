"""Everything that can be found wrong with a config before a framework is imported."""

import difflib
import importlib.util
import re
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError, create_model

from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.base.tree import children, dotted, leaves
from trainkeel.config.keys import DIRECTIVES, flatten, has_role, is_under, lookup, nodes
from trainkeel.config.schema import TRAINING, Closed, Config
from trainkeel.config.secrets import holds_secret

C = TypeVar("C", bound=Config)
M = TypeVar("M", bound=BaseModel)

# A password may hold slashes, as AWS's keys do. Digits before the first one are a port.
_CREDENTIAL = re.compile(r"://[^/:,$]*:(?!\d+[/,]).*@|\?")


def check(config: dict[str, Any], schema: type[C]) -> C:
    """Where a count is written as 1e4, it also becomes an integer in `config`."""
    _check_spelling(config)
    checked = _validate(config, schema)
    for key, node in nodes(config):
        _check_node(key, node, checked.backend.framework)
    refuse_credentials(checked.run.remote)
    _check_secrets(config)
    if checked.run.branch_step is not None and not checked.run.branch_from:
        raise UsageError("run.branch_step needs a run to branch from. Add run.branch_from=DIR.")
    train = checked.train
    if train.steps is None and train.epochs is None:
        raise UsageError("Set train.steps or train.epochs.")
    if isinstance(train.microbatches, int) and train.microbatches > train.batch_size:
        raise UsageError(
            f"train.microbatches={train.microbatches} is more than "
            f"train.batch_size={train.batch_size}. Lower it."
        )
    if train.patience and not (checked.evaluator.target and checked.evaluator.every):
        raise UsageError("train.patience counts evaluations: set an evaluator and evaluator.every.")
    return checked


def check_part(key: str, node: Any, schema: type[M]) -> M:
    """Checks the node under `key` on its own."""
    fields: Any = {key: (schema, ...)}
    return getattr(_validate({key: node}, create_model("Part", __base__=Closed, **fields)), key)


def _validate(config: dict[str, Any], schema: type[M]) -> M:
    try:
        return schema.model_validate(config)
    except ValidationError as error:
        if _convert_to_int(error, config):
            return _validate(config, schema)
        raise UsageError(_explain(error, config, schema)) from None


def refuse_credentials(url: str | None) -> None:
    if _CREDENTIAL.search(url or ""):
        raise UsageError(
            "run.remote holds a password or a query, which would be saved with the config. "
            "Give credentials in the environment instead."
        )


def _convert_to_int(error: ValidationError, config: dict[str, Any]) -> bool:
    for problem in error.errors():
        value = problem["input"]
        if problem["type"] == "int_type" and isinstance(value, float) and value.is_integer():
            node: Any = config
            for part in problem["loc"]:  # some parts name a union's member, and are no keys
                if part in (children(node) or ()):
                    parent, name, node = node, part, node[part]
            parent[name] = int(value)
            return True
    return False


def _check_secrets(config: dict[str, Any]) -> None:
    """Only a target's arguments are read from the environment again."""
    ours = ("run", "train", "evaluator", "output", "backend.config")
    for key, value in flatten(config).items():
        if holds_secret(value) and (is_under(key, ours) or key.endswith("._target_")):
            raise UsageError(
                f"{key} is saved with the run, so it can't hold a secret: {value}. "
                "If that is no secret, give the variable another name."
            )


def _check_spelling(config: dict[str, Any]) -> None:
    """A node with `_target` would pass for plain data, and `**kwargs` would swallow `_partial`."""
    for path, _ in leaves(config):
        for depth, name in enumerate(map(str, path)):
            suspect = name != name.strip("_") and name not in DIRECTIVES
            if suspect and (close := difflib.get_close_matches(name, DIRECTIVES, cutoff=0.8)):
                raise UsageError(
                    f"Unknown key {dotted(path[: depth + 1])}. Did you mean {close[0]}?"
                )


def _check_node(key: str, node: dict[str, Any], framework: str) -> None:
    group = key.split(".")[0]
    if node.get("_framework_", framework) != framework:
        raise UsageError(
            f"This {group} works only with {node['_framework_']}, and the backend uses "
            f"{framework}. Choose another {group}, or another backend."
        )
    for module, extra in node.get("_needs_", {}).items():
        if importlib.util.find_spec(module) is None:
            raise UsageError(
                f"This {group} needs {module}, which isn't installed. "
                f"Run: pip install -e '.[{extra}]'"
            )


def _explain(error: ValidationError, config: dict[str, Any], schema: type[BaseModel]) -> str:
    problems = error.errors()
    first = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
    path, node = [], config
    for part in first["loc"]:  # past the config's own keys, it names the members of a union
        if not isinstance(node, dict):
            break
        path.append(str(part))
        node = node.get(str(part))  # type: ignore[assignment]
    key = ".".join(path)
    if first["type"] == "extra_forbidden":
        known = (set(flatten(config)) | set(schema.model_fields)) - {key}
        hint = did_you_mean(key, (name for name in known if not name.startswith(f"{key}.")))
        return f"Unknown key {key}. {hint}"
    if first["type"] == "missing":
        return f"{key} is missing from the config."
    same_key = [p for p in problems if list(p["loc"][: len(path)]) == path]
    wanted = dict.fromkeys(p["msg"].removeprefix("Input should be ") for p in same_key)
    return f"{key}={node!r} isn't allowed: expected {', or '.join(wanted)}."


def unused_key_warnings(
    config: dict[str, Any], given: Collection[str], launched: bool
) -> Iterator[str]:
    """For keys that another key overrules. None is refused, as a sweep gives all jobs the same.

    `launched` says that the job is one rank of several that torchrun, srun or mpirun started.
    """
    values = flatten(config)
    evaluation = ["evaluator", "train.monitor", "train.monitor_mode"]
    for applies, keys, why in (
        (values["evaluator._target_"] is None, evaluation, "with evaluator=none"),
        (config["checkpointer"]["store"] is None, ["checkpointer"], "with checkpointer=none"),
        (values["train.epochs"], ["train.steps"], "unless you add train.epochs=null"),
        (values.get("data.eval_path"), ["data.eval_fraction"], "with data.eval_path"),
        (values.get("backend.config"), ["backend.steps_per_call"], "with backend.config"),
        (not values["run.remote"], ["run.remote_timeout"], "without run.remote"),
        (launched, ["cluster.restarts"], "under torchrun, srun or mpirun"),
    ):
        unused = [key for key in given if applies and is_under(key, keys) and values.get(key)]
        if unused:
            yield f"{', '.join(unused)} will have no effect {why}."


def refuse_training_keys(
    config: dict[str, Any], saved: dict[str, Any], given: dict[str, str]
) -> None:
    """For eval.py. Repeating what the run was trained with does no harm."""
    uses_vars = any("{vars" in value for value in given.values())
    for key in given:
        if lookup(config, key) == lookup(saved, key):
            continue
        if has_role(key, TRAINING):
            hint = " Did you mean evaluator.batch_size?" if key == "train.batch_size" else ""
            raise UsageError(f"{key} has no effect on an evaluation. Leave it out.{hint}")
        if is_under(key, ["vars"]) and lookup(saved, key) is not None and not uses_vars:
            raise UsageError(
                f"{key} has no effect here, since the run saved the values that it gave. "
                "Set the keys that use it."
            )
