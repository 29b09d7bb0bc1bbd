"""Members of the update's promises that the drawn cases in tests/updates don't reach."""

import copy
from functools import partial

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn, optim  # noqa: E402

from tests.updates.torch_drawn import make_runtime  # noqa: E402
from trainkeel.backends.torch import Descent, optimizers, sync  # noqa: E402
from trainkeel.backends.torch.dcp import DcpStore  # noqa: E402
from trainkeel.base.errors import UsageError  # noqa: E402
from trainkeel.schedules import Constant  # noqa: E402
from trainkeel.stats import Loss, Sum  # noqa: E402
from trainkeel.task import Setup  # noqa: E402

BATCH = {"x": np.random.default_rng(0).normal(size=(8, 3)).astype("f4"), "mask": np.ones(8, "f4")}
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def denormals_back():
    yield
    torch.set_flush_denormal(False)  # a runtime sets it for the process


def net(frozen=(), last=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, last))
    for index in frozen:
        model[index].requires_grad_(False)
    return model


def loss(model, batch):
    x = batch["x"].to(next(model.parameters()).dtype)
    return {"loss": Loss.of((model(x)[:, 0].float() - 1) ** 2, batch["mask"])}


def plain_steps(model, optimizer, count, scheduler=None):
    for _ in range(count):
        optimizer.zero_grad()
        ((model(torch.from_numpy(BATCH["x"]))[:, 0] - 1) ** 2).mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


class Job:
    """A task, and the runtime that runs it. `more` gives further entries of the state."""

    def __init__(self, model, optimizer, more=lambda state: {}, bare=False, allow=(), **settings):
        self.runtime = runtime = make_runtime(allow_changes=allow)
        setup = Setup(None, None, optimizer, Constant(9), lr_scale=runtime.lr_scale, **settings)
        updater = optimizer(model.parameters()) if bare else Descent(model, setup)
        self.model, self.state = model, {"model": model, "optimizer": updater}
        self.state |= more(self.state)
        runtime.init(self)

    def init(self, rng):
        return self.state

    def train_step(self, state, batch, rng):
        if isinstance(state["optimizer"], Descent):
            state["optimizer"].step(partial(loss, self.model), batch)
        else:
            plain_steps(self.model, state["optimizer"], 1)
        if "scheduler" in state:
            state["scheduler"].step()
        return state, {}

    def eval_step(self, model, batch):
        return {"out": Sum(model(batch["x"])), "calls": Sum(model.calls)}

    def steps(self, count):
        for step in range(1, count + 1):
            self.runtime.train_step(self.state, BATCH, step)
        return self

    def resume(self, other, folder):
        DcpStore().save(other.state, folder)()
        self.state = DcpStore().restore(self.state, folder)
        return self


def test_the_quick_step_is_fused_adamw_to_the_bit():
    def groups(model):
        return [{"params": model[:2].parameters()}, {"params": model[2].parameters(), "lr": 0.3}]

    ours, theirs = net(), net()
    optimizer = optimizers.adamw(groups(ours), 0.1, weight_decay=0.2)
    for _ in range(4):
        optimizer.zero_grad()
        ((ours(torch.from_numpy(BATCH["x"]))[:, 0] - 1) ** 2).mean().backward()
        optimizer.quick_step()
    plain_steps(theirs, optim.AdamW(groups(theirs), 0.1, weight_decay=0.2, fused=True), 4)
    assert_equal(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("microbatches", [1, 2])
def test_lbfgs_gets_its_closure_and_resumes(microbatches, tmp_path):
    make = partial(optim.LBFGS, lr=0.3, max_iter=3)
    whole, half, rest = (Job(net(), make, microbatches=microbatches) for _ in range(3))
    rest.resume(half.steps(1), tmp_path).steps(1)
    assert_equal(rest.model.state_dict(), whole.steps(2).model.state_dict())
    optimizer = make((model := net()).parameters())

    def closure():
        optimizer.zero_grad()
        (value := ((model(torch.from_numpy(BATCH["x"])) - 1) ** 2).mean()).backward()
        return value

    optimizer.step(closure), optimizer.step(closure)
    torch.testing.assert_close(whole.model.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


def test_float16_gradients_dont_overflow_with_microbatches():
    batch = {"x": torch.from_numpy(BATCH["x"]), "mask": torch.full((8,), 1e5)}
    models = [net().half(), net().half()]
    for count, model in enumerate(models, 1):
        setup = Setup(None, None, partial(optimizers.sgd, lr=0.1), Constant(9), count)
        Descent(model, setup).step(partial(loss, model), batch)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=2e-3)


def test_lr_scale_reaches_a_bare_optimizer_once():
    job, model = Job(net(), partial(optim.SGD, lr=0.1), bare=True), net()
    job.runtime.scale_lr(job.state, 0.5)
    plain_steps(model, optim.SGD(model.parameters(), lr=0.05), 2)
    assert_equal(job.steps(2).model.state_dict(), model.state_dict())
    assert job.runtime.learning_rates(job.state) == {"lr": 0.05} and job.runtime.lr_scale.was_read
    job.state["optimizer"].param_groups[0]["lr"] = 0.1 * job.runtime.lr_scale()  # by the task
    assert job.steps(1).runtime.learning_rates(job.state) == {"lr": 0.05}


class Counting(optim.Optimizer):
    """Keeps a count in its group, and float32 state whatever the parameters are."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "k": 0, "dtype": torch.float32})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for p in group["params"]:
                master = self.state[p].setdefault("master", p.to(group["dtype"]))
                self.state[p]["kind"] = "text"
                p.copy_(master.sub_(p.grad, alpha=group["lr"] / group["k"]))


def test_an_optimizer_gets_back_exactly_what_it_kept(tmp_path):
    whole, half, rest = (Job(net().bfloat16(), Counting) for _ in range(3))
    rest.resume(half.steps(2), tmp_path)
    assert [state["kind"] for state in rest.state["optimizer"].optimizer.state.values()] == [
        "text"
    ] * 6
    sums = [
        job.runtime.arrays.replica_checksums(job.state) for job in (whole.steps(4), rest.steps(2))
    ]
    assert sums[0] == sums[1] != half.runtime.arrays.replica_checksums(half.state)


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        partial(optim.lr_scheduler.StepLR, step_size=1, gamma=0.5),
        partial(optim.lr_scheduler.LambdaLR, lr_lambda=lambda done: done / 8),
    ],
)
def test_a_changed_rate_takes_effect_beside_a_scheduler(schedule, bare, tmp_path):
    def job(lr, decay):
        def more(state):
            return {
                "scheduler": schedule(getattr(state["optimizer"], "optimizer", state["optimizer"]))
            }

        return Job(net(), partial(optimizers.adamw, lr=lr, weight_decay=decay), more, bare)

    resumed, fresh = (
        job(0.02, 0.5).resume(job(0.1, 0.0).steps(3), tmp_path),
        job(0.02, 0.5).steps(3),
    )
    for _ in range(2):
        rates = [j.steps(1).runtime.learning_rates(j.state) for j in (resumed, fresh)]
        assert rates[0] == pytest.approx(rates[1])
    assert resumed.state["scheduler"].optimizer.param_groups[0]["weight_decay"] == 0.5


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize(("before", "after"), [((0, 1), ()), ((), (0, 1)), ((0,), (1,))])
def test_a_run_continues_with_other_layers_frozen(before, after, filtered, tmp_path):
    def make(params):
        return optim.Adam([p for p in params if p.requires_grad or not filtered], 0.1)

    job = Job(net(after), make).resume(Job(net(before), make).steps(2), tmp_path).steps(2)
    optimizer = optim.Adam((model := net(before)).parameters(), 0.1)
    plain_steps(model, optimizer, 2)
    for index, layer in enumerate(model):
        layer.requires_grad_(index not in after)
    plain_steps(model, optimizer, 2)
    torch.testing.assert_close(job.model.state_dict(), model.state_dict())


def test_a_run_continues_with_other_groups_and_keeps_its_moments(tmp_path):
    def regrouped(params):
        matrices, rest = ([p for p in params if p.ndim == axes] for axes in (2, 1))
        return optim.Adam([{"params": rest}, {"params": matrices}], 0.1)

    whole, half = (Job(net(), partial(optim.Adam, lr=0.1)).steps(count) for count in (4, 2))
    job = Job(net(), regrouped).resume(half, tmp_path).steps(2)
    assert_equal(job.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("allow", [[], ["optimizer.lr"], ["model.frozen"], ["optimizer.groups"]])
def test_format_1_is_migrated_where_positions_are_certain(allow, tmp_path):
    model = net([0])
    optimizer = optim.Adam([p for p in model.parameters() if p.requires_grad], 0.1)
    plain_steps(model, optimizer, 2)
    old = {"updates": 2, "state": optimizer.state_dict()["state"]}
    DcpStore().save({"model": model, "optimizer": old}, tmp_path)()
    job = Job(net([0]), partial(optim.Adam, lr=0.1), allow=allow)
    if allow not in ([], ["optimizer.lr"]):
        with pytest.raises(UsageError, match="by position"):
            DcpStore().restore(job.state, tmp_path)
        return
    DcpStore().restore(job.state, tmp_path)
    for ours, theirs in zip(job.model.parameters(), model.parameters(), strict=True):
        assert_equal(job.state["optimizer"].optimizer.state[ours], optimizer.state[theirs])


@pytest.mark.parametrize("sparse", [False, True])
def test_only_gradients_that_no_update_has_used_are_pending(sparse):
    def job():
        return Job(nn.Embedding(5, 2, sparse=sparse), partial(optim.SGD, lr=0.1), bare=True)

    first, second = job(), job()
    pending = first.runtime.pending_gradients
    first.model(torch.tensor([1, 1, 3])).sum().backward()
    first.state["optimizer"].step()
    assert pending.state_dict() == {}
    first.model(torch.tensor([2])).sum().backward()
    second.runtime.pending_gradients.load_state_dict(pending.state_dict())
    assert second.model.weight.grad.is_sparse == sparse
    assert second.model.weight.grad.to_dense()[:, 0].tolist() == [0, 2, 1, 1, 0]


class Restless(nn.Module):
    """Writes to itself in every way, and merges a weight in evaluation mode as loralib does."""

    def __init__(self):
        super().__init__()
        self.rows, self.norm = nn.Embedding(5, 3, max_norm=0.1), nn.BatchNorm1d(3).eval()
        self.gain, self.seen = nn.Parameter(torch.tensor(0.1)), 0
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("mask", torch.tensor(-torch.inf).expand(2, 2))

    def train(self, mode=True):
        self.gain.data += -0.7 if mode else 0.7
        return super().train(mode)

    def forward(self, x):
        self.calls += 1
        self.total, self.seen = self.total + x.sum(0), self.seen + 1
        self.gain.requires_grad_(False)
        return (
            self.norm(x).sum() * self.gain
            + self.rows(torch.arange(3)).sum()
            + self.total
            + self.seen
        )


def test_an_evaluation_leaves_no_trace():
    job = Job(model := Restless(), partial(optim.SGD, lr=0.1))
    untouched = copy.deepcopy(model)
    with job.runtime.evaluating(job.state) as eval_step:
        results = [eval_step(BATCH) for _ in range(3)]
    assert_equal(model.state_dict(), untouched.state_dict())
    assert (
        model.training and not model.norm.training and model.gain.requires_grad and not model.seen
    )
    expected = untouched.eval()(torch.from_numpy(BATCH["x"]))
    for stats in results:
        assert_equal(stats["out"].value, expected)
        assert stats["calls"].value == 1


def test_infinity_is_a_fault_only_where_there_was_none():
    job = Job(Restless(), partial(optim.SGD, lr=0.1), lambda _: {"z": torch.zeros(2) * 1j})
    assert job.runtime.arrays.non_finite(job.state) == []
    job.model.total[0] = job.state["z"][0] = torch.inf
    assert job.runtime.arrays.non_finite(job.state) == ["model.total", "z"]


def test_a_devices_checksum_sees_one_bit_and_a_swap():
    values = torch.randn(3 * 4096 + 5)
    flipped, swapped = values.clone(), values.roll(4096)
    flipped.view(torch.int32)[4100] ^= 1
    folds = [
        sync.fold(t.view(torch.uint8)).numpy().tobytes()
        for t in (values, flipped, swapped, -values)
    ]
    assert (
        len(set(folds)) == 4
        and sync.fold(values.clone().view(torch.uint8)).numpy().tobytes() == folds[0]
    )
