"""Finding the user's files, and telling which set each belongs to."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trainkeel.base.errors import UsageError

log = logging.getLogger(__name__)

EVAL_NAMES = ("eval", "val", "valid", "validation", "test")  # the first found is the eval set
_SET_NAME = re.compile(  # as in Training, seg_test, valset and ptb.valid.txt
    r"(?<![a-z])(train|eval|val|test)(ing|uation|id|idation)?(set|data|images)?(?![a-z])"
)
_LEFT_BY_SYSTEMS = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "icon\r"}


def existing(key: str, path: str) -> Path:
    found = Path(path).expanduser()
    if not found.exists():
        hint = "" if found.is_absolute() else " A relative path starts from the current folder."
        raise UsageError(f"{key}: there is no {found.absolute()}.{hint}")
    return found


def entries(folder: Path) -> list[Path]:
    """In an order that is the same on every machine, without hidden files and systems' own."""
    if not folder.is_dir():
        raise UsageError(f"{folder} must be a folder.")
    names = (name for name in sorted(os.listdir(folder)) if not name.startswith("."))
    return [folder / name for name in names if name.lower() not in _LEFT_BY_SYSTEMS]


def files_under(path: Path) -> Iterator[Path]:
    """Of a file, that is the file itself."""
    if not path.is_dir():
        yield path
    elif not (path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())):  # a loop
        for inner in entries(path):
            yield from files_under(inner)


def sets_among(paths: list[Path], surely: bool = False, dev: str = "dev") -> dict[str, list[Path]]:
    """By set, where the names say train, and val or test. The word dev is read as `dev`."""
    names = {path: re.sub(r"(?<![a-z])dev(?![a-z])", dev, path.name.lower()) for path in paths}
    kinds = {path: match[1] for path in paths if (match := _SET_NAME.search(names[path]))}
    # Among many others, bullet_train and test_tube are classes.
    if not (surely or ({"train"} < set(kinds.values()) and 2 * len(kinds) >= len(paths))):
        return {}
    if "train" not in names.values():
        names |= kinds
    sets = {name: [p for p in paths if names[p] == name] for name in ("train", *EVAL_NAMES)}
    if unused := [path.name for path in paths if names[path] not in sets]:
        log.warning(f"Of {paths[0].parent}, only train and eval sets are used, and not {unused}.")
    found = [name for name in sets if sets[name]]
    return {"eval" if number == 1 else name: sets[name] for number, name in enumerate(found)}


def file_sets(path: str | list[str], eval_path: str | list[str] | None) -> dict[str, list[Path]]:
    """The files of each set. One that is evaluated on is left out of training."""
    roots = _listed("data.path", path)
    inside = entries(roots[0]) if len(roots) == 1 and roots[0].is_dir() else []
    named = sets_among(inside, dev="val") or {"train": roots}
    if eval_path:
        named["eval"] = _listed("data.eval_path", eval_path)
    sets = {name: [f for root in roots for f in files_under(root)] for name, roots in named.items()}
    for name, files in sets.items():
        if not files:
            raise UsageError(f"{named[name][0]} has no files.")
    evaluated = {file.resolve() for name in sets if name != "train" for file in sets[name]}
    if kept := [file for file in sets["train"] if file.resolve() not in evaluated]:
        for file in sorted({*kept} & {*inside}):
            if file.name.lower().partition(".")[0] in ("dev", *EVAL_NAMES):
                log.warning(f"{file} is trained on. To evaluate on it, give it as data.eval_path.")
        return sets | {"train": kept}
    log.warning("data.eval_path is all of data.path, so no example is held out of training.")
    return sets


def _listed(key: str, paths: str | list[str]) -> list[Path]:
    return [existing(key, path) for path in ([paths] if isinstance(paths, str) else paths)]
