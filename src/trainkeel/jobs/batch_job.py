"""trainkeel batch: the first training batch as the task will get it. It makes no run folder."""

import logging
from typing import Any

import numpy as np
import PIL.Image

from trainkeel.base.arrays import to_numpy
from trainkeel.base.errors import UsageError
from trainkeel.base.files import replacing
from trainkeel.base.rng import seed_for_building
from trainkeel.data.cache import cache_dir
from trainkeel.data.fields import arrays_by_name
from trainkeel.data.readers.text import Bytes, Tokenizer
from trainkeel.engine.parts import Parts
from trainkeel.engine.session import Session
from trainkeel.loggers.console import aligned, number
from trainkeel.loggers.media import pixels

log = logging.getLogger(__name__)

TOKENS = ("inputs", "targets", "labels", "input_ids")  # how the names of such fields end
TEXTS, LABELS, PICTURES = 2, 8, 64  # the rows that are shown


def show_batch(session: Session) -> str:
    parts, config = Parts(session), session.config
    if session.runtime.jobs:
        raise UsageError("backend.config has its own data pipeline. Look at it with Kauldron.")
    microbatches = config.train.microbatches if isinstance(config.train.microbatches, int) else 1
    data = parts.inputs(microbatches, session.path).data
    seed_for_building(config.seed, 0, 0, "reads")  # as the trainer does
    item = next(parts.feed(data, 0, microbatches).items(range(1, 2)))
    placed = arrays_by_name(session.runtime.to_device(item.batch))
    arrays = {name: to_numpy(array) for name, array in placed.items()}
    rows = [(name, str(a.shape), a.dtype.name, *_range(a)) for name, a in arrays.items()]
    header = ("field", "shape", "dtype", "min", "mean", "max", "not finite")
    log.info(f"The batch of step 1:\n{aligned([header, *rows])}")

    coder = _tokenizer(session.job.config, data.derived or {})
    for name, array in arrays.items():
        is_whole = array.dtype.kind in "iu"
        if name == "label" and array.ndim == 1:
            names = dict(enumerate(data.class_names or ()))
            shown = (number(names.get(label, label)) for label in array[:LABELS].tolist())
            log.info(f"label[:{LABELS}]: {', '.join(shown)}")
        elif coder and is_whole and array.ndim == 2 and name.endswith(TOKENS):
            for row, tokens in enumerate(array[:TEXTS]):
                log.info(f"{name}[{row}]: {coder.decode(tokens[tokens >= 0].tolist())!r}")
        elif (grid := _pictures(array[:PICTURES])) is not None:
            path = cache_dir() / "batch" / f"{name.replace('/', '_')}.png"
            with replacing(path) as draft:
                PIL.Image.fromarray(grid).save(draft, "PNG")
            log.info(f"{name}[:{PICTURES}], as pictures: {path}")
    return "finished"


def _range(array: np.ndarray) -> list[str]:
    finite = array[np.isfinite(array)].astype(float)
    found = [finite.min(), finite.mean(), finite.max()] if finite.size else [None] * 3
    return [*map(number, found), str(array.size - finite.size)]


def _tokenizer(config: dict[str, Any], derived: dict[str, Any]) -> Bytes | Tokenizer | None:
    """Returns the one that made the data's tokens, where the config names it."""
    if name := config["data"].get("tokenizer"):
        return Tokenizer(name)
    return Bytes() if derived.get("tokenizer") == Bytes.identity else None


def _pictures(array: np.ndarray) -> np.ndarray | None:
    """Returns a grid, unless these can't be pictures. All but bytes are scaled to their range."""
    array = array[..., None] if array.ndim == 3 else array
    if array.ndim == 4 and array.shape[-1] not in (1, 3, 4):
        array = np.moveaxis(array, 1, -1)
    if array.ndim != 4 or array.shape[-1] not in (1, 3, 4) or min(array.shape[1:3]) < 8:
        return None
    if array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(float), posinf=0, neginf=0)
        array = (array - array.min()) / (np.ptp(array) or 1)
    return pixels(array)
