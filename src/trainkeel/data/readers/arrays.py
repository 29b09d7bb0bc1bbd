"""`data=arrays`: an .npz file, or a folder of memory-mapped .npy files."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.base import wire
from trainkeel.base.errors import UsageError, describe
from trainkeel.data.fingerprint import fingerprint_files
from trainkeel.data.readers.paths import entries, existing
from trainkeel.data.source import ArraySource, Data

MOST_NPZ_BYTES = 4 * 2**30  # unpacked, since every rank holds it all
MOST_CLASSES = 1_000_000
_LABELS_AT_A_TIME = 2**18
_ENDINGS = ("_inputs", "_labels")
_DAMAGE = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error)


def arrays(
    path: str, num_classes: int | None = None, derived: dict[str, Any] | None = None
) -> Data:
    found, files = _load(existing("data.path", path))
    names = sorted({key.rpartition("_")[0] for key in found}, key=lambda n: (n != "train", n))
    for name in names if derived is not None and names else ["train", *names]:
        for key in (name + ending for ending in _ENDINGS):
            if key not in found:
                raise UsageError(
                    f"{path} has no {key}. It needs train_inputs, train_labels, eval_inputs and "
                    f"eval_labels, and has {', '.join(found) or 'none of them'}."
                )
    labels = {name: _squeezed(found[f"{name}_labels"]) for name in names}
    first = names[0]  # the training set, which only eval.py can do without
    if "num_classes" not in (derived or {}):
        derived = _classes(labels[first], num_classes)
    assert derived is not None

    def source(name: str) -> ArraySource:
        inputs, where = found[f"{name}_inputs"], f"{path}: {name}"
        _check_inputs(where, inputs, labels[name], found[f"{first}_inputs"])
        label = _numbered(f"{where}_labels", labels[name], **derived)
        contents = fingerprint_files(dict.fromkeys(files[name + ending] for ending in _ENDINGS))
        return ArraySource({"inputs": inputs, "label": label}, wire.digest([name, contents]))

    sets = {name: source(name) for name in names}
    further: dict[str, Any] = {k: v for k, v in sets.items() if k not in ("train", "eval")}
    return Data(sets[first], sets.get("eval"), evals=further, derived=derived, **derived)


def _load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Path]]:
    """The arrays by name, and the file of each."""
    found: dict[str, np.ndarray] = {}
    file, key = path, ""
    try:
        if path.is_dir():
            saved = (p for p in entries(path) if p.suffix == ".npy")
            files = {p.stem: p for p in saved if p.stem.endswith(_ENDINGS)}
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
            for key in (key for key in archive if key.endswith(_ENDINGS)):
                found[key] = archive[key]
        return found, dict.fromkeys(found, path)
    except _DAMAGE as error:
        if "object" in str(error).lower():
            raise UsageError(
                f"{file}: {key} holds Python objects, which are never unpickled. Save it as "
                "numbers or text: array.astype(float), or array.astype(str)."
            ) from None
        raise UsageError(f"Can't read {file}: {describe(error)}") from None


def _squeezed(labels: np.ndarray) -> np.ndarray:
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def _check_inputs(where: str, inputs: np.ndarray, labels: np.ndarray, like: np.ndarray) -> None:
    if not wire.is_numeric(inputs.dtype):
        raise UsageError(f"{where}_inputs holds {inputs.dtype}, and must hold numbers.")
    if not inputs.ndim or inputs.shape[:1] != labels.shape[:1]:
        raise UsageError(
            f"{where}_inputs has shape {inputs.shape} and its labels {labels.shape}. "
            "Both need one row an example."
        )
    # Only bytes are scaled as pixels, so a mix would be evaluated on another scale.
    if inputs.shape[1:] != like.shape[1:] or (inputs.dtype == "uint8") != (like.dtype == "uint8"):
        raise UsageError(
            f"{where}_inputs has rows of {inputs.dtype}{list(inputs.shape[1:])}, but training has "
            f"{like.dtype}{list(like.shape[1:])}. Save them alike."
        )


def _classes(labels: np.ndarray, num_classes: int | None) -> dict[str, Any]:
    """Labels that aren't one whole number or name an example are left to the task."""
    names = None
    if labels.dtype.kind in "SU":
        names = np.unique(labels).astype(str).tolist()
        num_classes = num_classes or len(names)
    elif num_classes is None and labels.ndim == 1 and len(labels):
        if _first_outside(labels, -np.inf, np.inf) is None:
            num_classes = max(int(labels.max()), 0) + 1
        if (num_classes or 0) > MOST_CLASSES:
            raise UsageError(
                f"train_labels goes up to {labels.max()}. Number the classes from 0, or set "
                "data.num_classes if there really are so many."
            )
    return {"num_classes": num_classes, "class_names": names}


def _numbered(
    where: str, labels: np.ndarray, num_classes: int | None, class_names: list[str] | None
) -> np.ndarray:
    if labels.dtype.kind in "SU":
        numbers = {name: number for number, name in enumerate(class_names or [])}
        names, rows = np.unique(labels.astype(str), return_inverse=True)
        if unknown := [name for name in names.tolist() if name not in numbers]:
            raise UsageError(f"{where} has the label {unknown[0]!r}, which training doesn't have.")
        labels = np.array([numbers[name] for name in names], np.int64)[rows]
    checked = num_classes is not None and (labels.ndim == 1 or labels.dtype.kind in "iu")
    if checked and (at := _first_outside(labels, 0, num_classes)) is not None:
        raise UsageError(
            f"{where}{list(at)} is {labels[at]}, but {num_classes} classes allow whole numbers "
            "from 0. Mend the label, or set data.num_classes."
        )
    return labels


def _first_outside(labels: np.ndarray, low: Any, high: Any) -> tuple[int, ...] | None:
    """A piece at a time, so that memory doesn't grow with the data."""
    rows = _LABELS_AT_A_TIME // max(1, labels[:1].size) + 1
    for start in range(0, len(labels), rows):
        part = labels[start : start + rows].astype(np.float64)
        good = (part >= low) & (part < high) & (part == np.floor(part))
        if not good.all():
            row, *within = np.argwhere(~good)[0].tolist()
            return start + row, *within
    return None
