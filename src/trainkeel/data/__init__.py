"""Sources of examples, and how they become batches. Exported here is what a data set needs."""

from trainkeel.data.cache import cache_dir, download, fingerprint_files
from trainkeel.data.source import ArraySource, Batch, Data, DataSpec, Source

__all__ = [
    "ArraySource",
    "Batch",
    "Data",
    "DataSpec",
    "Source",
    "cache_dir",
    "download",
    "fingerprint_files",
]
