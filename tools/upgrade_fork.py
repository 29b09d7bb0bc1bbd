"""Makes a small project of a fork that holds all of trainkeel, as those of commit 7ef0ca3 do.

Run it in that fork, from a new clone of trainkeel: python3 CLONE/tools/upgrade_fork.py
Files that the user added or changed stay. So does each shipped option that those files or the
runs rely on, under the same `_target_`, so that the runs continue.
"""

import io
import json
import os
import re
import subprocess
import tarfile
import tomllib
from pathlib import Path

import fork
from fork import copy_option
from pin import SOURCE, Refusal, git, run_command
from update import merge_constraints

ROOT = Path.cwd()
RELEASE = "7ef0ca3"
REPLACED = ("pyproject.toml", "constraints.txt", "environment.yml", "Makefile", "conf/schema.json")


def upgrade() -> None:
    paths = fork.tracked_files(ROOT)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    name, package = project["name"], project["name"].replace("-", "_")
    is_whole = {"src/trainkeel/cli.py", "tools/fork.py", f"src/{package}/__init__.py"} <= set(paths)
    if name == "trainkeel" or not is_whole:
        raise Refusal("Run this in the top folder of a fork that holds all of trainkeel.")
    backends = [backend for backend in fork.frameworks() if f"conf/backend/{backend}.yaml" in paths]
    original = original_files(package, backends[0])
    own = [path for path in paths if read(path) not in original.get(path, ())]
    if edited := [path for path in own if path.startswith("src/trainkeel/")]:
        raise Refusal(
            f"You have changed {', '.join(edited)}. Revert that and commit, and make the change "
            "again after make vendor."
        )
    own = [path for path in own if path not in REPLACED]

    files = fork.project_files(name, backends, fork.current_pin())
    files |= fork.code_files(*in_use(own, package, backends), package, backends)
    files["pyproject.toml"] = with_own_needs(files["pyproject.toml"], project, original)
    old_constraints = original["constraints.txt"][0]
    files["constraints.txt"] = merge_constraints(
        read("constraints.txt"), old_constraints, files["constraints.txt"]
    )
    last_change = git(ROOT, "log", "-1", "--format=%H", "--", "README.md")
    forked = git(ROOT, "log", "-1", "--format=%H", "--", "src/starter/__init__.py")
    if last_change == forked and "Say here what this project studies" in read("README.md"):
        own.remove("README.md")  # as make fork wrote it, with links to docs/
    dropped = [p for p in paths if p not in own and p.startswith((*fork.DROPPED, "src/"))]
    fork.replace_files(ROOT, dropped, {p: text for p, text in files.items() if p not in own})
    print(
        f"{name} now depends on trainkeel. These files of yours are as they were:",
        *(f"  {path}" for path in own),
        f"These are new, with your dependencies carried over: {', '.join(REPLACED)}.",
        "The changes are staged. Commit them, follow the other upgrade steps in",
        f"{SOURCE / 'CHANGELOG.md'}, and run make test.",
        sep="\n",
    )


def original_files(package: str, backend: str) -> dict[str, list[str]]:
    """Returns the texts that each file may have if the user hasn't touched it."""
    upstream = set(git(SOURCE, "rev-list", "HEAD").split())
    base = next((c for c in git(ROOT, "rev-list", "HEAD").split() if c in upstream), RELEASE)
    archive = subprocess.check_output(["git", "archive", base], cwd=SOURCE)
    files = {}
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            if content := tar.extractfile(member):
                text = content.read().decode(errors="replace")
                path = member.name.replace("/starter/", f"/{package}/")
                files[path] = [text, re.sub(r"\bstarter\b", package, text)]
    files["conf/train.yaml"].append(fork.with_backend(files["conf/train.yaml"][1], backend))
    return files


def in_use(own: list[str], package: str, backends: list[str]) -> tuple[list[str], set[str]]:
    """Returns the shipped options and modules that the project needs under its own name."""

    def named_in(paths: list[str]) -> set[str]:
        text = "\n".join(map(read, paths))
        return copy_option.modules_in(re.sub(rf"\b{package}\.", "starter.", text), backends)

    trained = named_in(run_configs())
    changed = {path.removeprefix(f"src/{package}/") for path in own}
    options = list(fork.OPTIONS)
    for option, path in copy_option.shipped_options().items():
        modules = copy_option.modules_in(path.read_text("utf-8"), backends)
        is_affected = modules & trained or copy_option.with_imports(modules) & changed
        if is_affected and (ROOT / path.relative_to(SOURCE)).exists():
            options.append(option)
    return options, trained | named_in([path for path in own if path.endswith((".py", ".yaml"))])


def run_configs() -> list[str]:
    found = []
    for folder, subfolders, names in os.walk(ROOT):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        if "config.yaml" in names and "attempts" in subfolders:
            found.append(os.path.join(folder, "config.yaml"))
            subfolders.clear()
    return found


def with_own_needs(pyproject: str, project: dict, original: dict[str, list[str]]) -> str:
    """Adds the dependencies that the user listed, those of extras too."""

    def needs(table: dict) -> list[str]:
        return sum(table.get("optional-dependencies", {}).values(), table["dependencies"])

    shipped = needs(tomllib.loads(original["pyproject.toml"][0])["project"])
    added = "".join(f"    {json.dumps(need)},\n" for need in needs(project) if need not in shipped)
    return re.sub(r"(?ms)^dependencies = \[.*?^(?=\])", lambda m: m[0] + added, pyproject)


def read(path: str) -> str:
    file = ROOT / path
    return file.read_bytes().decode(errors="replace") if file.is_file() else ""


if __name__ == "__main__":
    run_command(upgrade)
