"""What the models and tasks of both backends ask of the data."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainkeel import UsageError
from trainkeel.data import DataSpec

MOST_CLASSES_IN_CONFUSION = 1000  # past this, the matrix and macro F1 are left out
NO_ISOLATION = (
    "This model can't keep the documents or conversations of a row apart: one would affect the "
    "next. Leave data.pack and data.mask_documents off, or choose a model that takes `positions`, "
    "as model=transformer does."
)


def check_labelled(data: DataSpec) -> None:
    data.require("inputs", "label", hint="For text, use task=language_model model=transformer.")
    if data.num_classes is None:
        raise UsageError(
            "Classification needs the number of classes: set data.num_classes. If the label is a "
            "number to predict, use task=regress."
        )
    if data.num_classes < 2:
        raise UsageError(
            f"Classification needs two classes or more, but the data has only "
            f"{data.class_names or 'one'}. Check data.path, and the labels or class folders."
        )


def check_tokens(data: DataSpec) -> None:
    data.require("inputs", "targets", hint="A language model needs tokens, as from data=text.")


def image_shape(shape: tuple[int, ...], halvings: int) -> tuple[tuple[int, ...], bool]:
    """(height, width, channels), and whether the data has its channels first, as torch's does."""
    channels_first = len(shape) == 3 and shape[0] <= 4 < shape[2]
    image = (*shape[1:], shape[0]) if channels_first else (*shape, 1)[:3]
    if len(shape) not in (2, 3) or min(image[:2]) < 2**halvings:
        raise UsageError(
            f"This CNN needs images of {2**halvings} pixels a side or more, but the inputs have "
            f"shape {shape}. Try fewer model.channels, or model=mlp."
        )
    return image, channels_first


def check_transformer(shape: tuple[int, ...], width: int, heads: int) -> None:
    if len(shape) != 1:
        raise UsageError(
            f"model=transformer needs tokens, but the inputs have shape {shape}. Try data=text."
        )
    if width % heads:
        raise UsageError(f"model.width={width} must be a multiple of model.heads={heads}.")


def transformer_flops(context: int, vocabulary: int, width: int, depth: int) -> float:
    """For a token, forward and backward: 6 for each weight of a matrix, and attention's scores."""
    weights = depth * 12 * width**2 + vocabulary * width
    return 6.0 * weights + 12.0 * depth * width * context


def check_logits(logits: tuple[int, ...], labels: tuple[int, ...]) -> None:
    if tuple(logits[:-1]) != tuple(labels):
        raise UsageError(
            f"The model gives logits {tuple(logits)} for labels {tuple(labels)}. Use model=mlp or "
            "cnn with task=classify, and model=transformer with task=language_model."
        )


def trial_tokens(vocabulary: int | None, length: int | None = None) -> np.ndarray:
    """Returns two short rows of tokens, of an even length, to try a model on."""
    length = min(8, length or 8) // 2 * 2
    return (40 + 7 * np.arange(2 * length).reshape(2, length)) % (vocabulary or 2)


def check_isolation(
    logits: Callable[[Any, Any], np.ndarray],
    vocabulary: int | None,
    length: Any,
    precise: bool = True,
) -> None:
    """Refuses unless `logits(tokens, positions)` gives a second document what it gets alone."""
    tokens = trial_tokens(vocabulary, length)
    half = tokens.shape[1] // 2
    try:
        packed = logits(tokens, np.tile(np.arange(half), (2, 2)))[:, half:]
    except TypeError as error:
        raise UsageError(f"{NO_ISOLATION} ({error})") from None
    if not are_close(packed, logits(np.roll(tokens, half, 1), None)[:, :half], precise):
        raise UsageError(NO_ISOLATION)


def are_close(found: np.ndarray, expected: np.ndarray, precise: bool) -> bool:
    """Whether most rows of logits are equal, as far as 32-bit or else 16-bit floats round.

    Not all need be, since rounding can send a token to another expert.
    """
    tolerance = 0.01 if precise and found.itemsize >= 4 else 0.2
    found, expected = found.astype(np.float32), expected.astype(np.float32)
    return not np.median((found - expected).std(-1) - tolerance * expected.std(-1)) > 0


def in_order_of(id2label: dict[Any, str], names: list[str]) -> list[str]:
    """Returns the class names, with each that a head of their number has in its place there."""
    if len(id2label) != len(names):
        return list(names)
    rest, places = list(names), {}
    for fold in (str, str.casefold):
        for place, label in id2label.items():
            same = [name for name in rest if fold(name) == fold(str(label))]
            if same and int(place) not in places:
                places[int(place)] = rest.pop(rest.index(same[0]))
    return [places[place] if place in places else rest.pop(0) for place in range(len(names))]


def gpt2_std(layer: str, std: float, depth: int) -> float:
    """Layers that add to the residual stream start smaller, so that depth doesn't widen it."""
    return std / (2 * depth) ** 0.5 if layer.endswith(("project", "down")) else std
