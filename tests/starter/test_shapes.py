import pytest

from starter.shapes import check_labelled
from trainkeel import UsageError
from trainkeel.data import DataSpec


def test_classification_refuses_a_single_class():
    with pytest.raises(UsageError, match=r"two classes or more.*pets"):
        check_labelled(DataSpec({"inputs": (3,), "label": ()}, {}, 1, ["pets"]))
