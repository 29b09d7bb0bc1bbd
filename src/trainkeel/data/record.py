"""data.json: what identifies a run's data, and the form of its examples."""

import time
from dataclasses import asdict
from typing import Any

from trainkeel.base import wire
from trainkeel.data.batches import Shuffled, identify_weights
from trainkeel.data.fingerprint import identify
from trainkeel.data.reading import read
from trainkeel.data.source import Data, DataSpec
from trainkeel.data.stream import Stream

SECONDS_TO_SAMPLE = 1.0
SAMPLED_AT_ONCE = 16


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
            start, done = done, min(done + SAMPLED_AT_ONCE, wanted)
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
