import numpy as np
import pytest

from trainkeel.base import chance
from trainkeel.data import Data
from trainkeel.data.inspection import inspect_data


@pytest.mark.parametrize(("noise", "warned"), [(np.random.rand, True), (np.ones, False)])
def test_a_source_that_draws_from_a_global_generator_is_named(noise, warned, caplog, monkeypatch):
    monkeypatch.setattr(chance, "_shared_with_a_source", False)

    class Noisy(list):
        def __getitem__(self, index):
            return noise(3), 0

    inspect_data(Data(Noisy([0]), None))
    assert ("global random generator" in caplog.text) == warned
