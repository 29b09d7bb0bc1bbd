"""Gradients on three ranks, in one launch: against one process's, and a plain FSDP2 loop's."""

import copy
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.rigs.fake_ranks import Hollow
from tests.updates.torch_drawn import make_runtime
from trainkeel.backends.torch import Descent, grad_allreduce, prepare, sync
from trainkeel.backends.torch.dcp import DcpStore
from trainkeel.backends.torch.distributed import mesh_for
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


def frozen_on_one_rank(net, x, rank, step):
    net.a.requires_grad_(rank != step)
    return net.b(net.a(x))


RUNS = {
    "unused on one rank": lambda net, x, rank, step: net.b(x if rank == step else net.a(x)),
    "other layers in each step": lambda net, x, rank, step: [net.a, net.b, net.c][step](x),
    "nothing trainable on one rank": lambda net, x, rank, step: x if rank == step else net.a(x),
    "other layers in each microbatch": lambda net, x, *_: net.c(net.a(x) if x.sum() > 0 else x),
    "reentrant": lambda net, x, *_: checkpoint(net.a, net.b(net.a(x)), use_reentrant=True),
    "sparse": lambda net, x, rank, _: net.a(
        x + functional.embedding(torch.tensor(rank), net.table, sparse=True)
    ),
    "not contiguous": lambda net, x, *_: net.a(x) @ net.table.T,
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


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.LayerNorm(6), nn.Linear(6, 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh()) for _ in range(2)
        )

    def forward(self, x):
        x = self.first((1000 * x).sin())  # which would be noise if x were rounded first
        for block in self.blocks:
            x = block(x)
        return self.last(x)


def check_bf16_against_a_plain_fsdp_loop():
    settings, by_hand = setup(sharding="fsdp", precision="bf16"), Normed()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    norms = {param for block in by_hand.blocks for param in block[1].parameters()}
    by_hand.first.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    for unit in (*by_hand.blocks, by_hand):
        fully_shard(unit, mesh=mesh_for("fsdp", None), mp_policy=policy, ignored_params=norms)
    descent = Descent(model := prepare(Normed(), settings), settings)
    x = rows(dist.get_rank())
    model.blocks[0].requires_grad_(False)  # FSDP chooses its dtypes in the first forward pass
    with torch.no_grad():
        outside = model.eval()(x)
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            assert torch.equal(outside, by_hand.eval()(x))
        total = by_hand.train()(x).float().square().sum()
    total.backward()
    model.train().requires_grad_(True)
    descent.gradients(lambda b: {"loss": Loss(model(b["x"]).float().square().sum(), 1)}, {"x": x})
    for ours, theirs in zip(model.parameters(), by_hand.parameters(), strict=True):
        if theirs in norms:
            dist.all_reduce(theirs.grad)
            torch.testing.assert_close(ours.grad, theirs.grad / RANKS)
        else:
            assert ours.grad.dtype == torch.float32
            assert torch.equal(ours.grad.to_local(), theirs.grad.to_local())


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
    check_bf16_against_a_plain_fsdp_loop()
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
