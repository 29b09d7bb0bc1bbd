"""Moved to inspection.py."""

from trainkeel.data.inspection import data_record, sample_contents, spec_from

__all__ = ["data_record", "sample_contents", "spec_from"]
