"""A model that is built in files has the weights that its constructor gives in memory."""

import sys
import tempfile

import numpy as np
import psutil
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from trainkeel.backends.torch import disk_offload  # noqa: E402

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory maps")


@pytest.fixture(autouse=True)
def _even_small_models_go_to_files(monkeypatch):
    monkeypatch.setattr(disk_offload, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(disk_offload, "SMALLEST_BYTES", 4096)
    monkeypatch.setattr(disk_offload, "_folder_problem", str)


class Stranger(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 2, 128)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)  # deep copies
        self.embed, self.head = nn.Embedding(99, 64, padding_idx=0), nn.Linear(64, 99)
        self.head.weight = self.embed.weight
        self.lstm, self.lazy = nn.LSTM(64, 64), nn.LazyLinear(64)
        self.lazy(torch.ones(64))
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
        self.conv = nn.Conv2d(16, 16, 3).to(memory_format=torch.channels_last)
        self.scaled = nn.Parameter(torch.randn(64, 64) / 8)
        table = np.zeros((64, 64), np.float32)
        self.of_numpy = nn.Parameter(torch.from_numpy(table))
        table += 1
        self.register_buffer("mask", torch.ones(64, 64).tril())
        self.register_buffer("first", self.scaled.detach().clone(), persistent=False)
        self.apply(self.initialise)
        for half in self.lstm.weight_hh_l0.data.chunk(2):
            nn.init.orthogonal_(half)
        self.scaled.detach().numpy()[3] = self.embed.weight.std().item()

    def initialise(self, module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.02)
            module.weight.data[:5] *= 2


def everything(make):
    torch.manual_seed(0)
    model = make()
    return dict([*model.named_parameters(), *model.named_buffers()]) | {"next": torch.rand(())}


def in_files():
    """How many bytes are mapped, and how many of those are in memory."""
    maps = [m for m in psutil.Process().memory_maps() if "/trainkeel-" in m.path]
    return sum(m.size for m in maps), sum(m.rss for m in maps)


@pytest.mark.parametrize("make", [Stranger, lambda: Stranger().double()], ids=["as is", "cast"])
def test_the_weights_are_the_constructors_and_are_not_in_memory(make):
    with disk_offload.building():
        ours = everything(make)
    mapped, resident = in_files()
    size = sum(tensor.nbytes for tensor in ours.values())
    assert mapped > 0.85 * size and resident < 0.1 * size
    torch.testing.assert_close(ours, everything(make), rtol=0, atol=0, check_stride=True)


@pytest.mark.exhaustive
def test_a_pretrained_model_that_is_converted_as_it_loads(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=999)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(tmp_path)

    def load():  # with a new head
        kind = transformers.AutoModelForSequenceClassification
        return kind.from_pretrained(tmp_path, num_labels=32, dtype=torch.float32)

    with disk_offload.building():
        ours = everything(load)
    assert in_files()[0] > 0.9 * sum(tensor.nbytes for tensor in ours.values())
    torch.testing.assert_close(ours, everything(load), rtol=0, atol=0)


@pytest.mark.parametrize("cause", ["can't take it", "come from torch.load, NumPy"])
def test_a_model_that_had_to_be_held_is_built_and_named(cause, caplog, monkeypatch, tmp_path):
    def ones():
        if "NumPy" in cause:
            return torch.from_numpy(np.ones(2**23 + 1, np.float32))
        return torch.ones(2**23 + 1)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    monkeypatch.setattr(disk_offload, "SMALLEST_BYTES", 2**20)
    with disk_offload.building():
        model = nn.ParameterList(ones() for _ in range(6))
        with disk_offload.sharding(model):
            assert cause in caplog.text and all(param.min() == 1 for param in model)
