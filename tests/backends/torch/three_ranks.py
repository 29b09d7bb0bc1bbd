"""Gradients on three ranks, in one launch: against one process's."""

import copy
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.rigs.fake_ranks import Hollow
from tests.updates.torch_drawn import make_runtime
from trainkeel.backends.torch import Descent, grad_allreduce, optimizers, prepare, sync
from trainkeel.backends.torch.dcp import DcpStore
from trainkeel.cluster.placement import find_placement
from trainkeel.schedules import Constant
from trainkeel.stats import Loss
from trainkeel.task import Setup

RANKS, SGD = 3, partial(torch.optim.SGD, lr=0.1)


def setup(optimizer=SGD, **settings):
    return Setup(None, None, optimizer, Constant(9), **settings)


def rows(rank, step=0):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(RANKS * step + rank))


class Net(nn.Module):
    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (nn.Linear(6, 6) for _ in range(3))
        self.table, self.run = nn.Parameter(torch.randn(6, 5).T), run  # not contiguous

    def forward(self, x, rank, step):
        return self.run(self, x, rank, step).square().sum()


def thawing(net, x, rank, step):
    net.a.requires_grad_(step % 2 == 1)
    return net.b(net.a(x))


def new_strides(net, x, rank, step):
    weight = net.a.weight.data
    net.a.weight.data = weight.T.contiguous().T if step == 1 else weight.contiguous()
    return net.a(x)


def frozen_on_one_rank(net, x, rank, step):
    net.a.requires_grad_(rank != step)
    return net.b(net.a(x))


class Recomputed(torch.autograd.Function):
    """A reentrant checkpoint of a user's own, whose backward pass is in a helper."""

    @staticmethod
    def forward(context, layer, x):
        context.layer, context.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(context, grad):
        return None, input_gradient(context.layer, context.x, grad)


@torch.enable_grad()
def input_gradient(layer, x, grad):
    layer(x).backward(grad)
    return x.grad


RUNS = {
    "unused on one rank": lambda net, x, rank, step: net.b(x if rank == step else net.a(x)),
    "other layers in each step": lambda net, x, rank, step: [net.a, net.b, net.c][step](x),
    "nothing trainable on one rank": lambda net, x, rank, step: x if rank == step else net.a(x),
    "other layers in each microbatch": lambda net, x, *_: net.c(net.a(x) if x.sum() > 0 else x),
    "reentrant": lambda net, x, *_: checkpoint(net.a, net.b(net.a(x)), use_reentrant=True),
    "reentrant, by hand": lambda net, x, *_: net.a(Recomputed.apply(net.a, net.b(x))),
    "sparse": lambda net, x, rank, _: net.a(
        x + functional.embedding(torch.tensor(rank), net.table, sparse=True)
    ),
    "not contiguous": lambda net, x, *_: net.a(x) @ net.table.T,
    "new strides": new_strides,
    "thawing": thawing,
    "frozen on one rank": frozen_on_one_rank,
}


def assert_gradients(model, reference, name):
    for (key, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), (name, key)
        if ours.grad is not None:
            assert ours.grad.layout == theirs.grad.layout, (name, key)
            torch.testing.assert_close(sync.whole(ours.grad).to_dense(), theirs.grad.to_dense())


def check_against_one_process(name, make, **settings):
    """Each rank has another weight. A Descent that is new gives the same bits as one that isn't."""
    rank, settings = dist.get_rank(), setup(**settings)
    model, reference = prepare(make(), settings), make()
    descent, weight = Descent(model, settings), settings.microbatches * sum(range(1, RANKS + 1))
    kept = []
    for step in range(3):
        reference.zero_grad()
        for other in range(RANKS):
            for x in rows(other, step).chunk(settings.microbatches):
                if (total := reference(x, other, step)).requires_grad:
                    (total / weight).backward()
        found = []
        for each in (Descent(model, settings), descent):
            each.gradients(
                lambda batch, at=step: {"loss": Loss(model(batch["x"], rank, at), rank + 1)},
                {"x": rows(rank, step)},
            )
            assert_gradients(model, reference, name)
            grads = [p.grad for p in model.parameters() if p.grad is not None]
            found.append([sync.local(grad).to_dense().clone() for grad in grads])
        torch.testing.assert_close(*found, rtol=0, atol=0)
        kept += zip(grads, found[1], strict=True)
    for grad, copied in kept:  # as by an optimizer that looks at the previous gradient
        assert torch.equal(sync.local(grad).to_dense(), copied), name


def check_two_descents_and_a_closure():
    """The first one's backward pass reaches a layer of the second that its own loss doesn't."""

    def losses(first, second, x):
        return second.b(second.a(first(x))).square().sum(), second.a(x).square().sum()

    torch.manual_seed(0)
    models = [nn.Linear(6, 6), Net(None)]
    references, lbfgs = copy.deepcopy(models), partial(torch.optim.LBFGS, lr=0.1, max_iter=2)
    descents = [Descent(models[0], setup()), Descent(models[1], setup(lbfgs))]
    optimizers = [SGD(references[0].parameters()), lbfgs(references[1].parameters())]
    everything, own = torch.cat([*map(rows, range(RANKS))]), {"x": rows(dist.get_rank())}
    for which in (0, 1, 0, 1):

        def closure(which=which):
            optimizers[which].zero_grad()
            (mean := losses(*references, everything)[which] / len(everything)).backward()
            return mean

        optimizers[which].step(closure)
        descents[which].step(lambda b, i=which: {"loss": Loss(losses(*models, b["x"])[i], 4)}, own)
    for model, reference in zip(models, references, strict=True):
        torch.testing.assert_close(model.state_dict(), reference.state_dict())


def check_that_waiting_for_a_slow_backward_pass_is_counted():
    descent, before = Descent(model := nn.Linear(6, 6), setup()), sync.Ranks.seconds_waiting

    def loss(batch):
        (total := model(batch["x"]).sum()).register_hook(lambda _: time.sleep(delay))
        return {"loss": Loss(total, 4)}

    delay = 1.0 if dist.get_rank() == 0 else 0.0
    descent.step(loss, {"x": rows(0)})
    assert delay or sync.Ranks.seconds_waiting - before > 0.1


class SummedGradient(torch.autograd.Function):
    """A collective in the backward pass, as SyncBatchNorm has on a GPU."""

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, grad):
        dist.all_reduce(grad := grad.clone())
        return grad


def check_a_collective_between_buckets():
    """Rank 0 leaves out `c`, so a plain DDP would send that bucket early, on that rank alone."""
    descent, rank = Descent(net := Net(None), setup()), dist.get_rank()

    def loss(batch):
        x = SummedGradient.apply(net.b(net.c(batch["x"]) if rank else batch["x"]))
        return {"loss": Loss(x.sum() + net.a(batch["x"]).sum(), 4)}

    descent.gradients(loss, {"x": rows(rank)})
    assert net.b.bias.grad.tolist() == [RANKS] * 6 and net.a.bias.grad.tolist() == [1] * 6


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes, self.never = (nn.Linear(6, 6) for _ in range(3))

    def forward(self, x, takes):
        return self.always(self.sometimes(x) if takes else x).tanh()


class Twice(nn.Module):
    """Runs its block twice, and each rank takes the block's branch at another time."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = Branching(), nn.ModuleList([Branching()])

    def forward(self, x, rank, step):
        x = self.first(x, rank == step)
        for turn in range(2):
            x = self.blocks[0](x, rank == turn + step)
        return x.square().sum()


class Unrounded(nn.Module):
    """Beside its products, it has parameters that autocast leaves in float32."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(6, width), nn.Linear(width, 6)
        self.norms = nn.Sequential(nn.GroupNorm(2, 6), nn.LayerNorm(6), nn.BatchNorm1d(6))
        self.frequencies = nn.Parameter(300 * torch.rand(6), requires_grad=False)
        self.token, self.mix = nn.Parameter(torch.rand(6)), nn.Parameter(torch.rand(6, 6))

    def forward(self, x):
        x = self.norms(x + (x * self.frequencies).sin()).lerp(x, self.token)
        x[torch.arange(len(x)) == 0] = self.token
        return x + self.down(self.up(x).tanh()) + torch.slogdet(self.mix)[1]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Unrounded(64), Unrounded(4)])
        self.encoder = nn.TransformerEncoderLayer(6, 2, 64, 0.0, batch_first=True)

    def forward(self, x):
        return self.encoder(self.blocks[1](self.blocks[0](x))[None]).float()


def check_that_fsdp_in_bf16_computes_what_one_process_does():
    settings, whole = setup(sharding="fsdp", precision="bf16"), Mixed()
    model, x, gathered = prepare(Mixed(), settings), rows(0), []
    descent = Descent(model, settings, optimizers.adamw(model.parameters(), 0.1))
    for block in model.blocks:
        block.up.register_forward_pre_hook(lambda up, _: gathered.append(up.weight.dtype))
    model.blocks[0].up.requires_grad_(False)  # FSDP chooses its dtypes in the first forward pass
    with torch.no_grad():
        outside = model.eval()(x)
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(outside, whole.eval()(x))
    assert gathered == [torch.bfloat16, torch.float32]
    model.train().blocks[0].up.requires_grad_(True)
    with torch.autocast("cpu", torch.bfloat16):
        total = whole.train()(x).sin().sum()
    total.backward()
    descent.step(lambda b: {"loss": Loss(model(b["x"]).sin().sum(), 1)}, {"x": x})
    assert_gradients(model, whole, "bf16")
    optimizers.adamw(whole.parameters(), 0.1).step()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(sync.whole(ours), theirs)


def check_that_a_save_calls_no_collective():
    """Its thread's would come between training's, at another place on each rank."""
    state = {"model": prepare(Twice(), setup(sharding="fsdp"))}
    with tempfile.TemporaryDirectory() as folder, Hollow() as rig:
        DcpStore().save(state, Path(folder))()
        assert not rig.collectives and any(Path(folder).iterdir())
        dist.all_reduce(torch.zeros(1))
        assert len(rig.collectives) == 1


def main():
    runtime = make_runtime(find_placement())
    check_against_one_process("a block that runs twice", Twice, sharding="fsdp")
    check_that_fsdp_in_bf16_computes_what_one_process_does()
    check_that_a_save_calls_no_collective()
    for grad_allreduce.SMALL_BYTES in (2**20, 0):  # without DDP, and with it
        grad_allreduce.LEAST_BYTES = 0
        for name, run in RUNS.items():
            for microbatches in (1, 2):
                check_against_one_process(name, partial(Net, run), microbatches=microbatches)
        check_two_descents_and_a_closure()
    check_a_collective_between_buckets()
    check_that_waiting_for_a_slow_backward_pass_is_counted()
    runtime.peers.barrier("done")


if __name__ == "__main__":
    main()
