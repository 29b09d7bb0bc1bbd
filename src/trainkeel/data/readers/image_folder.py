"""`data=image_folder`: a folder of images for each class."""

import itertools
import logging
import os
import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

from trainkeel.base import wire
from trainkeel.base.errors import UsageError, describe
from trainkeel.data.cache import cache_dir, make_once
from trainkeel.data.fingerprint import fingerprint_files
from trainkeel.data.readers.paths import entries, existing, files_under
from trainkeel.data.readers.split import check_fraction, held_out, log_classes, split_record
from trainkeel.data.source import Data

log = logging.getLogger(__name__)

ENDINGS = {"jpg", "jpeg", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "ppm", "pgm"}
EVAL_FOLDERS = ("eval", "val", "valid", "validation", "test")  # the first found is the eval set
_SET_NAME = re.compile(  # as in Training, seg_test and valset
    r"(?<![a-z])(train|eval|val|test)(ing|uation|id|idation)?(set|data|images)?(?![a-z])"
)
# Left to itself Pillow tries every format, and hands some to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_CHOOSE = "Set data.path to the one to train on, and data.eval_path to the one to evaluate on."


def image_folder(
    path: str,
    eval_path: str | None = None,
    eval_fraction: float = 0.2,
    size: int = 64,
    channels: Literal[1, 3] = 3,
    flip: bool = False,
    shift: int = 0,
    derived: dict[str, Any] | None = None,
) -> Data:
    check_fraction(eval_fraction)
    if not 0 <= shift < size:
        raise UsageError(f"data.shift={shift} must be at least 0, and below data.size={size}.")
    known = (derived or {}).get("class_names") or []
    root, others = _sets(_unwrapped(existing("data.path", path), known))
    if eval_path:
        others["eval"] = existing("data.eval_path", eval_path)
    files, found = _scan(root := _unwrapped(root, known))
    names = known or _classes(root, found)
    everything = Images(files, _numbered(files, found, names), size, channels)
    held = held_out(everything.labels, 0 if others else eval_fraction)

    sets: dict[str, Any] = {"eval": everything.part(held)} if held.any() else {}
    for name, folder in others.items():
        theirs, found = _scan(_unwrapped(folder, names))
        sets[name] = Images(theirs, _numbered(theirs, found, names), size, channels)
    train = everything.part(~held)
    if flip or shift:
        train = AugmentedImages(**vars(train), flip=flip, shift=shift)
    for images in (train, *sets.values()):
        images.check()
    split = split_record(held, [_printable(str(file.relative_to(root))) for file in files])
    learnt = {"class_names": names, "split": split}
    return Data(train, sets.pop("eval", None), len(names), sets, names, learnt)


@dataclass
class Images:
    """Bytes of shape (size, size, channels): the middle square of each image, upright."""

    files: list[Path]
    labels: np.ndarray
    size: int
    channels: int

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        try:
            with Image.open(self.files[index], formats=_FORMATS) as image:
                pixels = _pixels(image, self.size, self.channels)
        except Exception as error:  # Pillow's decoders raise all kinds
            raise UsageError(
                f"{self.files[index]} is broken ({describe(error)}). Replace it, or remove it."
            ) from None
        return {"inputs": pixels, "label": self.labels[index]}

    def fingerprint(self) -> str:
        try:
            return wire.digest([fingerprint_files(self.files), self.labels])
        except OSError as error:
            raise UsageError(f"Can't read {error.filename}: {error.strerror}.") from None

    def part(self, mask: np.ndarray) -> "Images":
        files = list(itertools.compress(self.files, mask))
        return replace(self, files=files, labels=self.labels[mask])

    def check(self) -> None:
        """Decodes every image once, so that a broken one shows before training and not hours in."""

        def problem(index: int) -> str | None:
            try:
                self[index]
            except UsageError as error:
                return str(error)
            return None

        def write(marker: Path) -> None:
            problems: list[str] = []
            with ThreadPoolExecutor() as pool:
                blocks = range(0, len(self), 256)
                for at in tqdm(blocks, "Checking images", disable=None, leave=False, delay=1):
                    problems += filter(None, pool.map(problem, range(len(self))[at : at + 256]))
            if problems:
                more = [f"And {len(problems) - 20} more."] if len(problems) > 20 else []
                raise UsageError("\n".join(problems[:20] + more))
            marker.touch()

        make_once(cache_dir() / "checked-images" / self.fingerprint(), write)


@dataclass
class AugmentedImages(Images):
    flip: bool
    shift: int

    def augment(self, example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        pixels, edge = example["inputs"], (self.shift, self.shift)
        top, left = rng.integers(2 * self.shift + 1, size=2)
        padded = np.pad(pixels, (edge, edge, (0, 0)), "reflect")
        pixels = padded[top : top + self.size, left : left + self.size]
        return example | {"inputs": pixels[:, ::-1] if self.flip and rng.random() < 0.5 else pixels}


def _pixels(image: Image.Image, size: int, channels: int) -> np.ndarray:
    image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes faster at a fraction of its size
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # convert() would clip 16 bits to white, and floats to black
        values = np.asarray(image, np.float64) * (255 if image.mode == "F" else 1 / 257)
        if not 0 <= values.min() <= values.max() < 255.5:
            raise ValueError("its values fit neither 16 bits nor the range 0 to 1")
        image = Image.fromarray(np.rint(values).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = ImageOps.fit(image.convert("RGB" if channels == 3 else "L"), (size, size))
    return np.asarray(image).reshape(size, size, channels)


def _folders(root: Path) -> list[Path]:
    return [path for path in entries(root) if path.is_dir()]


def _is_image(path: Path) -> bool:
    return path.suffix[1:].lower() in ENDINGS


def _unwrapped(root: Path, classes: list[str]) -> Path:
    """Past any lone folder that has folders but no images, as unzipping leaves."""
    while len(inside := _folders(root)) == 1 and _printable(inside[0].name) not in classes:
        if inside[0].is_symlink() and root.resolve().is_relative_to(inside[0].resolve()):
            break  # a loop
        if not _folders(inside[0]) or any(map(_is_image, entries(inside[0]))):
            break
        root = inside[0]
    return root


def _sets(root: Path) -> tuple[Path, dict[str, Path]]:
    """The training folder and the eval folders, where `root` is laid out as train/ and val/."""
    folders = {path.name.lower(): path for path in _folders(root)}
    kinds = {name: match[1] for name in folders if (match := _SET_NAME.search(name))}
    # Among many others, bullet_train and test_tube are classes.
    are_sets = {"train"} < set(kinds.values()) and 2 * len(kinds) >= len(folders)
    if are_sets and "train" not in folders:
        if len(set(kinds.values())) < len(kinds):
            raise UsageError(f"{root} has the sets {list(kinds)}. {_CHOOSE}")
        folders = {kinds.get(name, name): path for name, path in folders.items()}
    train = folders.pop("train", None)
    if not (train and (are_sets or _folders(train))):  # else it is a class: trains
        return root, {}
    found = [name for name in EVAL_FOLDERS if name in folders]
    if unused := sorted(set(folders) - set(found)):
        log.warning(f"Of {root}, only train/ and eval folders are used, and not {unused}.")
    return train, {name if i else "eval": folders[name] for i, name in enumerate(found)}


def _scan(root: Path) -> tuple[list[Path], list[str]]:
    """The images, and the class of each."""
    files, classes, skipped = [], [], []
    for entry in entries(root):
        for file in files_under(entry) if entry.is_dir() else [entry]:
            if file != entry and _is_image(file):
                files.append(file)
                classes.append(_printable(entry.name))
            else:
                skipped.append(file)
    if not files:
        raise UsageError(f"{root} needs a folder of images for each class, as in cat/1.jpg.")
    if skipped:
        log.info(f"Not images of a class, and left out: {len(skipped):,}, such as {skipped[0]}")
    return files, classes


def _classes(root: Path, found: list[str]) -> list[str]:
    log_classes(names := sorted(set(found)))
    inner = [{path.name for path in _folders(folder)} for folder in _folders(root)]
    if len(shared := [some for some in inner if len(some) > 1]) > 1 and shared[0] & shared[1]:
        log.warning(
            f"The folders of {root} are taken for classes, but share subfolders such as "
            f"{min(shared[0] & shared[1])!r}. Are they sets? {_CHOOSE}"
        )
    return names


def _numbered(files: list[Path], classes: list[str], names: list[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(names)}
    for file, name in zip(files, classes, strict=True):
        if name not in numbers:
            raise UsageError(f"{file} is of the class {name!r}, which training doesn't have.")
    return np.array([numbers[name] for name in classes], np.int64)


def _printable(name: str) -> str:
    """macOS spells accents in file names in another way, and Linux allows any bytes."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
