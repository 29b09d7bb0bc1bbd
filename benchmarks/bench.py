"""What the rows share: the settings, the data, and the commands of ours and of the peers."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from benchmarks import datasets
from benchmarks.launch import launch, take_turns
from benchmarks.trace import Trace
from benchmarks.workloads import FOREVER, LR, WEIGHT_DECAY, WORKLOADS
from trainkeel.config.compose import quote

T = TypeVar("T")
Traces = dict[str, list[Trace]]


@dataclass
class Bench:
    scratch: Path
    fashion_mnist: Path
    pairs: int
    quick: bool
    gpus: bool = False
    turns: bool = True  # see `race`
    torch_peer_rates: list[float] | None = None  # on GPT-2, for JAX's row to compare with

    def __post_init__(self) -> None:
        self.warm_up, self.seconds = (0.0, 0.3) if self.quick else (1.0, 6.0)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def images(self, train: int = 60_000, held_out: int = 10_000) -> Path:
        folder = self.scratch / f"images-{train}-{held_out}"
        if not folder.exists():
            datasets.write_images(folder, self.fashion_mnist, train, held_out)
            os.sync()  # or the kernel would write them out during a measurement
        return folder

    def data(self, model: str) -> Path:
        if model == "mlp":
            return self.images()
        writers = {"transformer": datasets.write_text, "mlp-held": datasets.write_drawn_images}
        if not (folder := self.scratch / model).exists():
            writers.get(model, partial(datasets.write_tokens, name=model))(folder)
        return folder

    def env(self, warm: bool = False) -> dict[str, str]:
        """Empty caches, or with `warm`, compiled code that all such launches share."""
        env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
        if warm:
            env["JAX_COMPILATION_CACHE_DIR"] = str(self.scratch / "compiled")
            env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
            env["TORCHINDUCTOR_CACHE_DIR"] = str(self.scratch / "inductor")
        offline = {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}
        folder = str(self.new_folder())  # a killed process leaves its temporary files behind
        return env | offline | {"TRAINKEEL_CACHE": folder, "TMPDIR": folder}

    def ours(
        self,
        backend: str,
        model: str,
        *more: str,
        data: Path | None = None,
        run: Path | None = None,
    ) -> list[str]:
        """Every layer is on, and no save or evaluation falls due unless `more` says so."""
        work, path = WORKLOADS[model], quote(str(data or self.data(model)))
        source = ["model=mlp", "data=arrays", f"data.path={path}"]
        if model.startswith("gpt2"):
            source = ["experiment=gpt2", f"data.path={quote(str(self.data(model) / 'shards'))}"]
            source += [f"data.seq_len={work.input_shape[0]}", "optimizer.b2=0.999"]
            source += [
                f"{key}={work.num_classes}" for key in ("data.vocab_size", "model.num_classes")
            ]
            source += ["schedule.warmup_steps=0"]
        if model == "transformer":
            source = ["model=transformer", "task=language_model", "data=custom"]
            source += [f"data.num_classes={work.num_classes}"]
            for split in ("train", "eval"):
                source += [f"data.{split}._target_=benchmarks.probes.tokens"]
                source += [f"+data.{split}.folder={path}"]
        return [
            "train.py", f"backend={backend}", *source,
            *(f"model.{key}={value}" for key, value in work.model.items()),
            f"optimizer.lr={LR}", f"optimizer.weight_decay={WEIGHT_DECAY}", "schedule=constant",
            f"train.batch_size={work.batch_size}", f"train.log_every={work.log_every}",
            f"train.steps={FOREVER}", f"checkpointer.every={FOREVER}", f"evaluator.every={FOREVER}",
            "+logger.marker._target_=benchmarks.probes.Marker",
            f"run.dir={quote(str(run or self.new_folder()))}", *more,
        ]  # fmt: skip

    def first_weights(self, backend: str, model: str) -> Path:
        """Those that ours starts from. Making them also puts the libraries in the page cache."""
        run = self.scratch / f"first-{backend}-{model}"
        if not run.exists():
            still = "train.steps=1", "train.skip_steps=1", "evaluator=none", "checkpointer=none"
            launch(self.ours(backend, model, *still, run=run), self.env())
        return run / "model.safetensors"

    def enough(self, trace: Trace, kind: str = "train") -> bool:
        marks = trace.steady(self.warm_up, kind)
        return len(marks) > 1 and marks[-1]["time"] - marks[0]["time"] >= self.seconds

    def run_steadily(self, args: list[str], warm: bool = False, kind: str = "train") -> Trace:
        return launch(args, self.env(warm), partial(self.enough, kind=kind))

    def race(self, commands: dict[str, Callable[[], list[str]]], warm: bool) -> Traces:
        """On a CPU they take short turns, since a machine's speed can drift within seconds."""

        def alone(name: str) -> Trace:
            return self.run_steadily(commands[name](), warm)

        if self.gpus or not self.turns:  # a GPU would go on with a paused process's queue
            return self.interleave({name: partial(alone, name) for name in commands})
        traces = defaultdict(list)
        for pair in range(self.pairs):
            names = list(reversed(commands) if pair % 2 else commands)
            found = take_turns([(commands[name](), self.env(warm)) for name in names], self.enough)
            for name, trace in zip(names, found, strict=True):
                traces[name].append(trace)
        return traces

    def interleave(self, contenders: dict[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Each in turn, and in reverse every other time, so that drift favours none."""
        results = defaultdict(list)
        for pair in range(self.pairs):
            for name in reversed(contenders) if pair % 2 else contenders:
                results[name].append(contenders[name]())
        return results
