"""Adapts other libraries' data sets, without importing any of them."""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.data.fields import log_downcast
from trainkeel.data.source import Data

log = logging.getLogger(__name__)

_TEXT = ("string", "large_string", "string_view", "binary", "large_binary")


def is_stream(source: Any) -> bool:
    """torch's IterableDataset inherits a __getitem__ that only raises."""
    indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    iterable_only = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)
    return hasattr(source, "__iter__") and (iterable_only or not indexed)


def adapt(data: Data, keep_dtypes: Collection[str] = ()) -> Data:
    if not isinstance(data, Data):
        raise UsageError(f"data._target_ must give a trainkeel.data.Data, not a {type(data)}.")
    data = data.map(partial(_hugging_face, keep_dtypes))
    names = getattr((_features(data.train) or {}).get("label"), "names", None)
    if names and data.num_classes in (None, len(names)):
        return replace(data, num_classes=len(names), class_names=data.class_names or list(names))
    return data


def version_of(source: Any) -> dict[str, str]:
    """Returns Hugging Face's hash. It can change though the data doesn't, so no resume uses it."""
    version = getattr(source, "_fingerprint", None) if _features(source) else None
    return {"version": version} if version else {}


def _features(source: Any) -> dict[str, Any] | None:
    return source.features if hasattr(source, "rename_column") else None


def _hugging_face(keep_dtypes: Collection[str], name: str, source: Any) -> Any:
    """Drops text columns, and calls the only class column "label" and the only other "inputs"."""
    features = _features(source)
    formatted = getattr(source, "format", {"type": None})["type"] if features else None
    if not features or formatted == "custom" or hasattr(source, "collate"):  # the user's columns
        return source
    classes = [column for column, kind in features.items() if hasattr(kind, "names")]
    label = classes[0] if len(classes) == 1 and "label" not in features else "label"
    others = [column for column in features if column != label]
    text = [column for column in others if getattr(features[column], "dtype", None) in _TEXT]
    numeric = [column for column in others if column not in text]
    lone = label in features and len(numeric) == 1 and numeric != ["inputs"]
    if lone and text and type(features[numeric[0]]).__name__ == "Value":  # such as GLUE's idx
        raise UsageError(
            f"Besides its label and the text in {text}, the {name} set has only the number "
            f"{numeric[0]!r}. Use map() to make a column 'inputs', such as the text's tokens."
        )
    if text and numeric:
        log.info(f"Leaving the text columns {text} out of the {name} set.")
        source = source.remove_columns(text)
    if label != "label":
        source = source.rename_column(label, "label")
    if lone:
        source = source.rename_column(numeric[0], "inputs")
    if is_stream(source):
        return source
    # By default, rows come as lists of Python numbers, which is slow. As NumPy's, they are float32.
    if not formatted and keep_dtypes:
        source = source.with_format("numpy", dtype=None)
    elif not formatted:
        for column in (c for c, kind in source.features.items() if "float64" in repr(kind)):
            log_downcast(column)
        source = source.with_format("numpy")
    if type(source).__module__.startswith("datasets."):  # with no transform, it only reads
        source.uses_rng = False
    return source
