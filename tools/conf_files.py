"""What the files in conf/ select and need, read as text because nothing is installed yet."""

import re
from collections.abc import Iterable
from pathlib import Path

# Hydra's plugins bring their own configs, which say nothing of extras.
PLUGIN_EXTRAS = {"joblib": "joblib", "submitit": "slurm", "optuna": "optuna"}

Choice = tuple[str, str]  # a group and one of its options


def without_comments(path: Path) -> str:
    return re.sub(r"(?m)(^|\s)#.*", "", path.read_text("utf-8-sig", errors="replace"))


def section(text: str, key: str) -> str:
    """All that is written under each `key:`, on its line or in the block below."""
    block = rf"(?m)^( *){key}:(.*(?:\n(?:\1[ -].*|\s*$))*)"
    return "\n".join(match[2] for match in re.finditer(block, text))


def needs(path: Path) -> dict[str, str]:
    """The file's `_needs_`: the extra for each module."""
    return dict(re.findall(r"([\w.]+): *([\w-]+)", section(without_comments(path), "_needs_")))


def selections(conf: Path, path: Path) -> list[Choice]:
    """The entries of the file's defaults list."""
    own = "/".join(path.relative_to(conf).parent.parts)
    text = section(without_comments(path), "defaults").strip()
    entries = text.strip("[]").split(",") if text.startswith("[") else text.splitlines()
    found = []
    for entry in entries:
        entry = re.sub(r"^(- *|override +|optional +)*|@[\w.]+", "", entry.strip())
        group, _, options = entry.partition(":") if ":" in entry else entry.rpartition("/")
        is_absolute = entry.startswith("/")
        group = (group if is_absolute else f"{own}/{group}").strip("/")
        found += [(group, option) for option in re.findall(r"[\w.-]+", options)]
    return found


def reached(confs: list[Path], choices: Iterable[Choice]) -> set[Choice]:
    """These choices, and all that their files select in turn."""
    seen, waiting = set(), list(choices)
    while waiting:
        if (choice := waiting.pop()) not in seen:
            seen.add(choice)
            if found := find(confs, choice):
                waiting += selections(*found)
    return seen


def find(confs: list[Path], choice: Choice) -> tuple[Path, Path] | None:
    """The first of these folders that has the option, and the option's file."""
    name = Path(choice[0], f"{choice[1].removesuffix('.yaml')}.yaml")
    return next(((conf, conf / name) for conf in confs if (conf / name).is_file()), None)


def extras_of_job(confs: list[Path], args: list[str]) -> set[str]:
    """The extras for a command line, whose values may be lists or sweeps."""
    chosen = [
        (group.lstrip("+"), option)
        for group, _, value in (arg.partition("=") for arg in args)
        if group.lstrip("+").startswith("hydra/") or re.fullmatch(r"\+*\w+", group)
        for option in re.findall(r"[\w./-]{1,100}", value)
    ]
    replaced = {group for group, _ in chosen}
    defaults = [c for c in selections(confs[0], confs[0] / "train.yaml") if c[0] not in replaced]
    extras = set()
    for group, option in reached(confs, chosen + defaults):
        if found := find(confs, (group, option)):
            extras |= set(needs(found[1]).values())
        if group.startswith("hydra/"):
            extras |= {extra for word, extra in PLUGIN_EXTRAS.items() if word in option}
    return extras
