"""Moved to cache.py."""

from trainkeel.data.cache import fingerprint_files, fingerprinted_files

__all__ = ["fingerprint_files", "fingerprinted_files"]
