"""Compiles steps for H100s that aren't there, and prints what each would run, send and hold.

Each argument is a case: "peer", or else "train", "eval" or "restart" with the number of GPUs and
overrides of experiment=gpt2. XLA reads its flags once, so give train.deterministic its own process.
"""

import json
import math
import os
import re
import sys
from collections import Counter
from functools import partial

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies

from benchmarks.peers import gpt2_jax
from tests.updates.jax_bench import blank_batch, settings, task_of
from trainkeel.backends.jax.runtime import JaxRuntime
from trainkeel.cluster.placement import Placement
from trainkeel.data.source import DataSpec

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
COLLECTIVES = "all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"
# These only name or regroup buffers, or wait for an operation that has been counted.
FREE = r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|[\w-]+-done"


class CompileOnlyRuntime(JaxRuntime):
    """Leaves out only what would put an array on a device."""

    def __init__(self, config, gpus):
        self._gpus = gpus
        super().__init__(config, Placement(), compile_cache=False)
        self.shardings.warn_if_little_is_sharded = id

    def _ordered_devices(self):
        card = {"target_config": H100, "topology": f"1x1x{self._gpus}"}
        devices = topologies.get_topology_desc("h100", "cuda", **card).devices
        jax.local_devices = lambda: devices  # the attention asks what it runs on
        return devices

    def _first_state(self, task, model_only):
        return shaped(jax.eval_shape(task.init, jax.random.key(0)), self.shardings.of)

    def scale_lr(self, state, factor):
        return state


def shaped(tree, sharding_of):
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding_of(a.shape)), tree
    )


def prepare(gpus, *overrides):
    config = settings("experiment=gpt2", "data.path=unread", *overrides)
    runtime, names = CompileOnlyRuntime(config, int(gpus)), ("inputs", "targets")
    spec = DataSpec(dict.fromkeys(names, (config.data.seq_len,)), dict.fromkeys(names, "int32"), 2)
    state = runtime.init(task_of(runtime, config, spec))
    batch = shaped(blank_batch(spec, config.train.batch_size), lambda _: runtime.shardings.by_row)
    return runtime, state, batch


def lower(kind, *arguments):
    """Returns the program and the model's arrays."""
    runtime, state, batch = prepare(*arguments or [1])
    whole = partial(shaped, sharding_of=lambda _: runtime.shardings.replicated)
    model, scalar = state["model"], whole(np.float32(0))
    if kind == "train":
        return runtime._train_step.lower(state, batch, whole(np.zeros(2, "u4")), scalar), model
    if kind == "eval":
        return runtime._eval_step.lower(model, batch, whole(np.zeros(3, "u4"))), model
    optimizer, update = gpt2_jax.build("gpt2")
    moments = whole(jax.eval_shape(optimizer.init, model))
    return update.lower(model, moments, scalar, batch["inputs"], batch["targets"]), model


def describe(case):
    kind, *arguments = case.split()
    if kind == "restart":  # the compilation cache's key is a digest of the program's text
        first, second = (lower("train", *arguments)[0] for _ in range(2))
        return {"same": first.as_text() == second.as_text(), "cudnn": "fmha" in first.as_text()}
    lowered, model = lower(kind, *arguments)
    compiled, parameters = lowered.compile(), sum(array.size for array in model.values())
    text, memory = compiled.as_text(), compiled.memory_analysis()
    type_of = dict(re.findall(r"(%[\w.-]+) = \(?(\w+)\[", text))
    kernels, products, sent, sent_in_loop = Counter(), Counter(), Counter(), Counter()
    for kind, result, line, in_loop in operations(text):
        kernels["attention" if "__cudnn$fmha" in line else kind] += 1
        if "__cublas" in line:
            operands = re.search(r"custom-call\((%[\w.-]+), (%[\w.-]+)", line).groups()
            products.update(map(type_of.get, operands))
        if kind in COLLECTIVES:
            (sent_in_loop if in_loop else sent)[kind] += _whole_size(kind, result) / parameters
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "parameters": parameters,
        "kernels": kernels,
        "products": products,  # the types of the matmuls' operands
        "sent": sent,  # the elements of each kind of collective, for each parameter
        "sent_in_loop": sent_in_loop,
        "arguments": memory.argument_size_in_bytes,
        "memory": memory.argument_size_in_bytes + outputs + memory.temp_size_in_bytes,
        "loops": text.count(" while("),
    }


def operations(text):
    """Yields each kernel of a compiled program as (kind, result type, line, whether in a loop)."""
    computations = dict(re.findall(r"(?ms)^((?:ENTRY )?%\S+) [^\n]*\{\n(.*?)^\}", text))

    def walk(name, in_loop):
        for line in computations[name].splitlines():
            result, kind = re.search(r" = (\(.*?\)|\S+) ([\w-]+)\(", line).groups()
            if kind in ("while", "call", "conditional", "async-start"):
                inner = re.findall(r"(?:body|to_apply|calls|_computations?)=(\{.*?\}|\S+)", line)
                for callee in re.findall(r"%[\w.-]+", " ".join(inner)):
                    yield from walk(callee, in_loop or kind == "while")
            elif not re.fullmatch(FREE, kind):
                yield kind.removesuffix("-start"), result, line, in_loop

    return walk(next(name for name in computations if name.startswith("ENTRY")), False)


def _whole_size(kind, result):
    """A gather's or a scatter's type lists its operands, and then its results."""
    shapes = re.findall(r"\[([\d,]*)\]", result)
    sizes = [math.prod(json.loads(f"[{shape}]")) for shape in shapes]
    if kind in ("all-gather", "reduce-scatter"):
        return max(sum(sizes[: len(sizes) // 2]), sum(sizes[len(sizes) // 2 :]))
    return sum(sizes)


if __name__ == "__main__":
    # Choosing among Triton's matmuls takes a GPU, and so does loading cuDNN.
    os.environ["XLA_FLAGS"] = "--xla_gpu_enable_triton_gemm=false"
    fused_attention_stablehlo.check_cudnn_version = lambda: 91000
    print(json.dumps([describe(case) for case in sys.argv[1:]]))
