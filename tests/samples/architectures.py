"""Tiny transformers models of many kinds, built from their configs, and batches for plain loops."""

import torch
import transformers

from tests.samples.chat import write_tokenizer

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
START, END = 256, 257
SIZES = {"vocab_size": 258, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 32, "head_dim": 8}
SIZES |= {
    "initializer_range": 0.2,
    "pad_token_id": START,
    "eos_token_id": END,
    "bos_token_id": None,
}
ROUTER = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.2}
BART |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "decoder_start_token_id": END}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}

# By model_type, with what each needs besides SIZES.
DECODERS = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16, "init_std": 0.2},
    "bloom": {},
    "qwen3": {},
    "cohere": {},  # scales its logits
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "final_logit_softcapping": 2.0},
    "mixtral": {"num_local_experts": 4, **ROUTER},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, **ROUTER},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 5, **ROUTER},
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 4, "n_groups": 1, "chunk_size": 8},
    "bamba": {"attn_layer_indices": [1], "z_loss_coefficient": 0.01, **MAMBA},
}
CLASSIFIERS = {
    "bert": {},
    "roberta": {},
    "deberta-v2": {"pooler_hidden_size": 16},
    "xlnet": {"d_inner": 32, "d_head": 8},  # reads the last token, so it is padded on the left
    "fnet": {},  # has no attention mask
    "llama": {"pad_token_id": None, "bos_token_id": START},
    "bart": BART,
}
ENCODER_DECODERS = {"t5": {"d_ff": 32, "d_kv": 8, "decoder_start_token_id": START}, "bart": BART}


def write_model(folder, model_type, keys, kind="CausalLM"):
    """Saves it with a tokenizer of bytes, and returns it in training mode, with no dropout."""
    default = transformers.AutoConfig.for_model(model_type)
    values = {key: value for key, value in SIZES.items() if hasattr(default, key)}
    values |= {k: 0.0 for k, v in vars(default).items() if "drop" in k and isinstance(v, float)}
    values = {default.attribute_map.get(key, key): value for key, value in (values | keys).items()}
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(type(default)(**values))
    model.save_pretrained(folder)
    write_tokenizer(folder, TEMPLATE)
    return model.train()


def batch_of(tokenizer, rows):
    """As transformers wants it: padded, with an attention mask, and -100 outside the answers."""

    def tokens(messages, **options):
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]

    inputs, labels = [], []
    for messages in (row["messages"] for row in rows):
        inputs.append(torch.tensor(tokens(messages)))
        labels.append(torch.full_like(inputs[-1], -100))
        for n in range(1, len(messages), 2):
            start = len(tokens(messages[:n], add_generation_prompt=True))
            answer = slice(start, len(tokens(messages[: n + 1])))
            labels[-1][answer] = inputs[-1][answer]

    def pad(tensors, value):
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    mask = pad([torch.ones_like(row) for row in inputs], 0)
    return {"input_ids": pad(inputs, 0), "labels": pad(labels, -100), "attention_mask": mask}
