"""Keys have their effect on every backend, judged by a loop in NumPy and by the files."""

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file, save_file

from tests.harness import PLAIN, ROOT, Run, backends, needs_backend
from tests.samples.sources import Blobs, blobs
from trainkeel.config.keys import flatten

ROWS, STEPS = 24, 12
KAULDRON = pytest.param("kauldron", marks=[needs_backend("kauldron"), pytest.mark.exhaustive])

# Each key has a value that isn't its default. The second value shows that the check depends on it.
COMMON = {"optimizer.lr": (0.1, 0.003), "optimizer.weight_decay": (0.3, 0.01)}
COMMON |= {"schedule.warmup_steps": (3, 0), "train.clip_norm": (0.3, np.inf)}
TABLE = {
    "adamw": COMMON
    | {"optimizer.b1": (0.6, 0.9), "optimizer.b2": (0.7, 0.999), "optimizer.eps": (0.01, 1e-8)}
    | {"schedule": ("cosine", "constant")},
    "sgd": COMMON | {"optimizer.momentum": (0.5, 0.9), "schedule": ("constant", "cosine")},
}


def by_hand(weights, keys):
    """Softmax regression on the whole set. The last row of `weights` is the bias."""
    data = Blobs(ROWS)
    x, first, second = np.c_[data.inputs, np.ones(ROWS)], 0, 0
    warmup, decay = keys["schedule.warmup_steps"], keys["optimizer.weight_decay"]
    for done in range(STEPS):
        p = np.exp(x @ weights)
        gradient = x.T @ (p / p.sum(1, keepdims=True) - np.eye(4)[data.labels]) / ROWS
        gradient *= min(1, keys["train.clip_norm"] / np.linalg.norm(gradient))
        lr = keys["optimizer.lr"] * min(1, (done + 1) / max(warmup, 1))
        if keys["schedule"] == "cosine":
            lr *= (1 + np.cos(np.pi * max(done - warmup, 0) / (STEPS - warmup))) / 2
        if "optimizer.momentum" in keys:
            update = first = keys["optimizer.momentum"] * first + gradient + decay * weights
        else:
            b1, b2 = keys["optimizer.b1"], keys["optimizer.b2"]
            first, second = b1 * first + (1 - b1) * gradient, b2 * second + (1 - b2) * gradient**2
            spread = np.sqrt(second / (1 - b2 ** (done + 1))) + keys["optimizer.eps"]
            update = first / (1 - b1 ** (done + 1)) / spread + decay * weights
        weights = weights - lr * update
    return weights


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", TABLE)
@pytest.mark.parametrize("backend", [*backends(), KAULDRON])
def test_the_weights_and_the_files(backend, optimizer, tmp_path):
    def named(weights):
        own = {"weight": weights[:-1].T} if backend == "torch" else {"kernel": weights[:-1]}
        return {
            f"head.{k}": v.astype("f4", order="C") for k, v in (own | {"bias": weights[-1]}).items()
        }

    start = np.random.default_rng(0).normal(size=(13, 4)) / 2
    save_file(named(start), tmp_path / "start.safetensors")
    keys = {key: value for key, (value, _) in TABLE[optimizer].items()}
    length = "train.steps" if optimizer == "adamw" else "train.epochs"
    run = Run(
        tmp_path / "run",
        *(f"backend={backend}", f"optimizer={optimizer}", *blobs(train=ROWS)),
        *(f"{key}={value}" for key, value in keys.items()),
        *("model.hidden=[]", f"run.init_from={tmp_path}/start.safetensors"),
        *(f"{length}={STEPS}", f"train.batch_size={ROWS}", "train.log_every=5"),
        *("checkpointer.every=2", "checkpointer.keep=2", "evaluator.every=7"),
        *("evaluator.max_examples=11", "evaluator.predictions=true", "train.monitor_mode=max"),
    )
    run.train()

    expected, found = by_hand(start, keys), load_file(run.dir / "model.safetensors")
    assert found.keys() == named(expected).keys()
    for name, array in named(expected).items():
        np.testing.assert_allclose(found[name], array, atol=2e-5)
    for key, (_, other) in TABLE[optimizer].items():
        assert np.abs(by_hand(start, keys | {key: other}) - expected).max() > 1e-3, key

    losses = run.curve("eval/loss")
    assert (list(run.curve("train/loss")), list(losses)) == ([5, 10, 12], [7, 12])
    assert run.result["best"]["step"] == max(losses, key=losses.get)
    assert run.checkpoints == [7, 10, 12]  # 7 was the best when 12 was saved
    assert run.result["metrics"]["eval/examples"] == 11
    (predictions,) = run.dir.glob("evals/eval/12-*/predictions.jsonl")
    assert len(predictions.read_text().splitlines()) == 11


@pytest.mark.slow
def test_a_start_that_never_ends(tmp_path):
    source = ("data.train._target_=time.sleep", "+data.train._args_=[600]", "~data.train.size")
    limits = ("cluster.startup_timeout=1", "cluster.stall_timeout=1")
    output = Run(tmp_path / "run", *PLAIN, *blobs(), *source, *limits).train(code=1).output
    assert "in start-up" in output


HERE = {*TABLE["adamw"], *TABLE["sgd"], "model.hidden", "run.init_from", "cluster.startup_timeout"}
HERE |= {f"train.{key}" for key in ("steps", "epochs", "batch_size", "log_every", "monitor_mode")}
HERE |= {"checkpointer.every", "checkpointer.keep"}
HERE |= {"evaluator.every", "evaluator.max_examples", "evaluator.predictions"}

# A test file, and the keys whose effect it checks.
ELSEWHERE = {
    "sweep/test_pruning.py": "sweep.zip sweep.prune_at sweep.keep",
    "sweep/test_decisions.py": "sweep.methods",
    "rigs/test_sweep_gpus.py": "sweep.gpus_per_job",
    "updates/test_jax_jobs.py": "backend.x64",
    "updates/test_data_on_device.py": "train.data_on_device backend.cuda_graph",
    "backends/kauldron/test_own_config.py": "backend.config backend.cfg",
    "config/test_more_effects.py": "backend.compile_cache backend.framework train.compile "
    "evaluator.batch_size hooks.ema.every task.consistency task.critic_hidden model.batch_norm "
    "model.num_classes "
    "model.channels model.depth model.dropout model.heads model.noise model.width",
    "config/test_paths.py": "run.dir data.path output",
    "contract/test_faults.py": "cluster.heartbeat_timeout cluster.stall_timeout",
    "contract/test_processes.py": "cluster.processes cluster.sharding cluster.restarts",
    "contract/test_training.py": "train.microbatches train.precision train.overfit "
    "train.check_nans train.profile run.allow_changes",
    "data/readers/test_arrays.py": "data.num_classes data.refuse_nan",
    "data/readers/test_features.py": "data.missing data.categorical data.folds data.fold "
    "data.regress",
    "data/readers/test_image_folder.py": "data.size data.channels data.flip data.shift data.white",
    "data/readers/test_table.py": "data.label data.ignore data.decimal data.ignore_case "
    "data.eval_path data.eval_fraction data.normalize data.header data.numeric data.quoting",
    "data/readers/test_text.py": "data.seq_len data.tokenizer data.encoding",
    "data/test_workers.py": "data.workers data_readiness.timeout",
    "hooks/test_backends.py": "backend.steps_per_call hooks.ema.decay hooks.plateau.patience "
    "hooks.plateau.factor hooks.plateau.threshold hooks.plateau.metric hooks.plateau.mode",
    "launch/test_device.py": "cluster.device",
    "loggers/test_trackers.py": "logger.wandb.timeout logger.wandb.close_timeout "
    "logger.wandb.project logger.wandb.entity logger.wandb.name logger.wandb.group "
    "logger.wandb.tags logger.wandb.mode",
    "own_code/test_values.py": "data.keep_dtypes",
    "optimizers/test_jobs.py": "optimizer.not_hidden optimizer.ns_steps schedule.decay_steps "
    "optimizer.groups.no_decay.ndim optimizer.groups.no_decay.weight_decay",
    "past/test_backends.py": "train.on_non_finite",
    "past/test_rules.py": "run.branch_from run.branch_step train.skip_steps",
    "past/test_spike.py": "hooks.spike.window hooks.spike.threshold hooks.spike.every",
    "remote/test_remote.py": "run.remote run.remote_timeout",
    "run/test_resume.py": "train.time_limit train.patience train.monitor checkpoint "
    "checkpointer.every_seconds evaluator.save_every checkpointer.store",
    "run/test_final_sets.py": "evaluator.final_sets",
    "run/test_follow.py": "follow follow_timeout",
    "run/test_frozen.py": "checkpointer.keep_every",
    "safety/test_harm.py": "data_readiness.warn_after metric_writer.close_timeout",
    "starter/data/test_chat.py": "data.template_path data.too_long data.pack",
    "starter/data/test_documents.py": "data.column data.documents data.end_token "
    "data.mask_documents",
    "starter/data/test_prompts.py": "data.form data.fields",
    "starter/recipes/test_dpo.py": "task.beta",
    "starter/recipes/test_flow.py": "task.sample_steps task.samples",
    "starter/recipes/test_grpo.py": "task.group_size task.max_new_tokens task.temperature "
    "task.tokenizer",
    "starter/recipes/test_seq2seq.py": "task.num_beams",
    "starter/test_transformers.py": "model.dtype model.from_scratch",
    "starter/data/test_numbers.py": "data.eval_examples",
    "starter/data/test_tokens.py": "data.dtype data.vocab_size",
    "starter/test_classifiers.py": "data.text data.max_length data.test_fraction data.test_path "
    "hooks.thaw.after hooks.thaw.lr_scale optimizer.groups.head.match optimizer.groups.body.match "
    "optimizer.groups.body.frozen",
    "starter/test_gpt.py": "cluster.peak_flops model.tie_embeddings hooks.samples.prompt "
    "hooks.samples.temperature hooks.samples.tokens hooks.samples.tokenizer model.init_std",
    "starter/test_lora.py": "model.rank model.alpha model.layers hooks.answers.count "
    "hooks.answers.tokens hooks.answers.tokenizer",
    "starter/data/test_fashion_mnist.py": "data.url",
    "starter/test_examples.py": "task.decay model.name",
    "slices/test_slices.py": "train.slices",
    "slices/test_verify.py": "train.verify_every",
    "starter/test_models.py": "seed",
    "updates/test_torch_large.py": "cluster.shard_size train.remat",
}

# The effect of these shows only on a GPU or a TPU.
UNCHECKED = """

backend.tf32 backend.tpu_pod train.deterministic
checkpointer.store.replica_parallel checkpointer.store.pinned_host_transfer
"""


def test_every_key_in_conf_is_accounted_for():
    found = set()
    for path in [*ROOT.glob("conf/*/*.yaml"), ROOT / "conf/train.yaml", ROOT / "conf/eval.yaml"]:
        text = path.read_text(encoding="utf-8")
        at_root = path.parent.name == "conf" or text.startswith("# @package _global_")
        node = {k: v for k, v in yaml.safe_load(text).items() if k not in ("defaults", "hydra")}
        found |= set(flatten(node if at_root else {path.parent.name: node}))
    found = {key for key in found if "._" not in key}
    assert all((ROOT / "tests" / file).is_file() for file in ELSEWHERE)
    assert len(found) > 80
    assert found - HERE - set(" ".join([*ELSEWHERE.values(), UNCHECKED]).split()) == set()
