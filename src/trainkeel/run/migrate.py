"""Brings what an earlier release wrote up to date, as it is read. No file is changed here.

All that older folders need belongs in this module, so that other code knows one format.
"""

import json
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trainkeel.base.errors import UsageError
from trainkeel.base.files import checksum
from trainkeel.config.compose import store_typed_secrets
from trainkeel.config.secrets import reveal, store_secrets

_READERS = (
    *("readers.text.text", "readers.table.table", "readers.image_folder.image_folder"),
    *("data.tokens.tokens", "data.chat.chat", "data.labelled_text.labelled_text"),
)
_SET_NAME = (  # format 2's
    r"(?<![a-z])(train|eval|val|dev|test)(ing|uation|id|idation)?(set|data|images)?(?![a-z])"
)


def result(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no `metrics_step`. It is known if the last evaluation was the best one."""
    best, metrics = saved.get("best"), saved.get("metrics") or {}
    if "metrics_step" not in saved and best and metrics.get(best["metric"]) == best["value"]:
        return saved | {"metrics_step": best["step"]}
    return saved


def exports(folder: Path, saved: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Format 1 didn't record its exports, so they are taken as they are."""
    final = saved["step"] if saved.get("status") == "finished" else None
    steps = {"best": (saved.get("best") or {}).get("step"), "model": final}
    return {
        name: {"step": step, "xxh3_128": checksum(file)}
        for name, step in steps.items()
        if step and (file := folder / f"{name}.safetensors").exists()
    }


def home(folder: Path) -> tuple[Path, None] | None:
    """Format 1 has no .home file, so config.yaml says where the run last ran."""
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        return Path(yaml.safe_load((folder / "config.yaml").read_bytes())["run"]["dir"]), None
    return None


def config(saved: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 could hold secrets. They become references, which this process can read."""
    return store_secrets(saved, "saved")


def attempt(record: dict[str, Any]) -> dict[str, Any]:
    """Its config and its command could hold secrets too."""
    with suppress(KeyError, TypeError, ValueError):
        record["config"] = json.dumps(config(json.loads(record["config"])))
    with suppress(KeyError, AttributeError, ValueError, UsageError):
        record["command"] = shlex.join(store_typed_secrets(shlex.split(record["command"]), "saved"))
    return record


def sweep_job(record: dict[str, Any]) -> dict[str, Any]:
    """So could the overrides in a sweep's record of a job."""
    with suppress(KeyError, TypeError, UsageError):
        record["overrides"] = store_typed_secrets(record["overrides"], "saved")
    return record


def former_job_identity(overrides: dict[str, str]) -> dict[str, str]:
    """A sweep's job could be named by a hash of its overrides with the secrets in them."""
    with suppress(UsageError):  # the job will say which variable it lacks
        # A sweep escapes the braces and colons of a reference that has no quotes.
        written = {
            k: re.sub(r"\\([{}:])", r"\1", v) if "oc.env" in v else v for k, v in overrides.items()
        }
        return {key: str(value) for key, value in reveal(written).items()}
    return overrides


def data_record(saved: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """Adds what formats 1 and 2 decided about the data without storing it."""

    def complete(node: dict[str, Any], derived: dict[str, Any]) -> dict[str, Any]:
        reader = str(node.get("_target_")).rpartition(".")[2]
        if reader == "mixture":
            parts, nodes = derived.get("sources", {}).items(), node["sources"]
            return derived | {"sources": {k: complete(nodes.get(k, {}), v) for k, v in parts}}
        if "by_name" in derived or not str(node.get("_target_")).endswith(_READERS):
            return _table_coding(node, derived)  # a user's builder may have called the table's
        # Whatever wasn't Unicode was read as Windows-1252.
        decided = {"encoding": node.get("encoding") or "cp1252"}
        decided["released"] = True  # it keeps its sets and its text, even where a new run would not
        decided["by_name"] = _was_divided_by_name(reader, node, derived, record.get("files"))
        return _table_coding(node, derived) | decided

    if not record.get("derived"):
        return record
    return record | {"derived": complete(saved["data"], record["derived"])}


def _was_divided_by_name(
    reader: str, node: dict[str, Any], derived: dict[str, Any], files: dict[str, str] | None
) -> bool:
    """Returns False if the run trained on all of data.path, whatever the names in it."""
    if reader == "tokens":  # a name with both words, as in training_data_val.bin, was trained on
        held = [name.lower() for name in files or () if re.search("val|dev|test", name.lower())]
        return not held or not all("train" in name for name in held)
    if reader == "image_folder":
        trained = "/".join(["", *derived["class_names"], *(files or ()), ""]).lower()
        has_set = re.search("/(eval|val|valid|validation|dev|test)/", trained)
        return bool(node.get("folds") or not (has_set and derived["split"]["eval"]))
    if files is None or not isinstance(path := node.get("path"), str):  # format 1, or a list
        return False
    if not (folder := Path(path).expanduser()).is_dir():  # it may have moved
        return True
    names = [entry.name.lower() for entry in folder.glob("[!.]*")]
    found = (re.search(_SET_NAME, name) for name in names)
    kinds = [match[1] for match in found if match]
    return {"train"} < set(kinds) and 2 * len(kinds) >= len(names)


def _table_coding(node: dict[str, Any], derived: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 stored only a part of a table's coding. `node` is the data's config."""
    is_table = {"columns", "mean", "scale"} <= derived.keys()
    if "gaps" in derived or not (is_table or node.get("_target_", "").endswith(".labelled_text")):
        return derived
    label = derived.get("label", str(node.get("label", "label")))
    coding = {"label": label, "columns": [str(node.get("text", "text"))], "categories": {}}
    coding |= {"dates": [], "fill": derived.get("mean"), "quoting": True, "keys": node} | derived
    if is_table and not label.lstrip("-").isdigit():
        coding["header"] = True

    def gaps(name: str, words: list[str]) -> list[str]:
        sure, likely = ["", "nan", "#n/a"], ["null", "na", "n/a", "?"]
        if all(re.fullmatch("-?[0-9]+", word) for word in words):
            return [*sure, *likely, "none", "-"]
        return (
            sure if name == label and node.get("missing", "refuse") == "refuse" else sure + likely
        )

    words = coding["categories"] | {label: derived.get("class_names", [])}
    return coding | {"gaps": {name: gaps(name, found) for name, found in words.items()}}


def torch_optimizer(
    saved: dict[str, Any], names: list[str], groups: list[Any], allow_changes: list[str] | str
) -> dict[str, Any]:
    """Format 1 has the state by position among `names`, and a Descent's has no groups."""
    if "as_built" in saved:
        return saved
    old_groups = saved.get("param_groups", groups)
    last = max((key for key in saved["state"] if isinstance(key, int)), default=-1)
    allowed = [allow_changes] if isinstance(allow_changes, str) else allow_changes
    may_differ = any(re.match(r"model|task|optimizer($|\.groups)", key) for key in allowed)
    if last >= len(names) or len(old_groups) != len(groups) or (may_differ and last >= 0):
        raise UsageError(
            "This checkpoint is from an earlier release, which saved the optimizer's state by "
            "position, and other parameters may be trainable now. Continue with the run's own "
            "settings and no run.allow_changes until it has saved, then make the change."
        )
    state = {names[k] if isinstance(k, int) else k: v for k, v in saved["state"].items()}
    groups = [old | {"params": new["params"]} for old, new in zip(old_groups, groups, strict=True)]
    return saved | {"state": state, "param_groups": groups, "as_built": None}
