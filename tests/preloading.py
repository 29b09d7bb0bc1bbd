"""Which commands start as forks, and which libraries their server has imported."""

import functools
import json
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.forkserver import Server, read_at_import
from trainkeel.config import job

ROOT = Path(__file__).resolve().parents[1]
ENABLED = sys.platform == "linux" and not os.environ.get("TRAINKEEL_TEST_FRESH")

CORE = (
    *("numpy.random", "hydra._internal.hydra", "omegaconf._impl", "msgpack", "tqdm", "xxhash"),
    *("pydantic.main", "pydantic.fields", "pydantic.type_adapter", "safetensors.numpy"),
    *("ml_dtypes", "concurrent.futures.thread", "multiprocessing.connection", "urllib.request"),
)
JAX = (*CORE, "jax", "flax.nnx", "optax", "orbax.checkpoint")
TORCH = (*CORE, "torch", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp")
KAULDRON = (
    *(*JAX, "tensorflow", "kauldron.kd", "kauldron.train", "kauldron.evals", "kauldron.data"),
    *("kauldron.checkpoints", "kauldron.metrics", "kauldron.losses", "kauldron.summaries"),
)
TRANSFORMERS = (
    *(*TORCH, "transformers.modeling_utils", "transformers.models.auto.modeling_auto"),
    *("transformers.models.auto.tokenization_auto", *["peft"] * bool(find_spec("peft"))),
)
LIBRARIES = {"plain": CORE, "jax": JAX, "torch": TORCH, "kauldron": KAULDRON}
LIBRARIES |= {"transformers": TRANSFORMERS}
USES_TRANSFORMERS = r"starter\.torch\.(pretrained|lora|text_classifier)|/model: (pretrained|lora)"

# conftest.py imports this module before any test can import a framework.
_AT_START = dict(os.environ)


def environment():
    """This process's, without what frameworks set here: a job would take it for the user's wish.

    Importing JAX sets TF_CPP_MIN_LOG_LEVEL=1, for one, which lets TensorFlow's warnings through.
    """
    changed = read_at_import(os.environ)
    return {k: v for k, v in os.environ.items() if k not in changed} | read_at_import(_AT_START)


def server_for_job(env):
    """For a process that the product starts from within a test, as the drill does."""
    if not ENABLED or read_at_import(env) != read_at_import(_AT_START):
        return None
    choices = json.loads(env.get(job.VARIABLE, "{}")).get("choices", {})
    is_pretrained = choices.get("model") in ("pretrained", "lora")
    backend = "transformers" if is_pretrained else choices.get("backend")
    return _server(backend) if backend in LIBRARIES else None


def server_for(command, env, cwd, backend=None):
    """None if the command needs a fresh interpreter. A script of the tests names its `backend`."""
    if not ENABLED or command[0] != sys.executable:
        return None
    if read_at_import(env) != read_at_import(_AT_START):
        return None
    if Path(command[1]).name in ("train.py", "eval.py") or command[1:3] == ["-m", "trainkeel"]:
        backend = backend or _guess_backend(command, Path(cwd))
    return backend and _server(backend)


@functools.cache
def _server(backend):
    return Server.start(LIBRARIES[backend], _AT_START)


def _guess_backend(command, cwd):
    """A wrong guess costs time: the job then imports its framework itself."""
    given = dict(arg.lstrip("+").split("=", 1) for arg in command if "=" in arg)
    if (named := given.get("backend", "").split(",")[0]) in LIBRARIES:
        return named
    if given.get("experiment") == "plain":
        return "plain"
    folder = given.get("run.dir", given.get("run.remote", "")).split(",")[0]
    for config in (
        cwd / folder / "config.yaml",
        ROOT / "conf" / "experiment" / f"{given.get('experiment')}.yaml",
        ROOT / "conf" / "train.yaml",
    ):
        text = config.read_text(errors="replace") if os.path.isfile(config) else ""
        if re.search(USES_TRANSFORMERS, text) and find_spec("transformers"):
            return "transformers"
        pattern = rf"(?:backend: |backend:\n +_target_: \w+\.\w+\.)({'|'.join(LIBRARIES)})\b"
        if found := re.search(pattern, text):
            return found[1]
    return "plain"
