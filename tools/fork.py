"""`make fork`: turns this checkout into your project. See docs/forking.md.

The new tree is worked out in memory first, so a refusal leaves every file as it was.
"""

import argparse
import keyword
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

import fork_backends
from fork_backends import Refusal

ROOT = Path(__file__).resolve().parents[1]
OLD = "starter"
# The machinery, and the files that describe forking itself, stay as upstream has them.
UNTOUCHED = ("src/trainkeel/", "tools/", "tests/project/test_fork.py", "docs/forking.md", "LICENSE")
# Dependencies that are imported by another name than the one in constraints.txt.
ALSO_TAKEN = {"absl", "google", "hydra", "hydra_plugins", "pip", "setuptools", "sklearn", "yaml"}
ALSO_TAKEN |= {"attr", "cv2", "dateutil", "grpc", "orbax", "tree"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default="")
    parser.add_argument("--keep", default="", help="backends, separated by commas; by default, all")
    args = parser.parse_args()
    try:
        fork(args.name, args.keep.replace(",", " ").split())
    except Refusal as refusal:
        print(f"Error: {refusal} Nothing was changed.", file=sys.stderr)
        return 2
    return 0


def fork(name: str, keep: list[str]) -> None:
    if not (ROOT / "src" / OLD / "__init__.py").exists():
        raise Refusal(f"This checkout is a fork already: it has no src/{OLD}.")
    package = package_for(name)
    backends = fork_backends.Choice(ROOT, keep)
    paths = tracked_files()
    dropped = backends.files_to_drop(paths, OLD)
    before = {path: read(path) for path in paths if path not in dropped}
    texts = {path: text for path, text in before.items() if text is not None}
    texts |= backends.edit(texts, dropped, OLD)
    texts = {path: renamed(path, text, package) for path, text in texts.items()}
    texts["pyproject.toml"] = renamed_distribution(texts["pyproject.toml"], name)
    texts["README.md"] = readme(name, package, backends.kept, texts)
    texts[".gitattributes"] = texts.get(".gitattributes", "") + "/README.md merge=keep-ours\n"
    if "environment.yml" in texts:
        texts["environment.yml"] = re.sub(
            r"(?m)^name: .*", f"name: {name}", texts["environment.yml"]
        )
    moves = moves_for(list(before), package)

    for path, text in texts.items():
        if text != before.get(path):
            (ROOT / path).write_bytes(text.encode())
    for path, target in moves.items():
        (ROOT / target).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / path).rename(ROOT / target)
    for path in dropped:
        (ROOT / path).unlink()
    for path in [*moves, *dropped]:
        remove_empty_folders(path)
    git("add", "--all")
    git("config", "merge.keep-ours.driver", "true")  # a command that succeeds and changes nothing
    print(
        f"This is now {name}, with {' and '.join(backends.kept)}. Your code is in src/{package}.\n"
        f"The changes are staged. Next:\n  git commit -m 'Start {name}'\n  make train"
    )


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
    pins = re.findall(r"(?m)^([\w.-]+)==", (ROOT / "constraints.txt").read_text("utf-8"))
    ours = [*ROOT.iterdir(), *(ROOT / "src").iterdir()]
    for owner, names in {
        "Python": {*keyword.kwlist, *sys.stdlib_module_names},
        "a dependency": ALSO_TAKEN | {re.sub(r"[.-]", "_", pin.lower()) for pin in pins},
        "this checkout": {path.stem for path in ours if path.is_dir() or path.suffix == ".py"},
    }.items():
        if package in names:
            raise Refusal(f"{owner.capitalize()} already uses the name {package}. Choose another.")
    return package


def tracked_files() -> list[str]:
    """With a clean tree, git can undo the fork, and the fork's commit holds nothing else."""
    if not (ROOT / ".git").exists():
        raise Refusal("This isn't a git checkout. Run git init, and commit every file first.")
    if dirty := git("status", "--short", "--untracked-files=normal").splitlines():
        shown = ", ".join(line[3:] for line in dirty[:5]) + (", ..." if len(dirty) > 5 else "")
        raise Refusal(f"There are uncommitted changes ({shown}). Commit or stash them first.")
    return git("ls-files", "-z").split("\0")[:-1]


def read(path: str) -> str | None:
    """None for anything but a plain text file."""
    if (ROOT / path).is_symlink() or not (ROOT / path).is_file():
        return None
    try:
        text = (ROOT / path).read_bytes().decode()
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


def renamed(path: str, text: str, package: str) -> str:
    is_data = Path(path).suffix in (".csv", ".tsv", ".txt", ".jsonl")
    return text if is_data or path.startswith(UNTOUCHED) else re.sub(rf"\b{OLD}\b", package, text)


def renamed_distribution(pyproject: str, name: str) -> str:
    head, title, rest = pyproject.partition("[project]")
    for key, value in {"name": name, "description": f"{name}, built on trainkeel."}.items():
        rest = re.sub(rf'(?m)^{key} = ".*"', f'{key} = "{value}"', rest, count=1)
    return head + title + rest


def readme(name: str, package: str, kept: list[str], texts: dict[str, str]) -> str:
    pages = [path for path in texts if re.fullmatch(r"docs/[^/]+\.md", path)]
    titles = {path: texts[path].partition("\n")[0].strip("# \r") for path in sorted(pages)}
    return Template((ROOT / "tools" / "fork_readme.md").read_text("utf-8")).substitute(
        name=name,
        package=package,
        backends=", ".join(f"`backend={backend}`" for backend in kept),
        pages="\n".join(f"- [{title}]({path})" for path, title in titles.items()),
    )


def moves_for(paths: list[str], package: str) -> dict[str, str]:
    moves = {
        path: path.replace(f"/{OLD}/", f"/{package}/", 1)
        for path in paths
        if path.startswith((f"src/{OLD}/", f"tests/{OLD}/"))
    }
    if taken := [target for target in moves.values() if os.path.lexists(ROOT / target)]:
        raise Refusal(f"{taken[0]} exists already. Choose another name.")
    return moves


def remove_empty_folders(path: str) -> None:
    """A folder left with only __pycache__ in it could still be imported."""
    for folder in (ROOT / parent for parent in Path(path).parents[:-1]):
        if folder.is_dir() and {p.name for p in folder.iterdir()} <= {"__pycache__", ".DS_Store"}:
            shutil.rmtree(folder)


def git(*args: str) -> str:
    done = subprocess.run(["git", *args], cwd=ROOT, capture_output=True)
    if done.returncode:
        sys.exit(f"git {args[0]} failed: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)


if __name__ == "__main__":
    sys.exit(main())
