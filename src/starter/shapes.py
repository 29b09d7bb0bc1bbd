"""What the models and tasks of both backends ask of the data."""

from trainkeel import UsageError
from trainkeel.data import DataSpec

MOST_CLASSES_IN_CONFUSION = 1000  # past this, the matrix and macro F1 are left out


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


def gpt2_std(layer: str, std: float, depth: int) -> float:
    """Layers that add to the residual stream start smaller, so that depth doesn't widen it."""
    return std / (2 * depth) ** 0.5 if layer.endswith(("project", "down")) else std
