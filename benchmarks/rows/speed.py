"""Steps a second, and from the same launches, the time to the first step."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from benchmarks.bench import Bench, Traces
from benchmarks.results import Result
from benchmarks.trace import Trace, loss_gap

LAYERS_OFF = "metric_writer=plain", "data_readiness=none", "stats=local", "evaluator=standard"
DEFAULT_CADENCE = ["checkpointer.every=500", "evaluator.every=500"]
EXAMPLES_FOR_FIVE_SAVES = 5 * 50 * 256  # at the default save_every and batch_size


def mlp_jax(bench: Bench) -> Iterator[Result]:
    variants = {"single": ["backend.steps_per_call=1"], "saving": DEFAULT_CADENCE}
    traces = race(bench, "jax", "mlp", {"bare": ["bare_jax"]}, variants=variants)
    yield compare(bench, "MLP, jax, against bare JAX", traces, "bare", 1.0)
    for name, measure in {
        "single": "The same, with one step a call",
        "saving": "The same, while ours alone saves and evaluates every 500 steps",
    }.items():
        yield compare(bench, measure, traces | {"ours": traces[name]}, "bare", None)
    yield _start(bench, "Start to first step, jax, against bare JAX", traces, "bare")


def mlp_torch(bench: Bench) -> Iterator[Result]:
    peers = {
        "bare": ["bare_torch"],
        "default": ["stock_lightning", "default"],
        "fused": ["stock_lightning", "fused"],
    }
    traces = race(bench, "torch", "mlp", peers)
    yield compare(bench, "MLP, torch, against bare fused torch", traces, "bare", 0.95)
    yield compare(bench, "MLP, torch, against default Lightning", traces, "default", 3.0)
    yield compare(bench, "MLP, torch, against Lightning with fused Adam", traces, "fused", None)
    yield _start(bench, "Start to first step, torch, against bare torch", traces, "bare")


def witness(backend: str, bench: Bench) -> Iterator[Result]:
    """Timed inside the job, since two launches differ by more than the witness costs."""
    clock = "+hooks.clock._target_=benchmarks.probes.WitnessClock"
    shares = []
    for _ in range(bench.pairs):
        trace = bench.run_steadily(
            bench.ours(backend, "mlp", *DEFAULT_CADENCE, clock), True, "witness"
        )
        first, *_, last = trace.steady(bench.warm_up, "witness")
        shares.append(100 * (last["seconds"] - first["seconds"]) / (last["time"] - first["time"]))
    yield Result(f"The witness's share of the MLP's time, {backend}", "%", shares, None, ("<", 2))


def mlp_kauldron(bench: Bench) -> Iterator[Result]:
    peers = {name: ["stock_kauldron", name] for name in ("memory", "grain")}
    traces = race(bench, "kauldron", "mlp", peers)
    yield compare(bench, "MLP, kauldron, against stock in memory", traces, "memory", 0.95)
    yield compare(bench, "MLP, kauldron, against stock on Grain", traces, "grain", 2.5)
    yield _start(bench, "Start to first step, kauldron, against stock", traces, "memory")


def transformer(backend: str, bench: Bench) -> Iterator[Result]:
    traces = race(bench, backend, "transformer", {"bare": [f"bare_{backend}"]}, warm=True)
    yield compare(bench, f"Transformer, {backend}, against bare", traces, "bare", 0.97)


def layers(backend: str, bench: Bench) -> Iterator[Result]:
    def run(*more: str) -> Trace:
        return bench.run_steadily(bench.ours(backend, "mlp", "cluster.processes=2", *more), True)

    traces = bench.interleave({"ours": run, "off": partial(run, *LAYERS_OFF)})
    yield compare(bench, f"2 processes, {backend}, layers on against off", traces, "off", 0.95)


def evaluator(backend: str, bench: Bench) -> Iterator[Result]:
    """One small step, and so new weights, between one evaluation and the next."""
    data = bench.images(held_out=EXAMPLES_FOR_FIVE_SAVES)

    def run(option: str) -> Trace:
        more = f"evaluator={option}", "evaluator.every=1", "checkpointer=none"
        return bench.run_steadily(bench.ours(backend, "mlp", *more, data=data), True, "eval")

    traces = bench.interleave(
        {"ours": partial(run, "checkpointed"), "standard": partial(run, "standard")}
    )
    measure = f"Checkpointed evaluator, {backend}, against standard"
    yield compare(bench, measure, traces, "standard", 0.97, "eval")


def race(
    bench: Bench,
    backend: str,
    model: str,
    peers: dict[str, list[str]],
    warm: bool = False,
    variants: dict[str, list[str]] | None = None,
    overrides: Sequence[str] = (),
) -> Traces:
    """A peer is a module in peers/, and its own arguments. A variant is ours, with overrides."""
    shared = [model, str(bench.data(model)), str(bench.first_weights(backend, model))]
    ours = partial(bench.ours, backend, model, *overrides)  # each call makes a new run folder
    commands: dict[str, Callable[[], list[str]]] = {"ours": ours}
    for name, (module, *more) in peers.items():
        commands[name] = ["-m", f"benchmarks.peers.{module}", *shared, *more].copy
    commands |= {name: partial(ours, *more) for name, more in (variants or {}).items()}
    return bench.race(commands, warm)


def compare(
    bench: Bench, measure: str, traces: Traces, peer: str, least: float | None, kind: str = "train"
) -> Result:
    gap = max(loss_gap(*pair, kind) for pair in zip(traces["ours"], traces[peer], strict=True))
    ours, theirs = ([t.rate(bench.warm_up, kind) for t in traces[k]] for k in ("ours", peer))
    unit = "steps/s" if kind == "train" else "evaluations/s"
    return Result(measure, unit, ours, theirs, ("≥", least) if least else None, gap)


def _start(bench: Bench, measure: str, traces: Traces, peer: str) -> Result:
    ours, theirs = (
        [t.seconds_to_first_step(t.rate(bench.warm_up)) for t in traces[k]] for k in ("ours", peer)
    )
    return Result(measure, "s", ours, theirs, ("≤", 1.2))
