"""`make fork`: turns this checkout into a small project that depends on it. See docs/forking.md.

The new tree is worked out in memory first, so a refusal leaves every file as it was.
"""

import json
import keyword
import os
import re
import shutil
import sys
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from string import Template

import conf_files
from pin import SOURCE, Pin, Refusal, as_url, git, run_command

sys.path.insert(0, str(SOURCE / "src"))

from trainkeel import copy_option

OPTIONS = ("model=mlp", "task=classify", "data=digits", "experiment=digits")
# What a fork gets from the installed trainkeel, or has no use for.
DROPPED = (
    *("src/trainkeel/", "src/starter/", "conf/", "tests/", "tools/", "docs/", "examples/"),
    *("benchmarks/", ".ci/", ".github/", ".pre-commit-config.yaml", "CHANGELOG.md"),
)
AS_THEY_ARE = ("train.py", "eval.py", "constraints.txt", "conf/schema.json")
# Dependencies that are imported by another name than the one in constraints.txt.
ALSO_TAKEN = {"absl", "google", "hydra", "hydra_plugins", "pip", "setuptools", "sklearn", "yaml"}
ALSO_TAKEN |= {"attr", "cv2", "dateutil", "grpc", "orbax", "tree"}
NOT_KEPT = '''"""This project has no {0} code, so its configs fall back on the shipped modules."""

import starter.{0}

__path__ += starter.{0}.__path__
'''


def fork() -> None:
    name = os.environ.get("NAME", "")
    package = package_for(name)
    backends = backends_for(os.environ.get("KEEP", "").replace(",", " ").split())
    dropped = [path for path in tracked_files(SOURCE) if path.startswith(DROPPED)]
    pin = current_pin()
    files = project_files(name, backends, pin) | code_files(OPTIONS, set(), package, backends)
    replace_files(SOURCE, dropped, files)
    print(
        f"This is now {name}, with {' and '.join(backends)}. Your code is in src/{package}.\n"
        f"It depends on {pin.requirement()}"
    )
    if pin.url == as_url(str(SOURCE)):
        print(
            "No remote has that commit, so it comes from this folder's own history. Before you "
            "move or share the project, run: make update FROM=URL"
        )
    print(f"The changes are staged. Next:\n  git commit -m 'Start {name}'\n  make train")


def package_for(name: str) -> str:
    if not name:
        raise Refusal("Give your project a name: make fork NAME=myproject.")
    package = name.replace("-", "_")
    if not re.fullmatch(r"[a-z]([a-z0-9_-]{0,48}[a-z0-9])?", name):
        suggested = re.sub(r"[^a-z0-9]+", "_", name.lower()).lstrip("_0123456789")[:50].rstrip("_")
        raise Refusal(
            f"NAME={name!r} can't name a package. Use up to 50 lower-case letters, digits, _ and -,"
            f" starting with a letter, as in NAME={suggested or 'myproject'}."
        )
    pins = re.findall(r"(?m)^([\w.-]+)==", read("constraints.txt"))
    ours = [*SOURCE.iterdir(), *(SOURCE / "src").iterdir()]
    for owner, names in {
        "Python": {*keyword.kwlist, *sys.stdlib_module_names},
        "a dependency": ALSO_TAKEN | {re.sub(r"[.-]", "_", pin.lower()) for pin in pins},
        "this checkout": {path.stem for path in ours if path.is_dir() or path.suffix == ".py"},
    }.items():
        if package in names:
            raise Refusal(f"{owner.capitalize()} already uses the name {package}. Choose another.")
    return package


def frameworks() -> dict[str, str]:
    """Returns, for each backend, the framework whose models it trains."""
    paths = sorted(SOURCE.glob("conf/backend/*.yaml"))
    texts = {path.stem: conf_files.without_comments(path) for path in paths}
    return {name: conf_files.section(text, "framework").strip() for name, text in texts.items()}


def backends_for(keep: list[str]) -> list[str]:
    """A backend keeps the one whose models it trains, as Kauldron does JAX."""
    known = frameworks()
    keep = [name.lower() for name in keep] or list(known)
    if unknown := [name for name in keep if name not in known]:
        raise Refusal(f"KEEP has no backend {unknown[0]!r}. Choose from {', '.join(known)}.")
    return sorted({*keep, *(known[name] for name in keep)})


def tracked_files(folder: Path) -> list[str]:
    """With a clean tree, git can undo the change, and its commit holds nothing else."""
    if not (folder / ".git").exists():
        raise Refusal("This isn't a git checkout. Run git init, and commit every file first.")
    if dirty := git(folder, "status", "--short", "--untracked-files=normal").splitlines():
        shown = ", ".join(line[3:] for line in dirty[:5]) + (", ..." if len(dirty) > 5 else "")
        raise Refusal(f"There are uncommitted changes ({shown}). Commit or stash them first.")
    return git(folder, "ls-files", "-z").split("\0")[:-1]


def current_pin() -> Pin:
    """This commit, at a remote that has it, or else in this repository itself."""
    commit = git(SOURCE, "rev-parse", "HEAD")
    for remote in sorted(git(SOURCE, "remote").split(), key=lambda name: name != "upstream"):
        place = git(SOURCE, "config", f"remote.{remote}.url")
        with suppress(Refusal):
            if (SOURCE / place).is_dir():  # which can be asked, whatever branch it has it on
                git(SOURCE / place, "cat-file", "-e", commit)
                return Pin(as_url(str(SOURCE / place)), commit)
            if git(SOURCE, "for-each-ref", "--contains", commit, f"refs/remotes/{remote}"):
                return Pin(as_url(place), commit)
    return Pin(as_url(str(SOURCE)), commit)


def project_files(name: str, backends: list[str], pin: Pin) -> dict[str, str]:
    """Returns the text of each file but the options and their code, by path."""
    extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]
    offered = {extra: needs for extra, needs in extras.items() if extra not in ("bench", "dev")}
    needs = [pin.requirement(), *extras.get(backends[0], []), *extras["report"]]
    values = {
        "name": name,
        "package": name.replace("-", "_"),
        "backends": json.dumps(backends),
        "dependencies": "\n".join(f'    "{need}",' for need in needs),
        "extras": "\n".join(f"{extra} = {json.dumps(needs)}" for extra, needs in offered.items()),
        "conda_extras": ",".join(["dev", *(name for name in backends if name in extras)]),
    }
    files = {path: read(path) for path in AS_THEY_ARE}
    for path in ("README.md", "pyproject.toml", "environment.yml"):
        files[path] = Template(read(f"tools/project/{path}.in")).substitute(values)
    files["Makefile"] = read("tools/project/Makefile")
    files["tests/test_models.py"] = read("tools/project/test_models.py")
    files["conf/train.yaml"] = with_backend(read("conf/train.yaml"), backends[0])
    return files


def with_backend(train_yaml: str, backend: str) -> str:
    choices = conf_files.selections(SOURCE / "conf", SOURCE / f"conf/backend/{backend}.yaml")
    for group, option in dict(choices, backend=backend).items():
        train_yaml = re.sub(rf"- {group}: \w+", f"- {group}: {option}", train_yaml, count=1)
    return train_yaml


def code_files(
    options: Iterable[str], modules: set[str], package: str, backends: list[str]
) -> dict[str, str]:
    """Returns what `trainkeel copy` would write for these options, and for further modules."""
    configs = {f"conf/{o.replace('=', '/')}.yaml": copy_option.read_option(o) for o in options}
    named = modules | copy_option.modules_in("\n".join(configs.values()), backends)
    files = copy_option.copies(configs, copy_option.with_imports(named), package, backends)
    for framework in set(frameworks().values()) - set(backends):
        files[f"src/{package}/{framework}/__init__.py"] = NOT_KEPT.format(framework)
    return files


def replace_files(folder: Path, dropped: list[str], files: dict[str, str]) -> None:
    for path in dropped:
        (folder / path).unlink()
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, "utf-8")
    # A folder that is left with only __pycache__ in it could still be imported.
    emptied = {folder / parent for path in dropped for parent in Path(path).parents[:-1]}
    for each in sorted(emptied, reverse=True):
        if {path.name for path in each.iterdir()} <= {"__pycache__", ".DS_Store"}:
            shutil.rmtree(each)
    git(folder, "add", "--all")


def read(path: str) -> str:
    return (SOURCE / path).read_text("utf-8")


if __name__ == "__main__":
    run_command(fork)
