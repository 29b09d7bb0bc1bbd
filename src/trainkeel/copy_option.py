"""trainkeel copy GROUP=OPTION ...

`make fork` uses this module before anything is installed, so it needs only the standard library.
"""

import argparse
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from trainkeel.base.errors import FINISHED, UsageError, did_you_mean
from trainkeel.base.project import PACKAGE, SHIPPED_CONF, enclosing_project

STARTER = PACKAGE.parent / "starter"
FRAMEWORK = "${backend.framework}"
MENTION = re.compile(rf"\bstarter((?:\.\w+|\.{re.escape(FRAMEWORK)})+)(?: import (\w+))?")


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "trainkeel copy", description="Copies a shipped option's YAML and code into your project."
    )
    parser.add_argument("options", nargs="+", metavar="GROUP=OPTION", help="such as model=cnn")
    options = parser.parse_args(args).options
    if not (project := enclosing_project()):
        raise UsageError("This folder isn't in a project. Run it in one that make fork has made.")
    settings = tomllib.loads((project / "pyproject.toml").read_text("utf-8"))["tool"]["trainkeel"]
    package, backends = settings["package"], settings["backends"]

    def differs(module: str) -> bool:
        if not (own := project / "src" / package / module).exists():
            return False
        text = re.sub(rf"\b(from|import) {package}\b", r"\1 starter", own.read_text("utf-8"))
        return text != (STARTER / module).read_text("utf-8")

    configs = {f"conf/{o.replace('=', '/')}.yaml": read_option(o) for o in options}
    named = modules_in("\n".join(configs.values()), backends)
    taken = [path for path in configs if os.path.lexists(project / path)]
    if taken := taken + [f"src/{package}/{module}" for module in sorted(named) if differs(module)]:
        raise UsageError(f"{taken[0]} exists already, so nothing was copied. Rename it first.")
    modules = with_imports(named, differs)
    for path, text in copies(configs, modules, package, backends).items():
        if not os.path.lexists(project / path):
            (project / path).parent.mkdir(parents=True, exist_ok=True)
            (project / path).write_text(text, "utf-8")
            print(f"Wrote {path}")
    for module in sorted(filter(differs, _imported_by(modules))):
        print(f"Your src/{package}/{module} differs from the shipped one, which the copy imports.")
    return FINISHED


def shipped_options() -> dict[str, Path]:
    """Returns each option's file, by its name as in `model=cnn`."""
    options = {}
    for path in sorted(SHIPPED_CONF.glob("*/**/*.yaml")):
        parts = path.relative_to(SHIPPED_CONF).with_suffix("").parts
        depth = len(parts) - 1 if parts[0] == "hydra" else 1  # only Hydra's own groups are nested
        options[f"{'/'.join(parts[:depth])}={'/'.join(parts[depth:])}"] = path
    return options


def read_option(option: str) -> str:
    if option not in (known := shipped_options()):
        raise UsageError(f"trainkeel ships no option {option}. {did_you_mean(option, known)}")
    return known[option].read_text("utf-8")


def modules_in(text: str, backends: Collection[str] = ()) -> set[str]:
    """Returns the files of `starter`, such as torch/cnn.py, that a config or a module names."""
    found = set()
    for dotted, imported in MENTION.findall(text):
        for name in {dotted.replace(FRAMEWORK, backend) for backend in backends} or {dotted}:
            parts = f"{name}.{imported}".strip(".").split(".")
            files = ("/".join(parts[: n + 1]) + ".py" for n in range(len(parts)))
            found |= {file for file in files if (STARTER / file).is_file()}
    return found


def with_imports(modules: set[str], leave_out: Callable[[str], bool] = lambda _: False) -> set[str]:
    """Returns these modules, and all that they import in turn."""
    more = {module for module in _imported_by(modules) - modules if not leave_out(module)}
    return with_imports(modules | more, leave_out) if more else modules


def copies(
    configs: dict[str, str], modules: set[str], package: str, backends: Collection[str]
) -> dict[str, str]:
    """Returns a project's files by path, with `package` in each mention of one of `modules`."""

    def rename(mention: re.Match[str]) -> str:
        is_copied = modules_in(mention[0], backends) <= modules
        return mention[0].replace("starter", package, 1) if is_copied else mention[0]

    inits = {str(folder / "__init__.py") for module in modules for folder in Path(module).parents}
    code = {f"src/{package}/{m}": (STARTER / m).read_text("utf-8") for m in sorted(modules | inits)}
    return {path: MENTION.sub(rename, text) for path, text in (configs | code).items()}


def _imported_by(modules: Iterable[str]) -> set[str]:
    return modules_in("\n".join((STARTER / module).read_text("utf-8") for module in modules))
