"""Weights go to and from a safetensors file one array at a time."""

import tracemalloc

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from trainkeel.run.weights import export_weights, matching_weights

DTYPES = [*"?bBhHiIlLefdF", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
DTYPES += [ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz, ml_dtypes.float8_e8m0fnu]


def test_an_export_has_the_librarys_bytes_and_is_read_back(tmp_path):
    arrays = {
        f"é{shape}{number}": np.arange(1, 1 + np.prod(shape)).astype(dtype).reshape(shape)
        for number, dtype in enumerate(DTYPES)
        for shape in [(3, 1), (), (0, 2)]
    }
    save_file(arrays, tmp_path / "theirs", {"format": "pt"})
    export_weights(arrays.items(), tmp_path / "ours", "pt")
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    found = matching_weights(tmp_path / "ours", arrays, {})
    export_weights([("another", np.ones(9))], tmp_path / "ours", "pt")
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_neither_way_holds_all_the_arrays(tmp_path):
    count, shape = 24, (2**20,)
    model = {str(n): np.broadcast_to(np.float32(0), shape) for n in range(count)}
    tracemalloc.start()
    try:
        export_weights(((k, np.full(shape, int(k), "f")) for k in model), tmp_path / "file", "np")
        found = matching_weights(tmp_path / "file", model, {})
        means = [array.mean(dtype=float) for array in found.values()]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert means == list(range(count)) and peak < 0.5 * (tmp_path / "file").stat().st_size
