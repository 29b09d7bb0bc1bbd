"""data.json: what identifies a run's data, and the form of its examples."""

from dataclasses import asdict
from typing import Any

from trainkeel.data.batches import identify_weights
from trainkeel.data.fingerprint import identify
from trainkeel.data.source import Data, DataSpec
from trainkeel.data.stream import Stream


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
