"""`make schema`: writes conf/schema.json, which editors use to complete and check YAML in conf/."""

import json
import re
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

from trainkeel.config.schema import Config  # noqa: E402

INTERPOLATION = {"type": "string", "pattern": r"\$\{|^\?\?\?$"}  # or a value still to be given


def generate() -> dict[str, Any]:
    strict = Config.model_json_schema()
    schema = _partial(strict, strict["$defs"], "", _comments())
    schema["properties"] |= {
        "defaults": {"type": "array", "description": "the options that this file selects"},
        "hydra": {"type": "object", "description": "Hydra's own settings"},
    }
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema}


def _partial(node: dict[str, Any], named: dict, key: str, comments: dict[str, str]) -> dict:
    """One file holds only part of a config, so nothing is required and any value may be a `${}`."""
    node = named[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    left_out = ("$defs", "required", "title", "default", "description")
    node = {name: value for name, value in node.items() if name not in left_out}
    if "anyOf" in node:
        node["anyOf"] = [_partial(option, named, key, comments) for option in node["anyOf"]]
    if isinstance(node.get("additionalProperties"), dict):
        node["additionalProperties"] = _partial(node["additionalProperties"], named, key, comments)
    if "properties" in node:
        node["properties"] = dict(node["properties"])
    for name, child in node.get("properties", {}).items():
        path = f"{key}.{name}".removeprefix(".")
        child = _partial(child, named, path, comments)
        if child.get("type") != "object":
            child = {"anyOf": [*child.get("anyOf", [child]), INTERPOLATION]}
        described = {"description": comments[path]} if path in comments else {}
        node["properties"][name] = described | child
    return node


def _comments() -> dict[str, str]:
    """The remark beside each key in train.yaml and in the options that others build on."""
    found = {}
    for path in [*sorted(ROOT.glob("conf/*/none.yaml")), ROOT / "conf" / "train.yaml"]:
        group = top = "" if path.stem == "train" else path.parent.name
        for indent, name, rest in re.findall(r"(?m)^(  |)(\w+):(.*)", path.read_text("utf-8")):
            key = f"{top if indent else group}.{name}".removeprefix(".")
            top = top if indent else key
            if comment := rest.partition(" # ")[2]:
                found[key] = comment
    return found


if __name__ == "__main__":
    target = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "conf" / "schema.json"
    target.write_text(json.dumps(generate(), indent=1) + "\n")
    print(f"Wrote {target}")
