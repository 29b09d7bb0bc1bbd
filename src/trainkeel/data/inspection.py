"""What is found out about the data at the start, and recorded in data.json.

Other libraries' data sets are adapted, without importing any of them. A few examples are read, to
learn their shapes and how the source must be read.
"""

import copy
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from trainkeel.base import wire
from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.base.rng import drawn_since, preserve_rng_state, rng_states, seed_for_example
from trainkeel.data.batches import Shuffled, identify_weights
from trainkeel.data.fields import arrays_by_name, learn_padding, log_downcast
from trainkeel.data.generators import Generators
from trainkeel.data.reading import Traits, assemble, augments, collates, fetch, read, traits_of
from trainkeel.data.source import Batch, Data, DataSpec, Wrapper, identify, may_draw
from trainkeel.data.stream import Stream

log = logging.getLogger(__name__)

PROBED = 16  # examples
SECONDS_TO_SAMPLE = 1.0
POWERS_OF_TWO = [2**power for power in range(3, 31)]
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


def probed(source: Any, global_batches: bool, name: str = "eval", label: Any = None) -> Any:
    """Returns the opened `source`, with its `Traits`. `global_batches` is the runtime's."""
    if isinstance(source, Stream):
        if collates(source) and (examples := source.first(PROBED)):
            with preserve_rng_state():
                seed_for_example("probe")
                source.probed_traits = _probe_collate(source, examples, global_batches, name)
        return source
    indices, traits = Shuffled(len(source), 0).indices(0, PROBED).tolist(), Traits()
    seeds = [[index] for index in indices] if name == "train" else None
    with preserve_rng_state():
        seed_for_example("probe")
        before = rng_states()
        if collates(source):
            traits = _probe_collate(source, fetch(source, indices, seeds), global_batches, name)
        else:
            with suppress(Exception):  # the step that reads a bad example reports it
                fetch(source, indices, seeds)
        draws = drawn_since(before)
    if draws or may_draw(source):  # searched only now, as a source may make one at its first read
        traits = traits._replace(generators=Generators(source, [name, label]))
    return source if traits == Traits() else Wrapper(source, probed_traits=traits)


def _probe_collate(source: Any, examples: list[Any], global_batches: bool, name: str) -> Traits:
    def collate(some: list[Any]) -> Any:
        return assemble(source, [copy.deepcopy(example) for example in some], ())[0]

    padding = learn_padding(collate(examples), [collate([example]) for example in examples])
    longest = most if isinstance(most := getattr(source, "max_length", None), int) else None
    traits = traits_of(source)._replace(padding=padding, max_length=longest)
    if not global_batches:
        return traits
    if isinstance(source, Stream) and source.divided and (padding.groups or padding.rowless):
        raise UsageError(
            f"JAX's ranks need batches of one shape, and each has its own part of the {name} "
            "stream. Have collate give a row for each example, padded to one length."
        )
    buckets = list(getattr(source, "length_buckets", [*POWERS_OF_TWO, longest or 0]))
    if padding.fillers and buckets:
        fillers = ", ".join(f"{key} with {value}" for key, value in sorted(padding.fillers.items()))
        log.info(f"To compile for few lengths, {name} batches are padded further: {fillers}.")
    return traits._replace(buckets=buckets)


def inspect_data(data: Data) -> DataSpec:
    """Takes the shapes from the first training example."""
    if callable(getattr(data.train, "augment", None)) and not augments(data.train):
        log.info("The train set's augment doesn't take (example, rng), so it is left alone.")
    batch, *_ = firsts = [_first_example(name, source) for name, source in data.sets.items()]
    known = {key for first in firsts for key in first}
    for key in set(getattr(data.train, "keep_dtypes", ())) - known:
        raise UsageError(f"data.keep_dtypes: no example has {key}. {did_you_mean(key, known)}")
    if "mask" in known:
        raise UsageError("'mask' is the batch's mask of real rows. Give your field another name.")
    traits = traits_of(next(iter(data.sets.values())))
    varying = {axis for group in traits.padding.groups for axis in group}

    def shape(key: str) -> tuple[Any, ...]:
        lengths = enumerate(batch[key].shape)
        return tuple(traits.max_length if (key, axis) in varying else n for axis, n in lengths)[1:]

    shapes = {key: shape(key) for key in batch}
    dtypes = {key: array.dtype.name for key, array in batch.items()}
    scale = {k: v for k, v in (data.derived or {}).items() if k in ("label_mean", "label_std")}
    return DataSpec(
        shapes, dtypes, data.num_classes, data.class_names, lengths_vary=bool(varying), **scale
    )


def _first_example(name: str, source: Any) -> Batch:
    if isinstance(source, Stream):
        return arrays_by_name(source.example)
    return arrays_by_name(read(source, [0], [[0]] if name == "train" else None))


def data_record(data: Data, spec: DataSpec) -> dict[str, Any]:
    identities = {
        name: source.identity if isinstance(source, Stream) else identify(source)
        for name, source in data.sets.items()
    }
    if "train" in identities:
        identities["train"] = identities["train"] | identify_weights(data.train)
    return {"sets": identities, "spec": asdict(spec), "derived": data.derived}


def spec_from(record: dict[str, Any]) -> DataSpec:
    shapes = {key: tuple(shape) for key, shape in record["spec"]["shapes"].items()}
    return DataSpec(**record["spec"] | {"shapes": shapes})


def sample_contents(data: Data, earlier: dict[str, Any]) -> dict[str, list[Any]]:
    """Returns a count of examples and their digest, for each set that has no fingerprint.

    A new run reads as many as it can in a second, and a resume as many as `earlier` says.
    """
    samples = {}
    for name, source in data.sets.items():
        if isinstance(source, Stream) or hasattr(source, "fingerprint"):
            continue
        order, digests, done = Shuffled(len(source), 0), [], 0
        wanted = min(earlier.get(name, [len(source)])[0], len(source))
        deadline = time.monotonic() + SECONDS_TO_SAMPLE
        while done < wanted and (name in earlier or time.monotonic() < deadline):
            start, done = done, min(done + PROBED, wanted)
            indices = order.indices(start, done).tolist()
            digests.append(_digest_examples(source, indices))
            if start == 0 and digests[0] != _digest_examples(source, indices):
                break  # it draws from a generator with no seed, so its contents can't be told
        else:
            samples[name] = [done, wire.digest(digests)]
    return samples


def _digest_examples(source: Any, indices: list[int]) -> str | None:
    try:
        return wire.digest(read(source, indices))
    except Exception:  # the step that reads a bad example reports it
        return None
