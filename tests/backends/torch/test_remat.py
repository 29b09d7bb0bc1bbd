"""train.remat keeps less for the backward pass, and changes nothing else."""

import copy
import random
import weakref

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from trainkeel import UsageError  # noqa: E402
from trainkeel.backends.torch import prepare  # noqa: E402
from trainkeel.base.errors import RunError  # noqa: E402
from trainkeel.task import Setup  # noqa: E402

WIDTH = 8


def layers():
    return nn.Sequential(
        nn.Linear(WIDTH, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.3), nn.Linear(32, WIDTH)
    )


class Fickle(nn.Module):
    """It reads and changes every kind of state that a second run could get wrong."""

    def __init__(self):
        super().__init__()
        self.body = layers()
        self.normed = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
        self.calls, self.generator = 0, torch.Generator().manual_seed(3)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x, *, rng):
        self.calls, self.scale = self.calls + 1, self.scale * 0.9
        noise = sum(torch.rand(x.shape, generator=g) for g in (rng, self.generator))
        factor = self.scale * self.calls * (random.random() + np.random.random())
        return x + self.normed(self.body(x * noise) * factor).tanh()


class Stack(nn.Module):
    def __init__(self, make, **keys):
        super().__init__()
        self.blocks, self.keys = nn.ModuleList(make() for _ in range(3)), keys

    def forward(self, x):
        for block in [*self.blocks, self.blocks[0]]:
            x = block(x, **self.keys)
        return x


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = layers()

    def forward(self, x):
        return x + self.body(x)


class StartsInPlace(Residual):
    def forward(self, x):
        return self.body(x.mul_(2))


class Summed(Residual):
    def forward(self, features):
        return self.body(sum(features))


class Dense(Stack):
    def __init__(self):
        super().__init__(Summed)

    def forward(self, x):
        features = [x]
        for block in self.blocks:
            features.append(block(features))
        return features[-1]


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.TransformerEncoderLayer(WIDTH, 2, 32)
        self.up = nn.TransformerEncoderLayer(WIDTH, 2, 32)

    def forward(self, x):
        return self.up(self.down(x))


MODELS = {
    "state": lambda: Stack(Fickle, rng=torch.default_generator),
    "stages": lambda: nn.Sequential(*(nn.Sequential(Residual(), Residual()) for _ in range(2))),
    "dense": Dense,
    "backbone": lambda: nn.Sequential(Stack(layers), nn.Linear(WIDTH, 2)),
    "named": Named,
    "encoder": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(WIDTH, 2, 32), 3, enable_nested_tensor=False
    ),
}


def prepared(make, **settings):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return prepare(make(), Setup(None, None, None, None, **settings))


def two_steps(model, forward=None):
    """All that training leaves behind."""
    for _ in range(2):
        (forward or model)(torch.randn(64, WIDTH)).square().sum().backward()
    grads = {name: param.grad for name, param in model.named_parameters()}
    return model.state_dict(), grads, torch.rand(()), random.random(), np.random.random()


class Alive(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        if isinstance(result := op(*args, **kwargs or {}), torch.Tensor):
            self.storages.add(result.untyped_storage())
        return result


def bytes_kept(model):
    with Alive() as alive:
        output = model(torch.randn(512, WIDTH))
    return sum(storage.nbytes() for storage in alive.storages) - output.nbytes


@pytest.mark.parametrize("name", MODELS)
def test_gradients_and_state_are_the_same_and_less_is_kept(name):
    plain = two_steps(model := prepared(MODELS[name]))
    ours = two_steps(recomputing := prepared(MODELS[name], remat=True))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    assert bytes_kept(recomputing) < 0.3 * bytes_kept(model)


@pytest.mark.slow
def test_a_compiled_model_stays_one_graph():
    plain = two_steps(prepared(MODELS["stages"]))
    model = prepared(MODELS["stages"], remat=True)
    ours = two_steps(model, torch.compile(model, backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(ours, plain)


def test_the_blocks_are_stems_and_the_members_of_lists_that_hold_only_lists():
    def make():
        pairs = nn.ModuleList(nn.ModuleList([Residual(), nn.LayerNorm(WIDTH)]) for _ in range(2))
        (model := nn.Module()).stem, model.pairs, model.head = layers(), pairs, nn.Linear(WIDTH, 2)
        model.stages = MODELS["stages"]()[:1]
        return model

    found = [k for k, part in prepared(make, remat=True).named_modules() if "forward" in vars(part)]
    assert found == ["stem", "pairs.0.0", "pairs.1.0", "stages.0.0", "stages.0.1"]


def test_a_copy_of_the_model_runs_its_own_weights():
    model = prepared(MODELS["stages"], remat=True)
    two_steps(twin := copy.deepcopy(model))
    assert all(p.grad is None for p in model.parameters())
    assert all(p.grad is not None for p in twin.parameters())


@pytest.mark.exhaustive
def test_a_model_from_transformers_with_its_cache_on():
    transformers = pytest.importorskip("transformers")

    def run(remat):
        config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=11)
        model = prepared(lambda: transformers.GPT2LMHeadModel(config), remat=remat)
        return two_steps(model, lambda x: model((x > 0).long()).logits)

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_a_model_with_nothing_to_recompute_is_not_passed_over(caplog):
    with pytest.raises(UsageError, match="finds no blocks"):
        prepared(lambda: nn.Linear(2, 2), remat=True)
    prepared(layers, remat=True)
    assert "saves little" in caplog.text


def test_a_block_that_overwrites_its_input_is_named():
    with pytest.raises(RunError, match="can't run StartsInPlace again"):
        two_steps(prepared(lambda: Stack(StartsInPlace), remat=True))
