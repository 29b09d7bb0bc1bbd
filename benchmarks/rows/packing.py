"""Fine-tuning on short chats with data.pack, against padding each batch to its longest."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.bench import Bench
from benchmarks.results import Result
from benchmarks.workloads import FOREVER
from trainkeel.config.compose import quote

SEQ_LEN = 256
BATCH_SIZES = {False: 32, True: 8}  # by data.pack, so that a step has about as many conversations
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def measure(bench: Bench) -> Iterator[Result]:
    folder = bench.new_folder()
    _write_model(folder)
    path = _write_chats(folder / "chats.jsonl")
    jobs = {str(pack): partial(_learnt_a_second, bench, folder, path, pack) for pack in BATCH_SIZES}
    rates = bench.interleave(jobs)
    name = "Learning short chats, packed against padded"
    yield Result(name, "tokens/s", rates["True"], rates["False"], ("≥", 2))


def _write_model(folder: Path) -> None:
    """A Llama of 4 layers and width 256, whose tokens are the numbers to 996 and three words."""
    import tokenizers
    import transformers

    words = ["end", "user", "assistant", *map(str, range(997))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="end", chat_template=TEMPLATE
    ).save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=len(words), num_attention_heads=4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def _write_chats(path: Path) -> Path:
    """Their lengths are log-normal, with a median of 48 words. A third of each is the prompt."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for length in rng.lognormal(np.log(48), 0.7, 2000).clip(6, SEQ_LEN - 4).astype(int):
            words = rng.integers(997, size=length).astype(str)
            prompt, completion = map(" ".join, np.split(words, [length // 3]))
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)
    return path


def _learnt_a_second(bench: Bench, model: Path, path: Path, pack: bool) -> float:
    """Returns the steps a second, times the tokens that have weight in an average batch."""
    from starter.data.chat import chat

    with patch.dict(os.environ, TRAINKEEL_CACHE=str(bench.scratch / "cache")):
        rows = chat(str(path), str(model), seq_len=SEQ_LEN, pack=pack).train
    learnt = np.mean([rows[index]["weights"].sum() for index in range(len(rows))])
    command = [
        "train.py", "backend=torch", "task=language_model", "model=pretrained", "data=chat",
        *(f"{key}={quote(str(model))}" for key in ("model.name", "data.tokenizer")),
        f"data.path={quote(str(path))}", f"data.seq_len={SEQ_LEN}", f"data.pack={pack}",
        f"train.batch_size={BATCH_SIZES[pack]}", "train.log_every=1", "schedule=constant",
        f"train.steps={FOREVER}", f"checkpointer.every={FOREVER}", f"evaluator.every={FOREVER}",
        "+logger.marker._target_=benchmarks.probes.Marker",
        f"run.dir={quote(str(bench.new_folder()))}",
    ]  # fmt: skip
    return bench.run_steadily(command).rate(bench.warm_up) * BATCH_SIZES[pack] * float(learnt)
