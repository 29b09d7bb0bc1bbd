"""The drawn cases of tests/updates/jax_differential.py, with Kauldron making the updates."""

import sys

import jax

from tests.updates import jax_bench, jax_differential
from trainkeel.backends.kauldron.train_step import TaskRuntime

jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the cost
jax_bench.JaxRuntime = TaskRuntime
folder, *numbers = sys.argv[1:]
sys.exit(sum(jax_differential.main(folder, number, int(number) + 1) for number in numbers))
