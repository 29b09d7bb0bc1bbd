"""What decides a compiled step's speed and memory on a GPU, read from its graphs on a CPU."""

import copy
from functools import partial

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from starter.torch.language_model import LanguageModel  # noqa: E402
from starter.torch.transformer import Transformer  # noqa: E402
from tests.updates.torch_drawn import make_runtime  # noqa: E402
from trainkeel.backends.torch import optimizers  # noqa: E402
from trainkeel.backends.torch.to_device import AnyDeviceGenerator  # noqa: E402
from trainkeel.data import DataSpec  # noqa: E402
from trainkeel.schedules import Cosine  # noqa: E402
from trainkeel.task import Setup  # noqa: E402

ROWS, LENGTH, TOKENS = 4, 8, 320
MODEL = partial(Transformer, (LENGTH,), TOKENS, 16, 1, 2, 0.0, tie_embeddings=True)
# Inductor's own choice of what to keep for the backward pass, without its code generation.
PARTITIONED = "aot_eager_decomp_partition"


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    yield
    torch.set_flush_denormal(False)  # a runtime sets it for the process


class Job:
    def __init__(self, lengths_vary=False, **settings):
        shapes = {"inputs": (LENGTH,), "targets": (LENGTH,)}
        data = DataSpec(shapes, {}, TOKENS, lengths_vary=lengths_vary)
        self.runtime, adamw = make_runtime(), partial(optimizers.adamw, lr=0.01, eps=1e-3)
        settings |= {"lr_scale": self.runtime.lr_scale, "clip_norm": 1.0}
        setup = Setup(data, MODEL, adamw, Cosine(9, warmup_steps=2), **settings)
        self.state, self.steps = self.runtime.init(LanguageModel(setup)), 0

    def step(self, **form):
        self.steps += 1
        return self.runtime.train_step(self.state, batch(self.steps, **form), self.steps)[1]


def batch(seed, rows=ROWS, real=ROWS, length=LENGTH):
    inputs, targets = np.random.default_rng(seed).integers(TOKENS, size=(2, rows, length))
    return {"inputs": inputs, "targets": targets, "mask": (np.arange(rows) < real).astype("f4")}


def noting(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    return torch.compiler.set_stance(force_backend=backend)


def is_for_any_shape(graph):
    return any(
        isinstance(node.meta.get("example_value"), torch.SymInt) for node in graph.graph.nodes
    )


def test_the_model_and_the_loss_are_one_graph_for_every_rate_and_mask():
    job, graphs = Job(compile=True, precision="bf16"), []
    with noting(graphs):
        job.step()
        job.runtime.scale_lr(job.state, 0.5)
        job.step()
        job.step(real=1)
    (graph,) = graphs
    assert all(name in graph.code for name in ("embedding", "cross_entropy", "argmax"))


@pytest.mark.parametrize("lengths_vary", [False, True])
def test_the_kernels_dont_depend_on_what_was_compiled_before(lengths_vary):
    """A resumed attempt may evaluate first, and begins with another batch."""
    job, graphs = Job(lengths_vary, compile=True), []
    with noting(graphs):
        with job.runtime.evaluating(job.state) as eval_step:
            eval_step(batch(0, rows=6))
        job.step()
        job.step(length=5 if lengths_vary else LENGTH)
    assert [is_for_any_shape(graph) for graph in graphs] == [lengths_vary] * 2


@pytest.mark.parametrize(
    "backend", [PARTITIONED, pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_no_float32_copy_of_the_logits_is_kept_and_the_result_is_eagers(backend):
    def run(compile):
        job, kept = Job(compile=compile, precision="bf16"), set()

        def note(tensor):
            kept.add((tensor.dtype, tensor.numel()))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            return [job.step()["loss"].total.item() for _ in range(4)], kept

    with torch.compiler.set_stance(force_backend=backend):
        losses, kept = run(True)
    eager_losses, eager_kept = run(False)
    wide, narrow = ((dtype, ROWS * LENGTH * TOKENS) for dtype in (torch.float32, torch.bfloat16))
    assert wide in eager_kept and wide not in kept and narrow in kept
    assert losses == pytest.approx(eager_losses, rel=2e-3)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append((operator.overloadpacket.__name__, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_step_multiplies_in_bf16_and_reads_nothing_on_the_host(microbatches):
    job = Job(precision="bf16", microbatches=microbatches)
    job.step()
    with Operators() as operators:
        job.step()
    products = [args for name, args in operators.seen if name in ("mm", "addmm", "bmm")]
    assert products and {t.dtype for args in products for t in args} == {torch.bfloat16}
    streams = [args[0] for name, args in operators.seen if name == "native_layer_norm"]
    assert streams and {t.dtype for t in streams} == {torch.bfloat16}
    assert not {"_local_scalar_dense", "nonzero", "equal"} & {name for name, _ in operators.seen}


def test_a_tasks_generator_on_a_gpu_draws_on_whichever_device_the_tensor_is():
    draws = [
        lambda rng: torch.randn(3, generator=rng),
        lambda rng: torch.randperm(5, generator=rng),
        lambda rng: torch.poisson(torch.full((9,), 5.0), rng),
        lambda rng: torch.ones(4).multinomial(2, generator=rng),
        lambda rng: torch.empty(3).normal_(generator=rng),
        lambda rng: torch.nn.init.trunc_normal_(torch.empty(3), generator=rng),
    ]
    rng = AnyDeviceGenerator(torch.Generator().manual_seed(7))  # stands for the GPU's
    for draw in draws:
        torch.manual_seed(1)
        assert torch.equal(draw(rng), draw(torch.Generator().manual_seed(1)))
    assert rng.initial_seed() == 7
    assert torch.equal(draws[0](copy.copy(rng)), draws[0](copy.deepcopy(rng)))


def test_tf32_can_be_read_by_its_old_name_and_its_new_one():
    make_runtime()
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.get_float32_matmul_precision() == "high"
