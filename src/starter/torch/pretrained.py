"""Models from transformers. Each is returned with no wrapper, so its weights keep their names."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import transformers
from omegaconf import OmegaConf
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.utils import find_adapter_config_file

from trainkeel import UsageError
from trainkeel.data.readers.text import Tokenizer

log = logging.getLogger(__name__)

DType = Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16", "auto"]
_LONG_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")  # a config needn't have these


def causal_lm(
    name: str | None,
    input_shape: tuple[int, ...] | None = None,
    num_classes: int | None = None,
    dtype: DType = "float32",
    config: dict[str, Any] | None = None,
    from_scratch: bool = False,
) -> nn.Module:
    """Returns a decoder, or an encoder-decoder, whose every weight trains.

    If `name` is an adapter, it is merged into its base model.
    """
    model = language_model(name, input_shape, num_classes, dtype, config or {}, from_scratch)
    return merged(model).requires_grad_() if hasattr(model, "peft_config") else model


def language_model(
    name: str | None,
    input_shape: tuple[int, ...] | None,
    num_classes: int | None,
    dtype: DType,
    changes: dict[str, Any],
    from_scratch: bool = False,
) -> Any:
    """Returns a model that fits the data. If `name` is an adapter, that is a `PeftModel`."""
    if input_shape and len(input_shape) != 1:
        raise UsageError(f"A language model needs tokens, not {input_shape}. Try data=text.")
    config = load_config(name, changes, from_scratch)
    text = config.get_text_config()
    longest = getattr(text, "max_position_embeddings", None) or 0
    if input_shape and 0 < longest < (input_shape[0] or 0):
        fix = ", or raise model.config.max_position_embeddings" if from_scratch else ""
        raise UsageError(f"The model takes {longest} tokens at most. Lower data.seq_len{fix}.")
    if from_scratch and num_classes and "vocab_size" not in changes:
        _fit_vocabulary(text, num_classes, None if "model_type" in changes else name)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = load_model(kind, name, config, dtype, from_scratch)
    model.loss_type = model.loss_type or "ForCausalLM"  # else GPT-2 warns of using this default
    if num_classes:
        rows = model.get_input_embeddings().weight.shape[0]
        _check_vocabulary(None if from_scratch else name, rows, num_classes)
    return model


def load_config(name: str | None, changes: dict[str, Any], from_scratch: bool) -> Any:
    """Returns the config of `name`, or of a `model_type` among the changes, with those changes."""
    changes, is_new = dict(changes), "model_type" in changes
    if not (from_scratch if is_new else name):
        raise UsageError(
            "Set model.name, or both model.from_scratch=true and +model.config.model_type=llama, "
            "for example."
        )
    with _loading(name):
        if is_new:
            config = AutoConfig.for_model(changes.pop("model_type"))
        else:
            config = AutoConfig.from_pretrained(_base_of(name) or name, trust_remote_code=False)
    for key in changes:
        if not (hasattr(config, key) or key in _IMPLEMENTATIONS):
            raise UsageError(
                f"Unknown key model.config.{key}. A {config.model_type} has "
                f"{', '.join(sorted(config.to_diff_dict()))}."
            )
    if not changes:
        return config
    changes = {config.attribute_map.get(key, key): value for key, value in changes.items()}
    values = {} if is_new else config.to_dict()
    if values.get("layer_types") and (depth := changes.get("num_hidden_layers")):
        values["layer_types"] = (values["layer_types"] * depth)[:depth]
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = (
            OmegaConf.to_object(OmegaConf.merge(values[key], value)) if is_nested else value
        )
    try:
        return type(config)(**values)  # it checks them, and derives those that are null
    except Exception as error:
        raise UsageError(f"Change model.config: {' '.join(str(error).split())}") from None


def load_model(kind: Any, name: str | None, config: Any, dtype: DType, from_scratch: bool) -> Any:
    """`kind` is an auto class, such as `AutoModelForCausalLM`. The model is in training mode."""
    transformers.logging.disable_progress_bar()
    options = {"dtype": _LONG_NAMES.get(dtype, dtype), "trust_remote_code": False}
    with _loading(name):
        if from_scratch:
            stored = {"dtype": config.dtype} if dtype == "auto" else {}
            return kind.from_config(config, **options | stored).train()
        base = _base_of(name)
        model, report = kind.from_pretrained(
            base or name,
            config=config,
            use_kernels=False,  # some of those that eval() swaps in have no backward pass
            ignore_mismatched_sizes=True,  # a classifier's head may be new
            output_loading_info=True,
            **options,
        )
        _check_loaded(model, report, base or name)
        if base and name:
            from peft import PeftModel

            try:
                model = PeftModel.from_pretrained(
                    model, name, is_trainable=True, strict_adapter_check="error"
                )
            except RuntimeError as error:
                raise UsageError(
                    f"The adapter {name} doesn't fit {base} as a {type(model).__name__}. Merge it "
                    f"into the model that it was made for, and give that. ({error!s:.300})"
                ) from None
    return model.train()


def _check_loaded(model: Any, report: dict[str, Any], name: str | None) -> None:
    """transformers draws the weights that it can't load. Only a classifier's head may be new."""

    def is_needed(key: str) -> bool:
        is_body = key.startswith(f"{model.base_model_prefix}.") and ".pooler." not in key
        return model.can_generate() or is_body

    if changed := sorted(key for key, *_ in report["mismatched_keys"] if is_needed(key)):
        raise UsageError(
            f"model.config changes the shape of {changed[0]}, so the weights of {name} don't fit. "
            "Undo that, or set model.from_scratch=true."
        )
    trained = {key for key, param in model.named_parameters() if param.requires_grad}
    if missing := sorted(filter(is_needed, trained & set(report["missing_keys"]))):
        raise UsageError(
            f"{name} lacks {len(missing):,} of the model's weights, such as {missing[0]}, so they "
            "would be random. Check model.name and model.config. If that is meant, load it with "
            "from_pretrained, and give the folder that save_pretrained then writes."
        )


def merged(adapted: Any) -> Any:
    """Returns the base model of a `PeftModel`, with the adapter added to its weights."""
    ends = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    if ends[1] is not None and not all(isinstance(e, nn.Embedding | nn.Linear) for e in ends):
        # One end is adapted, and a tied weight would take that change to the other.
        head = getattr(ends[1], "base_layer", ends[1])
        if isinstance(head, nn.Linear):
            head.weight = nn.Parameter(head.weight.detach().clone())
        adapted.config.tie_word_embeddings = False
    model = adapted.merge_and_unload()
    vars(model).pop("peft_config", None)
    return model


@contextmanager
def _loading(name: str | None) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(
            f"Can't load model.name={name}: {str(error).strip().splitlines()[0]} Give a model on "
            "the Hugging Face Hub, or a folder that save_pretrained wrote."
        ) from None


def _base_of(name: str | None) -> str | None:
    """Returns the name of an adapter's base model, or None if `name` is a whole model."""
    if not (name and find_adapter_config_file(name)):
        return None
    if not transformers.utils.is_peft_available():
        raise UsageError(f"{name} is an adapter, which needs peft. Run: pip install -e '.[lora]'")
    from peft import PeftConfig

    adapter = PeftConfig.from_pretrained(name)
    if adapter.is_prompt_learning or not adapter.base_model_name_or_path:
        raise UsageError(
            f"{name} is an adapter that adds tokens to the prompt, or names no base model. Set "
            "model.name to a LoRA adapter or to a whole model."
        )
    return adapter.base_model_name_or_path


def _tokenizer_size(name: str) -> int | None:
    try:
        return Tokenizer(name).size
    except UsageError:  # it was saved without one
        return None


def _fit_vocabulary(config: Any, tokens: int, name: str | None) -> None:
    """New weights follow the data, unless that has the tokenizer which the config was made for."""
    if config.vocab_size < tokens or not name or _tokenizer_size(name) != tokens:
        config.vocab_size = tokens
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            ids = getattr(config, key, None)
            if ids and max(ids if isinstance(ids, list) else [ids]) >= tokens:
                setattr(config, key, None)


def _check_vocabulary(name: str | None, rows: int, tokens: int) -> None:
    """An embedding may have spare rows, so the size of the model's own tokenizer decides."""
    if tokens > rows:
        raise UsageError(
            f"The data has {tokens:,} tokens, and the model knows {rows:,}. Check data.tokenizer."
        )
    if tokens == rows or not name:
        return
    problem = f"The data's vocabulary has {tokens:,} tokens, but that of {name} has"
    if (own := _tokenizer_size(name)) is None:
        log.warning(f"{problem} up to {rows:,}. Is data.tokenizer the model's own?")
    elif tokens != own:
        raise UsageError(f"{problem} {own:,}. Set data.tokenizer={name}.")
