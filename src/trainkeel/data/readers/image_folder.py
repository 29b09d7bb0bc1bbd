"""`data=image_folder`: a folder of images for each class."""

import itertools
import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps
from pydantic import PositiveFloat
from tqdm import tqdm

from trainkeel.base import wire
from trainkeel.base.errors import UsageError, describe
from trainkeel.base.files import checksum
from trainkeel.data.cache import cached, fingerprint_files, remembered
from trainkeel.data.readers import sets
from trainkeel.data.readers.sets import entries, existing, files_under
from trainkeel.data.source import Data

log = logging.getLogger(__name__)

ENDINGS = {"jpg", "jpeg", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "ppm", "pgm"}
# Left to itself Pillow tries every format, and hands some to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_WHITES = {"I": (255, 1023, 4095, 65535), "F": (1, 255, 1023, 4095, 65535)}  # by Pillow's mode
_USUAL_WHITE = {"I": 65535, "F": 1}
_NO_WHITE = {"I": 2.0**32, "F": 2.0**128}  # until the peaks are known
_SET_AND_NOUN = re.compile(rf"(?i)({'|'.join(sets.EVAL_NAMES)})[-_ ]?(set|data|images)")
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
    white: PositiveFloat | None = None,
    folds: int | None = None,
    fold: int = 0,
    predict_path: str | None = None,
    previous: dict[str, Any] | None = None,
) -> Data:
    if not 0 <= shift < size:
        raise UsageError(f"data.shift={shift} must be at least 0, and below data.size={size}.")
    known = (derived or {}).get("class_names") or []
    whites = dict.fromkeys(_WHITES, white) if white else dict((derived or {}).get("white", {}))
    if predict_path:
        files = _images(root := existing("input", predict_path), list(files_under(root)))
        shown = [_printable(str(f.relative_to(root)) if f != root else f.name) for f in files]
        unlabelled = Images(files, shown, size, channels, whites, "file")
        unlabelled.check()
        return Data(None, unlabelled)

    learnt = sets.decisions(derived or previous)
    given = [existing("data.eval_path", eval_path)] if eval_path else []
    root, inside, others = _sets(
        _unwrapped(existing("data.path", path), known), given, known, learnt
    )
    files, found = _scan(root, inside)
    names = known or _classes(root, found)
    everything = Images(files, _numbered(files, found, names), size, channels, whites, "label")
    everything.fingerprint()  # names a file that can't be read
    keys = _keys(files)
    places = [_printable(str(file.relative_to(root))) for file in files]
    fraction = 0 if others else eval_fraction
    held = sets.hold_out(everything.labels, keys, places, learnt, fraction, folds, fold)

    sources: dict[str, Any] = {"eval": everything.part(held)} if held.any() else {}
    evaluated: list[Path] = []
    for name, folder in others.items():
        theirs, found = _scan(folder := _unwrapped(folder, names), entries(folder))
        images = replace(everything, files=theirs, labels=_numbered(theirs, found, names))
        sources["other" if name in sources else name] = images  # a fold takes the name eval
        evaluated += theirs
    sets.record_division(files, evaluated, learnt)
    train = everything.part(~held)
    if flip or shift:
        train = AugmentedImages(**vars(train), flip=flip, shift=shift)
    peaks = [images.check() for images in (train, *sources.values())]
    sets.check_not_moved(keys[~held], _keys(evaluated), learnt=learnt)
    for mode in () if white or derived else _WHITES:  # all sets share this dict
        if peak := max(found.get(mode, 0) for found in peaks):
            whites[mode] = next((w for w in _WHITES[mode] if peak < w * 1.001), peak)
            log.info(f"Images of over 8 bits reach {peak:g}, so data.white is {whites[mode]:g}.")
    learnt |= {"class_names": names, "white": whites}
    return Data(train, sources.pop("eval", None), len(names), sources, names, learnt)


@dataclass
class Images:
    """Bytes of shape (size, size, channels): the middle square of each image, upright."""

    files: list[Path]
    labels: Any  # an array of classes, or a list of the files' names
    size: int
    channels: int
    whites: dict[str, float]  # for images of over 8 bits, the value that becomes 255
    field: str  # their name in an example: "label" or "file"

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        with _opened(self.files[index]) as image:
            pixels = _pixels(image, self.size, self.channels, _USUAL_WHITE | self.whites)
        return {"inputs": pixels, self.field: self.labels[index]}

    def origin(self, index: int) -> str:
        return str(self.files[index])

    def fingerprint(self) -> str:
        unusual = sorted(self.whites.items() - _USUAL_WHITE.items())
        try:
            return wire.digest([fingerprint_files(self.files), self.labels, *unusual])
        except OSError as error:
            raise UsageError(f"Can't read {error.filename}: {error.strerror}.") from None

    def part(self, mask: np.ndarray) -> "Images":
        files = list(itertools.compress(self.files, mask))
        return replace(self, files=files, labels=self.labels[mask])

    def check(self) -> dict[str, float]:
        """Decodes every image once, so that a broken one shows now. Returns each mode's peak."""
        peaks, problems = [("I", 0.0), ("F", 0.0)], []

        def look(file: Path) -> None:
            try:
                with _opened(file) as image:
                    _pixels(image, self.size, self.channels, _NO_WHITE | self.whites)
                    if image.mode[0] in _WHITES:
                        peaks.append((image.mode[0], float(np.asarray(image).max())))
            except UsageError as error:
                problems.append(str(error))

        def write(marker: Path) -> None:
            with ThreadPoolExecutor() as pool:
                blocks = range(0, len(self), 256)
                for at in tqdm(blocks, "Checking images", disable=None, leave=False, delay=1):
                    list(pool.map(look, self.files[at : at + 256]))
            if problems:
                more = [f"And {len(problems) - 20} more."] if len(problems) > 20 else []
                raise UsageError("\n".join(sorted(problems)[:20] + more))
            marker.write_text(json.dumps(dict(sorted(peaks))))

        name = wire.digest([self.fingerprint(), self.whites])
        return json.loads(cached("checked-images", name, write).read_text())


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


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            yield image
    except Exception as error:  # Pillow's decoders raise all kinds
        raise UsageError(
            f"{file} is broken ({describe(error)}). Replace it, or remove it."
        ) from None


def _pixels(image: Image.Image, size: int, channels: int, whites: dict[str, float]) -> np.ndarray:
    image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes faster at a fraction of its size
    image = ImageOps.exif_transpose(image)
    if white := whites.get(image.mode[0]):  # convert() would clip 16 bits, and blacken floats
        values = np.asarray(image, np.float64) * (255 / white)
        if not 0 <= values.min() <= values.max() < 255.5:
            raise ValueError("its values aren't all between 0 and data.white")
        image = Image.fromarray(np.rint(values).astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    image = ImageOps.fit(image.convert("RGB" if channels == 3 else "L"), (size, size))
    return np.asarray(image).reshape(size, size, channels)


def _keys(files: list[Path]) -> np.ndarray:
    return sets.example_keys(remembered(checksum, files))


def _folders(root: Path) -> list[Path]:
    return [path for path in entries(root) if path.is_dir()]


def _is_image(path: Path) -> bool:
    return path.suffix[1:].lower() in ENDINGS


def _unwrapped(root: Path, classes: list[str]) -> Path:
    """Descends through any lone folder that has folders but no images, as unzipping leaves."""
    while len(inside := _folders(root)) == 1 and _printable(inside[0].name) not in classes:
        if inside[0].is_symlink() and root.resolve().is_relative_to(inside[0].resolve()):
            break  # a loop
        if not _folders(inside[0]) or any(map(_is_image, entries(inside[0]))):
            break
        root = inside[0]
    return root


def _sets(
    root: Path, given: list[Path], known: list[str], learnt: dict[str, Any]
) -> tuple[Path, list[Path], dict[str, Path]]:
    """Returns the folder of the training classes, what to read in it, and the eval folders."""
    folders = _folders(root)
    named, released = {"train": folders}, learnt.get("released", False)
    # A folder of images is a class, even blood_test/, unless it is named just as a set is.
    spelt_out = not released and any(_SET_AND_NOUN.fullmatch(f.name) for f in folders)
    if learnt["by_name"] and (spelt_out or any(_folders(f) or _is_eval(f) for f in folders)):
        has_train = any(folder.name.lower() == "train" and _folders(folder) for folder in folders)
        named |= sets.name_sets(
            folders, sets.Naming(given, not has_train, False, released), _folders
        )
    trained = named.pop("train")
    left_out = {*folders} - {*trained}
    nested = bool(left_out) and all(_folders(f) or "train" in f.name.lower() for f in trained)
    if any(len(some) > 1 for some in named.values()) or (nested and len(trained) != 1):
        raise UsageError(f"{root} has the sets {[folder.name for folder in folders]}. {_CHOOSE}")
    if nested:
        root = _unwrapped(trained[0], known)
    others = {name: some[0] for name, some in (named | {"eval": given} if given else named).items()}
    left_out = {folder.resolve() for folder in (*left_out, *given)}
    inside = [entry for entry in entries(root) if entry.resolve() not in left_out]
    inner = (found for folder in filter(Path.is_dir, inside) for found in _folders(folder))
    if learnt["by_name"] and (stray := next(filter(_is_eval, inner), None)):
        raise UsageError(f"{stray} is a set inside a class. Arrange them as train/cat, test/cat.")
    return root, inside, others


def _is_eval(folder: Path) -> bool:
    return folder.name.lower() in sets.EVAL_NAMES


def _scan(root: Path, inside: list[Path]) -> tuple[list[Path], list[str]]:
    """Returns the images in those entries of `root`, and the class of each."""
    files = _images(root, [file for entry in inside for file in files_under(entry)], loose=False)
    classes = [file.relative_to(root).parts[0] for file in files]
    if lost := sorted({entry.name for entry in inside if entry.is_dir()} - set(classes)):
        log.warning(f"{root}: the classes {lost} have no images that we read, and are left out.")
    return files, [_printable(name) for name in classes]


def _images(root: Path, files: list[Path], loose: bool = True) -> list[Path]:
    """Returns the images among `files`. `loose` admits those that are in no class's folder."""
    images = [file for file in files if _is_image(file) and (loose or file.parent != root)]
    if not images:
        wanted = "images" if loose else "a folder of images for each class, as in cat/1.jpg"
        raise UsageError(f"{root} needs {wanted}.")
    if others := sorted({*files} - {*images}):
        log.warning(f"Leaving out {len(others):,} other files of {root}, such as {others[0]}.")
    return images


def _classes(root: Path, found: list[str]) -> list[str]:
    sets.log_classes(names := sorted(set(found)))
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
            raise UsageError(
                f"{file} is of the class {name!r}, which training doesn't have. Remove that "
                "folder, or set data.path to the training set's."
            )
    return np.array([numbers[name] for name in classes], np.int64)


def _printable(name: str) -> str:
    """macOS spells accents in file names in another way, and Linux allows any bytes."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
