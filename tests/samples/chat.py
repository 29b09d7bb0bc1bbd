"""A tiny chat model and its tokenizer, in the files that save_pretrained writes."""

import json

import numpy as np
from safetensors.numpy import save_file

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_tokenizer(folder, template=TEMPLATE):
    """A token a byte, and two special ones."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return tokenizer


def write_model(folder, width=128):
    """A Llama of one layer, with tied embeddings as SmolLM2 has."""
    size, rng = write_tokenizer(folder).get_vocab_size(), np.random.default_rng(0)
    config = {"model_type": "llama", "vocab_size": size, "tie_word_embeddings": True}
    config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 2}))
    layers = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    weights = {f"layers.0.{name}": rng.normal(0, 0.05, (width, width)) for name in layers}
    weights["embed_tokens"] = rng.normal(0, 0.1, (size, width))
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[name] = np.ones(width)
    arrays = {f"model.{name}.weight": array.astype("f4") for name, array in weights.items()}
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    return folder


def talk(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def write_lines(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)


def sums(count, start=0):
    """Of uneven length, some with two turns."""
    turns = [(f"{n} + {n**3}?", str(n + n**3)) for n in range(start, start + count + 1)]
    return [talk(*turns[n], *(turns[n + 1] if n % 3 == 0 else ())) for n in range(count)]
