"""Weights through safetensors files, and arrays from NumPy."""

import ml_dtypes
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from safetensors.torch import save_file, save_model  # noqa: E402
from torch import nn  # noqa: E402

from trainkeel.backends.torch.state_arrays import TorchArrays  # noqa: E402
from trainkeel.backends.torch.to_device import from_numpy  # noqa: E402
from trainkeel.run.weights import export_weights, matching_weights  # noqa: E402

DTYPES = (torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex128)
DTYPES += (torch.float8_e4m3fn, torch.float8_e5m2)


def load(model, path):
    arrays, state = TorchArrays(None), {"model": model}
    found = matching_weights(path, arrays.parameters(state), arrays.weight_aliases(state))
    return arrays.load_weights(state, found)["model"]


def export(model, path):
    export_weights(TorchArrays(None).weights({"model": model}), path, "pt")


def assert_same(model, other):
    for ours, theirs in zip(model.state_dict().values(), other.state_dict().values(), strict=True):
        assert ours.dtype == theirs.dtype and ours.tolist() == theirs.tolist()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.module = nn.Linear(2, 2)
        self.head.weight = self.tokens.weight


@pytest.mark.parametrize("prefix", [None, "", "_orig_mod.", "module.", "module._orig_mod."])
def test_a_tied_weight_loads_under_any_name_and_stays_tied(prefix, tmp_path, caplog):
    source, path = Tied(), tmp_path / "weights.safetensors"
    if prefix is None:
        save_model(source, path)  # keeps head.weight
    else:
        save_file({prefix + k: v.clone() for k, v in source.state_dict().items()}, path)
    model = load(Tied(), path)
    assert_same(model, source)
    assert model.head.weight is model.tokens.weight and not caplog.text


def test_every_dtype_comes_back(tmp_path, caplog):
    def make():
        model = nn.Module()
        for index, dtype in enumerate(DTYPES):
            wide = torch.complex128 if dtype.is_complex else torch.float64
            model.register_buffer(f"matrix{index}", torch.randn(2, 3, dtype=wide).to(dtype).T)
            model.register_buffer(f"scalar{index}", torch.randn((), dtype=wide).to(dtype))
        return model

    export(source := make(), tmp_path / "file")
    assert_same(load(make(), tmp_path / "file"), source)
    assert not caplog.text


class Extra(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra.clone() if isinstance(self.extra, torch.Tensor) else self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_comes_back(tmp_path):
    source = nn.Sequential(Extra({"words": ["a"], "scale": torch.ones(1)}), Extra(torch.ones(2)))
    export(source, tmp_path / "file")
    model = load(nn.Sequential(Extra({}), Extra(torch.zeros(2))), tmp_path / "file")
    assert model[0].extra == source[0].extra and model[1].extra.tolist() == [1, 1]


def test_what_a_load_loses_is_named(tmp_path, caplog):
    state = {name: tensor.double() for name, tensor in Tied().state_dict().items()}
    state["head.bias"] += 1e-12
    state["head.weight"] += 1
    save_file(state, tmp_path / "file")
    load(Tied(), tmp_path / "file")
    assert [record.message.removeprefix("run.init_from: ") for record in caplog.records] == [
        "tied in the model but not in the file, so taken from the first name: tokens.weight",
        "float64 in the file, so rounded to the model's float32: head.bias",
    ]


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, "uint16", "uint32", "uint64", "f8", ">f4"]
)
def test_an_array_keeps_its_type(dtype):
    array = np.arange(4).astype(dtype)[::-1]
    tensor = from_numpy(array)
    assert str(tensor.dtype) == f"torch.{array.dtype.name}" and tensor.tolist() == [3, 2, 1, 0]
