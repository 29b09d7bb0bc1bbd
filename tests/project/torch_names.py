"""Fails if src/ uses a name or a keyword that the installed torch lacks, in code for a GPU too."""

import ast
import inspect
import pkgutil
import sys
from contextlib import suppress
from pathlib import Path

import torch


def uses(tree):
    """Yields each dotted name under `torch`, with the keywords that it is called with."""
    imported, keywords = {}, {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
        elif isinstance(node, ast.Call):
            keywords[node.func] = [keyword.arg for keyword in node.keywords if keyword.arg]
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            first, *rest = ast.unparse(node).split(".")
            is_plain = all(part.isidentifier() for part in rest)
            if is_plain and imported.get(first, "").partition(".")[0] == "torch":
                yield ".".join([imported[first], *rest]), keywords.get(node, [])


def problem(name, keywords):
    try:
        found = pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        return None if "NoneType" in str(error) else error  # as group.WORLD is, with no group
    if keywords:
        with suppress(ValueError):  # a builtin has no signature
            try:
                inspect.signature(found).bind_partial(**dict.fromkeys(keywords))
            except TypeError as error:
                return error
    return None


if __name__ == "__main__":
    paths = (Path(__file__).parents[2] / "src").rglob("*.py")
    found = {(n, tuple(k)) for path in paths for n, k in uses(ast.parse(path.read_text()))}
    problems = [f"{use[0]}: {error}" for use in found if (error := problem(*use))]
    print(f"{len(found)} uses of torch {torch.__version__}")
    sys.exit("\n".join(problems) or 0)
