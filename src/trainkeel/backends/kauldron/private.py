"""The private Orbax name that has no public equal. A test fails when it moves."""

from typing import Any

from orbax.checkpoint._src.metadata import array_metadata_store


def metadata_store() -> Any:
    """Without one, an array handler saves a random key as plain integers."""
    return array_metadata_store.Store()
