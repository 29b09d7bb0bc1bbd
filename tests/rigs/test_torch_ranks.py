"""A rank's memory and collectives at a billion parameters, on torch's fake process group."""

import functools
from functools import partial
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from functorch.compile import make_boxed_func  # noqa: E402
from torch import nn  # noqa: E402
from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from starter.torch.language_model import LanguageModel  # noqa: E402
from starter.torch.transformer import Transformer  # noqa: E402
from tests.rigs.fake_ranks import Hollow, fake_rank, finished_work  # noqa: E402
from trainkeel.backends.torch import Descent, optimizers, prepare  # noqa: E402
from trainkeel.base.errors import RunError  # noqa: E402
from trainkeel.data import DataSpec  # noqa: E402
from trainkeel.schedules import Constant  # noqa: E402
from trainkeel.stats import Loss  # noqa: E402
from trainkeel.task import Setup  # noqa: E402

pytestmark = pytest.mark.rigs
LENGTH, TOKENS, WIDTH, DEPTH, MICROBATCHES = 4, 8192, 2560, 13, 2
BLOCK = 12 * WIDTH**2  # parameters
# The sharding, the ranks, and how many of them share one copy.
MESHES = [("replicated", 8, 1), ("replicated", 64, 1), ("fsdp", 8, 8), ("fsdp", 64, 64)]
MESHES += [("hybrid", 8, 4), ("hybrid", 64, 8)]


def language_model(tokens, width, depth, lengths_vary=False, **settings):
    data = DataSpec({"inputs": (8,), "targets": (8,)}, {}, tokens, lengths_vary=lengths_vary)
    model = partial(Transformer, (8,), tokens, width, depth, 4, 0.0, True)
    adamw = partial(optimizers.adamw, lr=1e-3)
    return LanguageModel(Setup(data, model, adamw, Constant(9), precision="bf16", **settings))


def batch(length=LENGTH):
    tokens = torch.zeros(MICROBATCHES, length, dtype=torch.int32)
    return {"inputs": tokens, "targets": tokens.clone(), "mask": torch.ones(MICROBATCHES)}


@functools.cache
def measure(sharding, size, shards, rank=0):
    """Returns what the second step shows, and an evaluation after it."""
    settings = {"sharding": sharding, "shard_size": shards if sharding == "hybrid" else None}
    task = language_model(TOKENS, WIDTH, DEPTH, microbatches=MICROBATCHES, clip_norm=1, **settings)
    with fake_rank(rank, size), Hollow() as rig:
        state, bf16 = task.init(None), []
        rig.peak = 0  # a runtime builds the whole model in files
        state["model"].register_forward_hook(lambda *_: bf16.append(rig.live(torch.bfloat16)))
        task.train_step(state, batch(), None)
        first, rig.products = len(rig.collectives), 0
        task.train_step(state, batch(), None)
        step, products = rig.collectives[first:], rig.products
        with torch.no_grad():
            task.eval_step(state["model"], batch())
        count = sum(param.numel() for param in state["model"].parameters())
    assert count > 10**9
    return SimpleNamespace(
        count=count, peak=rig.peak, bf16=bf16, step=step, products=products, all=rig.collectives
    )


def elements(found, name, group):
    return sum(c.elements for c in found.step if (c.name, c.group) == (name, group))


@pytest.mark.parametrize("mesh", MESHES[2:], ids=str)
def test_a_sharded_rank_holds_its_share_and_no_bf16_copy_of_the_blocks(mesh):
    found = measure(*mesh)
    *training, evaluation = found.bf16
    # The outermost unit stays gathered for the backward pass. The rest is activations.
    assert max(training) < 2 * TOKENS * WIDTH + 2**23 and evaluation < 2**20
    # Weights, gradients and AdamW's two averages, and a few blocks that are on their way.
    share = 16 * found.count / mesh[2]
    assert share < found.peak < share + 14 * BLOCK


@pytest.mark.parametrize("mesh", MESHES[:2], ids=str)
def test_a_replica_holds_what_a_plain_ddp_loop_does(mesh):
    found = measure(*mesh)
    # Weights, two averages, buckets, the first microbatch's gradients, and autocast's copies.
    assert 16 * found.count < found.peak < 22.5 * found.count


@pytest.mark.parametrize("mesh", MESHES[:2], ids=str)
def test_replicas_sum_each_gradient_once_during_the_last_backward_pass(mesh):
    found = measure(*mesh)
    buckets = [c for c in found.step if c.dtype == torch.float32]
    assert sum(c.elements for c in buckets) == found.count + 1  # and the loss's weight
    assert min(c.products_before for c in buckets) > found.products / 2
    early = sum(c.elements for c in buckets if c.products_before < found.products)
    assert early > 0.9 * found.count


@pytest.mark.parametrize("mesh", MESHES[2:], ids=str)
def test_shards_are_gathered_in_bf16_and_summed_in_float32(mesh):
    found, (sharding, _, shards) = measure(*mesh), mesh
    group = "shard" if sharding == "hybrid" else "world"
    # The outermost unit has the embeddings, which autocast leaves in float32.
    wide = [c.elements for c in found.step if c.name == "allgather" and c.dtype != torch.bfloat16]
    assert wide == [pytest.approx(TOKENS * WIDTH, rel=0.02)] * MICROBATCHES
    assert {c.dtype for c in found.step if c.name == "reducescatter"} == {torch.float32}
    expected = pytest.approx(MICROBATCHES * found.count, rel=0.02)
    assert elements(found, "allgather", group) / 2 == expected
    assert elements(found, "reducescatter", group) == expected
    between_copies = found.count / shards if sharding == "hybrid" else 0  # once a step
    assert elements(found, "allreduce", "replica") == pytest.approx(between_copies, rel=0.02)


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_only_hybrid_has_more_than_one_communicator(mesh):
    expected = {"world", "shard", "replica"} if mesh[0] == "hybrid" else {"world"}
    assert {collective.group for collective in measure(*mesh).all} == expected


@pytest.mark.parametrize("mesh", MESHES[1::2], ids=str)
def test_the_first_rank_and_the_last_call_the_same_collectives_in_the_same_order(mesh):
    assert measure(*mesh).all == measure(*mesh, rank=mesh[1] - 1).all


@pytest.mark.parametrize(
    "settings", [{}, {"lengths_vary": True}, {"remat": True}], ids=["plain", "lengths", "remat"]
)
def test_buckets_are_sent_during_a_compiled_backward_pass(settings, monkeypatch):
    events = []

    def all_reduce(tensor, *_, **__):
        events.append("bucket" if tensor.is_floating_point() else "flags")
        return finished_work([tensor])

    def compiler(name, graph, _inputs):
        return make_boxed_func(lambda *args: events.append(name) or graph(*args))

    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    compilers = {"fw_compiler": partial(compiler, "fw"), "bw_compiler": partial(compiler, "bw")}
    torch.compiler.reset()
    with fake_rank(0, 8), torch.compiler.set_stance(force_backend=aot_autograd(**compilers)):
        task = language_model(64, 224, 2, compile=True, **settings)
        state = task.init(None)
        for length in (LENGTH, LENGTH + ("lengths_vary" in settings)):
            events.clear()
            task.train_step(state, batch(length), None)
    assert "bw" in events[events.index("bucket") :], events


def test_a_sharded_model_compiles_in_bf16_with_one_graph_for_all_blocks():
    graphs = []
    torch.compiler.reset()
    stance = torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph)
    with fake_rank(0, 8), stance:
        state = (task := language_model(64, 16, 3, compile=True, sharding="fsdp")).init(None)
        for _ in range(2):
            task.train_step(state, batch(), None)
    assert sum("scaled_dot_product_attention" in graph.code for graph in graphs) == 1


LAYERS = {
    "batch norm": lambda: nn.BatchNorm2d(4),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "layer norm": lambda: nn.LayerNorm([4, 4]),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "parametrized spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_sharded_layer_in_bf16_takes_inputs_in_float32(layer):
    sgd = partial(optimizers.sgd, lr=0.1)
    setup = Setup(None, None, sgd, Constant(9), sharding="fsdp", precision="bf16")
    with fake_rank(0, 2):
        model = prepare(nn.Sequential(LAYERS[layer](), nn.Linear(4, 4)), setup)
        batch = {"x": torch.randn(2, 4, 4, 4)}
        Descent(model, setup).step(lambda b: {"loss": Loss(model(b["x"]).sum(), 1)}, batch)
    assert {param.grad.dtype for param in model.parameters()} == {torch.float32}


def test_a_sharded_rank_that_has_no_backward_pass_is_named(monkeypatch):
    """Rank 1 gets the maximum of its own flags and rank 0's, as from a real all-reduce."""
    seen = []

    def all_reduce(tensor, *_, **__):
        if tensor.dtype == torch.long:
            seen.append(tensor.clone())
            tensor.copy_(torch.maximum(tensor, seen[0]))
        return finished_work([tensor])

    def step(rank, finish):
        setup = Setup(None, None, partial(optimizers.sgd, lr=0.1), Constant(9), sharding="fsdp")
        with fake_rank(rank, 2):
            descent = Descent(model := prepare(nn.Linear(2, 2), setup), setup)
            descent.step(lambda _: {"loss": Loss(finish(model(torch.ones(2))), 1)}, {})

    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    step(0, torch.sum)
    step(1, torch.sum)
    with pytest.raises(RunError, match="the loss of some had no gradient"):
        step(1, lambda _: torch.zeros(()))


class TestWhatDdpAloneGetsWrong:
    """These are why grad_allreduce.py chooses DDP's parameters, and sums the others itself."""

    @pytest.fixture(autouse=True)
    def _rank(self):
        with fake_rank(0, 8):
            yield

    def wrapped(self, model):
        def tenfold(_, bucket):
            return finished_work([bucket.buffer() * 10]).get_future().then(lambda f: f.value()[0])

        ddp = DistributedDataParallel(model, init_sync=False, find_unused_parameters=True)
        ddp.register_comm_hook(None, tenfold)
        return ddp

    def test_a_thawed_parameter_is_not_summed(self):
        (model := nn.Linear(1, 1)).bias.requires_grad = False
        ddp, model.bias.requires_grad = self.wrapped(model), True
        ddp(torch.ones(1)).backward()
        assert (model.weight.grad.item(), model.bias.grad.item()) == (10, 1)

    def test_a_reentrant_checkpoint_fails(self):
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1))
        model[1].forward = partial(checkpoint, model[1].forward, use_reentrant=True)
        ddp = self.wrapped(model)
        with pytest.raises(RuntimeError, match="ready only once"):
            ddp(torch.ones(1)).backward()

    def test_an_unused_sparse_embedding_fails(self):
        (model := nn.Linear(1, 1)).table = nn.Embedding(2, 2, sparse=True)
        ddp = self.wrapped(model)
        with pytest.raises(RuntimeError, match="sparse gradient to be defined"):
            ddp(torch.ones(1)).backward()
