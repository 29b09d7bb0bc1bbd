"""Modules whose train() and eval() do more than set the flag."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from torch import nn, optim  # noqa: E402

from tests.backends.torch.test_update import BATCH, Job, assert_equal  # noqa: E402
from trainkeel.backends.torch import in_mode  # noqa: E402
from trainkeel.backends.torch.dcp import DcpStore  # noqa: E402

SGD = partial(optim.SGD, lr=0.1)


@pytest.fixture(autouse=True)
def denormals_back():
    yield
    torch.set_flush_denormal(False)  # a runtime sets it for the process


class Merging(nn.Linear):
    """Adds to its weights in evaluation mode, as loralib does, and tells an object of its own."""

    def __init__(self):
        super().__init__(3, 3)
        self.engine = SimpleNamespace(merged=False)

    def train(self, mode=True):
        if self.engine.merged == mode:
            self.engine.merged = not mode
            self.weight.data += -1 if mode else 1
        return super().train(mode)


class Caching(nn.Linear):
    """Keeps a result in evaluation mode until train() is called, as LeViT's attention does."""

    def __init__(self):
        super().__init__(3, 3)
        self.cache = {}

    def train(self, mode=True):
        if mode:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight if self.training else self.cache.setdefault(0, self.weight.clone()))


class Evaluated(Job):
    def eval_step(self, model, batch):
        self.outputs = model(batch["x"])
        return {}

    def evaluate(self):
        with self.runtime.evaluating(self.state) as eval_step:
            eval_step(BATCH)
        return self.outputs


def test_each_layer_is_told_to_go_back_to_its_own_mode():
    shared, inner = Merging(), Merging()
    frozen = nn.Sequential(Merging(), shared, inner).eval()
    model = nn.Sequential(Merging(), shared, frozen)
    for layer in (shared, inner):
        layer.train()
    layers, job = [model[0], *frozen], Evaluated(model, SGD)
    job.evaluate()
    assert [layer.engine.merged for layer in layers] == [False, True, False, False]
    with in_mode(model, False):
        assert all(layer.engine.merged for layer in layers)
    assert [layer.engine.merged for layer in layers] == [False, True, False, False]
    assert all(layer.training != layer.engine.merged for layer in layers) and not frozen.training


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)[1].eval()
        return self


def test_a_run_begins_with_train_but_what_was_put_in_evaluation_mode_stays_there():
    model = FrozenNorm(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout().eval(), nn.Dropout())
    job = Evaluated(model, SGD).steps(1)
    assert [layer.training for layer in model] == [True, False, False, True]
    model[3].eval()
    job.evaluate()
    assert [layer.training for layer in job.steps(1).model] == [True, False, False, False]
    assert model[1].num_batches_tracked == 0


class Hooked(nn.Linear):
    handles = ()

    def train(self, mode=True):
        for handle in self.handles:
            handle.remove()
        self.handles = ()
        if mode:
            doubling = self.register_forward_hook(lambda _layer, _inputs, output: 2 * output)
            self.handles = doubling, self.bias.register_hook(lambda grad: 3 * grad)
        return super().train(mode)


def test_hooks_that_train_adds_do_not_pile_up():
    job = Evaluated(model := Hooked(3, 1), SGD)
    for _ in range(3):
        job.evaluate()
    model(torch.ones(3)).backward()
    assert model.bias.grad == 6


def test_no_evaluation_sees_the_cache_of_an_earlier_one():
    job = Evaluated(model := Caching(), SGD)
    for step in (1, 2):
        job.runtime.train_step(job.state, BATCH, step)
        assert_equal(job.evaluate(), torch.from_numpy(BATCH["x"]) @ model.weight)


def test_a_resume_tells_a_layer_of_the_mode_that_the_run_had_put_it_in(tmp_path):
    model = nn.Sequential(Merging(), Merging())
    first, second = Job(model, SGD), Job(copy.deepcopy(model), SGD)
    model[1].eval()
    DcpStore().save(first.state, tmp_path)()
    DcpStore().restore(second.state, tmp_path)
    assert [layer.engine.merged for layer in second.model] == [False, True]
    assert_equal(second.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("task", ["language_model", "dpo", "dpo with an adapter"])
def test_transformers_never_trains_with_its_kernels_for_inference(task, tmp_path, monkeypatch):
    peft, kernels = pytest.importorskip("peft"), pytest.importorskip("kernels")
    from transformers import AutoModelForCausalLM
    from transformers.integrations import hub_kernels

    from starter.torch.dpo import DPO
    from starter.torch.language_model import LanguageModel
    from tests.samples.architectures import write_model
    from tests.updates.torch_drawn import make_runtime
    from trainkeel.data import DataSpec
    from trainkeel.schedules import Constant
    from trainkeel.task import Setup

    calls = []

    class Rotary(nn.Module):
        has_backward = False

        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            calls.append(q)
            return q.detach(), k.detach()

    class Repository:
        def load(self):
            return Rotary

    def build():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
        adapter = peft.LoraConfig(task_type="CAUSAL_LM")
        return peft.get_peft_model(model, adapter) if "adapter" in task else model

    write_model(tmp_path, "llama", {})
    tokens = torch.arange(12).view(2, 6).numpy()
    keys = "inputs", "targets", "labels", "rejected_inputs", "rejected_labels"
    batch = dict.fromkeys(keys, tokens) | {"mask": BATCH["mask"][:2]}
    runtime, data = make_runtime(), DataSpec(dict.fromkeys(keys, (6,)), {}, 258)
    setup = Setup(data, build, SGD, Constant(9), lr_scale=runtime.lr_scale)
    # The Hub has such kernels for CUDA. This one takes their place on the CPU.
    monkeypatch.setattr(hub_kernels, "register_kernel_mapping_transformers", lambda: None)
    mapping = {"rotary_pos_emb": {"cpu": {kernels.Mode.INFERENCE: Repository()}}}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        state = runtime.init(DPO(setup, 0.1) if "dpo" in task else LanguageModel(setup))
        for step in (1, 2):
            calls.clear()
            runtime.train_step(state, batch, step)
            assert not calls
            with runtime.evaluating(state) as eval_step:
                eval_step(batch)
            assert calls
