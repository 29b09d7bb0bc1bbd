"""`data=arrays`: an .npz file, or a folder of memory-mapped .npy files."""

import logging
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.base import wire
from trainkeel.base.errors import UsageError, describe
from trainkeel.base.files import write_atomically
from trainkeel.data.cache import cache_dir, fingerprint_files
from trainkeel.data.readers.sets import EVAL_NAMES, Naming, entries, existing, name_sets
from trainkeel.data.source import ArraySource, Data

log = logging.getLogger(__name__)

MOST_NPZ_BYTES = 4 * 2**30  # unpacked, since every rank holds it all
MOST_CLASSES = 1_000_000
_VALUES_AT_A_TIME = 2**18
_ENDINGS = ("_inputs", "_labels")
_DAMAGE = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error)


def arrays(
    path: str,
    num_classes: int | None = None,
    derived: dict[str, Any] | None = None,
    regress: bool = False,
    refuse_nan: bool = False,
    predict_path: str | None = None,
    previous: dict[str, Any] | None = None,
) -> Data:
    if predict_path:
        found, files = _load(existing("input", predict_path), lambda keys: {k: k for k in keys})
        if len(keys := [key for key in found if len(found) == 1 or key == "inputs"]) != 1:
            raise UsageError(f"{predict_path} has {list(found)}. Name one of them inputs.")
        inputs, contents = found[keys[0]], fingerprint_files(files.values())
        _check_inputs(predict_path, inputs, inputs, inputs)
        _check_finite(predict_path, inputs, contents, refuse_nan)
        return Data(None, Arrays(predict_path, {"inputs": inputs}, contents))

    found, files = _load(existing("data.path", path), _our_names)
    names = sorted({key.rpartition("_")[0] for key in found}, key=lambda n: (n != "train", n))
    for name in names if derived is not None and names else ["train", *names]:
        for key in (name + ending for ending in _ENDINGS):
            if key not in found:
                raise UsageError(
                    f"{path} has no {key}. It needs train_inputs, train_labels, eval_inputs and "
                    f"eval_labels, or x_train and so on. It has {', '.join(found) or 'none'}."
                )
    labels = {name: _squeezed(found[f"{name}_labels"]) for name in names}
    first = names[0]  # the training set, which only eval.py can do without
    if regress and not wire.is_numeric(labels[first].dtype):
        raise UsageError(f"{path}: {first}_labels must hold numbers, for task=regress.")
    learnt = derived or (None if num_classes else previous) or {}
    if "num_classes" not in learnt:
        learnt = {"num_classes": None, "class_names": None}
        learnt |= label_scale(labels[first]) if regress else _classes(labels[first], num_classes)

    def source(name: str) -> ArraySource:
        inputs, where = found[f"{name}_inputs"], f"{path}: {name}"
        _check_inputs(f"{where}_inputs", inputs, labels[name], found[f"{first}_inputs"])
        contents = fingerprint_files(dict.fromkeys(files[name + ending] for ending in _ENDINGS))
        for ending in _ENDINGS:
            _check_finite(where + ending, found[name + ending], contents, refuse_nan)
        label = _numbered(f"{where}_labels", without_offset(labels[name], learnt), learnt)
        fields = {"inputs": inputs, "label": label}
        return Arrays(f"{where}_inputs", fields, wire.digest([name, contents]))

    sets: dict[str, Any] = {name: source(name) for name in names}
    further = {name: source for name, source in sets.items() if name not in ("train", "eval")}
    classes = learnt["num_classes"]
    return Data(sets[first], sets.get("eval"), classes, further, learnt["class_names"], learnt)


def label_scale(labels: np.ndarray) -> dict[str, Any]:
    """Returns what task=regress scales each of its targets by."""
    mean, std = labels.mean(0, np.float64), labels.std(0, np.float64)
    std = np.where(std > 0, std, 1)
    # Labels reach the task as float32, whose steps near a Unix time are two minutes.
    offset = np.where(np.spacing(np.float32(abs(mean))) > 1e-4 * std, mean, 0)
    found = {"label_mean": (mean - offset).tolist(), "label_std": std.tolist()}
    return found | ({"label_offset": offset.tolist()} if offset.any() else {})


def without_offset(labels: np.ndarray, learnt: dict[str, Any]) -> np.ndarray:
    """The evaluator adds it back to the labels and predictions that it writes."""
    return labels - np.array(learnt["label_offset"]) if "label_offset" in learnt else labels


class Arrays(ArraySource):
    def __init__(self, name: str, arrays: dict[str, np.ndarray], fingerprint: str) -> None:
        super().__init__(arrays, fingerprint)
        self._name = name

    def origin(self, index: int) -> str:
        return f"{self._name}[{index}]"


def _our_names(keys: list[str]) -> dict[str, str]:
    """Returns our name for each array that we read. Keras's are x_train, y_train and so on."""
    if ours := {key: key for key in keys if key.endswith(_ENDINGS)}:
        return ours
    keras = {key.lower(): key for key in keys}
    given = [Path(name) for name in ("train", *EVAL_NAMES) if f"x_{name}" in keras]
    sets = name_sets(given, Naming(), labelled=lambda name: f"y_{name}" in keras)
    return {
        keras[key]: name + ending
        for name, found in sets.items()
        for ending, letter in zip(_ENDINGS, "xy", strict=True)
        if found and (key := f"{letter}_{found[0]}") in keras
    }


def _load(path: Path, choose: Callable[[list[str]], dict[str, str]]) -> tuple[dict, dict]:
    """Returns the arrays by name, and the file of each."""
    found, file, key = {}, path, ""
    try:
        if path.is_dir() or path.suffix == ".npy":
            saved = entries(path) if path.is_dir() else [path]
            stems = {file.stem: file for file in saved if file.suffix == ".npy"}
            files = {name: stems[stem] for stem, name in choose(list(stems)).items()}
            for key, file in files.items():
                found[key] = np.lib.format.open_memmap(file, mode="r")
            return found, files
        if not zipfile.is_zipfile(path):
            raise UsageError(f"{path} isn't a whole .npz file, or a folder of .npy files.")
        with np.load(path, allow_pickle=False) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > MOST_NPZ_BYTES:
                raise UsageError(
                    f"{path} unpacks to more than {MOST_NPZ_BYTES >> 30} GiB. Unzip it and set "
                    "data.path to the folder, whose files are then memory-mapped."
                )
            for key, name in choose(list(archive)).items():
                found[name] = archive[key]
        return found, dict.fromkeys(found, path)
    except _DAMAGE as error:
        if "object" in str(error).lower():
            raise UsageError(
                f"{file}: {key} holds Python objects, which are never unpickled. Save it as "
                "numbers or text: array.astype(float), or array.astype(str)."
            ) from None
        raise UsageError(f"Can't read {file}: {describe(error)}") from None


def _squeezed(labels: np.ndarray) -> np.ndarray:
    labels = np.strings.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def _check_inputs(where: str, inputs: np.ndarray, labels: np.ndarray, like: np.ndarray) -> None:
    if not wire.is_numeric(inputs.dtype):
        raise UsageError(f"{where} holds {inputs.dtype}, and must hold numbers.")
    if not inputs.ndim or inputs.shape[:1] != labels.shape[:1]:
        raise UsageError(
            f"{where} has shape {inputs.shape} and its labels {labels.shape}. "
            "Both need one row an example."
        )
    # Only bytes are scaled as pixels, so a mix would be evaluated on another scale.
    if inputs.shape[1:] != like.shape[1:] or (inputs.dtype == "uint8") != (like.dtype == "uint8"):
        raise UsageError(
            f"{where} has rows of {inputs.dtype}{list(inputs.shape[1:])}, but training has "
            f"{like.dtype}{list(like.shape[1:])}. Save them alike."
        )


def _check_finite(where: str, array: np.ndarray, contents: str, refuse: bool) -> None:
    """A pass is noted in the cache, so that a resume doesn't read all the data again."""
    marker = cache_dir() / "finite" / wire.digest([where, contents])
    if array.dtype.kind != "f" or marker.exists():
        return
    if (at := _first_not(np.isfinite, array)) is None:
        with suppress(OSError):  # a read-only home costs only time
            write_atomically(marker, b"")
    elif refuse:
        raise UsageError(
            f"{where}{list(at)}, in row {at[0]}, is {array[at]}. Fill it, or remove the row. If "
            "your task expects such values, set data.refuse_nan=false."
        )
    else:
        log.warning(f"{where}{list(at)}, in row {at[0]}, is {array[at]}.")


def _classes(labels: np.ndarray, num_classes: int | None) -> dict[str, Any]:
    """Labels that aren't one whole number, name or one-hot row an example are left to the task."""
    if labels.dtype.kind == "U":
        names = np.unique(labels).tolist()
        return {"num_classes": num_classes or len(names), "class_names": names}
    if num_classes is None and labels.ndim == 2 and _first_not(_one_hot, labels) is None:
        return {"num_classes": labels.shape[1], "one_hot": True}
    if num_classes or labels.ndim != 1 or not len(labels) or _first_not(_whole, labels):
        return {"num_classes": num_classes}
    if (num_classes := max(int(labels.max()), 0) + 1) > MOST_CLASSES:
        raise UsageError(
            f"train_labels goes up to {labels.max()}. Number the classes from 0, or set "
            "data.num_classes if there really are so many. To predict a number, use task=regress."
        )
    if len(empty := np.setdiff1d(np.arange(num_classes), np.unique(labels))):
        log.warning(
            f"train_labels has no example of {len(empty):,} of its {num_classes:,} classes, such "
            f"as {empty[0]}. Number the classes from 0. To predict a number, use task=regress."
        )
    return {"num_classes": num_classes}


def _numbered(where: str, labels: np.ndarray, learnt: dict[str, Any]) -> np.ndarray:
    if labels.dtype.kind == "U":
        numbers = {name: number for number, name in enumerate(learnt["class_names"] or [])}
        names, rows = np.unique(labels, return_inverse=True)
        if unknown := [name for name in names.tolist() if name not in numbers]:
            raise UsageError(f"{where} has the label {unknown[0]!r}, which training doesn't have.")
        labels = np.array([numbers[name] for name in names], np.int64)[rows]
    if learnt.get("one_hot") and labels.ndim == 2:
        if at := _first_not(_one_hot, labels):
            raise UsageError(f"{where}{list(at)} isn't one-hot, as the training labels are.")
        labels = labels.argmax(1)
    count = learnt["num_classes"]
    checked = count is not None and (labels.ndim == 1 or labels.dtype.kind in "iu")
    if checked and (at := _first_not(lambda x: _whole(x) & (x >= 0) & (x < count), labels)):
        raise UsageError(
            f"{where}{list(at)} is {labels[at]}, but {count} classes allow whole numbers "
            "from 0. Fix the label, or set data.num_classes."
        )
    return labels


def _whole(labels: np.ndarray) -> np.ndarray:
    return np.isfinite(labels) & (labels == np.floor(labels))


def _one_hot(labels: np.ndarray) -> np.ndarray:
    return (labels.max(1) == 1) & (np.count_nonzero(labels, 1) == 1)


def _first_not(good: Callable[[np.ndarray], np.ndarray], array: np.ndarray) -> tuple | None:
    """Returns the first bad value's index. It reads in pieces, so that memory stays flat."""
    rows = _VALUES_AT_A_TIME // max(1, array[:1].size) + 1
    for start in range(0, len(array), rows):
        if not (found := good(array[start : start + rows])).all():
            row, *within = np.argwhere(~found)[0].tolist()
            return start + row, *within
    return None
