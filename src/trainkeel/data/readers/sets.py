"""Which files and which examples are held out of training. Every reader asks here.

`name_sets` divides a folder by its names. Where that gives no eval set, `hold_out` chooses
examples, and `hold_out_end` the end of a text. They store their decisions in `learnt`, which
becomes `Data.derived`, so that a run keeps them when it continues or is evaluated.
"""

import base64
import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from trainkeel.base.errors import UsageError
from trainkeel.data.cache import remembered

log = logging.getLogger(__name__)

EVAL_NAMES = ("eval", "val", "valid", "validation", "test")  # the first found is the eval set
# The keys of `learnt` that a run keeps. A released run keeps the rules that it began with.
DECISIONS = ("by_name", "released", "split", "test_split", "trained", "encoding", "origin")
MOST_LISTED = 10_000
MOST_TRAINED_KEYS = 2000
FEW_CLASSES = 20

_SET_WORD = re.compile(  # as in Training, seg_test, valset and ptb.valid.txt
    r"(?<![a-z])(train|eval|val|dev|test)(?:ing|uation|id|idation)?(?:set|data|images)?(?![a-z])"
)
_SUFFIXES = re.compile(r"(\.\w+)?(\.gz)?$")
_FILLERS = {"set", "data", "split", "images"}
_LEFT_BY_SYSTEMS = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "icon\r"}
_EDGE = 4096  # the tokens at each end of a held-out text by which it is recognised
_NEW_RUN = "Set data.eval_path to data that it never trained on, or use a new run.dir."

Paths = str | list[str]


class Division(NamedTuple):
    """How one reader has divided its files. `learnt` will say which part of `trained` is held."""

    trained: list[Path]
    evaluated: list[Path]
    learnt: dict[str, Any]


_divisions: ContextVar[list[Division]] = ContextVar("divisions")


@contextmanager
def recording_divisions() -> Iterator[list[Division]]:
    """Yields a list that gets the divisions of the readers which are called within."""
    token = _divisions.set([])
    try:
        yield _divisions.get()
    finally:
        _divisions.reset(token)


def record_division(trained: list[Path], evaluated: list[Path], learnt: dict[str, Any]) -> None:
    _divisions.get([]).append(Division(trained, evaluated, learnt))


def leaked_file(trainer: Division, holder: Division) -> Path | None:
    """Returns a file of which `trainer` trains on examples that `holder` holds out."""
    own, other = (
        [division.learnt.get(key) or {"eval": 0} for key in ("split", "test_split")]
        for division in (holder, trainer)
    )
    differ = own != other or holder.trained != trainer.trained
    in_part = holder.trained if differ and any(split["eval"] for split in own) else []
    leaked = {*trainer.trained} - {*without(trainer.trained, holder.evaluated + in_part)}
    return None if trainer.learnt.get("released") else min(leaked, default=None)


def decisions(stored: dict[str, Any] | None) -> dict[str, Any]:
    """Starts a reader's `learnt` from its `derived` or `previous` argument."""
    kept = {key: value for key, value in (stored or {}).items() if key in DECISIONS}
    return {"by_name": True} | kept  # False for a run that trained on all its files


def existing(key: str, path: str) -> Path:
    found = Path(path).expanduser()
    if not found.exists():
        hint = "" if found.is_absolute() else " A relative path starts from the current folder."
        raise UsageError(f"{key}: there is no {found.absolute()}.{hint}")
    return found


def entries(folder: Path) -> list[Path]:
    """Lists a folder in the same order on every machine, without hidden and system files."""
    if not folder.is_dir():
        raise UsageError(f"{folder} must be a folder.")
    names = (name for name in sorted(os.listdir(folder)) if not name.startswith("."))
    return [folder / name for name in names if name.lower() not in _LEFT_BY_SYSTEMS]


def files_under(path: Path) -> Iterator[Path]:
    """Yields a folder's files at any depth, or the file itself."""
    if not path.is_dir():
        yield path
    elif not (path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())):  # a loop
        for inner in entries(path):
            yield from files_under(inner)


def file_sets(
    path: Paths,
    eval_path: Paths | None,
    learnt: dict[str, Any],
    *,
    wanted: Callable[[Path], bool] = lambda file: True,
    labelled: Callable[[Path], Any] = lambda file: True,
    free_names: bool = False,
    shards: bool = False,
) -> dict[str, list[Path]]:
    """Returns the files of each set, with "train" first.

    No evaluated file is among those, unless all are, which a training job refuses.
    Of a folder's or a glob's files, only the `wanted` ones are read. A file that data.path lists
    itself is trained on whatever its name, unless it is one of `shards`.
    """
    kind = ".bin or .npy file. For text, use data=text" if shards else "files to read"
    listed, found = _files("data.path", path, wanted, kind)
    given = _files("data.eval_path", eval_path, wanted, kind)[1] if eval_path else []
    named = [file for file in found if shards or file not in listed]
    sets, released = {"train": named}, learnt.get("released", False)
    if learnt.get("by_name", True):
        sets |= name_sets(named, Naming(given, free_names, shards, released), labelled)
    trained = {*sets["train"]} | ({*found} - {*named})
    sets["train"] = [file for file in found if file in trained]
    if given:
        for name in () if released else sets.keys() - {"train"}:  # a final set can't choose a step
            sets[name] = without(sets[name], given)
        sets = {name: some for name, some in sets.items() if some or name == "train"}
        sets["eval"] = given
    evaluated = [file for name in sets if name != "train" for file in sets[name]]
    sets["train"] = without(sets["train"], evaluated)
    if not sets["train"]:
        if without(found, given):
            raise UsageError(
                f"data.path has only files for evaluation, such as {found[0]}. Give it those to "
                "train on, and these to data.eval_path."
            )
        # This is how eval.py is given other data when the training data is gone.
        sets = {"train": found, "eval": given}
    if not released:
        sets["train"] = _each_once(sets["train"])
        keys = (np.array(remembered(_file_key, some), "u8") for some in (sets["train"], evaluated))
        check_not_moved(*keys, learnt=learnt, kind="files")
    record_division(sets["train"], evaluated, learnt)
    return sets


def without(files: list[Path], others: Sequence[Path]) -> list[Path]:
    """Returns the files that are none of `others`, under any name."""
    taken = {*map(_identity, others)}
    return [file for file in files if not (taken and _identity(file) in taken)]


def _each_once(files: list[Path]) -> list[Path]:
    """A file that was read twice would land on both sides of a split."""
    for file in sorted({*files} & {file.with_name(f"{file.name}.gz") for file in files}):
        raise UsageError(f"data.path has {file} both packed and unpacked. Remove one of them.")
    return list({_identity(file): file for file in files}.values())


def _file_key(path: Path) -> int:
    with path.open("rb") as file:
        return xxhash.xxh3_64_intdigest(file.read(2**16), path.stat().st_size)


class Naming(NamedTuple):
    """What decides how names are understood."""

    given: Sequence[Path] = ()  # data.eval_path, which takes the eval set's place
    free_names: bool = False  # of documents or classes, among which test_tube needn't be a set
    shards: bool = False  # those with no set's name are trained on, even beside a train set
    released: bool = False


def name_sets(
    paths: list[Path], naming: Naming, labelled: Callable[[Path], Any]
) -> dict[str, list[Path]]:
    """Divides `paths` into "train", "eval" and further sets, by their names and their folders'."""
    if not paths:
        return {}
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    parts = {path: path.absolute().relative_to(root).parts for path in paths}
    names, given, shards = _set_names(parts, naming), naming.given, naming.shards
    if len({*names.values()}) == 1 and not shards:  # the word is the corpus's own, as in dev_log_1
        return {"train": paths}
    sets = {name: [p for p in paths if names[p] == name] for name in EVAL_NAMES}
    for name, some in sets.items():
        if unlabelled := [path for path in some if not labelled(path)]:
            log.warning(f"{unlabelled[0]} has no labels, so it is left out.")
            sets[name] = [path for path in some if path not in unlabelled]
    held = [name for name in sets if sets[name]]
    if given and held and not (shards and held[0] == "test"):
        names |= dict.fromkeys(sets[held.pop(0)], "unused")
    if unused := without([path for path in paths if names[path] == "unused"], given):
        shown = ", ".join(os.path.join(*parts[path]) for path in unused[:5])
        log.warning(f"Of {root}, {len(unused):,} are in no set, and are left out: {shown}.")
    result = {"train": [path for path in paths if names[path] == "train"]}
    for name in held:
        log.info(f"Holding out {sets[name][0]} and all of its set, by name.")
        result[name if given or name != held[0] else "eval"] = sets[name]
    return result


def _set_names(parts: dict[Path, tuple[str, ...]], naming: Naming) -> dict[Path, str]:
    """Returns each path's set, or "unused". The outermost name that holds it out decides."""
    groups: dict[str, dict[Path, tuple[str, ...]]] = {}
    for path, (first, *rest) in parts.items():
        groups.setdefault(first, {})[path] = tuple(rest)
    words, shards = _set_words(list(groups), naming), naming.shards
    has_train, exact = ["train"] in words.values(), {first.lower() for first in groups}
    names: dict[Path, str] = {}
    for first, group in groups.items():
        found = words[first]
        if len(found) > 1 and not naming.given:
            raise UsageError(
                f"By its name, {first} may be for training or for evaluation. Set data.eval_path "
                f"to what is to be evaluated on, or rename it. See {next(iter(group))}."
            )
        name = "train" if "train" in found else found[0] if found else None
        is_extra = not shards and name in exact and first.lower() not in (*EVAL_NAMES, "train")
        if is_extra or (not name and not shards and has_train):  # train_extra/ beside train/
            names |= dict.fromkeys(group, "unused")
        elif name and name != "train":
            names |= dict.fromkeys(group, first.lower() if first.lower() in EVAL_NAMES else name)
        elif all(group.values()) and not (naming.released and first.lower() == "train"):
            names |= _set_names(group, naming)  # a folder, which may hold sets
        else:
            names |= dict.fromkeys(group, "train")
    return names


def _set_words(names: list[str], naming: Naming) -> dict[str, list[str]]:
    """Returns the sets that each name in one folder speaks of: none, unless one is held out."""
    lower = {name: re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower() for name in names}
    if not naming.released:
        lower = {name: re.sub("h[eo]ld.?out|devtest", "test", lower[name]) for name in names}
    words = {
        name: sorted({word.replace("dev", "val") for word in _SET_WORD.findall(lower[name])})
        for name in names
    }
    # A corpus may have such a word in its own name, as training_data_val.bin has.
    speaking = [found for found in words.values() if found]
    shared = {word for word in ("train", *EVAL_NAMES) if all(word in found for found in speaking)}
    words = {name: [w for w in found if w not in shared] or found for name, found in words.items()}
    if naming.free_names and not (["train"] in words.values() and 2 * len(speaking) >= len(names)):
        # Here a name is sure only if others have the rest of it too, as with a.txt and a_test.txt.
        stems = {name: _SET_WORD.sub("*", _SUFFIXES.sub("", lower[name])) for name in names}
        rests = {name: {*re.findall("[a-z]+", stem)} - _FILLERS for name, stem in stems.items()}
        uses = Counter(word for rest in rests.values() for word in rest)
        for name, found in words.items():
            if found in ([], ["train"]):
                words[name] = []
            elif any(uses[word] == 1 for word in rests[name]):
                is_likely = stems[name].endswith("*") or 2 * len(speaking) >= len(names)
                words[name] = [*found, "train"] if is_likely else []
    if all(found in ([], ["train"]) for found in words.values()):
        return {name: [] for name in names}
    return words


def _files(
    key: str, paths: Paths, wanted: Callable[[Path], bool], kind: str
) -> tuple[set[Path], list[Path]]:
    """Returns the files that `paths` lists itself, and all the files that it stands for."""
    listed, found = set(), []
    for given in [paths] if isinstance(paths, str) else paths:
        pattern = os.path.expanduser(given)
        matches = [] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not matches and not existing(key, given).is_dir():
            listed.add(Path(pattern))
            found.append(Path(pattern))
        else:
            inside = (file for root in matches or [pattern] for file in files_under(Path(root)))
            found += dict.fromkeys(filter(wanted, inside))
    if not found:
        raise UsageError(f"{key}={paths} has no {kind}.")
    return listed, found


def _identity(path: Path) -> tuple[int, int]:
    """Returns what two links to one file have in common."""
    try:
        status = path.stat()
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
    return status.st_dev, status.st_ino


def check_fraction(fraction: float, name: str = "eval") -> None:
    if not 0 <= fraction < 1:
        raise UsageError(f"data.{name}_fraction={fraction} must be at least 0 and less than 1.")


def log_classes(names: list[str]) -> None:
    more = f", and {len(names) - FEW_CLASSES:,} more" if len(names) > FEW_CLASSES else ""
    log.info(f"Classes: {', '.join(names[:FEW_CLASSES])}{more}.")


def example_keys(*columns: Any) -> np.ndarray:
    """Hashes each example's contents. A column is a NumPy array of numbers, or texts or bytes."""
    keys = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        if not (isinstance(column, np.ndarray) and column.dtype.kind in "biuf"):
            encoded = (cell.encode() if isinstance(cell, str) else cell for cell in column)
            column = np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(keys))
        keys ^= column if column.dtype == np.uint64 else column.astype(float).view(np.uint64)
        keys ^= keys >> np.uint64(32)
        keys *= np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(29)
    return keys


def hold_out(
    labels: np.ndarray,
    keys: np.ndarray,
    places: Sequence[Any] | np.ndarray,
    learnt: dict[str, Any],
    fraction: float,
    folds: int | None = None,
    fold: int = 0,
    name: str = "eval",
) -> np.ndarray:
    """Returns a mask of the examples that are held out, whatever the run's seed.

    A new run takes a fold, or else `fraction` of each class. After that, it finds the same
    examples again by their `keys`, from `example_keys`, and trains on all others, new ones too.
    `places` say where each example is in the user's files, for people who read data.json.
    """
    check_fraction(fraction, name)
    entry, rule = "split" if name == "eval" else f"{name}_split", [fraction, folds, fold]
    if folds is None and not fold and not fraction:
        learnt[entry] = {"train": len(labels), "eval": 0, "held_out": []}
        return np.zeros(len(labels), bool)
    before, keys = learnt.get(entry), _without_repeats(keys)
    never_trained = np.isin(keys, stored := _unpacked((before or {}).get("keys", "")))
    is_kept = before and before.get("rule") == rule
    if is_kept:
        held = never_trained
    elif folds is None and not fold:
        held = _share(labels, fraction, name)
    else:
        held = _fold(labels, folds, fold)
    if held.all():
        raise UsageError(
            "data.path has only examples that this run holds out. It must be the training data. "
            "To evaluate on other data, give it as data.eval_path."
        )
    listed = [np.asarray(places[i]).item() for i in np.flatnonzero(held)[:MOST_LISTED]]
    record = {"train": int((~held).sum()), "eval": int(held.sum()), "held_out": listed}
    is_safe = held.any() and never_trained[held].all()
    if before and not is_safe and before != record:  # a record with no keys must be met exactly
        raise UsageError(
            f"The data or its split has changed, and the {name} set would have examples that this "
            f"run may have trained on. {_NEW_RUN.replace('eval', name)}"
        )
    learnt[entry] = record | {"rule": rule, "keys": _packed(stored if is_kept else keys[held])}
    log.info(f"Holding out {record['eval']:,} of {len(held):,} examples, as the {name} set.")
    return held


def check_not_moved(
    train: np.ndarray, *held: np.ndarray, learnt: dict[str, Any], kind: str = "examples"
) -> None:
    """Refuses keys that have left training for an eval set, as when a user splits the data anew.

    The smallest keys are stored, which are a random sample of all that the run has trained on.
    """
    if learnt.get("released"):
        return
    stored, evaluated = learnt.get("trained", {}), np.concatenate([train[:0], *held])
    before = _unpacked(stored.get(kind, ""))
    if len(suspects := before[np.isin(before, evaluated)]) and not np.isin(suspects, train).all():
        raise UsageError(f"The eval data has {kind} that this run has trained on. {_NEW_RUN}")
    sample = np.unique(np.sort(train)[:MOST_TRAINED_KEYS])
    sample = np.union1d(before, sample[~np.isin(sample, evaluated)])[:MOST_TRAINED_KEYS]
    learnt["trained"] = stored | {kind: _packed(sample)}


def _packed(keys: np.ndarray) -> str:
    return base64.b64encode(keys.astype("<u8").tobytes()).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")


def _share(labels: np.ndarray, fraction: float, name: str) -> np.ndarray:
    """Each class keeps an example. Labels that aren't integers count as one class."""
    labels = labels if labels.dtype.kind == "i" else np.zeros(len(labels), int)
    order, held, start = _by_label(labels), np.zeros(len(labels), bool), 0
    for count in np.bincount(labels).tolist():
        # Rounding the running total, rather than each class, keeps the sum right.
        share = round((start + count) * fraction) - round(start * fraction)
        held[order[start : start + max(0, min(share, count - 1))]] = True
        start += count
    if not held.any():
        raise UsageError(
            f"data.{name}_fraction={fraction} holds out none of {len(labels)} examples. Raise it, "
            f"or set data.{name}_path."
        )
    return held


def _fold(labels: np.ndarray, folds: Any, fold: Any) -> np.ndarray:
    if not (folds and 0 <= fold < folds and 2 <= folds <= len(labels)):
        raise UsageError(
            f"data.folds={folds} must be from 2 to the number of examples, {len(labels):,}, and "
            f"data.fold={fold} from 0 to one less than that."
        )
    # Dealt out in order of label, each fold gets its share of every class, or of every range.
    return np.argsort(_by_label(labels)) % folds == fold


def _by_label(labels: np.ndarray) -> np.ndarray:
    # RandomState's stream is frozen, so the order is the same in every NumPy.
    order = np.random.RandomState(0).permutation(len(labels))
    return order[np.argsort(labels[order], kind="stable")]


def _without_repeats(keys: np.ndarray) -> np.ndarray:
    """Adds to each key the number of equal ones before it, since only some may be held out."""
    order = np.argsort(keys, kind="stable")
    repeats = np.empty(len(keys), np.uint64)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return keys + repeats


def hold_out_end(
    total: int, read: Callable[[int, int], np.ndarray], learnt: dict[str, Any], fraction: float
) -> tuple[int, int]:
    """Returns the start and the stop of the held-out tokens. `read` gives any such stretch.

    A new run takes the last `fraction`. After that it finds the same stretch again, by its
    distance from either end, and trains on all other tokens, new ones too.
    """
    check_fraction(fraction)

    def edges(start: int, stop: int) -> str:
        ends = read(start, min(start + _EDGE, stop)), read(max(start, stop - _EDGE), stop)
        return xxhash.xxh3_64_hexdigest(np.concatenate(ends).astype("<i8").tobytes())

    length, before = round(total * fraction), learnt.get("split")
    start = total - length
    if before and length:
        size = before["eval"]
        starts = (before["start"], total - size - before["after"])
        found = [
            s for s in starts if 0 <= s <= total - size and edges(s, s + size) == before["edges"]
        ]
        if not (size and found) or fraction != before["fraction"]:
            raise UsageError(
                "The data or its split has changed, and the eval set could have tokens that this "
                f"run may have trained on. {_NEW_RUN}"
            )
        start, length = found[0], size
    place = {"start": start, "eval": length, "after": total - start - length}
    learnt["split"] = place | {"fraction": fraction, "edges": edges(start, start + length)}
    return start, start + length
